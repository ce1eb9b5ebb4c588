// Split K: adds up the sums of the blocks of a cluster, and of the two K slices of a block.
#pragma once

#include "abi/gemm.h"
#include "gemm/ring.cuh"

// Warp w of every K slice sends its sums to the first slice of block w % split, whose warp w adds
// them in a fixed order. Returns whether this warp holds a total. The ring's memory carries them,
// so a block has no further tile.
template <int kSums, class Stage>
DEVICE bool reduce_split_k(const Gemm& p, const Ring<Stage>& ring, float* sums) {
  // The widest tiles have no registers to spare for it.
  if (Stage::kPanels > 2 || p.schedule.split * Stage::kKSlices == 1) return true;
  constexpr int kPartWords = kSums * 8, kPartBytes = kPartWords * sizeof(float4);
  const unsigned split = p.schedule.split, rank = cluster_rank(), parts = split * Stage::kKSlices;
  const unsigned k_slice = threadIdx.x / 32 / Stage::kSliceWarps;
  const unsigned warp = threadIdx.x / 32 % Stage::kSliceWarps, owner = warp % split;
  float4* const first_part = reinterpret_cast<float4*>(ring.begin()) +
                             (warp - owner) * Stage::kKSlices * kPartWords + lane_id();
  float4* const own_part = first_part + (rank * Stage::kKSlices + k_slice) * kPartWords;
  const int owned_warps = (Stage::kSliceWarps + split - 1 - rank) / split;

  // All have done with the ring.
  split > 1 ? cluster_sync() : sync_first_threads<32 * kConsumerWarps>();
  if (owner == rank) {
#pragma unroll
    for (int i = 0; i < kSums; i += 4) {
      own_part[i * 8] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
    }
  } else {
    const uint32_t to = peer_address(own_part, owner);
    const uint32_t barrier = peer_address(&ring.partial_sums(), owner);
#pragma unroll
    for (int i = 0; i < kSums; i += 4) send_to_peer(to + i * 128, sums + i, barrier);
  }
  const int arriving_bytes = owned_warps * (parts - Stage::kKSlices) * kPartBytes;
  threadIdx.x == 0 ? arrive_and_expect(ring.partial_sums(), arriving_bytes)
                   : ring.partial_sums().arrive();
  if (owner != rank || k_slice != 0) return false;

  ring.partial_sums().await(0);
#pragma unroll
  for (int i = 0; i < kSums; ++i) sums[i] = 0;
#pragma unroll 1
  for (int index = 0; index < parts; ++index) {
#pragma unroll
    for (int i = 0; i < kSums; i += 4) {
      const float4 part = first_part[index * kPartWords + i * 8];
      sums[i] += part.x, sums[i + 1] += part.y, sums[i + 2] += part.z, sums[i + 3] += part.w;
    }
  }
  return true;
}

// The shared memory that `reduce_split_k` needs.
template <class Stage>
int split_bytes(int split) {
  constexpr int kPartBytes = Stage::kRows * Stage::kTokens * 4 / Stage::kSliceWarps;
  const int parts = split * Stage::kKSlices;
  return parts > 1 ? ceil_div(Stage::kSliceWarps, split) * parts * kPartBytes : 0;
}
