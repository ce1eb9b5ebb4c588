// Works out every `Chunk` of a pass at once. A block takes one chunk of one key head, and then each
// of its value heads in turn.
//
// With G as the running sum of the logarithms of the decays, and j <= i:
//
//   mix[i][j] = exp(G[i] - G[j]) * dot(q[i], k[j])                Mamba-2: times strength[j]
//   solve = inverse(I + L) * diag(strength)
//   L[i][j] = exp(G[i] - G[j]) * dot(k[i], k[j]) * strength[i]    below the diagonal
#pragma once

#include "recurrent/chunk.cuh"

constexpr int kPrepareThreads = 2 * kChunkTokens;

struct PrepareShared {
  KeyTile q, k;
  // L transposed, and then `solve`. The padding spreads a warp's stores over all banks.
  alignas(16) float square[kChunkTokens][kChunkTokens + 4];
  float q_scale[kChunkTokens], k_scale[kChunkTokens];
  float log2_decay[kChunkTokens], strength[kChunkTokens];  // The first is G.
};

// A warp's 16 rows of `x` times all keys. `squares` gets the squared lengths of this thread's two.
DEVICE void dots_with_keys(const KeyTile& x, const KeyTile& k, float (&dots)[kChunkTokens / 2],
                           float (&squares)[2]) {
  uint32_t fragments[kScanWidth / 16][4];
  x.to_registers(fragments, threadIdx.x / 32 * 16);
  k.score(dots, fragments, 0);
#pragma unroll
  for (int i = 0; i < kScanWidth / 4; ++i) {
    const float2 pair = decode_bf16(fragments[i / 4][i % 4]);
    squares[i % 2] = fmaf(pair.x, pair.x, fmaf(pair.y, pair.y, squares[i % 2]));
  }
#pragma unroll
  for (float& sum : squares) {
    sum += __shfl_xor_sync(kWholeWarp, sum, 1);
    sum += __shfl_xor_sync(kWholeWarp, sum, 2);
  }
}

// Run by one warp, with two tokens a lane. Tokens past the end change nothing.
DEVICE void prepare_factors(const Scan& p, const ScanHead& head, int first_row, int tokens,
                            PrepareShared& shared, Chunk& chunk) {
  // A decay of 2^-40 leaves nothing, and a smaller one would cost the differences of G their digits.
  constexpr float kLeastLog2 = -40;
  float logs[2], strengths[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int token = 2 * lane_id() + i;
    const TokenGates gates = head.gates<bf16>(first_row + min(token, tokens - 1));
    logs[i] = token < tokens ? max_or_nan(gates.log_decay * kLog2E, kLeastLog2) : 0;
    strengths[i] = token < tokens ? gates.strength : 0;
  }
  float through = logs[0] + logs[1];
#pragma unroll
  for (int lanes = 1; lanes < 32; lanes *= 2) {
    const float earlier = __shfl_up_sync(kWholeWarp, through, lanes);
    if (lane_id() >= lanes) through += earlier;
  }
  const float total = __shfl_sync(kWholeWarp, through, 31);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int token = 2 * lane_id() + i;
    const float sum = i == 0 ? through - logs[1] : through, decay = exp2f(sum);
    shared.log2_decay[token] = sum, shared.strength[token] = strengths[i];
    chunk.recall[token] = decay * shared.k_scale[token];
    chunk.read[token] = decay * shared.q_scale[token];
    chunk.write[token] =
        exp2f(total - sum) * (is_delta_rule(p) ? shared.k_scale[token] : strengths[i]);
  }
  if (lane_id() < 4) chunk.decay[lane_id()] = exp2f(total);
}

// Turns `square` from L transposed into `solve`, by forward substitution with a column a thread.
DEVICE void invert(PrepareShared& shared) {
  const int col = threadIdx.x;
  const float strength = shared.strength[col % kChunkTokens];
  float x[kChunkTokens];
#pragma unroll
  for (int i = 0; i < kChunkTokens; ++i) x[i] = i == col ? strength : 0;
  if (col < kChunkTokens) {
#pragma unroll
    for (int j = 0; j + 1 < kChunkTokens; ++j) {
#pragma unroll
      for (int first = (j + 1) / 4 * 4; first < kChunkTokens; first += 4) {
        float lower[4];
        load_vector<4>(lower, shared.square[j] + first);
#pragma unroll
        for (int i = first; i < first + 4; ++i) {
          if (i > j) x[i] = fmaf(-lower[i - first], x[j], x[i]);
        }
      }
    }
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kChunkTokens; ++i) {
    if (col < kChunkTokens) shared.square[i][col] = x[i];
  }
  __syncthreads();
}

static __global__ void __launch_bounds__(kPrepareThreads, 3)
    prepare_chunks(const __grid_constant__ Scan p) {
  extern __shared__ __align__(128) uint8_t memory[];
  auto& shared = *reinterpret_cast<PrepareShared*>(memory);
  pdl_launch_dependents();
  const int sequence = Chunks::sequence_of(p.input.spans, blockIdx.x);
  const Span span(p.input.spans, sequence);
  const int first = (blockIdx.x - Chunks::first(p.input.spans, sequence)) * kChunkTokens;
  const int group = p.value_heads / p.key_heads, first_head = blockIdx.y * group;
  pdl_wait();
  if (span.tokens <= p.most_serial_tokens || first >= span.tokens) return;

  load_chunk<kPrepareThreads>(p, ScanHead(p, first_head), span, first, shared.q, shared.k);
  cp_async_commit();
  cp_async_wait<0>();
  __syncthreads();
  const auto own_row = [](int i) { return threadIdx.x / 32 * 16 + sum_row(i); };
  float qk[kChunkTokens / 2] = {}, kk[kChunkTokens / 2] = {}, q_squares[2] = {}, k_squares[2] = {};
  dots_with_keys(shared.q, shared.k, qk, q_squares);
  if (is_delta_rule(p)) dots_with_keys(shared.k, shared.k, kk, k_squares);
#pragma unroll
  for (int half = 0; half < 2 && lane_id() % 4 == 0; ++half) {
    shared.q_scale[own_row(2 * half)] = query_scale(p, q_squares[half]);
    shared.k_scale[own_row(2 * half)] = key_scale(p, k_squares[half]);
  }

#pragma unroll 1
  for (int index = first_head; index < first_head + group; ++index) {
    const ScanHead head(p, index);
    Chunk& chunk = Chunk::of(p, blockIdx.x, index);
    __syncthreads();
    if (threadIdx.x < 32) {
      prepare_factors(p, head, span.first_row + first, span.tokens - first, shared, chunk);
    }
    __syncthreads();
    const float* of_column = is_delta_rule(p) ? shared.k_scale : shared.strength;
    float rows[kChunkTokens / 2];
#pragma unroll
    for (int at = 0; at < kChunkTokens / 2; ++at) {
      const int i = own_row(at), j = sum_col(at);
      const float factor = exp2_approx(shared.log2_decay[i] - shared.log2_decay[j]) * of_column[j];
      rows[at] = j <= i ? qk[at] * factor * shared.q_scale[i] + (i == j ? head.skip() : 0) : 0;
      if (is_delta_rule(p)) {
        shared.square[j][i] = j < i ? kk[at] * factor * shared.k_scale[i] * shared.strength[i] : 0;
      }
    }
    chunk.mix.store(rows);
    if (!is_delta_rule(p)) continue;
    __syncthreads();
    invert(shared);
#pragma unroll
    for (int at = 0; at < kChunkTokens / 2; ++at) rows[at] = shared.square[own_row(at)][sum_col(at)];
    chunk.solve.store(rows);
  }
}
