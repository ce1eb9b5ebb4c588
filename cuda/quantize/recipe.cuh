// How a block's largest magnitude becomes its scale: the twin of `src/format/recipe.rs`.
#pragma once

#include <cfloat>

#include "common/numbers.cuh"

constexpr float kE4M3Max = 448, kE2M1Max = 6;

struct BlockScale {
  float divisor;  // What the block's values are divided by.
  float stored;   // The scale without NVFP4's global one.
  uint8_t code;   // `stored` in the formats with 8-bit scales.
};

struct GlobalScale {
  float multiplier, reciprocal;

  static DEVICE GlobalScale from_multiplier(float multiplier) {
    return {multiplier, 1 / multiplier};
  }
};

DEVICE GlobalScale global_scale(const Recipe& recipe, float amax) {
  constexpr float kRange = kE4M3Max * kE2M1Max, kSmallest = 1e-30f;
  if (!isfinite(amax)) return GlobalScale::from_multiplier(not_a_number());
  if (amax == 0) return {1, 1};
  amax = fmaxf(fminf(amax, recipe.amax_bound), kSmallest);
  if (recipe.rounding == Rounding::CompressedTensors) return {1 / (kRange / amax), kRange / amax};
  return GlobalScale::from_multiplier(amax / kRange);
}

DEVICE uint8_t exponent_code(const Recipe& recipe, float amax) {
  constexpr uint32_t kMantissa = (1 << 23) - 1, kThreeQuarters = 3 << 21;
  const uint32_t bits = __float_as_uint(amax);
  const uint32_t top = __float_as_uint(recipe.element == Type::E4M3 ? kE4M3Max : kE2M1Max);
  const bool one_higher =
      recipe.rounding == Rounding::CompressedTensors
          ? (bits & kMantissa) >= kThreeQuarters
          : recipe.rounding != Rounding::Floor && (bits & kMantissa) > (top & kMantissa);
  return max(int(bits >> 23) + one_higher - (int(top >> 23) - 127), 0);
}

DEVICE BlockScale nvfp4_scale(const Recipe& recipe, float amax, GlobalScale global) {
  if (recipe.rounding == Rounding::CompressedTensors) {
    uint8_t code = encode_e4m3(global.reciprocal * (amax / kE2M1Max));
    if (code == 0) code = encode_e4m3(0.125f);
    return {decode_e4m3(code) / global.reciprocal, decode_e4m3(code), code};
  }
  const float scale = amax == 0 ? 1 : amax / (kE2M1Max * global.multiplier);
  const uint8_t code = encode_e4m3(fmaxf(scale, 0x1p-9f));
  return {decode_e4m3(code) * global.multiplier, decode_e4m3(code), code};
}

DEVICE BlockScale block_scale(const Recipe& recipe, float amax, GlobalScale global = {1, 1}) {
  const bool is_nvfp4 = recipe.scale_type == Type::E4M3;
  if (!isfinite(amax)) return {not_a_number(), not_a_number(), is_nvfp4 ? kE4M3Nan : kE8M0Nan};
  amax = fminf(amax, recipe.amax_bound);
  if (is_nvfp4) return nvfp4_scale(recipe, amax, global);
  if (recipe.scale_type == Type::E8M0 || recipe.rounding == Rounding::RoundUp ||
      recipe.rounding == Rounding::Floor) {
    const uint8_t code = exponent_code(recipe, amax);
    return {decode_e8m0(code), decode_e8m0(code), code};
  }
  const float exact = amax / kE4M3Max, scale = exact == 0 ? FLT_EPSILON : exact;
  return {scale, scale, 0};
}

// What is encoded for `value`. Adding `value * 0` turns an infinity into NaN, which must not
// saturate.
DEVICE float quotient(float value, float divisor) { return fmaf(value, 0, value / divisor); }

// `quotient` of each value. One correction makes the product by the reciprocal the correctly
// rounded quotient (Markstein), unless something under- or overflows on the way.
template <int kCount>
DEVICE void divide_all(float (&values)[kCount], float divisor) {
  float largest = 0;
#pragma unroll
  for (float value : values) largest = fmaxf(largest, fabsf(value));
  if (divisor > 0x1p-60f && divisor < 0x1p60f && largest < 0x1p60f) {
    const float reciprocal = 1 / divisor;
#pragma unroll
    for (float& value : values) {
      const float estimate = value * reciprocal;
      // In this form a zero keeps its sign.
      value = fmaf(fmaf(estimate, divisor, -value), -reciprocal, estimate);
    }
  } else {
#pragma unroll
    for (float& value : values) value = quotient(value, divisor);
  }
}
