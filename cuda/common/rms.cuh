// The factor of an RMS norm, for values of any size. `src/cpu/norm.rs` has the same rule.
#pragma once

#include "common/ptx.cuh"

// `squares` is the sum over `width` values. If it has overflowed or lost bits, this asks for
// `squares_of(scale)`, the same sum for the values times a power of two. The factor may be near the
// smallest F32, so multiply a value by it before the weight.
template <class SquaresOf>
DEVICE float rms_factor(float squares, int width, float eps, SquaresOf squares_of) {
  const float mean = squares / width + eps;
  if (__builtin_expect(isinf(mean) || mean < 0x1p-100f, false)) {
    const float scale = isinf(mean) ? 0x1p-80f : 0x1p88f;
    return rsqrtf(squares_of(scale) / width + eps * scale * scale) * scale;
  }
  // The test above stands in for the one that `rsqrtf` makes for subnormal numbers.
  float factor;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(factor) : "f"(mean));
  return factor;
}
