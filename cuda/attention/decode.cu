// Attention for single queries, which is bound by reading the cache (flash-decoding).
//
// A block takes one split of one query's keys, and up to 16 query heads that share a key head as
// the rows of its products. Its four warps divide a tile's keys for the scores, and the channels
// for the values. A second kernel merges a query's splits in a fixed order.
#include <algorithm>

#include "attention/decode_fp8.cuh"
#include "attention/merge.cuh"
#include "attention/new_token.cuh"
#include "attention/split_kv.cuh"
#include "attention/tile_ring.cuh"

namespace {

constexpr int kWarps = 4, kThreads = 32 * kWarps;
// The tiles that a block asks L2 for before it waits for the new keys.
constexpr int kPrefetchedTiles = 3;

// In a latent cache (MLA) the values are the first channels of the keys. With `kDoesRope` the kernel
// takes a `RopeAndAttend`.
template <class Number, int kKeyCount, int kKeyChannels, int kValueChannels, bool kIsLatent,
          bool kIsFp8, bool kDoesRope = false>
struct Shared {
  using T = Number;
  static constexpr int kKeys = kKeyCount, kKeyWidth = kKeyChannels, kValueWidth = kValueChannels;
  static constexpr bool kLatent = kIsLatent, kFp8 = kIsFp8, kRope = kDoesRope;
  static constexpr int kStages = kKeyWidth == 64 ? 4 : 2;

  // A wider query would not fit a warp's registers, so two warps halve its channels.
  static constexpr int kParts = kKeyWidth > 256 ? 2 : 1;
  using QueryFragments = uint32_t[kKeyWidth / 16 / kParts][4];

  using Ring = TileRing<T, kKeys, kKeyWidth, kStages, kFp8>;
  using Token = std::conditional_t<kRope, NewToken<T, kKeyWidth, kThreads>, CachedToken>;

  Ring rings[kLatent ? 1 : 2];
  KvTile<T, kHeadTile, kKeyWidth> q;
  float scores[kParts][kHeadTile][kKeys + 8];  // The padding spreads four rows over all banks.
  typename Token::Shared token;

  DEVICE Ring& keys() { return rings[0]; }
  DEVICE Ring& values() { return rings[kLatent ? 0 : 1]; }
  static DEVICE int own_part() { return threadIdx.x / 32 % kParts; }

  // This thread's columns 2 t and 2 t + 1 of the eight from `key` on, in one of its two rows.
  DEVICE float2& score_pair(int part, int row, int key) {
    float* scores_of_row = scores[part][lane_id() / 4 + 8 * row];
    return reinterpret_cast<float2*>(scores_of_row + key)[lane_id() % 4];
  }
};

// Each warp computes a quarter of the scores, and all of them get every score.
template <class Shared>
DEVICE void score_tile(Shared& shared, int stage, const typename Shared::QueryFragments& q,
                       float (&scores)[Shared::kKeys / 2]) {
  constexpr int kParts = Shared::kParts, kOwnKeys = Shared::kKeys * kParts / kWarps;
  const int first_key = threadIdx.x / 32 / kParts * kOwnKeys, part = Shared::own_part();
  float own[kOwnKeys / 2] = {};
  shared.keys()[stage].template score<kParts>(own, q, first_key, part);
#pragma unroll
  for (int i = 0; i < kOwnKeys / 4; ++i) {
    shared.score_pair(part, i % 2, first_key + i / 2 * 8) = {own[2 * i], own[2 * i + 1]};
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < Shared::kKeys / 4; ++i) {
    float2 pair = shared.score_pair(0, i % 2, i / 2 * 8);
    if constexpr (kParts == 2) {
      const float2 other = shared.score_pair(1, i % 2, i / 2 * 8);
      pair.x += other.x, pair.y += other.y;
    }
    scores[2 * i] = pair.x, scores[2 * i + 1] = pair.y;
  }
}

template <class Shared>
__global__ void __launch_bounds__(kThreads)
    attend_split(const __grid_constant__ Attend p, const __grid_constant__ RopeAndCache rope) {
  using T = typename Shared::T;
  constexpr int kKeys = Shared::kKeys, kStages = Shared::kStages;
  constexpr int kOwnCols = Shared::kValueWidth / kWarps;
  extern __shared__ __align__(128) uint8_t memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);

