// Hopper, FP8 tokens and weights with byte scales: the weights are folded into E4M3 in registers
// and go to `wgmma` from there. A and B are swapped, as in `gemm_a16.cu`.
//
// Each token and each weight row has one scale, so the tensor cores keep the whole sum.
#include "common/wgmma.cuh"
#include "format/fold.cuh"
#include "gemm/epilogue_swap_ab.cuh"
#include "gemm/pipeline.cuh"

#ifndef FOLD_LOOP
#define FOLD_LOOP 0
#endif

namespace {

constexpr int kTokens = 128, kRegisters = 168;

template <class Format, int kTilePanels>
using FoldedStage = Stage<Format, kTilePanels, kTokens, 1>;

// Multiplies the first `kUsed` tokens of each stage by this warpgroup's half of the panels.
template <int kUsed, class Stage, int kPanels>
DEVICE void multiply_tile(const KTileRange& k_tiles, Ring<Stage>& ring,
                          const RowFold (&rows)[kPanels], float (&sums)[kPanels][kTokens / 2]) {
  const int first_panel = threadIdx.x / 128 * kPanels;
  SmemDescriptor tokens(ring.next().tokens);
  Fragments a[kPanels];
  const auto fold = [&](Stage& stage, int own) {
    const int panel = first_panel + own;
    rows[own].template fold<typename Stage::Format>(stage.codes[panel], stage.weight_scales(panel),
                                                    a[own]);
    fence_operands(a[own]);
  };
  const auto multiply = [&](int own) {
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < 4; ++k) wgmma_e4m3<kUsed>(sums[own], a[own][k], tokens.at(32 * k), true);
    wgmma_commit();
  };
  constexpr bool kRotated = FOLD_LOOP && kPanels == 2;
  if (kRotated && k_tiles.begin < k_tiles.end) fold(ring.await_full(), 0);
  for (int k_tile = k_tiles.begin; k_tile < k_tiles.end; ++k_tile) {
    if (!kRotated) fold(ring.await_full(), 0);
    multiply(0);
    // One panel is folded while the tensor cores read the other.
    if constexpr (kPanels == 2) fold(ring.next(), 1), multiply(1);
    const int used = ring.advance_and_peek();
    tokens = SmemDescriptor(ring.next().tokens);
    if constexpr (kRotated) {
      wgmma_wait<1>();
      if (k_tile + 1 < k_tiles.end) ring.await_full();
      fold(ring.next(), 0);
    }
    wgmma_wait<0>();
    ring.release(used);
  }
#pragma unroll
  for (auto& panel : sums) fence_operands(panel);
}

template <class Format, int kTilePanels>
__global__ void __maxnreg__(kRegisters)
    gemm_folded(const __grid_constant__ Gemm p, const __grid_constant__ TensorMap map, int stages) {
#ifdef HOPPER_PASS
  using Stage = FoldedStage<Format, kTilePanels>;
  constexpr int kPanels = kTilePanels / 2, kSums = kPanels * kTokens / 2;
  const auto consume = [&](Ring<Stage>& ring, const WorkTile& work) {
    SwapAbEpilogue epilogues[kPanels];
    RowFold rows[kPanels];
    float sums[kPanels][kTokens / 2] = {};
#pragma unroll
    for (int own = 0; own < kPanels; ++own) {
      const int panel = work.first_panel + threadIdx.x / 128 * kPanels + own;
      rows[own] = {p.weights, work.group, panel};
      epilogues[own] = {p, work, even_row_of(panel)};
      fence_operands(sums[own]);
    }
    const TokenFactors<kTokens> factors(p, work);
    if (is_half_empty<Stage>(p, work) && warpgroup_id() == 1) {
      skip_tile(work.k_tiles, ring);
    } else if (work.rows <= 32) {  // An expert's last tile is often nearly empty.
      multiply_tile<32>(work.k_tiles, ring, rows, sums);
    } else {
      multiply_tile<kTokens>(work.k_tiles, ring, rows, sums);
    }
    if (!reduce_split_k<kSums>(p, ring, sums[0])) return;
    if (!reduce_stream_k<kSums, kTokens, kConsumerWarps>(p, work, sums[0])) return;
#pragma unroll
    for (int own = 0; own < kPanels; ++own) {
      epilogues[own].scale_rows(rows[own].unit(0), rows[own].unit(1));
      epilogues[own].template finish<Format>(p, work, factors, sums[own]);
    }
    report_finished(p, work, kConsumerWarps);
  };
  run_pipeline<Stage, Registers<kRegisters>>(p, map, stages, consume);
#endif
}

template <class Format, int kTilePanels>
cudaError_t launch_folded(const Gemm& p, const Queue& queue) {
  return launch_pipeline<gemm_folded<Format, kTilePanels>, FoldedStage<Format, kTilePanels>>(p,
                                                                                             queue);
}

}  // namespace

extern "C" cudaError_t fp8_gemm_folded(const Gemm* p, const Queue* queue) {
  return with_foldable_format(p->weights.format, [&](auto format) {
    using Format = decltype(format);
    return p->schedule.tile_panels == 4 ? launch_folded<Format, 4>(*p, *queue)
                                        : launch_folded<Format, 2>(*p, *queue);
  });
}
