// Flash attention for prompts on Hopper, in the manner of FlashAttention-3.
//
//   warps 0 to 7   two warpgroups of 64 queries each
//   warp 8         loads queries, keys and values by TMA
//
// A warpgroup starts the scores of one tile of keys together with the values of the tile before, so
// that its softmax hides behind the second product. Blocks are persistent, and walk the keys from
// the diagonal back.
#include <algorithm>

#include "attention/query_tile.cuh"
#include "attention/wgmma_products.cuh"
#include "common/hopper.cuh"
#include "common/launch.cuh"

namespace {

constexpr int kKeys = 2 * kPageTokens, kThreads = 384;
// Other chips compile an empty kernel.
[[maybe_unused]] constexpr int kConsumerWarps = 8;
constexpr int kBoxBytes = 64 * 128;  // One TMA copy: 64 rows of 64 channels.

// 128 rows of 16-bit numbers, as swizzled panels of 64 channels.
template <int kWidth>
struct alignas(1024) Panels {
  uint8_t boxes[kWidth / 64][2][kBoxBytes];
};

// The barriers of a ring of buffers. `use` counts the buffers that have passed through it.
template <int kBuffers>
struct RingBarriers {
  Barrier full[kBuffers], empty[kBuffers];

  DEVICE void init(int releasing_lanes) {
    for (int i = 0; i < kBuffers; ++i)
      full[i].init(1), empty[i].init(kConsumerWarps * releasing_lanes);
  }
  DEVICE Barrier& await_empty(unsigned use) {
    empty[use % kBuffers].await(use / kBuffers % 2 ^ 1);
    return full[use % kBuffers];
  }
  DEVICE void await_full(unsigned use) { full[use % kBuffers].await(use / kBuffers % 2); }
  DEVICE void release(unsigned use, bool releases) {
    if (releases) empty[use % kBuffers].arrive();
  }
};

template <int kKeyWidth, int kValueWidth>
struct Shared {
  static constexpr int kStages = kKeyWidth <= 128 ? 3 : 2;

  Panels<kKeyWidth> q, keys[kStages];
  Panels<kValueWidth> values[kStages];
  RingBarriers<1> q_ring;
  RingBarriers<kStages> key_ring, value_ring;
  Barrier ragged_values;
};

struct Maps {
  TensorMap q, keys, values;
};

// This block's work in a round. Rounds run back and forth over the blocks, which evens out the
// falling lengths.
[[maybe_unused]] DEVICE int work_index(int round) {
  return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
}

[[maybe_unused]] DEVICE int first_key_tile(const Attend& p, const FlashWork& work) {
  return first_visible(work.position, p.window) / kKeys;
}

[[maybe_unused]] DEVICE int last_key_tile(const FlashWork& work) {
  return (work.keys() - 1) / kKeys;
}

// Run by one thread. `rows` are those of the two boxes of each panel.
template <int kWidth>
DEVICE void load_panels(Panels<kWidth>& to, const TensorMap& map, int col, int2 rows,
                        Barrier& barrier) {
  barrier.arrive_and_expect(sizeof to);
#pragma unroll
  for (int panel = 0; panel < kWidth / 64; ++panel) {
    tensor_load(to.boxes[panel][0], map, col + 64 * panel, rows.x, barrier);
    tensor_load(to.boxes[panel][1], map, col + 64 * panel, rows.y, barrier);
  }
}

// Run by one warp. A weight of zero would not cancel a NaN in the unused end of a page.
template <int kWidth>
DEVICE void zero_rows_from(Panels<kWidth>& values, int first_row) {
  for (auto& panel : values.boxes) {
    for (int chunk = 8 * first_row + lane_id(); chunk < 8 * kKeys; chunk += 32) {
      reinterpret_cast<uint4*>(panel)[chunk] = {};
    }
  }
  fence_async_proxy();
  __syncwarp();
}

template <int kKeyWidth, int kValueWidth>
DEVICE void produce(const Attend& p, const Maps& maps, Shared<kKeyWidth, kValueWidth>& shared) {
  constexpr int kStages = Shared<kKeyWidth, kValueWidth>::kStages;
  unsigned use = 0, ragged_tiles = 0;
  for (int round = 0; work_index(round) < p.tile_count * p.heads; ++round) {
    const FlashWork work(p, work_index(round));
    const int first = first_key_tile(p, work), last = last_key_tile(work);
    // A page before the window, which the sequence may have given up, or past the sequence's end
    // is read from outside the pool, which gives zeros.
    const int first_page = first_visible(work.position, p.window) / kPageTokens;
    const auto row_of = [&](int page) {
      if (page < first_page || page * kPageTokens >= work.keys()) return -kPageTokens;
      return (__ldg(p.pages + work.first_page + page) * p.kv_heads + work.kv_head) * kPageTokens;
    };
    for (int tile = last; tile >= first; --tile, ++use) {
      const int2 rows{row_of(2 * tile), row_of(2 * tile + 1)};
      Barrier& keys_full = shared.key_ring.await_empty(use);
      if (elect_one()) load_panels(shared.keys[use % kStages], maps.keys, 0, rows, keys_full);
      if (tile == last) {
        Barrier& q_full = shared.q_ring.await_empty(round);
        const int2 tokens{work.token, work.token + 64};
        if (elect_one()) load_panels(shared.q, maps.q, work.head * kKeyWidth, tokens, q_full);
      }
      auto& values = shared.values[use % kStages];
      Barrier& values_full = shared.value_ring.await_empty(use);
      const bool is_ragged = tile == last && work.keys() % kPageTokens != 0;
      if (elect_one()) {
        load_panels(values, maps.values, 0, rows, is_ragged ? shared.ragged_values : values_full);
      }
      if (is_ragged) {
        shared.ragged_values.await(ragged_tiles++ % 2);
        zero_rows_from(values, work.keys() % kKeys);
        if (elect_one()) values_full.arrive();
      }
    }
  }
}

// A warpgroup's walk through the rings.
template <class T, int kKeyWidth, int kValueWidth>
class Consumer {
 public:
  DEVICE Consumer(Shared<kKeyWidth, kValueWidth>& shared, int warpgroup, bool releases)
      : shared_(shared),
        q_(shared.q.boxes[0][warpgroup]),
        keys_(shared.keys),
        values_(shared.values),
        releases_(releases) {}

