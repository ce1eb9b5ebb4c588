// The online softmax of flash attention, on the accumulators of a tensor-core product.
//
// With g = lane / 4 and t = lane % 4, element 4 j + i of a thread's array is in row g + 8 (i / 2)
// and column 8 j + 2 t + i % 2. Rows are queries, and columns are keys or channels.
#pragma once

#include "abi/attention.h"
#include "common/half_mma.cuh"

constexpr float kLog2E = 1.44269504089f;
// The maximum of no scores. It is finite, so that a row with every key masked gives zeros, not NaN.
constexpr float kNoScore = -1e30f;

// The first key that the query at `position` sees.
DEVICE int first_visible(int position, int window) { return max(position - window + 1, 0); }

// What a head's sink adds to a softmax denominator whose largest base-2 exponent is `peak`.
DEVICE float sink_weight(const Attend& p, int head, float peak) {
  return p.sinks ? exp2f(__ldg(p.sinks + head) * kLog2E - peak) : 0;
}

// Hides the keys that are later than a row's position, or further back than the window.
template <int kCount>
DEVICE void mask_scores(float (&scores)[kCount], int first_key, int2 positions, int window) {
  const int own_key = first_key + lane_id() % 4 * 2;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const unsigned age = (i % 4 < 2 ? positions.x : positions.y) - own_key - (i / 4 * 8 + i % 2);
    if (age >= unsigned(window)) scores[i] = -INFINITY;
  }
}

// The running maximum and denominator of a thread's two rows.
class OnlineSoftmax {
 public:
  DEVICE explicit OnlineSoftmax(float scale) : scale_(scale * kLog2E) {}

  // Turns scores into weights under the new maximum. `rescale` must follow before they are used.
  template <int kCount>
  DEVICE void exponentiate(float (&scores)[kCount]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const auto score = [&](int i) -> float& { return scores[i / 2 * 4 + 2 * row + i % 2]; };
      float best = fmaxf(score(0), score(1)), other = fmaxf(score(2), score(3));
#pragma unroll
      for (int i = 4; i < kCount / 2; i += 2) {
        best = fmaxf(best, score(i)), other = fmaxf(other, score(i + 1));
      }
      best = fmaxf(best, other);
      best = fmaxf(best, __shfl_xor_sync(kWholeWarp, best, 1));
      best = fmaxf(best, __shfl_xor_sync(kWholeWarp, best, 2));
      const float peak = fmaxf(peak_[row], best * scale_);
      decay_[row] = exp2_approx(peak_[row] - peak);
      peak_[row] = peak;
      float total = total_[row] * decay_[row];
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) {
        total += score(i) = exp2_approx(fmaf(score(i), scale_, -peak));
      }
      total_[row] = total;
    }
  }

  // Brings the sums of earlier keys under the new maximum, which after a few tiles seldom moves.
  template <int kCount>
  DEVICE void rescale(float (&sums)[kCount]) const {
    if (__all_sync(kWholeWarp, decay_[0] == 1 && decay_[1] == 1)) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] *= decay_[i % 4 / 2];
  }

  // The largest scaled score, as an exponent of 2.
  DEVICE float peak(int row) const { return peak_[row]; }

  // The sum of the weights. Whole warps call this together.
  DEVICE float total(int row) const {
    const float pair = total_[row] + __shfl_xor_sync(kWholeWarp, total_[row], 1);
    return pair + __shfl_xor_sync(kWholeWarp, pair, 2);
  }

 private:
  float scale_, peak_[2] = {kNoScore, kNoScore}, total_[2] = {}, decay_[2];
};

// The weights as the A operands of the product with the values, one for each 16 keys.
template <class T, int kCount>
DEVICE void to_fragments(const float (&weights)[kCount], uint32_t (&fragments)[kCount / 8][4]) {
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) {
    fragments[i / 4][i % 4] = encode_pair<T>(weights[2 * i], weights[2 * i + 1]);
  }
}

// Stores this thread's share of one of its two rows, times `factor`, up to column `cols`.
template <class T, int kCount>
DEVICE void store_row(T* to, const float (&sums)[kCount], int row, float factor, int cols) {
#pragma unroll
  for (int j = 0; j < kCount / 4; ++j) {
    const float pair[2] = {sums[4 * j + 2 * row] * factor, sums[4 * j + 2 * row + 1] * factor};
    if (8 * j < cols) store_vector<2>(to + 8 * j + lane_id() % 4 * 2, pair);
  }
}
