// Hopper, BF16 tokens: weights of any format are decoded in registers and go to `wgmma` from there.
//
// A and B are swapped: weights lie on the fixed, 64-row side of the tensor-core tile and tokens on
// the side that can be short, so one main loop serves a single token at memory speed and thousands
// at tensor-core speed.
#include <type_traits>

#include "common/wgmma.cuh"
#include "gemm/epilogue_swap_ab.cuh"
#include "gemm/pipeline.cuh"

namespace {

template <class Format, int kTokens, int kWidth>
using A16Stage = Stage<Format, kWidth, kTokens, 2>;

// The warpgroups halve the tile's panels, or else the K tiles of its one panel.
template <class Stage>
DEVICE int first_own_panel() {
  return threadIdx.x / 128 * (Stage::kPanels / 2);
}

// Multiplies the first `kUsed` tokens of each stage.
template <int kUsed, bool kExtremeScales, class Stage, int kPanels, int kSums>
DEVICE void multiply_tile(const Gemm& p, const KTileRange& k_tiles, Ring<Stage>& ring,
                          float (&sums)[kPanels][kSums]) {
  using Format = typename Stage::Format;
  const int own_panels = first_own_panel<Stage>(), k_slice = warpgroup_id() % Stage::kKSlices;
  static_assert(!Format::kPromoted || kPanels == 1,
                "partial sums leave no registers for two panels");
  SmemDescriptor tokens(ring.next().tokens);
  for (int k_tile = k_tiles.begin + k_slice; k_tile < k_tiles.end; k_tile += Stage::kKSlices) {
    Stage& stage = ring.await_full();
    Fragments a[2];
    float partial[kUsed / 2];
    // Piece i is half i / kPanels of panel i % kPanels.
    const auto decode = [&](int piece) {
      const int panel = own_panels + piece % kPanels;
      const TileView tile{stage.codes[panel], stage.weight_scales(panel), p.weights, 0, 0, 0,
                          kExtremeScales};
      Format::decode(tile, piece / kPanels, 0, a[piece % 2]);
    };
    const auto multiply = [&](int piece) {
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        wgmma_bf16<kUsed>(Format::kPromoted ? partial : sums[piece % kPanels], a[piece % 2][k],
                          tokens.at(piece / kPanels * sizeof stage.tokens[0] + 32 * k),
                          !Format::kPromoted || piece + k > 0);
      }
    };
    if constexpr (kPanels == 1) {
      decode(0), decode(1);
      fence_operands(a[0]), fence_operands(a[1]);
      wgmma_fence();
      multiply(0), multiply(1);
      wgmma_commit();
    } else {
      // One piece is decoded while the tensor cores read the other.
#pragma unroll
      for (int piece = 0; piece < 4; ++piece) {
        if (piece >= 2) wgmma_wait<1>();
        decode(piece);
        wgmma_fence();
        multiply(piece);
        wgmma_commit();
      }
    }
    float2 scales;
    if constexpr (Format::kPromoted) scales = Format::block_scales(stage.weight_scales(own_panels));
    const int used = ring.advance_and_peek();
    tokens = SmemDescriptor(ring.next().tokens);
    // The other warpgroup keeps the tensor cores busy over this wait.
    wgmma_wait<0>();
    ring.release(used);
    if constexpr (Format::kPromoted) {
      fence_operands(partial);
      promote(sums[0], partial, scales);
    }
  }
#pragma unroll
  for (auto& panel : sums) fence_operands(panel);
}

// Calls `body` with the fewest tokens that hold `rows`, as an integral constant. Up to 64, decoding
// takes longer than the products, so finer steps would gain little.
template <int kUsed, class Body>
DEVICE void with_used_tokens(int rows, Body body) {
  if constexpr (constexpr int kFewer = kUsed == 64 ? 32 : kUsed - kTokenStep; kUsed >= 64) {
    if (rows <= kFewer) return with_used_tokens<kFewer>(rows, body);
  }
  body(std::integral_constant<int, kUsed>{});
}

