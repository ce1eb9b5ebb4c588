// Hopper, BF16 tokens: weights of any format are decoded in registers and go to `wgmma` from there.
//
// Weights lie on the fixed, 64-row side of the tensor-core tile and tokens on the side that can be
// short, so one main loop serves a single token at memory speed and thousands at tensor-core speed.
#include "epilogue.cuh"
#include "pipeline.cuh"
#include "wgmma.cuh"

namespace {

template <class Format, int kTokens, int kTileStrips>
using A16Stage = Stage<Format, kTileStrips, kTokens, 2>;

// The warpgroups halve the tile's strips, or else the steps of its one strip.
template <class Stage>
DEVICE int first_own_strip() {
  return threadIdx.x / 128 * (Stage::kStrips / 2);
}

// With few tokens two blocks share an SM, so that the next kernel loads while this one computes.
template <int kTokens>
constexpr int kRegisters = kTokens <= 32 ? 80 : 168;

// Multiplies the first `kUsed` tokens of each stage.
template <int kUsed, class Stage, int kStrips, int kSums>
DEVICE void multiply_tile(const Gemm& p, const Steps& steps, Ring<Stage>& ring,
                          float (&sums)[kStrips][kSums]) {
  using Format = typename Stage::Format;
  const int own_strips = first_own_strip<Stage>(),
            team = __shfl_sync(kWholeWarp, threadIdx.x / 128, 0) % Stage::kTeams;
  static_assert(!Format::kPromoted || kStrips == 1,
                "partial sums leave no registers for two strips");
  Operand tokens(ring.next().tokens);
  for (int step = steps.begin + team; step < steps.end; step += Stage::kTeams) {
    Stage& stage = ring.await_full();
    Fragments a[2];
    float partial[kUsed / 2];
    // Piece i is half i / kStrips of strip i % kStrips.
    const auto decode = [&](int piece) {
      const int strip = own_strips + piece % kStrips;
      const TileView tile{stage.codes[strip], stage.weight_scales(strip), p.weights};
      Format::decode(tile, piece / kStrips, 0, a[piece % 2]);
    };
    const auto multiply = [&](int piece) {
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        wgmma_bf16<kUsed>(Format::kPromoted ? partial : sums[piece % kStrips], a[piece % 2][k],
                          tokens.at(piece / kStrips * sizeof stage.tokens[0] + 32 * k),
                          !Format::kPromoted || piece + k > 0);
      }
    };
    if constexpr (kStrips == 1) {
      decode(0), decode(1);
      pin(a[0]), pin(a[1]);
      begin_products();
      multiply(0), multiply(1);
      commit_products();
    } else {
      // One piece is decoded while the tensor cores read the other.
#pragma unroll
      for (int piece = 0; piece < 4; ++piece) {
        if (piece >= 2) await_products<1>();
        decode(piece);
        begin_products();
        multiply(piece);
        commit_products();
      }
    }
    float2 scales;
    if constexpr (Format::kPromoted) scales = Format::step_scales(stage.weight_scales(own_strips));
    const int used = ring.move_on();
    tokens = Operand(ring.next().tokens);
    // The other warpgroup keeps the tensor cores busy over this wait.
    await_products<0>();
    ring.release(used);
    if constexpr (Format::kPromoted) {
      pin(partial);
      promote(sums[0], partial, scales);
    }
  }
#pragma unroll
  for (auto& strip : sums) pin(strip);
}

template <class Format, int kTokens, int kTileStrips>
__global__ void __maxnreg__(kRegisters<kTokens>)
    gemm_a16(const __grid_constant__ Gemm p, const __grid_constant__ CUtensorMap map, int stages) {
#ifdef HOPPER_PASS
  using Stage = A16Stage<Format, kTokens, kTileStrips>;
  constexpr int kStrips = ceil_div(kTileStrips, 2);
  const auto consume = [&](Ring<Stage>& ring, const Steps& steps, const Work& work) {
    StripEpilogue epilogues[kStrips];
    float sums[kStrips][kTokens / 2] = {};
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      epilogues[strip] = {p, work, work.first_strip + first_own_strip<Stage>() + strip};
      pin(sums[strip]);
    }
    // An expert's last tile is often nearly empty.
    if (kTokens == 128 && work.rows <= 32) {
      multiply_tile<kTokens == 128 ? 32 : kTokens>(p, steps, ring, sums);
    } else {
      multiply_tile<kTokens>(p, steps, ring, sums);
    }
    if (!add_parts<kStrips * kTokens / 2>(p, ring, sums[0])) return;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) epilogues[strip].finish(p, work, sums[strip]);
    report_finished(p, work, kConsumerWarps);
  };
  run_pipeline<Stage, Registers<kRegisters<kTokens>>>(p, map, stages, consume);
#endif
}

template <class Format, int kTokens, int kTileStrips>
cudaError_t launch_a16(const Gemm& p, const Queue& queue) {
  return launch_pipeline<gemm_a16<Format, kTokens, kTileStrips>,
                         A16Stage<Format, kTokens, kTileStrips>>(p, queue);
}

}  // namespace

extern "C" cudaError_t fp8_gemm_a16(const Gemm* p, const Queue* queue) {
  return with_format(p->weights.format, [&](auto format) {
    using Format = decltype(format);
    const auto tile_is = [&](int tokens, int strips) {
      return p->schedule.tile_tokens == tokens && p->schedule.tile_strips == strips;
    };
    if constexpr (Format::kTerms == 1) {
      if (tile_is(8, 1)) return launch_a16<Format, 8, 1>(*p, *queue);
      if (tile_is(8, 2)) return launch_a16<Format, 8, 2>(*p, *queue);
      if (tile_is(16, 1)) return launch_a16<Format, 16, 1>(*p, *queue);
      if (tile_is(16, 2)) return launch_a16<Format, 16, 2>(*p, *queue);
      if (tile_is(32, 1)) return launch_a16<Format, 32, 1>(*p, *queue);
      if (tile_is(32, 2)) return launch_a16<Format, 32, 2>(*p, *queue);
      if (tile_is(64, 2)) return launch_a16<Format, 64, 2>(*p, *queue);
      if (tile_is(128, 2)) return launch_a16<Format, 128, 2>(*p, *queue);
      if constexpr (!Format::kPromoted && Format::kCodeBytes <= E4M3::kBytes) {
        if (tile_is(128, 4)) return launch_a16<Format, 128, 4>(*p, *queue);
      }
    }
    return cudaErrorInvalidValue;
  });
}
