// The inverse X of I + L, for a strictly lower triangular L of 64 x 64, in blocks of 16 x 16.
//
// Each of four warps inverts a block of the diagonal by substitution, and so gets D[j]. From
// X (I + L) = I, its own row i of blocks then follows on the tensor cores, from right to left:
//
//   X[i][j] = (I[i][j] - sum over k > j of X[i][k] L[k][j]) D[j]
#pragma once

#include "recurrent/chunk.cuh"

class TriangularInverse {
 public:
  // A warp has its 16 rows of L and of X as the sums of a product. The block synchronizes between
  // two calls.
  DEVICE void solve(const float (&lower)[kChunkTokens / 2], float (&rows)[kChunkTokens / 2]) {
    const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
#pragma unroll
    for (int i = 0; i < kChunkTokens / 2; ++i) {
      transposed_[sum_col(i)][16 * warp + sum_row(i)] = -lower[i];
    }
    __syncwarp();
    invert_diagonal(16 * warp);
    __syncthreads();
#pragma unroll
    for (float& value : rows) value = 0;
#pragma unroll
    for (int j = kChunkTokens / 16 - 1; j >= 0; --j) {
      if (j > warp) continue;
#pragma unroll
      for (int i = 0; i < 8; ++i) rows[8 * j + i] += j == warp && sum_row(i) == sum_col(i);
      float x[8] = {};
      multiply(x, rows + 8 * j, j, j);
#pragma unroll
      for (int i = 0; i < 8; ++i) rows[8 * j + i] = x[i];
#pragma unroll
      for (int left = j - 1; left >= 0; --left) multiply(rows + 8 * left, x, j, left);
    }
  }

 private:
  // Replaces the block by D, with a column a lane.
  DEVICE void invert_diagonal(int first) {
    const int col = lane_id() % 16;
    float x[16];
#pragma unroll
    for (int i = 0; i < 16; ++i) x[i] = i == col;
#pragma unroll
    for (int j = 0; j < 15; ++j) {
#pragma unroll
      for (int run = (j + 1) / 4 * 4; run < 16; run += 4) {
        float lower[4];
        load_vector<4>(lower, transposed_[first + j] + first + run);
#pragma unroll
        for (int i = run; i < run + 4; ++i) {
          if (i > j) x[i] = fmaf(lower[i - run], x[j], x[i]);
        }
      }
    }
    __syncwarp();
    if (lane_id() < 16) store_vector<16>(transposed_[first + col] + first, x);
  }

  // sums += x * block (i, j). The instruction's columns t and t + 4 stand for 2 t and 2 t + 1, which
  // a lane has of `x`. Keys that are alike make the terms cancel, so each number is two TF32 ones.
  DEVICE void multiply(float* sums, const float* x, int i, int j) const {
    const auto rest = [](float value) {
      return value - __uint_as_float(__float_as_uint(value) & 0xffffe000);
    };
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      const float a[4] = {x[4 * step], x[4 * step + 2], x[4 * step + 1], x[4 * step + 3]};
      const float a_rest[4] = {rest(a[0]), rest(a[1]), rest(a[2]), rest(a[3])};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float b[2];
        load_vector<2>(b, transposed_[16 * j + 8 * half + lane_id() / 4] + 16 * i + sum_col(4 * step));
        mma_tf32(sums + 4 * half, a_rest, b[0], b[1]);
        mma_tf32(sums + 4 * half, a, rest(b[0]), rest(b[1]));
        mma_tf32(sums + 4 * half, a, b[0], b[1]);
      }
    }
  }

  // Of -L, and of D on the diagonal. The padding spreads a warp's stores over all banks.
  alignas(16) float transposed_[kChunkTokens][kChunkTokens + 4];
};
