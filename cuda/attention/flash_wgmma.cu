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

constexpr int kThreads = 384;
// Other chips compile an empty kernel.
[[maybe_unused]] constexpr int kConsumerWarps = 8;

// Rows of 16-bit numbers, as swizzled panels of 64 channels.
template <int kRows, int kWidth>
struct alignas(1024) Panels {
  // Of one TMA copy, which stays within a page.
  static constexpr int kBoxRows = std::min(kRows, kPageTokens), kPanelBytes = kRows * 128;

  uint8_t panels[kWidth / 64][kPanelBytes];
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

// The wider the head, the fewer keys fit beside its queries.
template <int kKeyChannels, int kValueChannels>
struct Shared {
  static constexpr int kKeyWidth = kKeyChannels, kValueWidth = kValueChannels;
  static constexpr int kKeys = kKeyWidth <= 192 ? 128 : kKeyWidth <= 256 ? 64 : 32;
  static constexpr int kStages = kKeyWidth <= 128 ? 3 : 2;
  // The registers hold the sums of 256 channels. A wider head takes several walks over its keys.
  static constexpr int kCols = std::min(kValueWidth, 256), kWalks = kValueWidth / kCols;
  using Queries = Panels<kQueryTileTokens, kKeyWidth>;
  using Keys = Panels<kKeys, kKeyWidth>;
  using Values = Panels<kKeys, kCols>;

  Queries q;
  Keys keys[kStages];
  Values values[kStages];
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

// One walk over the keys of a tile of queries.
template <class Shared>
struct Walk : FlashWork {
  int first_col;

  DEVICE Walk(const Attend& p, int index)
      : FlashWork(p, index / Shared::kWalks), first_col(index % Shared::kWalks * Shared::kCols) {}

  static __host__ DEVICE int count(const Attend& p) { return p.tile_count * p.heads * Shared::kWalks; }

