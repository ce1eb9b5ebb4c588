// What a MoE layer does around its two products: route, sort into tiles, and add up.
#include <algorithm>

#include "route.cuh"
#include "source.cuh"

namespace {

constexpr int kSharedWords = 48 * 1024 / 4;

extern __shared__ uint32_t shared_words[];

DEVICE void route_tokens(const Route& p, uint32_t* ids, uint32_t* shared) {
  const int warp = threadIdx.x / 32, warps = blockDim.x / 32;
  TokenRouter router(p, shared + warp * TokenRouter::shared_words(p));
  for (int token = blockIdx.x * warps + warp; token < p.tokens; token += gridDim.x * warps) {
    router.route(token, ids);
  }
}

__global__ void route(const __grid_constant__ Route p) {
  take_turn();
  route_tokens(p, p.ids, shared_words);
}

// Exclusive prefix sums of `value(i)` by one warp. Entry `count` is the total.
template <class Value>
DEVICE void prefix_sums(int* sums, int count, Value value) {
  const int each = ceil_div(count, 32);
  const int begin = min(lane_id() * each, count), end = min(begin + each, count);
  int own = 0;
  for (int i = begin; i < end; ++i) own += value(i);
  int running = own;
#pragma unroll
  for (int lanes = 1; lanes < 32; lanes *= 2) {
    const int before = __shfl_up_sync(kWholeWarp, running, lanes);
    if (lane_id() >= lanes) running += before;
  }
  if (lane_id() == 31) sums[count] = running;
  running -= own;
  for (int i = begin; i < end; ++i) sums[i] = running, running += value(i);
}

DEVICE void write_tiles(Tile* tiles, int group, int first_row, int rows, int tile_rows) {
  const int count = ceil_div(rows, tile_rows);
  for (int i = 0; i < count; ++i) {
    tiles[i] = {group, first_row + i * tile_rows, min(tile_rows, rows - i * tile_rows), count};
  }
}

// Every block counts all slots and places its own share of them, so that blocks need no zeroed
// memory and no word from each other. The order within an expert varies, and changes no result.
template <bool kRoutes>
__global__ void __launch_bounds__(1024) plan(const __grid_constant__ Plan p) {
  int* earlier = reinterpret_cast<int*>(shared_words);  // Slots of the blocks before this one.
  int* later = earlier + p.experts;
  int* first_row = later + p.experts;
  int* first_tile = first_row + p.experts + 1;
  for (int e = threadIdx.x; e < 2 * p.experts; e += blockDim.x) earlier[e] = 0;
  take_turn();
  const int slots = p.route.tokens * p.route.top_k;
  uint32_t* ids = kRoutes ? shared_words + 4 * p.experts + 2 : p.route.ids;
  if constexpr (kRoutes) route_tokens(p.route, ids, ids + slots);
  __syncthreads();

  const int share = kRoutes ? slots : ceil_div<int>(slots, gridDim.x);
  const int begin = blockIdx.x * share, end = min(begin + share, slots);
  const auto expert_of = [&](int slot) { return ids[slot] - p.first_expert; };
  // Reads come in batches, since none may pass an atomic.
  constexpr int kBatch = kRoutes ? 1 : 16;
  for (int first = threadIdx.x; first < slots; first += kBatch * blockDim.x) {
    uint32_t experts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int slot = first + i * blockDim.x;
      experts[i] = slot < slots ? expert_of(slot) : UINT_MAX;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      int* counts = first + i * blockDim.x < begin ? earlier : later;
      if (experts[i] < p.experts) atomicAdd(counts + experts[i], 1);
    }
  }
  __syncthreads();

  const auto rows_of = [&](int e) { return earlier[e] + later[e]; };
  if (threadIdx.x < 32) {
    prefix_sums(first_row, p.experts, rows_of);
  } else if (threadIdx.x < 64) {
    prefix_sums(first_tile, p.experts, [&](int e) { return ceil_div(rows_of(e), p.tile_rows); });
  }
  __syncthreads();

  if (blockIdx.x == 0) {
    if (threadIdx.x == 0) *p.tile_count = first_tile[p.experts];
    for (int e = threadIdx.x; e < p.experts; e += blockDim.x) {
      write_tiles(p.tiles + first_tile[e], e, first_row[e], first_row[e + 1] - first_row[e],
                  p.tile_rows);
    }
  }
  for (int slot = begin + threadIdx.x; slot < end; slot += blockDim.x) {
    const uint32_t expert = expert_of(slot);
    const int row = expert < p.experts ? first_row[expert] + atomicAdd(earlier + expert, 1) : -1;
    p.slot_row[slot] = row;
    if (row >= 0) p.source_row[row] = slot / p.route.top_k, p.groups[row] = expert;
    if (slot >= first_row[p.experts]) p.groups[slot] = -1;
  }
}

__global__ void plan_masked(const PlanMasked p) {
  int* first_tile = reinterpret_cast<int*>(shared_words);
  take_turn();
  if (threadIdx.x < 32) {
    prefix_sums(first_tile, p.experts,
                [&](int e) { return ceil_div(count_of(p.counts, e), p.tile_rows); });
  }
  __syncthreads();
  if (threadIdx.x == 0) *p.tile_count = first_tile[p.experts];
  for (int e = threadIdx.x; e < p.experts; e += blockDim.x) {
    const int rows = count_of(p.counts, e);
    write_tiles(p.tiles + first_tile[e], e, e * p.counts.limit, rows, p.tile_rows);
    if (!p.completed) continue;
    p.finished[e] = 0;
    // No product will visit this expert, and its zeros are in place.
    if (rows == 0) atomicAdd(p.completed + e, 1);
  }
}