  pdl_launch_dependents();
  const SplitWork<kKeys> work(p);
  if (work.splits.count == 0) return;
  const auto [splits, query, first_tile, begin, end, split, kv_head, first_head, heads,
              skipped_heads] = work;
  const auto row_of = [&](int tile) { return work.row_of(p, tile); };
  const auto load = [&](int tile, int64_t row) {
    const int stage = (tile - work.begin) % kStages, rows = work.rows_of(tile);
    if (tile < work.end) {
      shared.keys().template load<kThreads>(stage, {p.keys, row, rows, p.key_width});
      if constexpr (!Shared::kLatent) {
        shared.values().template load<kThreads>(stage, {p.values, row, rows, p.value_width});
      }
    }
    cp_async_commit();
  };

  // Memory is idle while the kernel before this one writes the new keys. A prefetch cannot read
  // them too early, as a load could.
  if (const int tile = begin + threadIdx.x; threadIdx.x < kPrefetchedTiles && tile < end) {
    const int64_t row = row_of(tile);
    Shared::Ring::prefetch({p.keys, row, kKeys, p.key_width});
    if (!Shared::kLatent) Shared::Ring::prefetch({p.values, row, kKeys, p.value_width});
  }
  int64_t first_rows[kStages];
#pragma unroll
  for (int stage = 0; stage < kStages; ++stage) first_rows[stage] = row_of(begin + stage);
  int64_t next_row = row_of(begin + kStages);
  const int64_t first_out = work.first_out(p);
  const int last_tile = query.position / kKeys;
  const typename Shared::Token token(rope, query, shared.token, shared.q);
  if (Shared::kRope) __syncthreads();
  pdl_wait();

  if (!Shared::kRope) {
    shared.q.template load<kThreads>(static_cast<const T*>(p.q) + first_out * p.key_width, heads,
                                     p.key_width);
  }
#pragma unroll
  for (int stage = 0; stage < kStages; ++stage) load(begin + stage, first_rows[stage]);
  if constexpr (Shared::kRope) {
    token.finish({kv_head, first_head, min(heads, kHeadTile), end > last_tile,
                  split == splits.first, skipped_heads == 0},
                 shared.q);
  }
  cp_async_wait<kStages - 1>();
  __syncthreads();
  typename Shared::QueryFragments q;
  shared.q.template to_registers<Shared::kParts>(q, 0, Shared::own_part());

  const int first_col = threadIdx.x / 32 * kOwnCols;
  OnlineSoftmax softmax(p.scale);
  float sums[kOwnCols / 2] = {};
#pragma unroll 1
  for (int tile = begin; tile < end; ++tile) {
    const int stage = (tile - begin) % kStages;
    if constexpr (Shared::kFp8) {
      for (auto& ring : shared.rings) ring.template widen<kThreads>(stage, work.rows_of(tile));
      __syncthreads();
    }
    if constexpr (Shared::kRope) {
      if (tile == last_tile) {
        token.put(query.position % kKeys, shared.keys()[stage], shared.values()[stage]);
        __syncthreads();
      }
    }
    float scores[kKeys / 2];
    score_tile(shared, stage, q, scores);
    if (tile == first_tile || tile == last_tile) {
      mask_scores(scores, tile * kKeys, {query.position, query.position}, p.window);
    }
    softmax.exponentiate(scores);
    softmax.rescale(sums);
    uint32_t weights[kKeys / 16][4];
    to_fragments<T>(scores, weights);
    shared.values()[stage].mix(sums, weights, first_col);
    if (tile + 1 == end) break;
    __syncthreads();
    load(tile + kStages, next_row);
    next_row = row_of(tile + kStages + 1);
    cp_async_wait<kStages - 1>();
    __syncthreads();
  }

