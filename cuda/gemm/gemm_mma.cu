// The portable GEMM: weights of any format decoded in registers, BF16 tokens, `mma.sync`.
//
// A block of four warps multiplies one panel. All of its threads both copy and compute.
#include "gemm/epilogue_swap_ab.cuh"

namespace {

constexpr int kThreads = 128;
constexpr int kSharedBudget = 99 * 1024;  // What sm_86, sm_89 and sm_120 allow a block.

template <class Format, int kTokens>
struct alignas(128) Stage {
  uint8_t tokens[2][kTokens * 128];
  uint8_t weights[Format::kCodeBytes + Format::kScaleBytes];
};

template <class Stage>
constexpr int kStages = kSharedBudget / sizeof(Stage) < 4 ? kSharedBudget / sizeof(Stage) : 4;

template <int kBytes>
DEVICE void copy_tile(uint8_t* shared, const uint8_t* tiles, int64_t tile) {
#pragma unroll
  for (int first = 0; first < kBytes; first += kThreads * 16) {
    const int byte = first + threadIdx.x * 16;
    if (byte < kBytes) cp_async_16(shared + byte, tiles + tile * kBytes + byte);
  }
}

template <class Format, int kTokens>
DEVICE void load_stage(const Gemm& p, const WorkTile& work, int k_tile,
                       Stage<Format, kTokens>& stage) {
  const int64_t tile = tile_index(p.weights, work.group, work.first_panel, k_tile / p.tokens.terms);
  copy_tile<Format::kCodeBytes>(stage.weights, p.weights.codes, tile);
  copy_tile<Format::kScaleBytes>(stage.weights + Format::kCodeBytes, p.weights.scales, tile);

  const int chunk = threadIdx.x % 16, byte = k_tile * 256 + chunk * 16;
  const bool real = byte < p.tokens.row_bytes;
  // The rows past `work.rows` keep old bytes, and give sums that nobody stores.
  for (int row = threadIdx.x / 16; row < work.rows; row += kThreads / 16) {
    const int64_t source = source_row_of(p.tokens, work.first_row + row);
    cp_async_16(stage.tokens[chunk / 8] + swizzled(row, chunk % 8),
                p.tokens.data + source * p.tokens.row_bytes + (real ? byte : 0), real);
  }
}

template <class Format, int kTokens>
DEVICE void multiply_stage(const Gemm& p, const WorkTile& work, int k_tile,
                           const Stage<Format, kTokens>& stage, float (&sums)[kTokens / 2]) {
  const TileView tile{stage.weights,    stage.weights + Format::kCodeBytes,
                      p.weights,        work.group,
                      work.first_panel, k_tile / p.tokens.terms};
  // Tensor cores truncate as they add, so they sum one K tile and the F32 adder takes it from
  // there.
  float partial[kTokens / 2] = {};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int term = 0; term < Format::kTerms; ++term) {
      Fragments a;
      Format::decode(tile, half, term, a);
#pragma unroll
      for (int k = 0; k < 4; k += 2) {
#pragma unroll
        for (int token = 0; token < kTokens; token += 8) {
          uint32_t b[4];
          ldmatrix_x4(b,
                      stage.tokens[half] + swizzled(token + lane_id() % 8, 2 * k + lane_id() / 8));
          mma_bf16(partial + token / 2, a[k], b[0], b[1]);
          mma_bf16(partial + token / 2, a[k + 1], b[2], b[3]);
        }
      }
    }
  }
  float2 scales{1, 1};
  if constexpr (Format::kPromoted) scales = Format::block_scales(tile.scales);
  promote(sums, partial, scales);
}

template <class Format, int kTokens>
__global__ void __launch_bounds__(kThreads) gemm_mma(const __grid_constant__ Gemm p) {
  extern __shared__ __align__(128) uint8_t shared[];
  auto* stages = reinterpret_cast<Stage<Format, kTokens>*>(shared);
  constexpr int kDepth = kStages<Stage<Format, kTokens>>;
  const int k_tiles = p.weights.k_tiles * p.tokens.terms;
  pdl_wait_and_launch_dependents();

  for_each_work_tile<kTokens>(p, [&](const WorkTile& work) {
    const SwapAbEpilogue epilogue(p, work, work.first_panel);
    float sums[kTokens / 2] = {};
    for (int k_tile = 1 - kDepth; k_tile < k_tiles; ++k_tile) {
      cp_async_wait<kDepth - 2>();
      __syncthreads();
      const int ahead = k_tile + kDepth - 1;
      if (ahead < k_tiles) load_stage(p, work, ahead, stages[ahead % kDepth]);
      cp_async_commit();
      if (k_tile >= 0) multiply_stage(p, work, k_tile, stages[k_tile % kDepth], sums);
    }
    epilogue.finish<Format>(p, work, sums);
    report_finished(p, work, kThreads / 32);
  });
}

template <class Format, int kTokens>
cudaError_t launch_mma(const Gemm& p, const Queue& queue) {
  using Layout = Stage<Format, kTokens>;
  const LaunchShape shape{unsigned(p.schedule.blocks), kThreads, kStages<Layout> * sizeof(Layout)};
  return launch<gemm_mma<Format, kTokens>>(shape, queue, p);
}

}  // namespace

extern "C" cudaError_t fp8_gemm_mma(const Gemm* p, const Queue* queue) {
  return with_format(p->weights.format, [&](auto format) {
    switch (p->schedule.tile_tokens) {
      case 16:
        return launch_mma<decltype(format), 16>(*p, *queue);
      case 64:
        return launch_mma<decltype(format), 64>(*p, *queue);
      default:
        return cudaErrorInvalidValue;
    }
  });
}
