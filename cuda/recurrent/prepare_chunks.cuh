// Works out every `Chunk` of a pass at once. A block takes one chunk of one key head, and then each
// of its value heads in turn.
//
// With G as the running sum of the logarithms of the decays, and j <= i:
//
//   mix[i][j] = exp(G[i] - G[j]) * dot(q[i], k[j])                Mamba-2: times strength[j]
//   solve = inverse(I + L) * diag(strength)
//   L[i][j] = exp(G[i] - G[j]) * dot(k[i], k[j]) * strength[i]    below the diagonal
#pragma once

#include "recurrent/inverse.cuh"

constexpr int kPrepareWarps = kChunkTokens / 16, kPrepareThreads = 32 * kPrepareWarps;

struct HeadGates {
  float log2_decay[kChunkTokens], strength[kChunkTokens];  // The first is G.
};

struct PrepareShared {
  KeyTile q, k;
  TriangularInverse inverse;
  float q_scale[kChunkTokens], k_scale[kChunkTokens];
  // Each warp works out those of one of the next heads.
  HeadGates gates[kPrepareWarps];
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
    HeadGates& own = shared.gates[threadIdx.x / 32];
    own.log2_decay[token] = sum, own.strength[token] = strengths[i];
    chunk.recall[token] = decay * shared.k_scale[token];
    chunk.read[token] = decay * shared.q_scale[token];
    chunk.write[token] =
        exp2f(total - sum) * (is_delta_rule(p) ? shared.k_scale[token] : strengths[i]);
  }
  if (lane_id() < 4) chunk.decay[lane_id()] = exp2f(total);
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
  __syncthreads();
#pragma unroll
  for (int at = 0; at < kChunkTokens / 2; ++at) {
    const int i = own_row(at), j = sum_col(at);
    qk[at] = j <= i ? qk[at] * shared.q_scale[i] * shared.k_scale[j] : 0;
    kk[at] = j < i ? kk[at] * shared.k_scale[i] * shared.k_scale[j] : 0;
  }

#pragma unroll 1
  for (int index = 0; index < group; ++index) {
    const int turn = index % kPrepareWarps;
    if (turn == 0) {
      __syncthreads();
      if (const int own = first_head + index + threadIdx.x / 32; own < first_head + group) {
        prepare_factors(p, ScanHead(p, own), span.first_row + first, span.tokens - first, shared,
                        Chunk::of(p, blockIdx.x, own));
      }
    }
    const float skip = ScanHead(p, first_head + index).skip();
    if (turn == 0 || is_delta_rule(p)) __syncthreads();
    const auto& [log2_decay, strength] = shared.gates[turn];
    Chunk& chunk = Chunk::of(p, blockIdx.x, first_head + index);
    float rows[kChunkTokens / 2], lower[kChunkTokens / 2];
#pragma unroll
    for (int at = 0; at < kChunkTokens / 2; ++at) {
      const int i = own_row(at), j = sum_col(at);
      const float decay = exp2_approx(fminf(log2_decay[i] - log2_decay[j], 0));
      rows[at] = qk[at] * decay;
      if (!is_delta_rule(p)) rows[at] = fmaf(rows[at], strength[j], i == j ? skip : 0);
      lower[at] = kk[at] * decay * strength[i];
    }
    chunk.mix.store(rows);
    if (!is_delta_rule(p)) continue;
    shared.inverse.solve(lower, rows);
#pragma unroll
    for (int at = 0; at < kChunkTokens / 2; ++at) rows[at] *= strength[sum_col(at)];
    chunk.solve.store(rows);
  }
}
