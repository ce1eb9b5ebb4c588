// The GEMM for up to 8 tokens a group, on any chip. It is bound by memory and by latency.
//
// A warp takes 16 weight rows and every `split`th of their K tiles, through a ring of its own, so
// the main loop has no barrier. Blocks are small and short-lived: they spread evenly over the SMs,
// and as they end, the next kernel's blocks take their place and keep memory busy.
#include <algorithm>

#include "gemm/epilogue_swap_ab.cuh"

namespace {

constexpr int kTokenBytes = 2 * kTileK;

// One K tile for each warp. Four warps fill the quarters of one weight tile, each with rows and a K
// tile of its own, so that the format decodes them as it would a whole tile.
template <class WeightFormat, int kTokenCount, int kRingDepth>
struct alignas(128) Stage {
  using Format = WeightFormat;
  static constexpr int kTokens = kTokenCount, kDepth = kRingDepth;
  // A tile's two block scales are copied whole.
  static constexpr int kScaleBytes = Format::kScaleBytes / (Format::kPromoted ? 1 : 4);

  uint8_t codes[kGemvWarps / 4][Format::kCodeBytes];
  uint8_t scales[kGemvWarps][std::max(kScaleBytes, 16)];
  uint8_t tokens[kGemvWarps][kTokens]
                [kTokenBytes + 16];  // The padding spreads them over all banks.
};

// A lane's 16 bytes of a copy into the ring. Offsets are opaque, or the compiler would work them
// out anew for every K tile.
struct Copy {
  const uint8_t* from;
  uint32_t to;

  DEVICE Copy() {}
  DEVICE Copy(const uint8_t* source, const void* ring, const uint8_t* target)
      : from(source), to(in_register(target - static_cast<const uint8_t*>(ring))) {}
};

// One warp's view of the ring. A stage is given by its address.
template <class Stage>
class WarpRing {
  using Format = typename Stage::Format;

 public:
  // `row_group` counts 16 weight rows at a time.
  DEVICE WarpRing(const Gemm& p, const Stage& first, const WorkTile& work, int row_group)
      : p_(p), rows_(work.rows) {
    constexpr int kRun = Format::kWarpRunBytes;
    const uint32_t tile = (work.group * p.weights.panels + row_group / 4) * p.weights.k_tiles;
    const int quarter = row_group % 4, byte = 16 * lane_id();
    codes_ = {row_address(p.weights.codes + quarter * kRun + byte, tile, Format::kCodeBytes),
              &first, first.codes[warp() / 4] + warp() % 4 * kRun + byte};
    const int first_scale = Format::kPromoted ? 0 : quarter * Stage::kScaleBytes;
    scales_ = {row_address(p.weights.scales + first_scale + byte, tile, Format::kScaleBytes),
               &first, first.scales[warp()] + byte};
    // Half a warp copies a token.
#pragma unroll
    for (int i = 0; i < Stage::kTokens / 2; ++i) {
      const int row = min(2 * i + lane_id() / 16, rows_ - 1);
      const int source = work.first_row + row;
      sources_[i] = p.tokens.source_row ? __ldcg(p.tokens.source_row + source) : source;
    }
    tokens_ = {p.tokens.data, &first, first.tokens[warp()][lane_id() / 16] + byte % kTokenBytes};
  }

  DEVICE void load_weights(Stage* stage, int k_tile) const {
    constexpr int kRun = Format::kWarpRunBytes;
    uint8_t* start = reinterpret_cast<uint8_t*>(stage);
    const uint32_t tile = weight_k_tile(p_, k_tile);
    const uint8_t* codes = row_address(codes_.from, tile, Format::kCodeBytes);
#pragma unroll
    for (int byte = 0; byte < Format::kCodeBytes / 4; byte += 32 * 16) {
      const int offset = byte / kRun * 4 * kRun + byte % kRun;
      cp_async_16(start + codes_.to + offset, codes + offset);
    }
    if (16 * lane_id() < Stage::kScaleBytes) {
      cp_async_16(start + scales_.to, row_address(scales_.from, tile, Format::kScaleBytes));
    }
  }

  // Tokens past the last keep old bytes, and give sums that nobody stores.
  DEVICE void load_tokens(Stage* stage, int k_tile) const {
    const uint32_t byte = k_tile * kTokenBytes + 16 * (lane_id() % 16),
                   row_bytes = p_.tokens.row_bytes;
    const uint8_t* column = tokens_.from + min(byte, row_bytes - 16);
#pragma unroll
    for (int i = 0; i < Stage::kTokens / 2; ++i) {
      if (i > 0 && 2 * i >= rows_) break;
      cp_async_16(
          reinterpret_cast<uint8_t*>(stage) + tokens_.to + 2 * i * sizeof stage->tokens[0][0],
          row_address(column, sources_[i], row_bytes), byte < row_bytes);
    }
  }

  DEVICE void multiply(const Stage* stage, float (&sums)[4]) const {
    const uint8_t* scales = stage->scales[Format::kPromoted ? warp() : warp() / 4 * 4];
    const TileView tile{stage->codes[warp() / 4], scales, p_.weights};
    const uint8_t* token = stage->tokens[warp()][lane_id() % Stage::kTokens] + lane_id() / 8 * 16;
    float partial[4] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Fragments a;
      Format::decode(tile, half, 0, a);
#pragma unroll
      for (int k = 0; k < 4; k += 2) {
        uint32_t b[4];
        ldmatrix_x4(b, token + 128 * half + 32 * k);
        mma_bf16(partial, a[k], b[0], b[1]);
        mma_bf16(partial, a[k + 1], b[2], b[3]);
      }
    }
    float2 tile_scales{1, 1};
    if constexpr (Format::kPromoted) tile_scales = Format::block_scales(scales);
    promote(sums, partial, tile_scales);
  }

 private:
  static DEVICE int warp() { return threadIdx.x / 32; }

  const Gemm& p_;
  const int rows_;
  Copy codes_, scales_, tokens_;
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
  const int row_group = (column * kGemvWarps + warp) >> (__ffs(split) - 1);
  const int k_tiles = 16 * row_group < p.weights.rows ? k_tile_count(p) : 0;
  Stage* const stages = static_cast<Stage*>(
      __cvta_shared_to_generic(__shfl_sync(kWholeWarp, shared_address(shared), 0)));
  const WarpRing<Stage> ring(p, *stages, work, row_group);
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
  if (first_k_tile == 0) epilogue = {p, work, 16 * row_group + lane_id() / 4 * 2};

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
  return with_format(p->weights.format, [&](auto format) {
    using Format = decltype(format);
    if constexpr (Format::kTerms == 1) {
      if (p->schedule.tile_tokens == 2) return launch_gemv<Format, 2>(*p, *queue);
      if (p->schedule.tile_tokens == 8) return launch_gemv<Format, 8>(*p, *queue);
    }
    return cudaErrorInvalidValue;
  });
}
