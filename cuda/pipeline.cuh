// The frame of both Hopper products: producer warps fill a ring, and two warpgroups drain it.
//
//   warps 0 to 7   multiply
//   warp 8         loads weights
//   warp 9         loads tokens by TMA, or publishes gathered ones
//   warps 10, 11   gather tokens, and copy their scales
#pragma once

#include "producers.cuh"

constexpr int kWeightWarp = 8, kTokenWarp = 9, kPipelineThreads = 384;

// Each thread starts with `kAtLaunch` registers. Then consumers take what producers do not need.
template <int kAtLaunch>
struct Registers {
  static constexpr int kProducer = kAtLaunch == 80 ? 32 : 40;
  static constexpr int kConsumer = (3 * kAtLaunch - kProducer) / 16 * 8;
};

// Split K: the sums of consumer warp w go to block w % split of the cluster, which adds them in the
// order of the blocks. Returns whether this warp holds a total. The ring's memory carries them.
template <int kSums, class Stage>
DEVICE bool add_across_cluster(const Gemm& p, const Ring<Stage>& ring, float* sums) {
  const unsigned split = p.schedule.split;
  if (split == 1) return true;
  const unsigned warp = threadIdx.x / 32, owner = warp % split, rank = cluster_rank();
  float4* const parts =
      reinterpret_cast<float4*>(ring.begin()) + (warp - owner) * kSums * 8 + lane_id();
  if (threadIdx.x == 0) {
    ring.summands().arrive_and_expect(ceil_div(kConsumerWarps - rank, split) * split * kSums * 128);
  }
  cluster_sync();
  const uint32_t to = peer_address(parts + rank * kSums * 8, owner);
  const uint32_t barrier = peer_address(&ring.summands(), owner);
#pragma unroll
  for (int i = 0; i < kSums; i += 4) send_to_peer(to + i * 128, sums + i, barrier);
  if (owner != rank) return false;

  ring.summands().await(0);
#pragma unroll
  for (int i = 0; i < kSums; ++i) sums[i] = 0;
#pragma unroll 1
  for (int from = 0; from < split; ++from) {
#pragma unroll
    for (int i = 0; i < kSums; i += 4) {
      const float4 part = parts[(from * kSums + i) * 8];
      sums[i] += part.x, sums[i + 1] += part.y, sums[i + 2] += part.z, sums[i + 3] += part.w;
    }
  }
  return true;
}

template <class Stage>
DEVICE void produce(const Gemm& p, const CUtensorMap& map, const Steps& steps, Ring<Stage>& ring,
                    int warp) {
  const bool by_tma = p.schedule.tokens_by_tma;
  if (warp == kWeightWarp) {
    if (elect_one()) load_weights(p, steps, ring);
  } else if (warp == kTokenWarp) {
    if (by_tma) prefetch_tensor_map(map);
    take_turn(p.schedule.admits_early);
    if (elect_one()) {
      by_tma ? load_tokens(p, map, steps, ring) : publish_gathered_tokens(p, steps, ring);
    }
  } else {
    await_previous_kernel();
    if (!by_tma) {
      copy_tokens<true>(p, steps, ring);
    } else if (Stage::kSlabs == 1 && p.tokens.step_scales) {
      copy_tokens<false>(p, steps, ring);
    }
  }
  __syncwarp();
}

// Gives each warp its role. `consume(ring, steps, work)` multiplies one tile.
template <class Stage, class Registers, class Consume>
DEVICE void run_pipeline(const Gemm& p, const CUtensorMap& map, int stages, Consume consume) {
  extern __shared__ __align__(1024) uint8_t shared[];
  const bool paired = is_paired<Stage::kTokens>(p);
  // The shuffle keeps the compiler from working the address out anew in every step.
  Ring<Stage> ring(__cvta_shared_to_generic(__shfl_sync(kWholeWarp, shared_address(shared), 0)),
                   stages, paired);
  ring.init(2 + (p.schedule.tokens_by_tma && p.tokens.step_scales ? kCopierThreads : 0));
  const Steps steps(p);
  // The shuffle tells the compiler that the roles do not split a warp.
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
  if (warp < kConsumerWarps) {
    grow_registers<Registers::kConsumer>();
    await_previous_kernel();
    bool worked = false;
    for_each_work<Stage::kTokens>(
        p, [&](const Work& work) { consume(ring, steps, work), worked = true; });
    await_bulk_reads();
    if (p.schedule.split > 1 && !worked) cluster_sync();
  } else {
    shrink_registers<Registers::kProducer>();
    produce(p, map, steps, ring, warp);
    if (p.schedule.split > 1) cluster_sync();
  }
  // A block must outlive the signals that its partner sends it.
  if (paired) cluster_sync();
}

// Launches with as many stages as fit beside `extra_bytes`, which follow the ring.
template <auto kKernel, class Stage>
cudaError_t launch_pipeline(const Gemm& p, const Queue& queue, int extra_bytes = 0) {
  const Schedule& schedule = p.schedule;
  const int fixed_bytes = sizeof(RingBarriers) + extra_bytes;
  const int stages =
      std::min<int>((schedule.shared_bytes - fixed_bytes) / sizeof(Stage), kMostStages);
  const int warp_sum_bytes = Stage::kStrips * kStripRows * Stage::kTokens * 4 / kConsumerWarps;
  const int split_bytes =
      ceil_div(kConsumerWarps, schedule.split) * schedule.split * warp_sum_bytes;
  if (stages < 2 || (schedule.split > 1 && split_bytes > stages * sizeof(Stage))) {
    return cudaErrorInvalidConfiguration;
  }

  CUtensorMap map{};
  if (schedule.tokens_by_tma) {
    const cuuint64_t size[2] = {cuuint64_t(p.tokens.row_bytes), cuuint64_t(p.tokens.rows)};
    const cuuint32_t box[2] = {128, Stage::kTokens}, unit_strides[2] = {1, 1};
    const CUresult status = cuTensorMapEncodeTiled(
        &map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, const_cast<uint8_t*>(p.tokens.data), size, size,
        box, unit_strides, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
        CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (status != CUDA_SUCCESS) return cudaErrorInvalidValue;
  }
  const Shape shape{unsigned(schedule.blocks), kPipelineThreads,
                    fixed_bytes + stages * sizeof(Stage),
                    unsigned(schedule.split << schedule.paired)};
  return launch<kKernel>(shape, queue, p, map, stages);
}
