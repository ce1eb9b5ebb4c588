// The RMS norm before a product, which every block computes for itself. It gives the bits of
// `step/norm.cuh`: a warp here takes the 256 columns of several of that kernel's warps in turn.
#pragma once

#include "common/rms.cuh"
#include "matvec/block.cuh"

class NormPrologue {
 public:
  // Reads only the weights.
  DEVICE explicit NormPrologue(const Norm& p) : p_(p) {
    inverse_cols_ = __frcp_rn(p.cols);
    for_each_run([&](int run, int col) {
      if (col < p.cols) load_vector<kEach>(weights_[run], p.weight + col);
    });
  }

  // Writes the normed row to `to`, with zeros up to `padded_cols`. One block also writes the
  // norm's own results.
  DEVICE void run(uint8_t* to, int padded_cols) const {
    const bool writes = blockIdx.x == gridDim.x - 1;
    uint4 xs[kRuns] = {}, residuals[kRuns] = {};
    for_each_run([&](int run, int col) {
      if (col >= p_.cols) return;
      xs[run] = __ldcg(eight_at(p_.x, col));
      if (p_.residual) residuals[run] = __ldcg(eight_at(p_.residual, col));
    });
    float values[kRuns][kEach];
    for_each_run([&](int run, int col) {
      const auto x = bit_cast<Eight>(xs[run]), residual = bit_cast<Eight>(residuals[run]);
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        values[run][i] = p_.residual ? fmaf(x.values[i], p_.x_scale, residual.values[i])
                                     : float(x.values[i]);
      }
    });
    const float factor = rms_factor(inverse_cols_, p_.eps, [&](float scale) {
      if (scale != 1) __syncthreads();  // Other warps may be reading the sum before.
      return squares_of(values, scale);
    });
    for_each_run([&](int run, int col) {
      float normed[kEach] = {};
      if (col < p_.cols) {
#pragma unroll
        for (int i = 0; i < kEach; ++i) normed[i] = values[run][i] * factor * weights_[run][i];
      }
      if (col < padded_cols) store_vector<kEach>(reinterpret_cast<bf16*>(to) + col, normed);
      if (!writes || col >= p_.cols) return;
      store_vector<kEach>(static_cast<bf16*>(p_.out) + col, normed);
      if (p_.residual) store_vector<kEach>(static_cast<bf16*>(p_.sum) + col, values[run]);
    });
  }

 private:
  static constexpr int kEach = 8, kRunCols = kMatvecThreads * kEach;
  static constexpr int kRuns = kFusedNormCols / kRunCols;
  using Eight = Vector<bf16, kEach>;

  static DEVICE const uint4* eight_at(const void* values, int64_t index) {
    return reinterpret_cast<const uint4*>(static_cast<const bf16*>(values) + index);
  }

  // Calls `body(run, col)`, in whole warps, so also for some columns past the last.
  template <class Body>
  DEVICE void for_each_run(Body body) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int col = run * kRunCols + threadIdx.x * kEach;
      if (col - lane_id() * kEach < p_.cols) body(run, col);
    }
  }

  DEVICE float squares_of(const float (&values)[kRuns][kEach], float scale) const {
    float* of_warp = MatvecShared::get().of_warp;
    for_each_run([&](int run, int col) {
      float squares = 0;
#pragma unroll
      for (float value : values[run]) squares = fmaf(value * scale, value * scale, squares);
      squares = warp_sum(squares);
      if (lane_id() == 0) of_warp[col / (32 * kEach)] = squares;
    });
    __syncthreads();
    return warp_sum(lane_id() * 32 * kEach < p_.cols ? of_warp[lane_id()] : 0);
  }

  const Norm& p_;
  float inverse_cols_, weights_[kRuns][kEach];
};
