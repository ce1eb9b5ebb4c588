// Hopper, FP8 tokens and FP8 weights: both go to `wgmma` straight from shared memory.
//
// A block multiplies 128 tokens by `kRows` weight rows. Each consumer warpgroup has 64 of the
// tokens.
#include "common/wgmma.cuh"
#include "gemm/epilogue_a8.cuh"
#include "gemm/pipeline.cuh"

namespace {

constexpr int kTokens = 128;

template <class Format, int kRows>
using A8Stage = Stage<Format, kRows, kTokens, 1>;

// The tokens of this warpgroup and the weights, in the stage that comes next.
struct Operands {
  SmemDescriptor tokens, weights;

  template <class Stage>
  DEVICE Operands(const Ring<Stage>& ring, int skipped_rows)
      : tokens(ring.next().tokens[0] + threadIdx.x / 128 * 64 * 128),
        weights(ring.next().codes[0] + skipped_rows * kTileK) {}

  template <int kN>
  DEVICE void multiply(float* sums, int first_row, bool add) const {
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      wgmma_e4m3<kN>(sums, tokens.at(32 * k), weights.at(first_row * kTileK + 32 * k),
                     add || k > 0);
    }
    wgmma_commit();
  }
};

// Multiplies the first `kRows` weight rows. The tensor cores keep the whole sum, in their own short
// precision.
template <int kRows, class Stage, int kSums>
DEVICE void multiply_unpromoted(const WorkTile& work, Ring<Stage>& ring, float (&sums)[kSums]) {
  int in_use = -1;
  for (int k_tile = work.k_tiles.begin; k_tile < work.k_tiles.end; ++k_tile) {
    const Operands operands(ring, Stage::skipped_rows(work.first_weight_row));
    ring.await_full();
    operands.multiply<kRows>(sums, 0, true);
    wgmma_wait<1>();
    if (in_use >= 0) ring.release(in_use);
    in_use = ring.advance_and_peek();
  }
  wgmma_wait<0>();
  if (in_use >= 0) ring.release(in_use);
  fence_operands(sums);
}

// Each K tile is scaled and added in F32. One warpgroup does that while the other multiplies.
template <int kRows, class Stage, int kSums>
DEVICE void multiply_promoted(const Gemm& p, const WorkTile& work, Ring<Stage>& ring,
                              float (&sums)[kSums]) {
  using Format = typename Stage::Format;
  // A unit of weight rows lies in one panel, and so has one pair of scales.
  constexpr int kUnitRows = Stage::kUnitRows, kUnits = kRows / kUnitRows, kUnitSums = kUnitRows / 2;
  const int token = in_register(Fp8Epilogue<kRows>::token(0));
  const int skipped_rows = Stage::skipped_rows(work.first_weight_row);
  const bool has_token_scales = p.tokens.block_scales;
  // The widest tile has registers for the partial sums of only half of its rows.
  constexpr int kPartUnits = kRows == 256 ? kUnits / 2 : kUnits;
  float partial[kUnitSums * kPartUnits];
  Operands operands(ring, skipped_rows);
  for (int k_tile = work.k_tiles.begin; k_tile < work.k_tiles.end; ++k_tile) {
    Stage& stage = ring.await_full();
    // Read first, so that no product waits behind them.
    float token_scales[2];
    float2 weight_scales[kUnits];  // Of even and odd rows.
#pragma unroll
    for (int i = 0; i < 2; ++i) token_scales[i] = stage.token_scales()[token + 8 * i];
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      weight_scales[unit] = {1, 1};
      if constexpr (Format::kPromoted) {
        const int panel = (skipped_rows + unit * kUnitRows) / kPanelRows;
        weight_scales[unit] = Format::block_scales(stage.weight_scales(panel));
      }
    }
#pragma unroll
    for (int first_unit = 0; first_unit < kUnits; first_unit += kPartUnits) {
      operands.multiply<kPartUnits * kUnitRows>(partial, first_unit * kUnitRows, false);
      float scales[4 * kPartUnits];  // By unit, parity of the weight row, and token.
#pragma unroll
      for (int n = 0; n < 4 * kPartUnits; ++n) {
        const float2 weight = weight_scales[first_unit + n / 4];
        scales[n] =
            (n / 2 % 2 ? weight.y : weight.x) * (has_token_scales ? token_scales[n % 2] : 1);
      }
      fence_operands(scales);
      const bool ends_k_tile = first_unit + kPartUnits == kUnits;
      const int used = ends_k_tile ? ring.advance_and_peek() : 0;
      if (ends_k_tile) operands = Operands(ring, skipped_rows);
      wgmma_wait<0>();
      fence_operands(partial);
      if (ends_k_tile) ring.release(used);
#pragma unroll
      for (int n = 0; n < kUnitSums * kPartUnits; ++n) {
        sums[kUnitSums * first_unit + n] += partial[n] * scales[n / kUnitSums * 4 + n / 2 % 4];
      }
    }
  }
}

template <int kRows, bool kPromoted, class Stage, int kSums>
DEVICE void multiply_tile(const Gemm& p, const WorkTile& work, Ring<Stage>& ring,
                          float (&sums)[kSums]) {
  if constexpr (kPromoted) multiply_promoted<kRows>(p, work, ring, sums);
  if constexpr (!kPromoted) multiply_unpromoted<kRows>(work, ring, sums);
}

