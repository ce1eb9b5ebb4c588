// Attention's two `wgmma` instructions, in BF16 and F16.
#pragma once

#include "common/half_mma.cuh"
#include "common/wgmma.cuh"

// The descriptor of what lies `bytes` further on. No carry leaves the low word.
DEVICE uint64_t advanced(uint64_t descriptor, int bytes) {
  return (descriptor >> 32 << 32) | (uint32_t(descriptor) + bytes / 16);
}

// clang-format off
#define WGMMA_SCORES(TYPES, N, SUMS, OPERANDS, ADD) \
  WGMMA("m64n" #N "k16.f32." TYPES, SUMS, OPERANDS, ADD, "1, 1, 0, 0", "l"(q), "l"(keys))
#define WGMMA_SCORES_OF(TYPES)                                              \
  if constexpr (kN == 32) WGMMA_SCORES(TYPES, 32, 16, "%16, %17", "%18");   \
  if constexpr (kN == 64) WGMMA_SCORES(TYPES, 64, 32, "%32, %33", "%34");   \
  if constexpr (kN == 128) WGMMA_SCORES(TYPES, 128, 64, "%64, %65", "%66");
#define WGMMA_VALUES(TYPES, N, SUMS, OPERANDS, ADD)                  \
  WGMMA("m64n" #N "k16.f32." TYPES, SUMS, OPERANDS, ADD, "1, 1, 1", \
        "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "l"(values))
#define WGMMA_VALUES_64(TYPES) WGMMA_VALUES(TYPES, 64, 32, "{%32, %33, %34, %35}, %36", "%37")
#define WGMMA_VALUES_128(TYPES) WGMMA_VALUES(TYPES, 128, 64, "{%64, %65, %66, %67}, %68", "%69")

// sums[64 x kN] (+)= q[64 x 16] * keys[kN x 16]^T
template <class T, int kN>
DEVICE void wgmma_scores(float* sums, uint64_t q, uint64_t keys, bool add) {
  static_assert(kN == 32 || kN == 64 || kN == 128);
  if constexpr (std::is_same_v<T, bf16>) { WGMMA_SCORES_OF("bf16.bf16") }
  if constexpr (std::is_same_v<T, half>) { WGMMA_SCORES_OF("f16.f16") }
}

// sums[64 x kN] += weights[64 x 16] * values[16 x kN]. The instruction transposes the values, whose
// panels of 64 channels lie `kPanelBytes` apart: the descriptor's "leading byte offset".
template <class T, int kN, int kPanelBytes>
DEVICE void wgmma_values(float* sums, const uint32_t (&weights)[4], uint64_t values) {
  static_assert(kN == 64 || kN == 128);
  constexpr bool add = true, kBf16 = std::is_same_v<T, bf16>;
  values |= kPanelBytes / 16 << 16;
  if constexpr (kN == 64 && kBf16) WGMMA_VALUES_64("bf16.bf16");
  if constexpr (kN == 64 && !kBf16) WGMMA_VALUES_64("f16.f16");
  if constexpr (kN == 128 && kBf16) WGMMA_VALUES_128("bf16.bf16");
  if constexpr (kN == 128 && !kBf16) WGMMA_VALUES_128("f16.f16");
}
// clang-format on
