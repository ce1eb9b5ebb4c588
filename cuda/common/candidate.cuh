// An argmax as a maximum of integers.
#pragma once

#include "common/ptx.cuh"

// Orders as the values do.
DEVICE uint32_t ordered_bits(float value) {
  const uint32_t bits = __float_as_uint(value + 0.f);  // Adding zero merges -0 and +0.
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

DEVICE float from_ordered_bits(uint32_t bits) {
  return __uint_as_float(bits >> 31 ? bits & 0x7fffffff : ~bits);
}

// A value above its index, so that the largest candidate is the first of the largest values. A NaN
// beats them all, and 0 loses to all. The index of both reads as `UINT32_MAX`.
DEVICE uint64_t candidate(float value, uint32_t index) {
  if (isnan(value)) return uint64_t{UINT32_MAX} << 32;
  return uint64_t{ordered_bits(value)} << 32 | ~index;
}

DEVICE float candidate_value(uint64_t candidate) { return from_ordered_bits(candidate >> 32); }

DEVICE uint32_t candidate_index(uint64_t candidate) { return ~uint32_t(candidate); }

DEVICE uint64_t warp_max(uint64_t own) {
  const uint32_t high = __reduce_max_sync(kWholeWarp, uint32_t(own >> 32));
  return uint64_t{high} << 32 |
         __reduce_max_sync(kWholeWarp, own >> 32 == high ? uint32_t(own) : 0);
}