template <class Word>
__global__ void zero_idle_rows(const ZeroIdleRows p) {
  take_turn();
  const int64_t row_words = p.row_bytes / sizeof(Word), words = p.counts.limit * row_words;
  Word* matrix = reinterpret_cast<Word*>(p.data) + blockIdx.y * words;
  const int64_t first = count_of(p.counts, blockIdx.y) * row_words + blockIdx.x * blockDim.x;
  for (int64_t i = first + threadIdx.x; i < words; i += gridDim.x * blockDim.x) matrix[i] = Word{};
}

constexpr int kCombineThreads = 128, kCombineCols = 8, kRowsInFlight = 8;

// Adds a token's rows in the order of its choices.
template <class Row>
__global__ void __launch_bounds__(kCombineThreads) combine(const Combine p) {
  __shared__ int rows[64];
  __shared__ float weights[64];
  const int64_t token = blockIdx.x;
  // The plan is older than the product before this kernel.
  if (threadIdx.x < p.top_k) {
    rows[threadIdx.x] = __ldcg(p.slot_row + token * p.top_k + threadIdx.x);
    weights[threadIdx.x] = __ldcg(p.weights + token * p.top_k + threadIdx.x);
  }
  __syncthreads();
  take_turn();
  const int col = (blockIdx.y * kCombineThreads + threadIdx.x) * kCombineCols;
  if (col >= p.cols) return;

  using Values = Vector<Row, kCombineCols>;
  const auto row_at = [&](int choice) {
    return static_cast<const Row*>(p.rows) + int64_t{rows[choice]} * p.cols + col;
  };
  const auto is_here = [&](int choice) { return choice < p.top_k && rows[choice] >= 0; };
  float sums[kCombineCols] = {};
  if (p.cols % kCombineCols == 0) {
    for (int first = 0; first < p.top_k; first += kRowsInFlight) {
      Values loaded[kRowsInFlight];
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) {
        if (is_here(first + i)) loaded[i] = *reinterpret_cast<const Values*>(row_at(first + i));
      }
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) {
        if (!is_here(first + i)) continue;
#pragma unroll
        for (int j = 0; j < kCombineCols; ++j)
          sums[j] += weights[first + i] * float(loaded[i].values[j]);
      }
    }
  } else {
    for (int choice = 0; choice < p.top_k; ++choice) {
      if (!is_here(choice)) continue;
      float values[kCombineCols];
      load_floats(values, row_at(choice), p.cols - col);
#pragma unroll
      for (int j = 0; j < kCombineCols; ++j) sums[j] += weights[choice] * values[j];
    }
  }
  with_float_type(p.type, [&](auto tag) {
    store_floats(static_cast<decltype(tag)*>(p.out) + token * p.cols + col, sums, p.cols - col);
  });
}

}  // namespace

extern "C" cudaError_t fp8_route(const Route* p, const Queue* queue) {
  const int words = TokenRouter::shared_words(*p), warps = std::min(4, kSharedWords / words);
  const Shape shape{capped_blocks(ceil_div(p->tokens, warps)), 32u * warps, 4u * warps * words};
  return launch<route>(shape, *queue, *p);
}

extern "C" cudaError_t fp8_plan(const Plan* p, const Queue* queue) {
  const int tokens = p->route.tokens, sort_words = 4 * p->experts + 2;
  const int warp_words = p->route.top_k + TokenRouter::shared_words(p->route);
  const int all_words = sort_words + std::max(tokens, 8) * warp_words;
  // With a warp for every token, one block routes and sorts, which saves a launch.
  if (tokens <= 32 && all_words <= kSharedWords) {
    return launch<plan<true>>({1, 32u * std::max(tokens, 8), 4u * all_words}, *queue, *p);
  }
  if (cudaError_t status = fp8_route(&p->route, queue)) return status;
  const unsigned blocks = std::min(ceil_div(tokens * p->route.top_k, 1024), 64);
  return launch<plan<false>>({blocks, 1024, 4u * sort_words}, *queue, *p);
}

extern "C" cudaError_t fp8_plan_masked(const PlanMasked* p, const Queue* queue) {
  return launch<plan_masked>({1, 256, 4u * (p->experts + 1)}, *queue, *p);
}

extern "C" cudaError_t fp8_zero_idle_rows(const ZeroIdleRows* p, const Queue* queue) {
  const Shape shape{dim3(ceil_div(1024, p->experts), p->experts), 256};
  return p->row_bytes % sizeof(uint4) == 0 ? launch<zero_idle_rows<uint4>>(shape, *queue, *p)
                                           : launch<zero_idle_rows<uint16_t>>(shape, *queue, *p);
}

extern "C" cudaError_t fp8_combine(const Combine* p, const Queue* queue) {
  const Shape shape{dim3(p->tokens, ceil_div(p->cols, kCombineThreads * kCombineCols)),
                    kCombineThreads};
  return p->row_type == Type::Bf16 ? launch<combine<bf16>>(shape, *queue, *p)
                                   : launch<combine<float>>(shape, *queue, *p);
}
