// Reductions over the sampler's blocks. Every thread calls them, and gets the result.
#pragma once

#include "common/candidate.cuh"

constexpr int kThreads = 256, kWarps = kThreads / 32;

// Gives each lane under `kWarps` the value that the last lane of that warp has, and the others 0.
template <class T>
DEVICE T exchange_between_warps(T value) {
  __shared__ T of_warp[kWarps];
  if (lane_id() == 31) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  value = lane_id() < kWarps ? of_warp[lane_id()] : 0;
  __syncthreads();
  return value;
}

DEVICE uint64_t block_max(uint64_t own) { return warp_max(exchange_between_warps(warp_max(own))); }

DEVICE float block_sum(float own) { return warp_sum(exchange_between_warps(warp_sum(own))); }

// The sum over the lanes up to this one, for the first `kLanes` of them.
template <int kLanes, class T>
DEVICE T warp_scan(T value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const T other = __shfl_up_sync(kWholeWarp, value, distance);
    if (lane_id() >= distance) value += other;
  }
  return value;
}

template <class T>
struct Scan {
  // Over the threads before this one, and over all.
  T before, total;
};

template <class T>
DEVICE Scan<T> block_scan(T own) {
  const T in_warp = warp_scan<32>(own), of_warp = exchange_between_warps(in_warp);
  const T warps = warp_scan<kWarps>(of_warp);
  return {__shfl_sync(kWholeWarp, warps - of_warp, threadIdx.x / 32) + in_warp - own,
          __shfl_sync(kWholeWarp, warps, kWarps - 1)};
}

// Calls `take(rank, candidate)` on one thread for each of the block's `count` largest candidates,
// which is 0 once there are no more. `best_under(limit)` is a thread's largest under `limit`.
template <class BestUnder, class Take>
DEVICE void for_each_largest(int count, BestUnder best_under, Take take) {
  if (count == 0) return;
  uint64_t own = best_under(UINT64_MAX);
  for (int rank = 0; rank < count; ++rank) {
    const uint64_t best = block_max(own);
    if (threadIdx.x == rank) take(rank, best);
    if (own == best && best != 0) own = best_under(best);
  }
}
