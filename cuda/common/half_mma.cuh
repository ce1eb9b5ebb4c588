// `mma.sync` for kernels whose operands may be BF16 or F16.
#pragma once

#include <type_traits>

#include "common/numbers.cuh"

// Calls `body` on the host with a value of the 16-bit type that `dtype` names.
template <class Body>
cudaError_t with_half_type(Type dtype, Body body) {
  if (dtype == Type::Bf16) return body(bf16{});
  return dtype == Type::F16 ? body(half{}) : cudaErrorInvalidValue;
}

// The same for F32 too.
template <class Body>
cudaError_t with_any_float_type(Type dtype, Body body) {
  return dtype == Type::F32 ? body(float{}) : with_half_type(dtype, body);
}

// Two floats as one word of a 16-bit type.
template <class T>
DEVICE uint32_t encode_pair(float low, float high) {
  if constexpr (std::is_same_v<T, bf16>) {
    return encode_bf16(low, high);
  } else {
    return bit_cast<uint32_t>(__floats2half2_rn(low, high));
  }
}

// `ldmatrix_x4` with each matrix transposed.
DEVICE void ldmatrix_x4_trans(uint32_t (&words)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row))
               : "memory");
}

// A matrix of 16-bit numbers, of which lane l has row l / 4 and the columns from 2 (l % 4) on.
DEVICE uint32_t transpose_8x8(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// sums[16 x 8] += a[16 x 16] * b[8 x 16]^T
template <class T>
DEVICE void mma_16x8(float* sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (std::is_same_v<T, bf16>) {
    mma_bf16(sums, a, b0, b1);
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}
