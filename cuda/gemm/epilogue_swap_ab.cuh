// The epilogue of the BF16 GEMMs. They swap A and B, so weights lie on the rows of the tensor-core
// tile: a thread holds two neighbouring weight rows for every fourth pair of tokens.
#pragma once

#include "gemm/scheduler.cuh"

// The `row_factor` of each token of a tile. A warp reads them side by side, since a thread that
// read its own would wait for them one after the other.
template <int kTokens>
class TokenFactors {
 public:
  DEVICE TokenFactors() {}

  DEVICE TokenFactors(const Gemm& p, const WorkTile& work) {
    if (!has_row_factors(p) || work.rows == 0) return;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      factors_[i] = row_factor(p, work.first_row + min(32 * i + lane_id(), work.rows - 1));
    }
  }

  // That of token `first + offset`. All of the warp calls it, with the same multiple of 8 first.
  DEVICE float of(int first, int offset) const {
    return __shfl_sync(kWholeWarp, factors_[first / 32], first + offset);
  }

 private:
  static constexpr int kEach = ceil_div(kTokens, 32);
  float factors_[kEach];
};

class SwapAbEpilogue {
 public:
  DEVICE SwapAbEpilogue() {}

  // Made before the main loop, which then hides the reads of the scales and the bias.
  DEVICE SwapAbEpilogue(const Gemm& p, const WorkTile& work, int even_row) : row_(even_row) {
    if (row_ >= p.weights.rows) return;
    scales_ = __ldg(reinterpret_cast<const float2*>(row_scales_of(p, work, row_)));
    if (p.out.bias) prefetch_l1(biases_of(p, work, row_));
  }

  // All of a warp calls it.
  template <class Format, int kSums>
  DEVICE void finish(const Gemm& p, const WorkTile& work, const TokenFactors<2 * kSums>& factors,
                     float (&sums)[kSums]) const {
    scale(p, work, factors, Format::kSumScale, sums);
    if (row_ >= p.weights.rows) return;
    if (p.out.activation.function != Function::None) {
      activate_pairs(p.out.activation, [&](auto body) {
        for_each_pair(work, sums, [&](int, float& even, float& odd) { body(even, odd); });
      });
    }
    const bool gated = p.out.activation.gated;
    with_float_type(p.out.dtype, [&](auto tag) {
      const int cols = p.weights.rows >> gated;
      auto* out = static_cast<decltype(tag)*>(p.out.data) + int64_t{work.first_row} * cols +
                  (row_ >> gated);
      if (!gated && cols % 2 == 0) {
        for_each_token(work, sums, [&](int token, float& even, float& odd) {
          const float pair[2] = {even, odd};
          store_vector<2>(out + token * uint32_t(cols), pair);
        });
        return;
      }
      const bool has_odd = !gated && row_ + 1 < cols;
      for_each_token(work, sums, [&](int token, float& even, float& odd) {
        out[token * uint32_t(cols)] = even;
        if (has_odd) out[token * uint32_t(cols) + 1] = odd;
      });
    });
  }

 private:
  // Calls `body(token, even, odd)`, also for a few tokens past the last.
  template <int kSums, class Body>
  static DEVICE void for_each_pair(const WorkTile& work, float (&sums)[kSums], Body body) {
#pragma unroll
    for (int i = 0; i < kSums / 2; ++i) {
      const int token = i / 2 * 8 + lane_id() % 4 * 2 + i % 2, even = i / 2 * 4 + i % 2;
      if (i % 8 == 0 && i * 4 >= work.rows) break;
      body(token, sums[even], sums[even + 2]);
    }
  }

  template <int kSums, class Body>
  static DEVICE void for_each_token(const WorkTile& work, float (&sums)[kSums], Body body) {
    for_each_pair(work, sums, [&](int token, float& even, float& odd) {
      if (token < work.rows) body(token, even, odd);
    });
  }

  template <int kSums>
  DEVICE void scale(const Gemm& p, const WorkTile& work, const TokenFactors<2 * kSums>& factors,
                    float alpha, float (&sums)[kSums]) const {
    if (p.out.alpha) alpha *= p.out.alpha[work.group];
    const float scales[2] = {scales_.x * alpha, scales_.y * alpha};
    float2 bias{};
    if (p.out.bias && row_ < p.weights.rows) {
      bias = *reinterpret_cast<const float2*>(biases_of(p, work, row_));
    }
    if (has_row_factors(p)) {
#pragma unroll
      for (int i = 0; i < kSums / 2; ++i) {
        const float factor = factors.of(i / 2 * 8, lane_id() % 4 * 2 + i % 2);
        const int even = i / 2 * 4 + i % 2;
        sums[even] = fmaf(sums[even] * scales[0], factor, bias.x);
        sums[even + 2] = fmaf(sums[even + 2] * scales[1], factor, bias.y);
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      sums[i] = fmaf(sums[i], scales[i / 2 % 2], i % 4 < 2 ? bias.x : bias.y);
    }
  }

  int row_;
  float2 scales_{};
};

// sums += partial * the K tile's scale of each weight row.
template <int kSums>
DEVICE void promote(float* sums, const float (&partial)[kSums], float2 scales) {
#pragma unroll
  for (int i = 0; i < kSums; ++i)
    sums[i] = fmaf(partial[i], i % 4 < 2 ? scales.x : scales.y, sums[i]);
}
