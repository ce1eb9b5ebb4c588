// The GEMM for up to 8 tokens a group, on any chip. It is bound by memory and by latency.
//
// A warp takes 16 weight rows and every `split`th of their K tiles, through a ring of its own, so
// the main loop has no barrier. Blocks are small and short-lived: they spread evenly over the SMs,
// and as they end, the next kernel's blocks take their place and keep memory busy.
#include <algorithm>

#include "gemm/epilogue_swap_ab.cuh"
#include "gemm/strip_stage.cuh"

namespace {

constexpr int kTokenBytes = 2 * kTileK;

// One K tile for each warp.
template <class WeightFormat, int kTokenCount, int kRingDepth>
struct Stage {
  using Format = WeightFormat;
  using Strips = StripStage<Format, kGemvWarps>;
  static constexpr int kTokens = kTokenCount, kDepth = kRingDepth;

  Strips strips;
  // The padding spreads them over all banks.
  uint8_t tokens[kGemvWarps][kTokens][kTokenBytes + 16];
};

// One warp's view of the ring.
template <class Stage>
class WarpRing {
 public:
  // `strip` counts 16 weight rows at a time.
  DEVICE WarpRing(const Gemm& p, const WorkTile& work, int strip)
      : p_(p),
        rows_(work.rows),
        weights_(Stage::Strips::source(p.weights, strip_index(p.weights, work.group, strip))) {
    // Half a warp copies a token.
#pragma unroll
    for (int i = 0; i < Stage::kTokens / 2; ++i) {
      const int source = work.first_row + min(2 * i + lane_id() / 16, rows_ - 1);
      sources_[i] = p.tokens.source_row ? __ldcg(p.tokens.source_row + source) : source;
    }
  }

  DEVICE void load_weights(Stage* stage, int k_tile) const {
    stage->strips.load(weights_, weight_k_tile(p_, k_tile), policy_);
  }

  // Tokens past the last keep old bytes, and give sums that nobody stores.
  DEVICE void load_tokens(Stage* stage, int k_tile) const {
    const uint32_t own = 16 * (lane_id() % 16), byte = k_tile * kTokenBytes + own;
    const uint32_t row_bytes = p_.tokens.row_bytes;
    const uint8_t* column = p_.tokens.data + min(byte, row_bytes - 16);
#pragma unroll
    for (int i = 0; i < Stage::kTokens / 2; ++i) {
      if (i > 0 && 2 * i >= rows_) break;
      cp_async_16(stage->tokens[warp()][2 * i + lane_id() / 16] + own,
                  row_address(column, sources_[i], row_bytes), byte < row_bytes);
    }
  }

  DEVICE void multiply(const Stage* stage, float (&sums)[4]) const {
    stage->strips.multiply(p_.weights, stage->tokens[warp()][lane_id() % Stage::kTokens], sums);
  }

 private:
  static DEVICE int warp() { return threadIdx.x / 32; }

