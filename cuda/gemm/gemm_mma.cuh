// The GEMM of every chip but Hopper, on `mma.sync`. As in `gemm_a16.cu`, weights lie on the rows of
// the tensor-core tile and tokens on its short side.
//
// A warp multiplies 32 weight rows by all of the tile's tokens, so that each weight is decoded
// once.
#pragma once

#include "gemm/epilogue_swap_ab.cuh"
#include "gemm/mma_ring.cuh"
#include "gemm/stream_k.cuh"

// Tensor cores truncate as they add, so where time allows they sum only one atom, and the F32 adder
// takes it from there. Scales for each K tile need that in any case.
template <class Ring>
constexpr bool kPromotes = Ring::kAtoms == 1 || Ring::Format::kPromoted || Ring::kPanels < 4;

// Multiplies one atom of the first `rows` tokens. `meanwhile` is called after the first products.
template <class Ring, class Meanwhile>
DEVICE void multiply_atom(const Gemm& p, const Fragments (&a)[Ring::kOwnPanels],
                          const float2 (&scales)[Ring::kOwnPanels],
                          typename Ring::TokenStage& tokens, int rows,
                          float (&sums)[Ring::kOwnPanels][Ring::kTokens / 2], Meanwhile meanwhile) {
  constexpr bool kIsFp8 = Ring::kAtoms == 1;
  // Branches part the products that could overlap, so they are few.
  constexpr int kRun = Ring::kTokens > 64 ? 32 : 16;
#pragma unroll
  for (int token = 0; token < Ring::kTokens; token += 8) {
    if (token == kRun) meanwhile();
    if (token > 0 && token % kRun == 0 && token >= rows) break;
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
        mma(kPromotes<Ring> ? partial : total, a[panel][k], b[k / 2][k % 2 * 2],
            b[k / 2][k % 2 * 2 + 1]);
      }
      if constexpr (kIsFp8) {
#pragma unroll
        for (int i = 0; i < 4; ++i) partial[i] *= i % 2 ? token_scales.y : token_scales.x;
      }
      if constexpr (kPromotes<Ring>) promote(total, partial, scales[panel]);
    }
  }
}

// The same for a whole tile whose sums stay in the tensor cores. With K outermost and no branch,
// the first products start after a quarter of the decoding, and hide the rest.
template <class Ring, class Meanwhile>
DEVICE void multiply_whole_atom(const Fragments (&a)[Ring::kOwnPanels],
                                typename Ring::TokenStage& tokens,
                                float (&sums)[Ring::kOwnPanels][Ring::kTokens / 2],
                                Meanwhile meanwhile) {
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    if (k == 1) meanwhile();
    const int first = swizzled(lane_id() / 16 * 8 + lane_id() % 8, 2 * k + lane_id() / 8 % 2);
#pragma unroll
    for (int token = 0; token < Ring::kTokens; token += 16) {
      uint32_t b[4];
      ldmatrix_x4(b, tokens.rows + first + token * 128);
#pragma unroll
      for (int i = 0; i < 2 * Ring::kOwnPanels; ++i) {
        mma_bf16(sums[i / 2] + token / 2 + i % 2 * 4, a[i / 2][k], b[i % 2 * 2], b[i % 2 * 2 + 1]);
      }
    }
  }
}