template <class Format, int kTokens, int kWidth, bool kMayStream>
__global__ void __maxnreg__(kSwapAbRegisters<kTokens>)
    gemm_a16(const __grid_constant__ Gemm p, const __grid_constant__ TensorMap map, int stages) {
#ifdef HOPPER_PASS
  using Stage = A16Stage<Format, kTokens, kWidth>;
  constexpr int kPanels = ceil_div(Stage::kPanels, 2);
  // Checking each scale would part decoding from the products that it should overlap.
  const bool has_extreme_scales =
      Format::kChecksScales && __shfl_sync(kWholeWarp, __ldg(p.weights.has_extreme_scales), 0);
  const auto consume = [&](Ring<Stage>& ring, const WorkTile& work) {
    SwapAbEpilogue epilogues[kPanels];
    // The main loop hides this read, where it has a register to spare.
    TokenFactors<kTokens> factors;
    if constexpr (kTokens <= 32) factors = {p, work};
    float sums[kPanels][kTokens / 2] = {};
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      epilogues[panel] = {p, work,
                          even_row_of(work.first_panel() + first_own_panel<Stage>() + panel)};
      fence_operands(sums[panel]);
    }
    if (is_half_empty<Stage>(p, work) && warpgroup_id() == 1) {
      skip_tile(work.k_tiles, ring);
    } else if (has_extreme_scales) {
      multiply_tile<kTokens, true>(p, work.k_tiles, ring, sums);
    } else {
      with_used_tokens<kTokens>(
          work.rows, [&](auto used) { multiply_tile<used(), false>(p, work.k_tiles, ring, sums); });
    }
    if (!reduce_split_k<kPanels * kTokens / 2>(p, ring, sums[0])) return;
    if constexpr (kMayStream) {
      if (!reduce_stream_k<kPanels * kTokens / 2, kTokens, kConsumerWarps>(p, work, sums[0]))
        return;
    }
    if constexpr (kTokens > 32) factors = {p, work};
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      epilogues[panel].template finish<Format>(p, work, factors, sums[panel]);
    }
    report_finished(p, work, kConsumerWarps);
  };
  run_pipeline<Stage, Registers<kSwapAbRegisters<kTokens>>, kMayStream>(p, map, stages, consume);
#endif
}

// Small tiles are so short that stream-K's bookkeeping costs them 3%, so they have kernels without
// it. A single panel is never streamed.
template <class Format, int kTokens, int kWidth>
cudaError_t launch_a16(const Gemm& p, const Queue& queue) {
  using Stage = A16Stage<Format, kTokens, kWidth>;
  const auto launch =
      p.stream_k.share
          ? launch_pipeline<gemm_a16<Format, kTokens, kWidth, (Stage::kPanels > 1)>, Stage>
          : launch_pipeline<gemm_a16<Format, kTokens, kWidth, kTokens == 128>, Stage>;
  return launch(p, queue, 0);
}

}  // namespace

extern "C" cudaError_t fp8_gemm_a16(const Gemm* p, const Queue* queue) {
  return with_format(p->weights.format, [&](auto format) {
    using Format = decltype(format);
    if constexpr (Format::kTerms == 1) {
      if (tile_is(*p, 8, 64)) return launch_a16<Format, 8, 64>(*p, *queue);
      if (tile_is(*p, 8, 128)) return launch_a16<Format, 8, 128>(*p, *queue);
      if (tile_is(*p, 16, 64)) return launch_a16<Format, 16, 64>(*p, *queue);
      if (tile_is(*p, 16, 128)) return launch_a16<Format, 16, 128>(*p, *queue);
      if (tile_is(*p, 32, 64)) return launch_a16<Format, 32, 64>(*p, *queue);
      if (tile_is(*p, 32, 128)) return launch_a16<Format, 32, 128>(*p, *queue);
      if (tile_is(*p, 64, 128)) return launch_a16<Format, 64, 128>(*p, *queue);
      if (tile_is(*p, 128, 128)) return launch_a16<Format, 128, 128>(*p, *queue);
      if constexpr (!Format::kPromoted && Format::kCodeBytes <= E4M3::kBytes) {
        if (tile_is(*p, 128, 256)) return launch_a16<Format, 128, 256>(*p, *queue);
      }
    }
    return cudaErrorInvalidValue;
  });
}
