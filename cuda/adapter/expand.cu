// The second product of a low-rank update, on tensor cores. Memory bounds it.
#include "adapter/fragments.cuh"
#include "common/launch.cuh"

namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps;
constexpr int kExpandTokens = 64;
static_assert(kRankChunk == 32 && kUpdateWidth == 32 * kWarps);

// Which of 32 rows of a factor this lane reads for product `j` of four. In this order, the lane's
// sums for a token are those of eight neighbouring rows, from 8 * (l % 4) on, two from each product.
DEVICE int factor_row(int j) { return lane_id() / 8 * 8 + 2 * j + lane_id() / 4 % 2; }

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
        multiply_32<T>(sums[j], upper, lower, up);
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
  const uintptr_t all = uintptr_t(p.inner) | uintptr_t(p.base) | uintptr_t(p.out);
  return all % 16 == 0 && p.outputs % 8 == 0;
}

}  // namespace

extern "C" cudaError_t fp8_low_rank_expand(const LowRank* p, const Queue* queue) {
  if (!is_aligned(*p) || p->out_type != p->factor_type) return cudaErrorInvalidValue;
  const unsigned blocks = ceil_div(p->tokens, kExpandTokens) * ceil_div(p->outputs, kUpdateWidth);
  return with_half_type(p->factor_type, [&](auto tag) {
    return launch<expand<decltype(tag)>>({blocks, kThreads}, *queue, *p);
  });
}
