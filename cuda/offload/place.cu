// Decides where the experts of one call lie on the GPU. The host takes no part, so a graph can hold it.
#include "common/launch.cuh"
#include "offload/mailbox.cuh"

namespace {

// A use counts half after about 22 more calls.
constexpr float kDecay = 31.f / 32;
// An expert that is used this much more than a cached one is fetched, even if the CPU would be faster.
constexpr float kWorthMoving = 3;

enum class Role : int { Absent, Idle, Hit, Miss };

struct Expert {
  Standing standing;
  Role role;
  bool has_one_row, is_for_cpu;
};

// How many experts in the same role have a lower score, or a higher one if `sign` is negative.
DEVICE int rank_of(int e, const Expert* experts, int count, float sign) {
  const float own = sign * experts[e].standing.score;
  int rank = 0;
#pragma unroll 8
  for (int other = 0; other < count; ++other) {
    const float score = sign * experts[other].standing.score;
    rank += experts[other].role == experts[e].role && (score < own || (score == own && other < e));
  }
  return rank;
}

DEVICE int slot_of(const PlaceExperts& p, int seat) {
  return seat < p.cache_slots ? seat : p.first_staging_slot + seat - p.cache_slots;
}

template <class Body>
DEVICE void for_each(int count, Body body) {
  for (int i = threadIdx.x; i < count; i += blockDim.x) body(i);
  __syncthreads();
}

__global__ void __launch_bounds__(1024) place(const __grid_constant__ PlaceExperts p) {
  extern __shared__ Expert experts[];
  int* victims = reinterpret_cast<int*>(experts + p.experts);
  __shared__ int hits, misses, fetches;
  __shared__ float cpu_share;
  if (threadIdx.x == 0) {
    hits = misses = fetches = 0;
    cpu_share = p.cpu.mailbox ? __ldcv(p.cpu.share) : 0;
  }
  pdl_wait_and_launch_dependents();

  int tiles = *p.tile_count;
  for_each(p.experts, [&](int e) {
    const Standing standing = p.standings[e];
    experts[e] = {standing, standing.seat < p.cache_slots ? Role::Idle : Role::Absent};
    victims[e] = -1;
  });
  for_each(tiles, [&](int tile) {
    // An expert's tiles are consecutive, and the first speaks for them.
    const int e = p.tiles[tile].group;
    if (e >= p.experts || (tile > 0 && p.tiles[tile - 1].group == e)) return;
    experts[e].role = experts[e].role == Role::Idle ? Role::Hit : Role::Miss;
    experts[e].standing.score += 1;
    experts[e].has_one_row = p.tiles[tile].rows == 1 && p.tiles[tile].group_tiles == 1;
    atomicAdd(experts[e].role == Role::Hit ? &hits : &misses, 1);
  });

  // The best miss meets the worst idle expert, the second best the second worst, and so on.
  for_each(p.experts, [&](int e) {
    if (experts[e].role == Role::Idle) victims[rank_of(e, experts, p.experts, 1)] = e;
  });
  for_each(p.experts, [&](int e) {
    if (experts[e].role != Role::Miss) return;
    Standing& own = experts[e].standing;
    const int rank = rank_of(e, experts, p.experts, -1), victim = p.may_evict ? victims[rank] : -1;
    const float lead = victim >= 0 ? own.score - experts[victim].standing.score : 0;
    // The bus takes the best misses: as many as leave neither side waiting long for the other.
    const int first_for_cpu = max(int((misses + 1) * (1 - cpu_share)), misses - kMailboxJobs);
    experts[e].is_for_cpu = rank >= first_for_cpu && experts[e].has_one_row && lead < kWorthMoving;
    if (experts[e].is_for_cpu) return;
    if (lead > 0) {
      const int seat = experts[victim].standing.seat;
      experts[victim].standing.seat = own.seat;
      own.seat = seat;
    }
    p.misses[atomicAdd(&fetches, 1)] = {e, slot_of(p, own.seat)};
  });
  if (p.cpu.mailbox) {
    tiles = post_jobs(p, tiles, [&](int e) { return e < p.experts && experts[e].is_for_cpu; });
  }

  for_each(tiles, [&](int tile) {
    int& group = p.tiles[tile].group;
    group = group < p.experts ? slot_of(p, experts[group].standing.seat)
                              : p.cache_slots + group - p.experts;
  });
  for_each(p.experts, [&](int e) {
    p.standings[e] = {experts[e].standing.seat, kDecay * experts[e].standing.score};
  });
  if (threadIdx.x > 0) return;
  *p.miss_count = fetches;
  p.counters->hits += hits;
  p.counters->misses += misses;
  p.counters->missed_bytes += misses * p.expert_bytes;
}

}  // namespace

extern "C" cudaError_t fp8_place_experts(const PlaceExperts* p, const Queue* queue) {
  const unsigned threads = p->experts <= kMailboxTiles ? kMailboxTiles : 1024;
  return launch<place>({1, threads, p->experts * (sizeof(Expert) + sizeof(int))}, *queue, *p);
}