  if constexpr (Shared::kFp8) {
#pragma unroll
    for (float& sum : sums) sum *= p.value_scale;
  }
  const int cols = p.value_width - first_col;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const float peak = softmax.peak(row), total = softmax.total(row);
    const int own = lane_id() / 4 + 8 * row;
    if (own >= heads) continue;
    if (splits.count == 1) {
      store_row(static_cast<T*>(p.out) + (first_out + own) * p.value_width + first_col, sums, row,
                1 / (total + sink_weight(p, first_head + own, peak)), cols);
    } else {
      const int64_t index = work.first_partial(p) + own;
      store_row(p.partial_sums + index * p.value_width + first_col, sums, row, 1, cols);
      if (threadIdx.x < 32 && lane_id() % 4 == 0) {
        reinterpret_cast<float2*>(p.partial_totals)[index] = {peak, total};
      }
    }
  }
}

// Launches `kKernel(p, more...)`, whose tiles have `kKeys` keys, and then the merge of its splits.
template <auto kKernel, class T, int kKeys, class... More>
cudaError_t launch_splits(unsigned threads, size_t shared_bytes, const Queue& queue,
                          const Attend& p, const More&... more) {
  const LaunchShape shape{split_blocks(p), threads, shared_bytes};
  const cudaError_t status = launch<kKernel>(shape, queue, p, more...);
  return status || p.splits == 0 ? status : launch_merge<T, kKeys>(p, queue);
}

template <class Shared>
cudaError_t launch_decode(const Attend& p, const RopeAndCache& rope, const Queue& queue) {
  return launch_splits<attend_split<Shared>, typename Shared::T, Shared::kKeys>(
      kThreads, sizeof(Shared), queue, p, rope);
}

template <class T, int kKeys, int kWidth, bool kFp8, bool kRope>
cudaError_t launch_heads(const Attend& p, const RopeAndCache& rope, const Queue& queue) {
  if constexpr (kFp8) {
    using Decoder = Fp8Decoder<T, kWidth>;
    return launch_splits<attend_fp8_split<T, kWidth>, T, kPageTokens>(
        Decoder::kThreads, sizeof(typename Decoder::Shared), queue, p);
  } else {
    return launch_decode<Shared<T, kKeys, kWidth, kWidth, false, false, kRope>>(p, rope, queue);
  }
}

// A head that is narrower than its kernel is padded with zeros in shared memory.
template <class T, bool kFp8, bool kRope>
cudaError_t launch_by_width(const Attend& p, const RopeAndCache& rope, const Queue& queue) {
  const int width = std::max(p.key_width, p.value_width);
  if (width <= 64) return launch_heads<T, 64, 64, kFp8, kRope>(p, rope, queue);
  if (width <= 128) return launch_heads<T, 64, 128, kFp8, kRope>(p, rope, queue);
  if (width <= 256) return launch_heads<T, 32, 256, kFp8, kRope>(p, rope, queue);
  return launch_decode<Shared<T, 16, 512, 512, false, kFp8, kRope>>(p, rope, queue);
}

}  // namespace

extern "C" cudaError_t fp8_attend_decode(const Attend* p, const Queue* queue) {
  return with_cache_type(*p, [&](auto tag, auto is_fp8) {
    using T = decltype(tag);
    constexpr bool kFp8 = decltype(is_fp8)::value;
    return p->values ? launch_by_width<T, kFp8, false>(*p, {}, *queue)
                     : launch_decode<Shared<T, 32, 576, 512, true, kFp8>>(*p, {}, *queue);
  });
}

extern "C" cudaError_t fp8_rope_and_attend(const RopeAndAttend* p, const Queue* queue) {
  return with_half_type(p->attend.dtype, [&](auto tag) {
    return launch_by_width<decltype(tag), false, true>(p->attend, p->rope, *queue);
  });
}
