// One row of a call to the sampler: its options, its parts of the arrays, and its arithmetic.
#pragma once

#include <cfloat>

#include "abi/sample.h"
#include "common/launch.cuh"
#include "common/numbers.cuh"
#include "sample/block.cuh"

constexpr int kEach = kSampleChunk / kThreads;

// The mass of the likeliest token. Masses are integers, whose sums do not depend on the order of
// the atomics. Those of 2^24 tokens fit in 64 bits.
constexpr float kUnitMass = 0x1p39f;

// A thread's share of a chunk. Past the end of the row it has -inf, as a forbidden token does.
struct Share {
  int first, stride;
  float values[kEach];

  DEVICE Share(const float* row, int cols, int first, int stride) : first(first), stride(stride) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) values[i] = token(i) < cols ? row[token(i)] : -INFINITY;
  }

  // Of this block's chunk. The loads are coalesced at any alignment.
  DEVICE Share(const float* row, int cols)
      : Share(row, cols, blockIdx.y * kSampleChunk + threadIdx.x, kThreads) {}

  DEVICE int token(int i) const { return first + i * stride; }

  // Forbidden tokens are no candidates.
  DEVICE uint64_t best_under(uint64_t limit) const {
    uint64_t best = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const uint64_t own = candidate(values[i], token(i));
      if (values[i] != -INFINITY && own < limit) best = max(best, own);
    }
    return best;
  }
};

struct Row {
  const Sample& p;
  const int64_t index = blockIdx.x;
  const Draw draw = reinterpret_cast<const Draw*>(p.table)[index];
  const int chunks = ceil_div(p.cols, kSampleChunk);

  DEVICE const float* logits() const { return p.logits + index * p.cols; }

  DEVICE float* penalized() const { return p.scores + index * p.cols; }

  DEVICE const float* scores() const { return draw.context_len ? penalized() : logits(); }

  DEVICE ChunkSummary& summary(int chunk) const { return p.summaries[index * chunks + chunk]; }

  DEVICE int likeliest_count() const { return min(draw.likeliest, unsigned{kMaxLikeliest}); }

  // `[chunks, likeliest_count()]`
  DEVICE uint64_t* likeliest() const { return p.likeliest + index * chunks * kMaxLikeliest; }

  DEVICE bool is_greedy() const { return draw.inverse_temperature == 0; }

  // The candidate of the row's largest score. Its value is NaN if the row has no distribution.
  DEVICE uint64_t best_score() const {
    uint64_t best = 0;
    for (int i = threadIdx.x; i < chunks; i += kThreads) best = max(best, summary(i).best_score);
    best = block_max(best);
    return isfinite(candidate_value(best)) ? best : 0;
  }

  // A token's probability over that of the likeliest.
  DEVICE float weight(float score, float largest) const {
    return __expf((score - largest) * draw.inverse_temperature);
  }

  DEVICE uint64_t mass(float score, float largest) const {
    return __float2ull_rn(weight(score, largest) * kUnitMass);
  }

  // `Draw::uniform` in `src/format/sampling.rs`.
  DEVICE float uniform(uint32_t token) const {
    uint64_t bits = bit_cast<uint64_t>(draw.key) + (token + 1) * uint64_t{0x9e3779b97f4a7c15};
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return float((bits ^ bits >> 31) >> 1) * 0x1p-63f;
  }

  // A token's candidate in the race, which the shortest time wins. 0 if min-p drops it.
  DEVICE uint64_t run(uint32_t token, float score, float largest) const {
    const float own = weight(score, largest);
    const float minus_time = __fdividef(log1pf(-fminf(uniform(token), 1 - 0x1p-24f)), own);
    return own < draw.min_p || own == 0 ? 0 : candidate(minus_time, token);
  }
};