  DEVICE void attend(const Attend& p, const FlashWork& work) {
    OnlineSoftmax softmax(p.scale);
    float scores[kKeys / 2], sums[kValueWidth / 2] = {};
    uint32_t weights[kKeys / 16][4];
    const int first = first_key_tile(p, work), last = last_key_tile(work);

    shared_.key_ring.await_full(use_);
    shared_.q_ring.await_full(works_);
    start_scores(scores);
    wgmma_wait<0>();
    finish_scores(scores, last == first);
    work.mask(scores, last * kKeys, p.window);
    softmax.exponentiate(scores);
    to_fragments<T>(scores, weights);
    shared_.value_ring.await_full(use_);

#pragma unroll 1
    for (int tile = last - 1; tile >= first; --tile) {
      shared_.key_ring.await_full(++use_);
      fence_operands(sums), fence_operands(weights);
      start_scores(scores);
      start_values(sums, weights, use_ - 1);
      wgmma_wait<1>();
      finish_scores(scores, tile == first);
      work.mask(scores, tile * kKeys, p.window);
      softmax.exponentiate(scores);
      fence_operands(scores);
      // This wait is a loop, which keeps the compiler from moving the next one above the softmax.
      shared_.value_ring.await_full(use_);
      finish_values(sums, weights, use_ - 1);
      softmax.rescale(sums);
      to_fragments<T>(scores, weights);
    }
    fence_operands(sums), fence_operands(weights);
    start_values(sums, weights, use_);
    finish_values(sums, weights, use_);
    ++use_, ++works_;
    work.store<T>(p, softmax, sums, kValueWidth);
  }

 private:
  static constexpr int kStages = Shared<kKeyWidth, kValueWidth>::kStages;
  using Scores = float[kKeys / 2];
  using Sums = float[kValueWidth / 2];
  using Weights = uint32_t[kKeys / 16][4];

  DEVICE void start_scores(Scores& scores) const {
    const uint64_t keys = keys_.at(use_ % kStages * sizeof(Panels<kKeyWidth>));
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kKeyWidth / 16; ++step) {
      const int offset = step / 4 * 2 * kBoxBytes + step % 4 * 32;
      wgmma_scores<T>(scores, q_.at(offset), advanced(keys, offset), step > 0);
    }
    wgmma_commit();
  }

