// The start of a MoE layer: routes, and sorts the rows of its GEMMs by expert into tiles.
#include <algorithm>

#include "format/source.cuh"
#include "moe/route.cuh"

namespace {

constexpr int kSharedWords = 47 * 1024 / 4;

extern __shared__ uint32_t shared_words[];

template <int kEach>
DEVICE void route_tokens(const Route& p, uint32_t* ids, uint32_t* shared) {
  const int warp = threadIdx.x / 32, warps = blockDim.x / 32;
  TokenRouter<kEach> router(p, shared + warp * router_words(p));
#pragma unroll 1
  for (int token = blockIdx.x * warps + warp; token < p.tokens; token += gridDim.x * warps) {
    const int64_t first = int64_t{token} * p.top_k;
    router.route(token, ids + first, p.weights + first);
  }
}

template <int kEach>
__global__ void route(const __grid_constant__ Route p) {
  pdl_wait_and_launch_dependents();
  route_tokens<kEach>(p, p.ids, shared_words);
}

// Rows and tiles, of one expert or of several.
struct Extent {
  int rows, tiles;
};

// The block calls `place(e, before, own)` for each expert, and gets the total. `tile_rows` is a
// power of two.
template <class RowsOf, class Place>
DEVICE Extent lay_out(int experts, int tile_rows, RowsOf rows_of, Place place) {
  __shared__ Extent of_warp[32];
  const int warp = threadIdx.x / 32, warps = blockDim.x / 32;
  Extent total{};
#pragma unroll 1
  for (int e = threadIdx.x; e - int(threadIdx.x) < experts; e += blockDim.x) {
    const int rows = e < experts ? rows_of(e) : 0;
    const Extent own{rows, (rows + tile_rows - 1) >> (__ffs(tile_rows) - 1)};
    Extent through = own;
#pragma unroll
    for (int lanes = 1; lanes < 32; lanes *= 2) {
      const int rows = __shfl_up_sync(kWholeWarp, through.rows, lanes);
      const int tiles = __shfl_up_sync(kWholeWarp, through.tiles, lanes);
      if (lane_id() >= lanes) through.rows += rows, through.tiles += tiles;
    }
    if (lane_id() == 31) of_warp[warp] = through;
    __syncthreads();
    const auto total_before = [&](int end) {
      const Extent part = lane_id() < end ? of_warp[lane_id()] : Extent{};
      return Extent{total.rows + __reduce_add_sync(kWholeWarp, part.rows),
                    total.tiles + __reduce_add_sync(kWholeWarp, part.tiles)};
    };
    const Extent before = total_before(warp);
    total = total_before(warps);
    if (e < experts) {
      place(e, {before.rows + through.rows - own.rows, before.tiles + through.tiles - own.tiles},
            own);
    }
    __syncthreads();
  }
  return total;
}

// The rows from one of an expert's tiles to the next: as few as its tiles allow.
DEVICE int spread_rows(Extent own, int tile_rows, int step) {
  if (own.tiles < 2) return tile_rows;
  return (ceil_div<unsigned>(own.rows, own.tiles) + step - 1) & -step;
}

DEVICE void write_tiles(Tile* tiles, int group, int first_row, Extent own, int tile_rows) {
#pragma unroll 1
  for (int i = 0; i < own.tiles; ++i) {
    tiles[i] = {group, first_row + i * tile_rows, min(tile_rows, own.rows - i * tile_rows),
                own.tiles};
  }
}

// Every block counts all slots and places its own share of them, so that blocks need no zeroed
// memory and no word from each other. The order within an expert varies, and changes no result.
//
// Given a `kEach`, one block also routes.
template <int kEach>
__global__ void __launch_bounds__(1024) plan(const __grid_constant__ Plan p) {
  constexpr bool kRoutes = kEach > 0;
  int* earlier = reinterpret_cast<int*>(shared_words);  // Slots of the blocks before this one.
  const int groups = p.experts + p.shared_experts;
  int* later = earlier + groups;
  const int slots = p.route.tokens * p.route.top_k, share = ceil_div<int>(slots, gridDim.x);
  const int begin = blockIdx.x * share, end = min(begin + share, slots);
  uint32_t* ids = kRoutes ? shared_words + 2 * groups : p.route.ids;
  for (int e = threadIdx.x; e < 2 * groups; e += blockDim.x) earlier[e] = 0;
  pdl_wait_and_launch_dependents();
  if constexpr (kRoutes) route_tokens<kEach>(p.route, ids, ids + slots);
  __syncthreads();

  const auto expert_of = [&](int slot) { return ids[slot] - p.first_expert; };
  // Reads come in batches, since none may pass an atomic.
  constexpr int kBatch = kRoutes ? 1 : 8;
#pragma unroll 1
  for (int first = threadIdx.x; first < slots; first += kBatch * blockDim.x) {
    uint32_t experts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int slot = first + i * blockDim.x;
      experts[i] = slot < slots ? expert_of(slot) : UINT_MAX;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int table = int(first + i * blockDim.x) < begin ? 0 : groups;
      if (experts[i] < p.experts) atomicAdd(earlier + table + experts[i], 1);
    }
  }
  __syncthreads();

