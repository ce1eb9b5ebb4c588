// Copies from pinned memory whose sources only the GPU knows, so that the host cannot queue them.
#include "abi/offload.h"
#include "common/launch.cuh"
#include "common/ptx.cuh"

namespace {

// A block has one piece in flight.
constexpr int kThreads = 256, kLoads = 4, kPieceBytes = kThreads * kLoads * sizeof(uint4);

__global__ void __launch_bounds__(kThreads) fetch_experts(const __grid_constant__ FetchExperts p) {
  pdl_wait();
  const int pieces = ceil_div<int64_t>(p.stride - p.first_byte, kPieceBytes);
  const int all_pieces = *p.miss_count * pieces;
  for (int piece = blockIdx.x; piece < all_pieces; piece += gridDim.x) {
    const Miss miss = p.misses[piece / pieces];
    const uint8_t* expert = p.host + miss.expert * p.stride;
    const auto byte_of = [&](int load) {
      const int word = load * kThreads + threadIdx.x;
      return p.first_byte + int64_t{piece % pieces} * kPieceBytes + word * int{sizeof(uint4)};
    };
    uint4 words[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (byte_of(i) >= p.stride) break;
      words[i] = __ldcs(reinterpret_cast<const uint4*>(expert + byte_of(i)));
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
#pragma unroll
      for (const ExpertArray& array : p.arrays) {
        const int64_t byte = byte_of(i) - array.offset;
        if (byte < 0 || byte >= array.bytes) continue;
        *reinterpret_cast<uint4*>(array.slots + miss.slot * array.bytes + byte) = words[i];
      }
    }
  }
}

__global__ void fetch_rows(const FetchRows p) {
  pdl_wait_and_launch_dependents();
  const int words = ceil_div<int>(p.row_bytes, sizeof(uint4));
  const int word = blockIdx.y * kThreads + threadIdx.x;
  if (word >= words) return;
  const uint32_t id = p.ids[blockIdx.x];
  // Ones are NaN in every float type.
  union {
    uint4 whole;
    uint16_t halves[8];
  } value{{~0u, ~0u, ~0u, ~0u}};
  const uint4* table = reinterpret_cast<const uint4*>(p.table);
  if (id < p.table_rows) value.whole = __ldcs(table + int64_t{id} * words + word);
  // The rows of `out` have no padding, and so no alignment beyond their elements'.
  uint16_t* row = reinterpret_cast<uint16_t*>(p.out + int64_t{blockIdx.x} * p.row_bytes);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (8 * word + i < p.row_bytes / 2) row[8 * word + i] = value.halves[i];
  }
}

}  // namespace

extern "C" cudaError_t fp8_fetch_experts(const FetchExperts* p, const Queue* queue) {
  return launch<fetch_experts>({unsigned(p->blocks), kThreads}, *queue, *p);
}

extern "C" cudaError_t fp8_fetch_rows(const FetchRows* p, const Queue* queue) {
  const dim3 blocks(p->rows, ceil_div<int>(p->row_bytes, kThreads * sizeof(uint4)));
  return launch<fetch_rows>({blocks, kThreads}, *queue, *p);
}
