// The kernels that fold packed weights. At load, they find the fold factors and measure what
// folding does. Before a large GEMM, they write the weights to scratch memory as tiles of `Fp8`.
#include "format/fold.cuh"

namespace {

constexpr int kThreads = 128;

// A tile in shared memory, where the formats decode it.
template <class Format>
struct alignas(128) SharedTile {
  uint8_t codes[Format::kCodeBytes], scales[Format::kScaleBytes];

  DEVICE TileView load(const Weights& weights, int group, int panel, int k_tile) {
    const int64_t tile = tile_index(weights, group, panel, k_tile);
    const auto copy = [&](uint8_t* to, const uint8_t* all, int bytes) {
      for (int byte = 16 * threadIdx.x; byte < bytes; byte += 16 * kThreads) {
        cp_async_16(to + byte, all + tile * bytes + byte);
      }
    };
    __syncthreads();
    copy(codes, weights.codes, sizeof codes), copy(scales, weights.scales, sizeof scales);
    cp_async_commit();
    cp_async_wait<0>();
    __syncthreads();
    return {codes, scales, weights, group, panel, k_tile};
  }
};

// Calls `body(chunk, parity, byte, value)` for this thread's decoded values. `chunk` counts 16
// columns, and `byte` is the value's place in the word that holds four of them as E4M3.
template <class Format, class Body>
DEVICE void for_each_value(const TileView& tile, Body body) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Fragments a;
    Format::decode(tile, half, 0, a);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const uint32_t pair = a[i / 4][i % 4];
      body(4 * half + i / 4, i % 2, i & 2, __uint_as_float(pair << 16));
      body(4 * half + i / 4, i % 2, (i & 2) + 1, __uint_as_float(pair & 0xffff0000));
    }
  }
}

// A block takes a panel.
template <class Format>
__global__ void __launch_bounds__(kThreads) find_factors(const __grid_constant__ Fold p) {
  __shared__ SharedTile<Format> shared;
  const Weights& weights = p.weights;
  const int group = blockIdx.y, panel = blockIdx.x;
  float amax[2] = {};
  for (int k_tile = 0; k_tile < weights.k_tiles; ++k_tile) {
    for_each_value<Format>(shared.load(weights, group, panel, k_tile),
                           [&](int, int parity, int, float value) {
                             amax[parity] = fmaxf(amax[parity], fabsf(value));
                           });
  }
#pragma unroll
  for (int parity = 0; parity < 2; ++parity) {
    for (int lanes = 1; lanes < 4; lanes *= 2) {
      amax[parity] = fmaxf(amax[parity], __shfl_xor_sync(kWholeWarp, amax[parity], lanes));
    }
    if (lane_id() % 4 != 0) continue;
    const int64_t row = row_index(weights, group, even_row_of(panel)) + parity;
    const float factor = RowFold::factor_for(amax[parity]);
    p.factors[row] = factor;
    p.row_scales[row] = weights.row_scales[row] * RowFold::unit_of(factor);
  }
}

// A block takes a K tile of all panels. It adds in F64, where no square overflows or vanishes.
template <class Format>
__global__ void __launch_bounds__(kThreads) measure_columns(const __grid_constant__ Fold p) {
  __shared__ SharedTile<Format> shared;
  __shared__ double of_warp[kThreads / 32][kTileK][2];
  const Weights& weights = p.weights;
  const int group = blockIdx.y, k_tile = blockIdx.x;
  double squares[8][4][2] = {};  // By chunk and byte: of the values, and of their changes.
  for (int panel = 0; panel < weights.panels; ++panel) {
    const TileView tile = shared.load(weights, group, panel, k_tile);
    const float* row_scales = weights.row_scales + row_index(weights, group, even_row_of(panel));
    const RowFold rows(p, group, panel);
    const float units[2] = {rows.unit(0), rows.unit(1)}, scales[2] = {row_scales[0], row_scales[1]};
    Fragments folded;
    rows.fold<Format>(tile.codes, tile.scales, folded);
    for_each_value<Format>(tile, [&](int chunk, int parity, int byte, float value) {
      const uint8_t code = folded[chunk / 2][chunk % 2 * 2 + parity] >> 8 * byte;
      const float both[2] = {value, decode_e4m3(code) * units[parity] - value};
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const double scaled = both[i] * scales[parity];
        squares[chunk][byte][i] += scaled * scaled;
      }
    });
  }