  DEVICE int first_tile(int window) const { return first_visible(position, window) / Shared::kKeys; }
  DEVICE int last_tile() const { return (keys() - 1) / Shared::kKeys; }
};

// Run by one thread. `rows` are those of the one or two boxes of each panel.
template <int kRows, int kWidth>
DEVICE void load_panels(Panels<kRows, kWidth>& to, const TensorMap& map, int col, int2 rows,
                        Barrier& barrier) {
  arrive_and_expect(barrier, sizeof to);
#pragma unroll
  for (int panel = 0; panel < kWidth / 64; ++panel) {
    tensor_load(to.panels[panel], map, col + 64 * panel, rows.x, barrier);
    if constexpr (kRows > 64) {
      tensor_load(to.panels[panel] + 64 * 128, map, col + 64 * panel, rows.y, barrier);
    }
  }
}

// Run by one warp. A weight of zero would not cancel a NaN in the unused end of a page.
template <int kRows, int kWidth>
DEVICE void zero_rows_from(Panels<kRows, kWidth>& values, int first_row) {
  for (auto& panel : values.panels) {
    for (int chunk = 8 * first_row + lane_id(); chunk < 8 * kRows; chunk += 32) {
      reinterpret_cast<uint4*>(panel)[chunk] = {};
    }
  }
  fence_async_proxy();
  __syncwarp();
}

template <class Shared>
DEVICE void produce(const Attend& p, const Maps& maps, Shared& shared) {
  constexpr int kKeys = Shared::kKeys, kStages = Shared::kStages;
  constexpr int kBoxRows = Shared::Keys::kBoxRows, kBoxesOfPage = kPageTokens / kBoxRows;
  unsigned use = 0, ragged_tiles = 0;
  for (int round = 0; work_index(round) < Walk<Shared>::count(p); ++round) {
    const Walk<Shared> work(p, work_index(round));
    const int first = work.first_tile(p.window), last = work.last_tile();
    // A page before the window, which the sequence may have given up, or past the sequence's end
    // is read from outside the pool, which gives zeros.
    const int first_page = first_visible(work.position, p.window) / kPageTokens;
    const auto row_of = [&](int box) {
      const int page = box / kBoxesOfPage;
      if (page < first_page || page * kPageTokens >= work.keys()) return -kPageTokens;
      return (__ldg(p.pages + work.first_page + page) * p.kv_heads + work.kv_head) * kPageTokens +
             box % kBoxesOfPage * kBoxRows;
    };
    for (int tile = last; tile >= first; --tile, ++use) {
      const int2 rows = kKeys > kBoxRows ? int2{row_of(2 * tile), row_of(2 * tile + 1)}
                                         : int2{row_of(tile), 0};
      Barrier& keys_full = shared.key_ring.await_empty(use);
      if (elect_one()) load_panels(shared.keys[use % kStages], maps.keys, 0, rows, keys_full);
      if (tile == last) {
        Barrier& q_full = shared.q_ring.await_empty(round);
        const int2 tokens{work.token, work.token + 64};
        if (elect_one()) load_panels(shared.q, maps.q, work.head * Shared::kKeyWidth, tokens, q_full);
      }
      auto& values = shared.values[use % kStages];
      Barrier& values_full = shared.value_ring.await_empty(use);
      const bool is_ragged = tile == last && work.keys() % kBoxRows != 0;
      if (elect_one()) {
        load_panels(values, maps.values, work.first_col, rows,
                    is_ragged ? shared.ragged_values : values_full);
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
template <class T, class Shared>
class Consumer {
 public:
  DEVICE Consumer(Shared& shared, int warpgroup, bool releases)
      : shared_(shared),
        q_(shared.q.panels[0] + warpgroup * 64 * 128),
        keys_(shared.keys),
        values_(shared.values),
        releases_(releases) {}

  DEVICE void attend(const Attend& p, const Walk<Shared>& work) {
    OnlineSoftmax softmax(p.scale);
    Scores scores;
    Sums sums = {};
    Weights weights;
    const int first = work.first_tile(p.window), last = work.last_tile();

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
    work.template store<T>(p, softmax, sums, work.first_col, Shared::kValueWidth);
  }

 private:
  static constexpr int kKeys = Shared::kKeys, kStages = Shared::kStages;
  static constexpr int kPanelBytes = Shared::Keys::kPanelBytes;
  using Scores = float[kKeys / 2];
  using Sums = float[Shared::kCols / 2];
  using Weights = uint32_t[kKeys / 16][4];

  DEVICE void start_scores(Scores& scores) const {
    const uint64_t keys = keys_.at(use_ % kStages * sizeof(typename Shared::Keys));
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < Shared::kKeyWidth / 16; ++step) {
      const int panel = step / 4, offset = step % 4 * 32;
      wgmma_scores<T, kKeys>(scores, q_.at(panel * Shared::Queries::kPanelBytes + offset),
                             advanced(keys, panel * kPanelBytes + offset), step > 0);
    }
    wgmma_commit();
  }

  DEVICE void finish_scores(Scores& scores, bool is_final) const {
    fence_operands(scores);
    shared_.key_ring.release(use_, releases_);
    shared_.q_ring.release(works_, releases_ && is_final);
  }

  DEVICE void start_values(Sums& sums, const Weights& weights, unsigned use) const {
    constexpr int kN = Shared::kCols < 128 ? Shared::kCols : 128;
    const uint64_t values = values_.at(use % kStages * sizeof(typename Shared::Values));
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
#pragma unroll
      for (int col = 0; col < Shared::kCols; col += kN) {
        const int offset = col / 64 * kPanelBytes + step * 16 * 128;
        wgmma_values<T, kN, kPanelBytes>(sums + col / 2, weights[step], advanced(values, offset));
      }
    }
    wgmma_commit();
  }

  DEVICE void finish_values(Sums& sums, Weights& weights, unsigned use) const {
    wgmma_wait<0>();
    fence_operands(sums), fence_operands(weights);
    shared_.value_ring.release(use, releases_);
  }

  Shared& shared_;
  SmemDescriptor q_, keys_, values_;
  unsigned works_ = 0, use_ = 0;
  bool releases_;
};

template <class T, class Shared>
__global__ void __maxnreg__(168)
    flash_wgmma(const __grid_constant__ Attend p, const __grid_constant__ Maps maps) {
#ifdef HOPPER_PASS
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.q_ring.init(p.releasing_lanes);
    shared.key_ring.init(p.releasing_lanes);
    shared.value_ring.init(p.releasing_lanes);
    shared.ragged_values.init(1);
    publish_barrier_inits();
  }
  __syncthreads();
  pdl_wait_and_launch_dependents();
  // The shuffle tells the compiler that the roles do not split a warp.
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
  if (warp < kConsumerWarps) {
    grow_registers<232>();
    Consumer<T, Shared> consumer(shared, warp / 4, lane_id() < p.releasing_lanes);
    for (int round = 0; work_index(round) < Walk<Shared>::count(p); ++round) {
      consumer.attend(p, Walk<Shared>(p, work_index(round)));
    }
  } else {
    shrink_registers<40>();
    if (warp == kConsumerWarps) produce(p, maps, shared);
  }
#endif
}

bool make_map(TensorMap& map, const void* data, cuuint64_t rows, cuuint64_t cols,
              cuuint32_t box_rows) {
  return make_tensor_map(map, data, CU_TENSOR_MAP_DATA_TYPE_UINT16, {cols, rows}, {2 * cols},
                         {64, box_rows}, CU_TENSOR_MAP_SWIZZLE_128B);
}

template <class T, int kKeyWidth, int kValueWidth>
cudaError_t launch_flash(const Attend& p, const Queue& queue) {
  using Tiles = Shared<kKeyWidth, kValueWidth>;
  const cuuint64_t cache_rows = cuuint64_t(p.pool_pages) * p.kv_heads * kPageTokens;
  Maps maps;
  if (!make_map(maps.q, p.q, p.tokens, p.heads * kKeyWidth, Tiles::Queries::kBoxRows) ||
      !make_map(maps.keys, p.keys, cache_rows, kKeyWidth, Tiles::Keys::kBoxRows) ||
      !make_map(maps.values, p.values, cache_rows, kValueWidth, Tiles::Values::kBoxRows)) {
    return cudaErrorInvalidValue;
  }
  const LaunchShape shape{unsigned(std::min(Walk<Tiles>::count(p), p.sms)), kThreads, sizeof(Tiles)};
  return launch<flash_wgmma<T, Tiles>>(shape, queue, p, maps);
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
    if (is(256, 256)) return launch_flash<T, 256, 256>(*p, *queue);
    if (is(512, 512)) return launch_flash<T, 512, 512>(*p, *queue);
    return cudaErrorInvalidValue;
  });
}
