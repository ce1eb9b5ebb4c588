// Stream-K: adds up the sums of the blocks that share a tile, through global memory.
#pragma once

#include "gemm/scheduler.cuh"

// Orders this warp's earlier writes, if it has just synchronized, before the flag's.
DEVICE void store_release(uint64_t* flag, uint64_t value) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
}

DEVICE uint64_t load_acquire(const uint64_t* flag) {
  uint64_t value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
  return value;
}

// The block that has a tile's first K tiles owns it. Each warp of the others hands its sums to the
// same warp of the owner, which adds them in the order of K. Returns whether this warp holds a
// total.
template <int kSums, int kTokens, int kWarps>
DEVICE bool reduce_stream_k(const Gemm& p, const WorkTile& work, float* sums) {
  const StreamK& stream_k = p.stream_k;
  const int missing = k_tile_count(p) - work.k_tiles.end, warp = threadIdx.x / 32;
  if (stream_k.share == 0 || (work.k_tiles.begin == 0 && missing == 0)) return true;

  // Part 0 is this block's, and later parts of the tile are those of earlier clusters.
  const auto block_of = [&](int part) { return blockIdx.x - (part << is_paired<kTokens>(p)); };
  const auto flag_of = [&](int part) {
    return stream_k.flags + block_of(part) * kStreamKWarps + warp;
  };
  const auto sums_of = [&](int part) {
    return reinterpret_cast<float4*>(stream_k.partial_sums) +
           (block_of(part) * kWarps + warp) * kSums * 8 + lane_id();
  };
  if (work.k_tiles.begin > 0) {
#pragma unroll
    for (int i = 0; i < kSums; i += 4) {
      __stcg(sums_of(0) + i * 8, float4{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
    }
    __syncwarp();
    if (lane_id() == 0) store_release(flag_of(0), stream_k.launch_id);
    return false;
  }

  const int others = ceil_div(missing, stream_k.share);
  uint64_t* flag = flag_of(min(lane_id() + 1, others));
  // The warp leaves the loop as one, or the main loop could not use uniform registers.
  while (__any_sync(kWholeWarp, load_acquire(flag) != stream_k.launch_id)) continue;
  __syncwarp();
  *flag = 0;  // A replay of a CUDA graph has the same id.
#pragma unroll(kSums <= 16 ? 4 : 1)
  for (int part = 1; part <= others; ++part) {
#pragma unroll
    for (int i = 0; i < kSums; i += 4) {
      const float4 more = __ldcg(sums_of(part) + i * 8);
      sums[i] += more.x, sums[i + 1] += more.y, sums[i + 2] += more.z, sums[i + 3] += more.w;
    }
  }
  return true;
}
