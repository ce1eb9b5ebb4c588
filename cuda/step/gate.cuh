// The gated norm of one group of channels, for its own kernel and for the end of a scan.
#pragma once

#include "abi/gate.h"
#include "common/numbers.cuh"
#include "common/rms.cuh"

// Good to a few units in the last place.
DEVICE float sigmoid(float x) { return rcp_approx(1 + exp2_approx(x * -1.44269504089f)); }

template <class T>
DEVICE const T* row_of(const Strided& rows, int64_t row) {
  return static_cast<const T*>(rows.data) + row * rows.stride;
}

// Whether runs of `count` elements of type `T` are aligned in each row.
template <class T>
bool is_aligned(const Strided& rows, int count) {
  return (uintptr_t(rows.data) / sizeof(T) | rows.stride) % count == 0;
}

// Run by one warp. `x` has the group's channels, in aligned runs of `kEach`.
template <class T, int kEach, class Input>
DEVICE void normalize_and_gate(const GatedNorm& p, int64_t row, int group, const Input* x) {
  constexpr int kStride = 32 * kEach;
  const int first_col = group * p.width, own_col = lane_id() * kEach;
  const T* gate = row_of<T>(p.gate, row) + first_col;
  // A lane's first run stays in registers, so a narrow group waits for memory only once.
  float values[kEach], gates[kEach];
  const auto load = [&](int col) {
    load_vector<kEach>(values, x + col), load_vector<kEach>(gates, gate + col);
#pragma unroll
    for (float& value : gates) value *= sigmoid(value);
  };
  const int last_col = own_col + (p.width - 1) / kStride * kStride;
  const float factor = rms_factor(__frcp_rn(p.width), p.eps, [&](float scale) {
    float squares = 0;
    for (int col = last_col - (last_col < p.width ? 0 : kStride); col >= 0; col -= kStride) {
      load(col);
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        const float value = values[i] * scale * (p.gates_first ? gates[i] : 1);
        squares = fmaf(value, value, squares);
      }
    }
    return warp_sum(squares);
  });
  T* out = static_cast<T*>(p.out) + row * p.groups * p.width + first_col;
  for (int col = own_col; col < p.width; col += kStride) {
    float weights[kEach];
    load_vector<kEach>(weights, p.weight + (p.gates_first ? first_col : 0) + col);
    if (col != own_col) load(col);
#pragma unroll
    for (int i = 0; i < kEach; ++i) values[i] = values[i] * factor * gates[i] * weights[i];
    store_vector<kEach>(out + col, values);
  }
}