// Sums the K tiles of `work`. `kWhole` picks `multiply_whole_atom`, and rules extreme scales out.
template <bool kWhole, class Ring>
DEVICE void multiply_tile(const Gemm& p, const WorkTile& work, MmaLoader<Ring>& loader,
                          MmaReader<Ring>& reader,
                          float (&sums)[Ring::kOwnPanels][Ring::kTokens / 2]) {
  using Format = typename Ring::Format;
  const int first_own_panel = threadIdx.x / 128 * Ring::kOwnPanels;
#pragma unroll 1
  for (int k_tile = work.k_tiles.begin; k_tile < work.k_tiles.end; ++k_tile) {
    const auto& weights = reader.next_weights();
#pragma unroll
    for (int atom = 0; atom < Ring::kAtoms; ++atom) {
      auto& tokens = reader.await_tokens();
      if (!Ring::kDrifts) loader.load_during(atom);
#pragma unroll
      for (int term = 0; term < Format::kTerms; ++term) {
        // Beside tokens of 16 bits, a weight's last 8 would not show.
        if (term == 2 && p.tokens.terms < 3) break;
        Fragments a[Ring::kOwnPanels];
        float2 scales[Ring::kOwnPanels];
#pragma unroll
        for (int own = 0; own < Ring::kOwnPanels; ++own) {
          const int panel = first_own_panel + own;
          const TileView tile{weights.codes[panel],
                              weights.scales + panel * Format::kScaleBytes,
                              p.weights,
                              work.group,
                              work.first_panel() + panel,
                              weight_k_tile(p, k_tile),
                              !kWhole};
          Format::decode(tile, atom, term, a[own]);
          scales[own] = {1, 1};
          if constexpr (Format::kPromoted) scales[own] = Format::block_scales(tile.scales);
        }
        const auto meanwhile = [&] {
          if (Ring::kDrifts && term == 0) loader.load_during(atom);
        };
        if constexpr (kWhole) {
          multiply_whole_atom<Ring>(a, tokens, sums, meanwhile);
        } else {
          multiply_atom<Ring>(p, a, scales, tokens, work.rows, sums, meanwhile);
        }
      }
      reader.end_step(p);
    }
  }
}

template <class Ring>
__global__ void __launch_bounds__(Ring::kThreads, Ring::kIsSmallFp4 ? 4 : 1)
    gemm_mma(const __grid_constant__ Gemm p) {
  using Format = typename Ring::Format;
  constexpr int kOwnPanels = Ring::kOwnPanels, kTokens = Ring::kTokens,
                kWarps = Ring::kThreads / 32;
  extern __shared__ __align__(128) uint8_t shared[];
  Ring& ring = *reinterpret_cast<Ring*>(shared);
  ring.init(p.schedule.releasing_lanes);
  pdl_wait_and_launch_dependents();
  MmaLoader<Ring> loader(p, ring);
  MmaReader<Ring> reader(ring);
  const bool has_extreme_scales =
      Format::kChecksScales && __shfl_sync(kWholeWarp, __ldg(p.weights.has_extreme_scales), 0);

  typename Ring::Scheduler(p).for_each([&](const WorkTile& work) {
    // Tiles of 128 tokens have no registers to hold these over the main loop.
    const auto epilogue_of = [&](int own) {
      return SwapAbEpilogue(p, work,
                            even_row_of(work.first_panel() + threadIdx.x / 128 * kOwnPanels + own));
    };
    SwapAbEpilogue epilogues[kOwnPanels];
    if constexpr (kTokens < 128) {
#pragma unroll
      for (int own = 0; own < kOwnPanels; ++own) epilogues[own] = epilogue_of(own);
    }
    float sums[kOwnPanels][kTokens / 2] = {};
    if (!kPromotes<Ring> && work.rows > kTokens - 32 && !has_extreme_scales) {
      multiply_tile<!kPromotes<Ring>>(p, work, loader, reader, sums);
    } else {
      multiply_tile<false>(p, work, loader, reader, sums);
    }
    if (!reduce_stream_k<kOwnPanels * kTokens / 2, kTokens, kWarps>(p, work, sums[0])) return;
    if constexpr (kTokens == 128) {
#pragma unroll
      for (int own = 0; own < kOwnPanels; ++own) epilogues[own] = epilogue_of(own);
    }
    const TokenFactors<kTokens> factors(p, work);
#pragma unroll
    for (int own = 0; own < kOwnPanels; ++own) {
      epilogues[own].template finish<Format>(p, work, factors, sums[own]);
    }
    report_finished(p, work, kWarps);
  });
}

template <class Format, int kTokens, int kWidth, int kAtoms>
cudaError_t launch_mma(const Gemm& p, const Queue& queue) {
  using Ring = MmaRing<Format, kTokens, kWidth / kPanelRows, kAtoms>;
  static_assert(sizeof(Ring) <= kPortableSharedBytes);
  return launch<gemm_mma<Ring>>({unsigned(p.schedule.blocks), Ring::kThreads, sizeof(Ring)}, queue,
                                p);
}
