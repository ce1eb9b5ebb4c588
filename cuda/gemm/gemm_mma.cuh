// The GEMM of every chip but Hopper, on `mma.sync`. As in `gemm_a16.cu`, weights lie on the rows of
// the tensor-core tile and tokens on its short side.
//
// A warp multiplies 32 weight rows by all of the tile's tokens, so that each weight is decoded
// once.
#pragma once

#include "gemm/epilogue_swap_ab.cuh"
#include "gemm/mma_ring.cuh"
#include "gemm/stream_k.cuh"

// Multiplies one atom of the first `rows` tokens. Tensor cores truncate as they add, so they sum
// only this atom, and the F32 adder takes it from there. `meanwhile` is called after the first
// products.
template <class Ring, class Meanwhile>
DEVICE void multiply_atom(const Gemm& p, const Fragments (&a)[Ring::kOwnPanels],
                          const float2 (&scales)[Ring::kOwnPanels],
                          typename Ring::TokenStage& tokens, int rows,
                          float (&sums)[Ring::kOwnPanels][Ring::kTokens / 2], Meanwhile meanwhile) {
  constexpr bool kIsFp8 = Ring::kAtoms == 1;
  constexpr bool kPromotes = kIsFp8 || Ring::Format::kPromoted || Ring::kPanels < 4;
  // Branches part the products that could overlap, so they are few.
  constexpr int kTokenStep = Ring::kTokens > 64 ? 32 : 16;
#pragma unroll
  for (int token = 0; token < Ring::kTokens; token += 8) {
    if (token == kTokenStep) meanwhile();
    if (token > 0 && token % kTokenStep == 0 && token >= rows) break;
    uint32_t b[2][4];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      ldmatrix_x4(b[i], tokens.rows + swizzled(lane_id() % 8, 4 * i + lane_id() / 8) + token * 128);
    }
    float2 token_scales{1, 1};
    if (kIsFp8 && p.tokens.block_scales) {
      token_scales = reinterpret_cast<const float2*>(tokens.scales() + token)[lane_id() % 4];
    }
#pragma unroll
    for (int panel = 0; panel < Ring::kOwnPanels; ++panel) {
      float partial[4] = {}, *total = sums[panel] + token / 2;
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const auto mma = kIsFp8 ? mma_e4m3 : mma_bf16;
        mma(kPromotes ? partial : total, a[panel][k], b[k / 2][k % 2 * 2], b[k / 2][k % 2 * 2 + 1]);
      }
      if constexpr (kIsFp8) {
#pragma unroll
        for (int i = 0; i < 4; ++i) partial[i] *= i % 2 ? token_scales.y : token_scales.x;
      }
      if constexpr (kPromotes) promote(total, partial, scales[panel]);
    }
  }
}

template <class Ring>
__global__ void __launch_bounds__(Ring::kThreads, 1) gemm_mma(const __grid_constant__ Gemm p) {
  using Format = typename Ring::Format;
  constexpr int kOwnPanels = Ring::kOwnPanels, kTokens = Ring::kTokens,
                kWarps = Ring::kThreads / 32;
  extern __shared__ __align__(128) uint8_t shared[];
  Ring& ring = *reinterpret_cast<Ring*>(shared);
  const int first_own_panel = threadIdx.x / 128 * kOwnPanels;
  // Of two warps that share a tensor core, one multiplies while the other starts its loads.
  const bool loads_late = kWarps == 8 && __shfl_sync(kWholeWarp, first_own_panel, 0) > 0;
  pdl_wait_and_launch_dependents();
  MmaLoader<Ring> loader(p, ring);
  int weight_stage = 0, token_stage = 0;

  TileScheduler<kTokens>(p).for_each([&](const WorkTile& work) {
    SwapAbEpilogue epilogues[kOwnPanels];
    float sums[kOwnPanels][kTokens / 2] = {};
#pragma unroll
    for (int panel = 0; panel < kOwnPanels; ++panel) {
      epilogues[panel] = {p, work, even_row_of(work.first_panel + first_own_panel + panel)};
    }
#pragma unroll 1
    for (int k_tile = work.k_tiles.begin; k_tile < work.k_tiles.end; ++k_tile) {
      const auto& weights = ring.weights[weight_stage];
      weight_stage = next_stage<Ring::kWeightStages>(weight_stage);
#pragma unroll
      for (int atom = 0; atom < Ring::kAtoms; ++atom) {
        loader.await_step();
        if (!loads_late) loader.load_during(atom);
#pragma unroll
        for (int term = 0; term < Format::kTerms; ++term) {
          Fragments a[kOwnPanels];
          float2 scales[kOwnPanels];
#pragma unroll
          for (int own = 0; own < kOwnPanels; ++own) {
            const int panel = first_own_panel + own;
            const TileView tile{weights.codes[panel],
                                weights.scales + panel * Format::kScaleBytes,
                                p.weights,
                                work.group,
                                work.first_panel + panel,
                                weight_k_tile(p, k_tile)};
            Format::decode(tile, atom, term, a[own]);
            scales[own] = {1, 1};
            if constexpr (Format::kPromoted) scales[own] = Format::block_scales(tile.scales);
          }
          multiply_atom<Ring>(p, a, scales, ring.tokens[token_stage], work.rows, sums, [&] {
            if (loads_late) loader.load_during(atom);
          });
        }
        token_stage = next_stage<Ring::kTokenStages>(token_stage);
      }
    }
    if (!reduce_stream_k<kOwnPanels * kTokens / 2, kTokens, kWarps>(p, work, sums[0])) return;
#pragma unroll
    for (int panel = 0; panel < kOwnPanels; ++panel) {
      epilogues[panel].template finish<Format>(p, work, sums[panel]);
    }
    report_finished(p, work, kWarps);
  });
}

template <class Format, int kTokens, int kPanels, int kAtoms>
cudaError_t launch_mma(const Gemm& p, const Queue& queue) {
  using Ring = MmaRing<Format, kTokens, kPanels, kAtoms>;
  static_assert(sizeof(Ring) <= kMmaSharedBytes);
  return launch<gemm_mma<Ring>>({unsigned(p.schedule.blocks), Ring::kThreads, sizeof(Ring)}, queue,
                                p);
}
