// Hopper, FP8 tokens and FP8 weights, for tiles of 32 or 64 tokens.
//
// As in `gemm_a16.cu`, weights lie on the fixed side of the tensor-core tile. But nothing is decoded,
// and the tokens have half the bytes, so it keeps up with memory for more of them.
#include "common/wgmma.cuh"
#include "gemm/epilogue_swap_ab.cuh"
#include "gemm/pipeline.cuh"

// The tensor cores read the codes as they are, so their sums need no factor.
struct Undecoded {
  static constexpr float kSumScale = 1;
};

namespace {

// Each consumer warpgroup has one panel.
template <class Format, int kTokens>
using SwappedStage = Stage<Format, 2 * kPanelRows, kTokens, 1>;

// Multiplies the first `kUsed` tokens of each stage. Each K tile is scaled and added in F32.
template <int kUsed, class Stage, int kSums>
DEVICE void multiply_tile(const Gemm& p, const KTileRange& k_tiles, Ring<Stage>& ring,
                          float (&sums)[kSums]) {
  using Format = typename Stage::Format;
  const int panel = warpgroup_id();
  for (int k_tile = k_tiles.begin; k_tile < k_tiles.end; ++k_tile) {
    const SmemDescriptor weights(ring.next().codes[panel]), tokens(ring.next().tokens);
    Stage& stage = ring.await_full();
    float partial[kUsed / 2];
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      wgmma_e4m3<kUsed>(partial, weights.at(32 * k), tokens.at(32 * k), k > 0);
    }
    wgmma_commit();
    float2 weight_scales{1, 1};
    if constexpr (Format::kPromoted) weight_scales = Format::block_scales(stage.weight_scales(panel));
    const int used = ring.advance_and_peek();
    wgmma_wait<0>();
    fence_operands(partial);
    if (p.tokens.block_scales) {
      const float2* token_scales = reinterpret_cast<const float2*>(stage.token_scales());
#pragma unroll
      for (int i = 0; i < kUsed / 2; i += 2) {
        const float2 pair = token_scales[i / 4 * 4 + lane_id() % 4];
        partial[i] *= pair.x, partial[i + 1] *= pair.y;
      }
    }
    ring.release(used);
    promote(sums, partial, weight_scales);
  }
}

template <class Format, int kTokens, bool kMayStream>
__global__ void __maxnreg__(kSwapAbRegisters<kTokens>)
    gemm_a8_swap_ab(const __grid_constant__ Gemm p, const __grid_constant__ TensorMap map,
                    int stages) {
#ifdef HOPPER_PASS
  using Stage = SwappedStage<Format, kTokens>;
  const auto consume = [&](Ring<Stage>& ring, const WorkTile& work) {
    const SwapAbEpilogue epilogue(p, work, even_row_of(work.first_panel() + threadIdx.x / 128));
    const TokenFactors<kTokens> factors(p, work);
    float sums[kTokens / 2] = {};
    work.rows <= kTokens / 2 ? multiply_tile<kTokens / 2>(p, work.k_tiles, ring, sums)
                             : multiply_tile<kTokens>(p, work.k_tiles, ring, sums);
    if (!reduce_split_k<kTokens / 2>(p, ring, sums)) return;
    if (kMayStream && !reduce_stream_k<kTokens / 2, kTokens, kConsumerWarps>(p, work, sums)) return;
    epilogue.finish<Undecoded>(p, work, factors, sums);
    report_finished(p, work, kConsumerWarps);
  };
  run_pipeline<Stage, Registers<kSwapAbRegisters<kTokens>>, kMayStream>(p, map, stages, consume);
#endif
}

template <class Format, int kTokens>
cudaError_t launch_tile(const Gemm& p, const Queue& queue) {
  using Stage = SwappedStage<Format, kTokens>;
  const auto launch = p.stream_k.share
                          ? launch_pipeline<gemm_a8_swap_ab<Format, kTokens, true>, Stage>
                          : launch_pipeline<gemm_a8_swap_ab<Format, kTokens, false>, Stage>;
  return launch(p, queue, 0);
}

template <class Format>
cudaError_t launch_format(const Gemm& p, const Queue& queue) {
  if (tile_is(p, 32, 128)) return launch_tile<Format, 32>(p, queue);
  return tile_is(p, 64, 128) ? launch_tile<Format, 64>(p, queue) : cudaErrorInvalidValue;
}

}  // namespace

extern "C" cudaError_t fp8_gemm_a8_swap_ab(const Gemm* p, const Queue* queue) {
  if (p->weights.format == TileFormat::Fp8Block) return launch_format<Fp8Block>(*p, *queue);
  return p->weights.format == TileFormat::Fp8 ? launch_format<Fp8>(*p, *queue)
                                              : cudaErrorInvalidValue;
}