#pragma unroll
  for (int n = 0; n < 64; ++n) {
    const int chunk = n / 8, byte = n / 2 % 4;
    double sum = squares[chunk][byte][n % 2];
    for (int lanes = 4; lanes < 32; lanes *= 2) sum += __shfl_xor_sync(kWholeWarp, sum, lanes);
    const int col = 16 * chunk + byte / 2 * 8 + lane_id() * 2 + byte % 2;
    if (lane_id() < 4) of_warp[threadIdx.x / 32][col][n % 2] = sum;
  }
  __syncthreads();
  const int64_t col = (int64_t{group} * weights.k_tiles + k_tile) * kTileK + threadIdx.x;
  for (int i = 0; i < 2; ++i) {
    double sum = 0;
    for (const auto& part : of_warp) sum += part[threadIdx.x][i];
    p.norms[2 * col + i] = sqrt(sum);
  }
}

// A block takes a tile. The result passes through shared memory, to leave in whole lines.
template <class Format>
__global__ void __launch_bounds__(kThreads) fold_tiles(const __grid_constant__ Fold p) {
  __shared__ SharedTile<Format> shared;
  __shared__ __align__(16) uint8_t folded[E4M3::kBytes];
  const Weights& weights = p.weights;
  const int group = blockIdx.y, panel = blockIdx.x / weights.k_tiles;
  const int k_tile = blockIdx.x - panel * weights.k_tiles;
  const RowFold rows(p, group, panel);
  const TileView tile = shared.load(weights, group, panel, k_tile);
  Fragments words;
  rows.fold<Format>(tile.codes, tile.scales, words);
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int slot = 16 * warp_in_panel() + lane_id() / 4 + i % 2 * 8;
    reinterpret_cast<uint32_t*>(folded + swizzled(slot, i / 2))[lane_id() % 4] =
        words[i / 4][i % 4];
  }
  __syncwarp();
  pdl_wait();
  uint8_t* to = p.codes + tile_index(weights, group, panel, k_tile) * E4M3::kBytes;
#pragma unroll
  for (int first = 0; first < E4M3::kWarpRunBytes; first += 32 * 16) {
    const int byte = warp_in_panel() * E4M3::kWarpRunBytes + first + 16 * lane_id();
    *reinterpret_cast<uint4*>(to + byte) = *reinterpret_cast<const uint4*>(folded + byte);
  }
}

}  // namespace

extern "C" cudaError_t fp8_measure_fold(const Fold* p, const Queue* queue) {
  Queue without_pdl = *queue;
  without_pdl.dependent = false;
  const Weights& weights = p->weights;
  return with_foldable_format(weights.format, [&](auto format) {
    using Format = decltype(format);
    const LaunchShape by_panel{dim3(weights.panels, p->groups), kThreads};
    const LaunchShape by_k_tile{dim3(weights.k_tiles, p->groups), kThreads};
    const cudaError_t status = launch<find_factors<Format>>(by_panel, without_pdl, *p);
    return status ? status : launch<measure_columns<Format>>(by_k_tile, without_pdl, *p);
  });
}

extern "C" cudaError_t fp8_fold(const Fold* p, const Queue* queue) {
  const LaunchShape by_tile{dim3(p->weights.panels * p->weights.k_tiles, p->groups), kThreads};
  return with_foldable_format(p->weights.format, [&](auto format) {
    return launch<fold_tiles<decltype(format)>>(by_tile, *queue, *p);
  });
}
