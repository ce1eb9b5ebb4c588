// Operands that go straight from global memory to the tensor cores. Tokens are the 16 rows of a
// product, and lane l reads eight neighbouring columns, from 8 * (l % 4) on, of row l / 4 of each.
#pragma once

#include "abi/adapter.h"
#include "common/half_mma.cuh"

// Eight values of a matrix of 16-bit numbers. Rows past the end repeat the last.
DEVICE const uint4* eight_at(const void* matrix, int row, int rows, int col, int cols) {
  return reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(matrix) +
                                        int64_t{min(row, rows - 1)} * cols + col);
}

// Sums over 32 columns, whose order does not matter. `upper` and `lower` are 8 tokens apart.
template <class T>
DEVICE void multiply_32(float* sums, const uint4& upper, const uint4& lower, const uint4& b) {
  mma_16x8<T>(sums, {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
  mma_16x8<T>(sums, {upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
}
