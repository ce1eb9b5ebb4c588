// The factor of an RMS norm, for values of any size. `src/cpu/norm.rs` has the same rule.
#pragma once

#include "common/ptx.cuh"

// `squares_of(scale)` is the sum of squares of the values times `scale`. If that has overflowed or
// lost bits, it is taken again under a power of two. One loop serves both tries, since a branch
// over a second copy would cost every call a miss in the instruction cache.
//
// The factor may be near the smallest F32, so multiply a value by it before the weight.
template <class SquaresOf>
DEVICE float rms_factor(float inverse_width, float eps, SquaresOf squares_of) {
  float scale = 1, mean;
#pragma unroll 1
  while (true) {
    mean = fmaf(squares_of(scale), inverse_width, eps * scale * scale);
    if (scale != 1 || !(isinf(mean) || mean < 0x1p-100f)) break;
    scale = isinf(mean) ? 0x1p-80f : 0x1p88f;
  }
  return rsqrtf(mean) * scale;
}
