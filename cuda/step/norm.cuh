// RMS norm, with the sum of the residual stream before it. A block takes a row.
#pragma once

#include <algorithm>

#include "abi/step.h"
#include "common/half_mma.cuh"
#include "common/launch.cuh"
#include "common/rms.cuh"

constexpr int kMostNormThreads = 1024, kNormCols = 8;
using NormValues = float[kNormCols];

DEVICE float block_sum(float value) {
  __shared__ float of_warp[kMostNormThreads / 32];
  value = warp_sum(value);
  if (lane_id() == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_sum(lane_id() < blockDim.x / 32 ? of_warp[lane_id()] : 0);
}

// The whole kernel. It leaves the results of this thread's last columns in `values`.
template <class T>
DEVICE void norm_row(const Norm& p, NormValues& values) {
  pdl_launch_dependents();
  const int64_t row = blockIdx.x, first = row * p.cols;
  const int own_col = threadIdx.x * kNormCols, stride = blockDim.x * kNormCols;
  const auto load = [&](int col, NormValues& values) {
    load_floats(values, static_cast<const T*>(p.x) + row * p.row_stride + col, p.cols - col);
    if (!p.residual) return;
    NormValues residual;
    load_floats(residual, static_cast<const T*>(p.residual) + first + col, p.cols - col);
#pragma unroll
    for (int i = 0; i < kNormCols; ++i) values[i] = fmaf(values[i], p.x_scale, residual[i]);
  };
  NormValues weights;
  load_floats(weights, p.weight + own_col, p.cols - own_col);
  // Columns are visited from the last, so that the first ones stay in registers for the second
  // pass. Unlike a division, this loop stays in front of the wait.
  int last_col = own_col;
#pragma unroll 1
  for (int end = stride; end < p.cols; end += stride) last_col += stride;
  const float inverse_cols = __frcp_rn(p.cols);
  pdl_wait();

  const float factor = rms_factor(inverse_cols, p.eps, [&](float scale) {
    if (scale != 1) __syncthreads();  // Other warps may still be reading the parts of the first sum.
    float squares = 0;
#pragma unroll 1
    for (int col = last_col; col >= 0; col -= stride) {
      load(col, values);
      if (p.residual) store_floats(static_cast<T*>(p.sum) + first + col, values, p.cols - col);
#pragma unroll
      for (float value : values) squares = fmaf(value * scale, value * scale, squares);
    }
    return block_sum(squares);
  });
#pragma unroll 1
  for (int col = own_col; col < p.cols; col += stride) {
    if (col != own_col) load(col, values), load_floats(weights, p.weight + col, p.cols - col);
#pragma unroll
    for (int i = 0; i < kNormCols; ++i) values[i] = values[i] * factor * weights[i];
    store_floats(static_cast<T*>(p.out) + first + col, values, p.cols - col);
  }
}

inline LaunchShape norm_shape(const Norm& p) {
  const unsigned threads = std::min(32 * ceil_div(p.cols, 32 * kNormCols), kMostNormThreads);
  return {unsigned(p.rows), threads};
}
