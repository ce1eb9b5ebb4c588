// One head's chunk of 64 tokens as products, with Q, K and V as rows and S as the state before it:
//
//   U = solve (V - recall * K S)       Mamba-2 has U = V
//   out = read * Q S + mix U
//   S = decay * S + K^T (write * U)
//
// `recall`, `read` and `write` have a factor for each token. Nothing in a `Chunk` depends on S.
#pragma once

#include "attention/kv_tile.cuh"
#include "recurrent/head.cuh"

using Chunks = SpanTiles<kChunkTokens>;
using KeyTile = KvTile<bf16, kChunkTokens, kScanWidth>;

// A lower triangular matrix of 64 x 64, as the fragments of its ten blocks of 16 x 16.
struct Triangle {
  uint4 blocks[10][32];

  // Each warp of four has 16 rows, as the sums of a product.
  DEVICE void store(const float (&rows)[kChunkTokens / 2]) {
    uint32_t fragments[4][4];
    to_fragments<bf16>(rows, fragments);
    const int warp = threadIdx.x / 32;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (j <= warp) blocks[warp * (warp + 1) / 2 + j][lane_id()] = bit_cast<uint4>(fragments[j]);
    }
  }

  // sums[16 x 64] += x[16 x 64] * this^T
  DEVICE void multiply(float (&sums)[kChunkTokens / 2], const float (&x)[kChunkTokens / 2]) const {
    uint32_t fragments[4][4];
    to_fragments<bf16>(x, fragments);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
#pragma unroll
      for (int i = j; i < 4; ++i) {
        const uint4 b = blocks[i * (i + 1) / 2 + j][lane_id()];
        mma_bf16(sums + 8 * i, fragments[j], b.x, b.z);
        mma_bf16(sums + 8 * i + 4, fragments[j], b.y, b.w);
      }
    }
  }
};

struct Chunk {
  float recall[kChunkTokens], read[kChunkTokens], write[kChunkTokens];
  // Four alike, which leave no unwritten padding to be copied.
  float decay[4];
  Triangle mix, solve;

  static DEVICE Chunk& of(const Scan& p, int chunk, int head) {
    return static_cast<Chunk*>(p.chunks)[int64_t{chunk} * p.value_heads + head];
  }
};
static_assert(sizeof(Chunk) == kChunkBytes);

// The row and the column of element `i` of a thread's sums, within its warp's product.
DEVICE int sum_row(int i) { return lane_id() / 4 + i % 4 / 2 * 8; }
DEVICE int sum_col(int i) { return i / 4 * 8 + lane_id() % 4 * 2 + i % 2; }

// Starts to copy a chunk's queries and keys. Tokens past the sequence's end are zeros.
template <int kThreads>
DEVICE void load_chunk(const Scan& p, const ScanHead& head, const Span& span, int first, KeyTile& q,
                       KeyTile& k) {
  const bf16* x = row_of<bf16>(p.input.x, span.first_row + first);
  q.load<kThreads>(x + head.q_col(), span.tokens - first, p.key_width, p.input.x.stride);
  k.load<kThreads>(x + head.k_col(), span.tokens - first, p.key_width, p.input.x.stride);
}