// After the ring come the staged rows and the warps' biases, each if it is in use.
template <int kRows>
__host__ DEVICE int staging_bytes(const Gemm& p) {
  return is_staged(p) ? kTokens * sizeof(StagedRow<kRows>) : 0;
}

template <int kRows, class Stage>
DEVICE SharedBiases<kRows>& own_biases(const Gemm& p, const Ring<Stage>& ring) {
  uint8_t* first = reinterpret_cast<uint8_t*>(ring.end()) + staging_bytes<kRows>(p);
  return reinterpret_cast<SharedBiases<kRows>*>(first)[threadIdx.x / 32];
}

// The narrow tile leaves registers for the kernel that rounds the next layer's tokens.
template <int kRows>
constexpr int kRegisters = kRows == 128 ? 128 : 168;

template <class Format, int kRows, bool kPromoted, bool kMayStream, bool kMayUpdate>
__global__ void __maxnreg__(kRegisters<kRows>)
    gemm_a8(const __grid_constant__ Gemm p, const __grid_constant__ TensorMap map, int stages,
            const __grid_constant__ TensorMap output_map) {
#ifdef HOPPER_PASS
  using Stage = A8Stage<Format, kRows>;
  using Epilogue = Fp8Epilogue<kRows>;
  constexpr bool kRowScales = !Format::kPromoted;
  const auto consume = [&](Ring<Stage>& ring, const WorkTile& work) {
    // What the epilogue reads is asked for now, so that the main loop hides the wait.
    float token_scales[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const bool has_factor = has_row_factors(p) && Epilogue::token(i) < work.rows;
      token_scales[i] = has_factor ? row_factor(p, work.first_row + Epilogue::token(i)) : 1;
    }
    const int row = work.first_weight_row + threadIdx.x * 8;
    if (kRowScales && threadIdx.x < kRows / 8 && row < p.weights.rows) {
      prefetch_l1(row_scales_of(p, work, row));
    }
    if (p.out.bias) own_biases<kRows>(p, ring).fetch(p, work);
    if (kMayUpdate && p.out.update.ranks) Epilogue::prefetch_update(p, work);

    float sums[kRows / 2] = {};
    fence_operands(sums);
    const bool has_tokens = __shfl_sync(kWholeWarp, threadIdx.x / 128 * 64 < work.rows, 0);
    if (!has_tokens) {
      skip_tile(work.k_tiles, ring);
    } else if (is_half_empty<Stage>(p, work)) {
      multiply_tile<128, kPromoted>(p, work, ring, sums);
    } else {
      multiply_tile<kRows, kPromoted>(p, work, ring, sums);
    }
    if (p.out.bias) SharedBiases<kRows>::await();
    if (reduce_split_k<kRows / 2>(p, ring, sums) && has_tokens &&
        (!kMayStream || reduce_stream_k<kRows / 2, kTokens, kConsumerWarps>(p, work, sums))) {
      if (p.out.alpha) {
        for (float& scale : token_scales) scale *= p.out.alpha[work.group];
      }
      Epilogue epilogue(p, work, sums);
      epilogue.template scale<kRowScales>(token_scales, own_biases<kRows>(p, ring));
      if constexpr (kMayUpdate) epilogue.add_update();
      epilogue.store(reinterpret_cast<StagedRow<kRows>*>(ring.end()), output_map);
    }
    report_finished(p, work, kConsumerWarps);
  };
  run_pipeline<Stage, Registers<kRegisters<kRows>>, kMayStream>(p, map, stages, consume);
#endif
}

template <class Format, int kRows, bool... kOptions>
constexpr auto kLaunch =
    launch_pipeline<gemm_a8<Format, kRows, kOptions...>, A8Stage<Format, kRows>, TensorMap>;

template <class Format, int kRows, bool kPromoted>
cudaError_t launch_tile(const Gemm& p, const Queue& queue) {
  const int bias_bytes = p.out.bias ? kConsumerWarps * sizeof(SharedBiases<kRows>) : 0;
  TensorMap output_map{};
  if (is_staged(p) && !make_output_map<kRows>(output_map, p)) return cudaErrorInvalidValue;
  // Even unused, the code for stream-K or for an update slows the main loop.
  const auto launch = p.stream_k.share     ? kLaunch<Format, kRows, kPromoted, true, true>
                      : p.out.update.ranks ? kLaunch<Format, kRows, kPromoted, false, true>
                                           : kLaunch<Format, kRows, kPromoted, false, false>;
  return launch(p, queue, staging_bytes<kRows>(p) + bias_bytes, output_map);
}

template <class Format, bool kPromoted>
cudaError_t launch_a8(const Gemm& p, const Queue& queue) {
  const int width = p.schedule.tile_width;
  if (width == 256) return launch_tile<Format, 256, kPromoted>(p, queue);
  if (width == 192) return launch_tile<Format, 192, kPromoted>(p, queue);
  if (width == 160) return launch_tile<Format, 160, kPromoted>(p, queue);
  return launch_tile<Format, 128, kPromoted>(p, queue);
}

}  // namespace

extern "C" cudaError_t fp8_gemm_a8(const Gemm* p, const Queue* queue) {
  if (p->weights.format == TileFormat::Fp8Block) return launch_a8<Fp8Block, true>(*p, *queue);
  if (p->weights.format != TileFormat::Fp8) return cudaErrorInvalidValue;
  return p->schedule.promoted ? launch_a8<Fp8, true>(*p, *queue)
                              : launch_a8<Fp8, false>(*p, *queue);
}