  DEVICE void finish_scores(Scores& scores, bool is_final) const {
    fence_operands(scores);
    shared_.key_ring.release(use_, releases_);
    shared_.q_ring.release(works_, releases_ && is_final);
  }

  DEVICE void start_values(Sums& sums, const Weights& weights, unsigned use) const {
    const uint64_t values = values_.at(use % kStages * sizeof(Panels<kValueWidth>));
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      wgmma_values<T, kValueWidth, 2 * kBoxBytes>(sums, weights[step],
                                                  advanced(values, step * 16 * 128));
    }
    wgmma_commit();
  }

  DEVICE void finish_values(Sums& sums, Weights& weights, unsigned use) const {
    wgmma_wait<0>();
    fence_operands(sums), fence_operands(weights);
    shared_.value_ring.release(use, releases_);
  }

  Shared<kKeyWidth, kValueWidth>& shared_;
  SmemDescriptor q_, keys_, values_;
  unsigned works_ = 0, use_ = 0;
  bool releases_;
};

template <class T, int kKeyWidth, int kValueWidth>
__global__ void __maxnreg__(168)
    flash_wgmma(const __grid_constant__ Attend p, const __grid_constant__ Maps maps) {
#ifdef HOPPER_PASS
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<kKeyWidth, kValueWidth>*>(memory);
  if (threadIdx.x == 0) {
    shared.q_ring.init(p.releasing_lanes);
    shared.key_ring.init(p.releasing_lanes);
    shared.value_ring.init(p.releasing_lanes);
    shared.ragged_values.init(1);
    Barrier::publish_inits();
  }
  __syncthreads();
  pdl_wait_and_launch_dependents();
  // The shuffle tells the compiler that the roles do not split a warp.
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
  if (warp < kConsumerWarps) {
    grow_registers<232>();
    Consumer<T, kKeyWidth, kValueWidth> consumer(shared, warp / 4, lane_id() < p.releasing_lanes);
    for (int round = 0; work_index(round) < p.tile_count * p.heads; ++round) {
      consumer.attend(p, FlashWork(p, work_index(round)));
    }
  } else {
    shrink_registers<40>();
    if (warp == kConsumerWarps) produce(p, maps, shared);
  }
#endif
}

bool make_map(TensorMap& map, const void* data, cuuint64_t rows, cuuint64_t cols) {
  return make_tensor_map(map, data, CU_TENSOR_MAP_DATA_TYPE_UINT16, {cols, rows}, {2 * cols},
                         {64, 64}, CU_TENSOR_MAP_SWIZZLE_128B);
}

template <class T, int kKeyWidth, int kValueWidth>
cudaError_t launch_flash(const Attend& p, const Queue& queue) {
  const cuuint64_t cache_rows = cuuint64_t(p.pool_pages) * p.kv_heads * kPageTokens;
  Maps maps;
  if (!make_map(maps.q, p.q, p.tokens, p.heads * kKeyWidth) ||
      !make_map(maps.keys, p.keys, cache_rows, kKeyWidth) ||
      !make_map(maps.values, p.values, cache_rows, kValueWidth)) {
    return cudaErrorInvalidValue;
  }
  const LaunchShape shape{unsigned(std::min(p.tile_count * p.heads, p.sms)), kThreads,
                          sizeof(Shared<kKeyWidth, kValueWidth>)};
  return launch<flash_wgmma<T, kKeyWidth, kValueWidth>>(shape, queue, p, maps);
}

}  // namespace

extern "C" cudaError_t fp8_attend_flash_wgmma(const Attend* p, const Queue* queue) {
  return with_half_type(p->dtype, [&](auto tag) {
    using T = decltype(tag);
    const auto is = [&](int keys, int values) {
      return p->key_width == keys && p->value_width == values;
    };
    if (is(64, 64)) return launch_flash<T, 64, 64>(*p, *queue);
    if (is(128, 128)) return launch_flash<T, 128, 128>(*p, *queue);
    if (is(192, 128)) return launch_flash<T, 192, 128>(*p, *queue);
    return cudaErrorInvalidValue;
  });
}