  const Gemm& p_;
  const int rows_;
  const StripSource weights_;
  const uint64_t policy_ = l2_policy(true);
  uint32_t sources_[Stage::kTokens / 2];
};

// Adds up the sums of the `split` warps that share weight rows, into the first of them.
template <class Stage>
DEVICE void reduce_warps(Stage& stage, int split, float (&sums)[4]) {
  const int own = threadIdx.x / 32;
  const auto sums_of = [&](int warp) -> float4& {
    return reinterpret_cast<float4*>(stage.tokens[warp])[lane_id()];
  };
  sums_of(own) = {sums[0], sums[1], sums[2], sums[3]};
  __syncthreads();
  if (own & (split - 1)) return;
#pragma unroll
  for (int other = 1; other < kGemvWarps; ++other) {
    if (other >= split) continue;
    const float4 more = sums_of(own + other);
    sums[0] += more.x, sums[1] += more.y, sums[2] += more.z, sums[3] += more.w;
  }
}

template <class Stage>
__global__ void __launch_bounds__(32 * kGemvWarps, 3) gemv(const __grid_constant__ Gemm p) {
  extern __shared__ __align__(128) uint8_t shared[];
  const Schedule& schedule = p.schedule;
  if (schedule.tiles && !schedule.tiles_are_ready) pdl_wait();
  const int index = divide(blockIdx.x, schedule.n_tiles_reciprocal);
  // Even an idle kernel must not end before the one before it, as the next waits only for this one.
  if (schedule.tiles && index >= __ldcg(schedule.tile_count)) return pdl_wait();
  const int4 tile = token_tile(p, index);
  const WorkTile work{tile.x, tile.y, tile.z};

  const int split = schedule.split, warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
  const int first_k_tile = warp & (split - 1), column = blockIdx.x - index * schedule.n_tiles;
  const int strip = (column * kGemvWarps + warp) >> (__ffs(split) - 1);
  const int k_tiles = 16 * strip < p.weights.rows ? k_tile_count(p) : 0;
  Stage* const stages = static_cast<Stage*>(
      __cvta_shared_to_generic(__shfl_sync(kWholeWarp, shared_address(shared), 0)));
  const WarpRing<Stage> ring(p, work, strip);
#pragma unroll
  for (int i = 0; i < Stage::kDepth; ++i) {
    if (first_k_tile + i * split < k_tiles) ring.load_weights(stages + i, first_k_tile + i * split);
  }
  // The next kernel reads only weights and the plan before its own wait. Its loads should queue
  // right behind this block's last.
  const auto end_loads_before = [&](int k_tile) {
    if (warp == 0 && k_tile >= k_tiles) pdl_launch_dependents();
  };
  end_loads_before(Stage::kDepth * split);
  SwapAbEpilogue epilogue;
  if (first_k_tile == 0) epilogue = {p, work, 16 * strip + lane_id() / 4 * 2};

  pdl_wait();
#pragma unroll
  for (int i = 0; i < Stage::kDepth; ++i) {
    if (first_k_tile + i * split < k_tiles) ring.load_tokens(stages + i, first_k_tile + i * split);
    cp_async_commit();
  }
  float sums[4] = {};
#pragma unroll 1
  for (int stage = 0, k_tile = first_k_tile; k_tile < k_tiles; k_tile += split) {
    cp_async_wait<Stage::kDepth - 1>();
    __syncwarp();
    ring.multiply(stages + stage, sums);
    __syncwarp();
    if (const int ahead = k_tile + Stage::kDepth * split; ahead < k_tiles) {
      ring.load_weights(stages + stage, ahead);
      ring.load_tokens(stages + stage, ahead);
      end_loads_before(ahead + split);
    }
    cp_async_commit();
    stage = stage + 1 == Stage::kDepth ? 0 : stage + 1;
  }
  if (split > 1) reduce_warps(*stages, split, sums);
  if (first_k_tile == 0) epilogue.finish<typename Stage::Format>(p, work, {p, work}, sums);
}

template <class Format>
constexpr int kDeepestRing = Format::kCodeBytes > E4M3::kBytes    ? 2
                             : Format::kCodeBytes == E4M3::kBytes ? 3
                                                                  : 4;

// Launches with the deepest ring that the chip has room for.
template <class Format, int kTokens, int kDepth = kDeepestRing<Format>>
cudaError_t launch_gemv(const Gemm& p, const Queue& queue) {
  using RingStage = Stage<Format, kTokens, kDepth>;
  const int k_tiles = ceil_div(p.weights.k_tiles * p.tokens.terms, p.schedule.split);
  const size_t bytes = std::min(k_tiles, kDepth) * sizeof(RingStage);
  if constexpr (kDepth * sizeof(RingStage) > kPortableSharedBytes) {
    if (bytes > queue.limits.shared_bytes) return launch_gemv<Format, kTokens, kDepth - 1>(p, queue);
  }
  return launch<gemv<RingStage>>({unsigned(p.schedule.blocks), 32 * kGemvWarps, bytes}, queue, p);
}

}  // namespace

extern "C" cudaError_t fp8_gemv(const Gemm* p, const Queue* queue) {
  return with_one_term_format(p->weights.format, [&](auto format) {
    using Format = decltype(format);
    if (p->schedule.tile_tokens == 2) return launch_gemv<Format, 2>(*p, *queue);
    return p->schedule.tile_tokens == 8 ? launch_gemv<Format, 8>(*p, *queue) : cudaErrorInvalidValue;
  });
}
