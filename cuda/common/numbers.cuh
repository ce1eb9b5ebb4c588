// Conversions between number types. The 8-bit and 4-bit ones match `src/format/element.rs`.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "abi/common.h"
#include "common/ptx.cuh"

using bf16 = __nv_bfloat16;

constexpr uint8_t kE4M3Nan = 0x7f, kE8M0Nan = 0xff;

template <class To, class From>
DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

DEVICE float not_a_number() { return __uint_as_float(0x7fffffff); }

// Orders as the magnitude does, with NaN on top, so that an integer maximum never loses a NaN.
DEVICE uint32_t magnitude_bits(float value) { return __float_as_uint(value) & 0x7fffffff; }

DEVICE uint32_t encode_e4m3(float low, float high = 0) {
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

DEVICE float decode_e4m3(uint8_t code) {
  return __half2float(__nv_cvt_fp8_to_halfraw(code, __NV_E4M3));
}

DEVICE uint32_t encode_e2m1(float value) {
  const float a = fabsf(value);
  // `>` or `>=` sends each tie to the even code.
  const uint32_t code = (a > 0.25f) + (a >= 0.75f) + (a > 1.25f) + (a >= 1.75f) + (a > 2.5f) +
                        (a >= 3.5f) + (a > 5.f);
  return isnan(value) ? 0 : code | (__float_as_uint(value) >> 28 & 8);
}

DEVICE float decode_e2m1(uint32_t code) {
  return __uint_as_float((code & 8) << 28 | (code & 7) << 22) * 0x1p126f;
}

DEVICE float decode_e8m0(uint8_t code) {
  return code == kE8M0Nan ? not_a_number() : __uint_as_float(max(code << 23, 1 << 22));
}

DEVICE uint32_t encode_bf16(float low, float high) {
  return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
}

DEVICE float2 decode_bf16(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

// Rounds a pair to BF16 and leaves the remainders. Two rounds exhaust F16, and three F32.
DEVICE uint32_t take_bf16_term(float& low, float& high) {
  const uint32_t term = encode_bf16(low, high);
  low -= __uint_as_float(term << 16);
  high -= __uint_as_float(term & 0xffff0000);
  return term;
}

// Calls `body` with a value of the C++ type that `type` names, so that its loops hold no switch.
template <class Body>
DEVICE void with_float_type(Type type, Body body) {
  if (type == Type::Bf16) {
    body(bf16{});
  } else if (type == Type::F16) {
    body(half{});
  } else {
    body(float{});
  }
}

template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Vector {
  T values[kCount];

  static DEVICE bool fits(const void* address) {
    return reinterpret_cast<uintptr_t>(address) % alignof(Vector) == 0;
  }
};

// `from` is aligned to the vector.
template <int kCount, class T>
DEVICE void load_vector(float* values, const T* from) {
  const Vector<T, kCount> vector = *reinterpret_cast<const Vector<T, kCount>*>(from);
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = float(vector.values[i]);
}

// `to` is aligned to the vector.
template <int kCount, class T>
DEVICE void store_vector(T* to, const float* values) {
  Vector<T, kCount> vector;
#pragma unroll
  for (int i = 0; i < kCount; ++i) vector.values[i] = T(values[i]);
  *reinterpret_cast<Vector<T, kCount>*>(to) = vector;
}

// Stores the first `valid` values, at any alignment.
template <int kCount, class T>
DEVICE void store_floats(T* to, const float (&values)[kCount], int valid) {
  if (valid >= kCount && Vector<T, kCount>::fits(to)) return store_vector<kCount>(to, values);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (i < valid) to[i] = T(values[i]);
  }
}

// Loads the first `valid` values, at any alignment, and zeros the rest.
template <int kCount, class T>
DEVICE void load_floats(float (&values)[kCount], const T* from, int valid) {
  if (valid >= kCount && Vector<T, kCount>::fits(from)) return load_vector<kCount>(values, from);
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = i < valid ? float(from[i]) : 0.f;
}

DEVICE float load_float(const void* data, Type type, int64_t index) {
  float value;
  with_float_type(type, [&](auto tag) { value = static_cast<const decltype(tag)*>(data)[index]; });
  return value;
}
