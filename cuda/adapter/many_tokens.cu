// The two products of a low-rank update on tensor cores. Memory bounds both, so operands go straight
// from global memory into registers. In a product, tokens are the 16 rows, and lane l reads eight
// neighbouring columns, from 8 * (l % 4) on, of row l / 4 of each operand.
#include "abi/adapter.h"
#include "common/half_mma.cuh"
#include "common/launch.cuh"

namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps;
constexpr int kShrinkTokens = 32, kShrinkSteps = 4, kExpandTokens = 64;
static_assert(kRankChunk == 32 && kUpdateWidth == 32 * kWarps);

// Eight values of a matrix of 16-bit numbers. Rows past the end repeat the last.
DEVICE const uint4* eight_at(const void* matrix, int row, int rows, int col, int cols) {
  return reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(matrix) +
                                        int64_t{min(row, rows - 1)} * cols + col);
}

// Sums over 32 columns, whose order does not matter. `upper` and `lower` are 8 tokens apart.
template <class T>
DEVICE void multiply(float (&sums)[4], const uint4& upper, const uint4& lower, const uint4& b) {
  mma_16x8<T>(sums, {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
  mma_16x8<T>(sums, {upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
}

// Which of 32 rows of a factor this lane reads for product `j` of four. In this order, the lane's
// sums for a token are those of eight neighbouring rows, from 8 * (l % 4) on, two from each product.
DEVICE int factor_row(int j) { return lane_id() / 8 * 8 + 2 * j + lane_id() / 4 % 2; }

// A block computes 32 ranks of 32 tokens, and its warps divide the columns.
template <class T>
__global__ void __launch_bounds__(kThreads, 1) shrink(const __grid_constant__ LowRank p) {
  __shared__ float of_warp[kWarps][kShrinkTokens][kRankChunk + 1];
  const int chunks = p.ranks / kRankChunk, warp = threadIdx.x / 32;
  const int first_token = blockIdx.x / chunks * kShrinkTokens;
  const int first_rank = blockIdx.x % chunks * kRankChunk, own_col = lane_id() % 4 * 8;
  const uint4 *x[4], *down[4];
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    x[j] = eight_at(p.x, first_token + 8 * j + lane_id() / 4, p.tokens, 0, p.inputs);
    down[j] = eight_at(p.down, first_rank + factor_row(j), p.ranks, 0, p.inputs);
  }
  pdl_wait_and_launch_dependents();

  float sums[2][4][4] = {};
  constexpr int kRun = 32 * kShrinkSteps;
#pragma unroll 1
  for (int start = warp * kRun; start < p.inputs; start += kWarps * kRun) {
    uint4 tokens[kShrinkSteps][4], factors[kShrinkSteps][4];
#pragma unroll
    for (int step = 0; step < kShrinkSteps; ++step) {
      const int col = start + 32 * step + own_col;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        tokens[step][j] = col < p.inputs ? __ldcg(x[j] + col / 8) : uint4{};
        factors[step][j] = col < p.inputs ? __ldcg(down[j] + col / 8) : uint4{};
      }
    }
#pragma unroll
    for (int step = 0; step < kShrinkSteps; ++step) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        multiply<T>(sums[0][j], tokens[step][0], tokens[step][1], factors[step][j]);
        multiply<T>(sums[1][j], tokens[step][2], tokens[step][3], factors[step][j]);
      }
    }
  }
#pragma unroll
  for (int eighth = 0; eighth < 4; ++eighth) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      of_warp[warp][8 * eighth + lane_id() / 4][own_col + i] =
          sums[eighth / 2][i / 2][eighth % 2 * 2 + i % 2];
    }
  }
  __syncthreads();
  for (int row = warp; row < min(kShrinkTokens, p.tokens - first_token); row += kWarps) {
    float sum = 0;
#pragma unroll
    for (const auto& part : of_warp) sum += part[row][lane_id()];
    static_cast<T*>(p.inner)[int64_t{first_token + row} * p.ranks + first_rank + lane_id()] = sum;
  }
}

