// Rounds BF16 activations to FP8 with dynamic scales, at memory speed: the one case of
// `quantize.cu` that stands before most GEMMs. The bytes and scales are the same.
#include "abi/quantize.h"
#include "format/tiles.cuh"
#include "quantize/recipe.cuh"
#include "step/norm.cuh"

namespace {

constexpr int kMostThreads = 1024;

// The memory is idle while the previous GEMM ends, and this kernel is there before the next is.
DEVICE void prefetch(const WeightPrefetch& weights) {
  for (int run = blockIdx.x + threadIdx.x * gridDim.x; run < weights.panels * weights.parts;
       run += gridDim.x * blockDim.x) {
    const int64_t tile = int64_t{run} * weights.k_tiles / weights.parts;
    bulk_prefetch_l2(weights.codes + tile * E4M3::kBytes, weights.bytes);
  }
}

using Pairs = Vector<uint32_t, kChunk / 2>;

DEVICE Pairs load_chunk(const QuantizeTokens& p, int row, int col) {
  if (col >= p.cols) return {};
  return static_cast<const Pairs*>(p.source)[(int64_t{row} * p.cols + col) / kChunk];
}

// The largest `amax` of the threads that share a scale. Each has `kCols` columns.
template <int kCols>
DEVICE uint32_t shared_amax(const QuantizeTokens& p, uint32_t amax) {
  __shared__ uint32_t of_warp[kMostThreads / 32];
  if (p.row_scales) {
    amax = __reduce_max_sync(kWholeWarp, amax);
    if (lane_id() == 0) of_warp[threadIdx.x / 32] = amax;
    __syncthreads();
    return __reduce_max_sync(kWholeWarp, lane_id() < blockDim.x / 32 ? of_warp[lane_id()] : 0);
  }
#pragma unroll
  for (int lanes = 1; lanes < kTileK / kCols; lanes *= 2) {
    amax = max(amax, __shfl_xor_sync(kWholeWarp, amax, lanes));
  }
  return amax;
}

// The bits of the largest magnitude, as an F32.
DEVICE uint32_t amax_of(const Pairs& pairs) {
  uint32_t amax = 0;
#pragma unroll
  for (uint32_t pair : pairs.values) amax = __vmaxu2(amax, pair & 0x7fff7fff);
  return max(amax << 16, amax & 0xffff0000);
}

// Rounds one chunk under the scale for `amax`, and writes each of its copies.
DEVICE void store_chunk(const QuantizeTokens& p, int row, int col, const Pairs& pairs,
                        uint32_t amax) {
  const Recipe recipe{Type::E4M3, Type::F32, p.rounding, p.amax_bound};
  const float scale = block_scale(recipe, __uint_as_float(amax)).stored;
  Chunk values;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    values[i] =
        __uint_as_float(i % 2 ? pairs.values[i / 2] & 0xffff0000 : pairs.values[i / 2] << 16);
  }
  divide_all(values, scale);
  const uint4 codes = encode_permuted_e4m3(values);

  const int64_t out_rows = int64_t{p.rows} * p.copies;
  const int k_tiles = ceil_div(p.cols, kTileK);
#pragma unroll 1
  for (int copy = 0; copy < p.copies; ++copy) {
    const int64_t to = p.out_row ? p.out_row[row * p.copies + copy] : row;
    if (to < 0) continue;
    static_cast<uint4*>(p.values)[(to * k_tiles * kTileK + col) / kChunk] = codes;
    if (p.row_scales && col == 0) p.row_scales[to] = scale;
    if (p.block_scales && col % kTileK == 0) p.block_scales[col / kTileK * out_rows + to] = scale;
  }
}

// A block rounds a row, or one slice of a row that is too wide for it, and a thread holds one
// chunk. Few registers keep many loads in flight.
template <bool kSliced>
__global__ void __maxnreg__(32) quantize_tokens(const QuantizeTokens p) {
  const int slices = kSliced ? gridDim.x / p.rows : 1, slice = blockIdx.x % slices;
  const auto col_in = [](int slice) { return int(slice * blockDim.x + threadIdx.x) * kChunk; };
  const int row = blockIdx.x / slices, col = col_in(slice), k_tiles = ceil_div(p.cols, kTileK);
  if (p.prefetch.bytes > 0) prefetch(p.prefetch);
  pdl_wait_and_launch_dependents(p.prefetch.codes);
  if (p.counts.values && row % p.counts.limit >= count_of(p.counts, row / p.counts.limit)) return;
  if (p.groups && p.groups[row] < 0) return;

  const Pairs pairs = load_chunk(p, row, col);
  uint32_t amax = amax_of(pairs);
  if (p.row_scales) {
#pragma unroll 1
    for (int other = 0; other < slices; ++other) {
      if (other != slice) amax = max(amax, amax_of(load_chunk(p, row, col_in(other))));
    }
  }
  amax = shared_amax<kChunk>(p, amax);
  if (col / kTileK < k_tiles) store_chunk(p, row, col, pairs, amax);
}

// The norm that makes the tokens, and then their rounding. Two threads hold a chunk between them.
__global__ void __launch_bounds__(kMostNormThreads)
    norm_and_quantize(const __grid_constant__ NormAndQuantize both) {
  const QuantizeTokens& p = both.quantize;
  if (p.prefetch.bytes > 0) prefetch(p.prefetch);
  NormValues values;
  norm_row<bf16>(both.norm, values);
  const int col = threadIdx.x * kNormCols;
  Pairs pairs;
#pragma unroll
  for (int i = 0; i < kNormCols / 2; ++i) {
    pairs.values[i] = col < p.cols ? encode_bf16(values[2 * i], values[2 * i + 1]) : 0;
    pairs.values[i + kNormCols / 2] = __shfl_xor_sync(kWholeWarp, pairs.values[i], 1);
  }
  const uint32_t amax = shared_amax<kNormCols>(p, amax_of(pairs));
  if (col % kChunk == 0 && col / kTileK < ceil_div(p.cols, kTileK)) {
    store_chunk(p, blockIdx.x, col, pairs, amax);
  }
}

}  // namespace

extern "C" cudaError_t fp8_quantize_tokens(const QuantizeTokens* p, const Queue* queue) {
  const unsigned slices = ceil_div(p->cols, kMostThreads * kChunk);
  const LaunchShape shape{p->rows * slices, 32 * ceil_div<unsigned>(p->cols, slices * 32 * kChunk)};
  return slices > 1 ? launch<quantize_tokens<true>>(shape, *queue, *p)
                    : launch<quantize_tokens<false>>(shape, *queue, *p);
}

extern "C" cudaError_t fp8_norm_and_quantize(const NormAndQuantize* p, const Queue* queue) {
  static_assert(kFusedNormCols <= kMostNormThreads * kNormCols);
  if (p->norm.cols > kFusedNormCols) return cudaErrorInvalidValue;
  return launch<norm_and_quantize>(norm_shape(p->norm), *queue, *p);
}