  int* next_row = earlier;
  const auto rows_of = [&](int e) {
    return e < p.experts ? earlier[e] + later[e] : p.route.tokens;
  };
  const Extent all = lay_out(groups, p.tile_rows, rows_of, [&](int e, Extent before, Extent own) {
    next_row[e] += before.rows;
    if (blockIdx.x > 0) return;
    const int rows = spread_rows(own, p.tile_rows, p.row_step);
    write_tiles(p.tiles + before.tiles, e, before.rows, own, rows);
  });
  if (blockIdx.x == 0 && threadIdx.x == 0) *p.tile_count = all.tiles;
  const int shared_rows = p.route.tokens * p.shared_experts;
#pragma unroll 1
  for (int slot = begin + threadIdx.x; slot < end; slot += blockDim.x) {
    const uint32_t expert = expert_of(slot);
    const int token = slot / p.route.top_k;
    const int row = expert < p.experts ? atomicAdd(next_row + expert, 1) : -1;
    p.slot_row[slot + token * p.shared_experts] = row;
    if (row >= 0) p.source_row[row] = token, p.groups[row] = expert;
    if (row >= 0 && p.row_weights) p.row_weights[row] = p.route.weights[slot];
    if (shared_rows + slot >= all.rows) p.groups[shared_rows + slot] = -1;
  }
  // A shared expert has all tokens, in order.
#pragma unroll 1
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < shared_rows;
       i += gridDim.x * blockDim.x) {
    const int token = i / p.shared_experts, group = p.experts + i % p.shared_experts;
    const int row = next_row[group] + token;
    p.slot_row[i + (token + 1) * p.route.top_k] = row;
    p.source_row[row] = token, p.groups[row] = group;
    if (p.row_weights) p.row_weights[row] = 1;
  }
}

__global__ void plan_masked(const PlanMasked p) {
  pdl_wait_and_launch_dependents();
  const auto rows_of = [&](int e) { return count_of(p.counts, e); };
  const Extent all =
      lay_out(p.experts, p.tile_rows, rows_of, [&](int e, Extent before, Extent own) {
        write_tiles(p.tiles + before.tiles, e, e * p.counts.limit, own, p.tile_rows);
        if (!p.completed) return;
        p.finished[e] = 0;
        // No product will visit this expert, and its zeros are in place.
        if (own.rows == 0) atomicAdd(p.completed + e, 1);
      });
  if (threadIdx.x == 0) *p.tile_count = all.tiles;
}

template <class Word>
__global__ void zero_idle_rows(const ZeroIdleRows p) {
  pdl_wait_and_launch_dependents();
  const int64_t row_words = p.row_bytes / sizeof(Word), words = p.counts.limit * row_words;
  Word* matrix = reinterpret_cast<Word*>(p.data) + blockIdx.y * words;
  const int64_t first = count_of(p.counts, blockIdx.y) * row_words + blockIdx.x * blockDim.x;
  for (int64_t i = first + threadIdx.x; i < words; i += gridDim.x * blockDim.x) matrix[i] = Word{};
}

}  // namespace

extern "C" cudaError_t fp8_route(const Route* p, const Queue* queue) {
  const int words = router_words(*p), warps = std::clamp(kSharedWords / words, 1, 4);
  const LaunchShape shape{capped_blocks(ceil_div(p->tokens, warps)), 32u * warps,
                          4u * warps * words};
  return with_router_size(*p, [&](auto each) { return launch<route<each()>>(shape, *queue, *p); });
}

extern "C" cudaError_t fp8_plan(const Plan* p, const Queue* queue) {
  const int tokens = p->route.tokens, warps = std::max(tokens, 8),
            sort_words = 2 * (p->experts + p->shared_experts);
  const int warp_words = p->route.top_k + router_words(p->route);
  // With a warp for every token, one block routes and sorts, which saves a launch.
  if (p->route.logits && tokens <= 32 && sort_words + warps * warp_words <= kSharedWords) {
    const LaunchShape shape{1, 32u * warps, 4u * (sort_words + warps * warp_words)};
    return with_router_size(p->route,
                            [&](auto each) { return launch<plan<each()>>(shape, *queue, *p); });
  }
  if (p->route.logits) {
    if (cudaError_t status = fp8_route(&p->route, queue)) return status;
  }
  const unsigned blocks = std::min(ceil_div(tokens * p->route.top_k, 1024), 64);
  return launch<plan<0>>({blocks, 1024, 4u * sort_words}, *queue, *p);
}

extern "C" cudaError_t fp8_plan_masked(const PlanMasked* p, const Queue* queue) {
  return launch<plan_masked>({1, 256}, *queue, *p);
}

extern "C" cudaError_t fp8_zero_idle_rows(const ZeroIdleRows* p, const Queue* queue) {
  const LaunchShape shape{dim3(ceil_div(1024, p->experts), p->experts), 256};
  return p->row_bytes % sizeof(uint4) == 0 ? launch<zero_idle_rows<uint4>>(shape, *queue, *p)
                                           : launch<zero_idle_rows<uint16_t>>(shape, *queue, *p);
}