// A block updates 256 outputs of 64 tokens, and a warp 32 of those outputs.
template <class T>
__global__ void __launch_bounds__(kThreads, 2) expand(const __grid_constant__ LowRank p) {
  // The last tiles go first, since the layer has written them last and L2 may still hold them.
  const int tile = gridDim.x - 1 - blockIdx.x, columns = ceil_div(p.outputs, kUpdateWidth);
  const int first_token = tile / columns * kExpandTokens, column = tile % columns;
  const int first_output = column * kUpdateWidth + threadIdx.x / 32 * 32;
  const int own_col = lane_id() % 4 * 8, own_token = first_token + lane_id() / 4;
  const int output = first_output + own_col;
  const int first = p.spans[2 * column] / kRankChunk * kRankChunk, end = p.spans[2 * column + 1];
  pdl_wait_and_launch_dependents();

  uint4 bases[kExpandTokens / 8];
#pragma unroll
  for (int i = 0; i < kExpandTokens / 8; ++i) {
    const int col = min(output, p.outputs - 8);
    bases[i] = __ldcg(eight_at(p.base, own_token + 8 * i, p.tokens, col, p.outputs));
  }
  if (threadIdx.x < kExpandTokens) {
    prefetch_l1(eight_at(p.inner, first_token + threadIdx.x, p.tokens, first, p.ranks));
  }
#pragma unroll
  for (int i = 0; i < kExpandTokens / 8; i += 2) {
    float sums[4][4] = {};
#pragma unroll 1
    for (int chunk = first; chunk < end; chunk += kRankChunk) {
      const int rank = chunk + own_col, token = own_token + 8 * i;
      const uint4 upper = *eight_at(p.inner, token, p.tokens, rank, p.ranks);
      const uint4 lower = *eight_at(p.inner, token + 8, p.tokens, rank, p.ranks);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const uint4 up = *eight_at(p.up, first_output + factor_row(j), p.outputs, rank, p.ranks);
        multiply<T>(sums[j], upper, lower, up);
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = own_token + 8 * (i + half);
      const auto base = bit_cast<Vector<T, 8>>(bases[i + half]);
      float values[8];
#pragma unroll
      for (int k = 0; k < 8; ++k) values[k] = float(base.values[k]) + sums[k / 2][2 * half + k % 2];
      if (token < p.tokens && output < p.outputs) {
        store_vector<8>(static_cast<T*>(p.out) + int64_t{token} * p.outputs + output, values);
      }
    }
  }
}

bool is_aligned(const LowRank& p) {
  const uintptr_t all = uintptr_t(p.x) | uintptr_t(p.inner) | uintptr_t(p.base) | uintptr_t(p.out);
  return all % 16 == 0 && (p.inputs | p.outputs) % 8 == 0;
}

}  // namespace

extern "C" cudaError_t fp8_low_rank_shrink(const LowRank* p, const Queue* queue) {
  if (!is_aligned(*p) || p->x_type != p->factor_type) return cudaErrorInvalidValue;
  const unsigned blocks = ceil_div(p->tokens, kShrinkTokens) * (p->ranks / kRankChunk);
  return with_half_type(p->factor_type, [&](auto tag) {
    return launch<shrink<decltype(tag)>>({blocks, kThreads}, *queue, *p);
  });
}

extern "C" cudaError_t fp8_low_rank_expand(const LowRank* p, const Queue* queue) {
  if (!is_aligned(*p) || p->out_type != p->factor_type) return cudaErrorInvalidValue;
  const unsigned blocks = ceil_div(p->tokens, kExpandTokens) * ceil_div(p->outputs, kUpdateWidth);
  return with_half_type(p->factor_type, [&](auto tag) {
    return launch<expand<decltype(tag)>>({blocks, kThreads}, *queue, *p);
  });
}
