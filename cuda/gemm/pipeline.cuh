// The warp-specialized pipeline of Hopper's GEMMs: producer warps fill a ring of stages in
// shared memory, and two consumer warpgroups multiply them.
//
//   warps 0 to 7   multiply
//   warp 8         loads weights
//   warp 9         loads tokens by TMA, or publishes gathered ones
//   warps 10, 11   gather tokens, and copy their scales
#pragma once

#include "gemm/producers.cuh"
#include "gemm/split_k.cuh"
#include "gemm/stream_k.cuh"

constexpr int kWeightWarp = 8, kTokenWarp = 9, kPipelineThreads = 384;

// Each thread starts with `kAtLaunch` registers. Then consumers take what producers do not need.
template <int kAtLaunch>
struct Registers {
  static constexpr int kProducer = kAtLaunch == 80 ? 32 : 40;
  static constexpr int kConsumer = (3 * kAtLaunch - kProducer) / 16 * 8;
};

// With few tokens two blocks share an SM, so that the next kernel loads while this one computes.
template <int kTokens>
constexpr int kSwapAbRegisters = kTokens <= 32 ? 80 : 168;

template <class Stage, class Scheduler>
DEVICE void produce(const Gemm& p, const TensorMap& map, Ring<Stage>& ring, Scheduler& tiles,
                    int warp) {
  const bool by_tma = p.schedule.tokens_by_tma;
  if (warp == kWeightWarp) {
    if (elect_one()) load_weights(p, ring, tiles);
  } else if (warp == kTokenWarp) {
    pdl_wait();
    if (elect_one()) load_tokens(p, map, ring, tiles);
  } else {
    pdl_wait();
    if (!by_tma) {
      copy_tokens<true>(p, ring, tiles);
    } else if (Stage::kAtoms == 1 && p.tokens.block_scales) {
      copy_tokens<false>(p, ring, tiles);
    }
  }
  __syncwarp();
}

// The shuffle tells the compiler that a branch on this does not split a warp.
DEVICE int warpgroup_id() { return __shfl_sync(kWholeWarp, threadIdx.x / 128, 0); }

// Whether this is a tile of four panels whose last two lie past the end of the weights.
template <class Stage>
DEVICE bool is_half_empty(const Gemm& p, const WorkTile& work) {
  return Stage::kPanels == 4 &&
         __shfl_sync(kWholeWarp, work.first_panel() + 2 >= p.weights.panels, 0);
}

// For a warpgroup that has nothing to multiply in this tile.
template <class Stage>
DEVICE void skip_tile(const KTileRange& k_tiles, Ring<Stage>& ring) {
#pragma unroll 1
  for (int k_tile = k_tiles.begin; k_tile < k_tiles.end; ++k_tile) {
    ring.await_full();
    ring.release(ring.advance_and_peek());
  }
}

// Gives each warp its role. `consume(ring, work)` multiplies one tile.
template <class Stage, class Registers, bool kMayStream, class Consume>
DEVICE void run_pipeline(const Gemm& p, const TensorMap& map, int stages, Consume consume) {
  extern __shared__ __align__(1024) uint8_t shared[];
  const bool paired = is_paired<Stage::kTokens>(p);
  // The shuffle keeps the compiler from working the address out anew in every K tile.
  Ring<Stage> ring(__cvta_shared_to_generic(__shfl_sync(kWholeWarp, shared_address(shared), 0)),
                   stages, paired, p.schedule.releasing_lanes);
  ring.init(2 + (p.schedule.tokens_by_tma && p.tokens.block_scales ? kCopierThreads : 0));
  // The shuffle tells the compiler that the roles do not split a warp.
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
  if (warp == kTokenWarp && p.schedule.tokens_by_tma) prefetch_tensor_map(map);
  // Where it can, a warp finds its first tile while the kernel before still runs.
  const auto find_tiles = [&] {
    if (p.schedule.tiles && !p.schedule.tiles_are_ready) pdl_wait();
    return TileScheduler<Stage::kTokens, kMayStream>(p);
  };
  if (warp < kConsumerWarps) {
    grow_registers<Registers::kConsumer>();
    ring.advance(warp / Stage::kSliceWarps);
    auto tiles = find_tiles();
    const bool worked = tiles.has_next();
    pdl_wait();
    tiles.for_each([&](const WorkTile& work) { consume(ring, work); });
    await_bulk_reads();
    if (p.schedule.split > 1 && !worked) cluster_sync();
  } else {
    shrink_registers<Registers::kProducer>();
    auto tiles = find_tiles();
    produce(p, map, ring, tiles, warp);
    if (p.schedule.split > 1) cluster_sync();
  }
  // A block must outlive the signals that its partner sends it.
  if (paired) cluster_sync_before_exit();
}

// Launches with as many stages as fit beside `extra_bytes`, which follow the ring.
template <auto kKernel, class Stage, class... More>
cudaError_t launch_pipeline(const Gemm& p, const Queue& queue, int extra_bytes,
                            const More&... more_arguments) {
  const Schedule& schedule = p.schedule;
  const int fixed_bytes = sizeof(RingBarriers) + extra_bytes;
  const int room =
      std::min<int>((schedule.shared_bytes - fixed_bytes) / sizeof(Stage), kMostStages);
  const int stages = room - room % Stage::kKSlices;
  if (stages < 2 || split_bytes<Stage>(schedule.split) > stages * sizeof(Stage)) {
    return cudaErrorInvalidConfiguration;
  }

  TensorMap map{};
  const cuuint64_t row_bytes = p.tokens.row_bytes, rows = p.tokens.readable_rows;
  if (schedule.tokens_by_tma &&
      !make_tensor_map(map, p.tokens.data, CU_TENSOR_MAP_DATA_TYPE_UINT8, {row_bytes, rows},
                       {row_bytes}, {128, cuuint32_t(schedule.box_rows)},
                       CU_TENSOR_MAP_SWIZZLE_128B)) {
    return cudaErrorInvalidValue;
  }
  const LaunchShape shape{unsigned(schedule.blocks), kPipelineThreads,
                          fixed_bytes + stages * sizeof(Stage),
                          unsigned(schedule.split << schedule.paired)};
  return launch<kKernel>(shape, queue, p, map, stages, more_arguments...);
}
