// Deals the keys of the decoding queries out to thread blocks in equal shares ("splits").
//
// Lengths are read on the device, so one launch in a CUDA graph serves every step. A query gets
// splits in proportion to its keys, and there are at most `splits + query_count` in all.
#pragma once

#include "attention/kv_tile.cuh"
#include "common/launch.cuh"

// The tiles of `kKeys` keys that a query sees.
template <int kKeys>
struct VisibleTiles {
  int first, count;

  DEVICE VisibleTiles(int position, int window)
      : first(first_visible(position, window) / kKeys), count(position / kKeys + 1 - first) {}
};

// A query and its splits, which are numbered through all queries.
struct QuerySplits {
  int query, first, count;
};

// The first query for which `is_wanted(QuerySplits)` holds, or one with no splits. Whole warps call
// this together.
template <int kKeys, class IsWanted>
DEVICE QuerySplits find_query(const Attend& p, IsWanted is_wanted) {
  const auto tiles_of = [&](int query) {
    if (query >= p.query_count) return 0;
    return VisibleTiles<kKeys>(__ldg(&p.queries[query].position), p.window).count;
  };
  int tiles = 0;
  for (int query = lane_id(); query < p.query_count; query += 32) tiles += tiles_of(query);
  const int share = ceil_div(__reduce_add_sync(kWholeWarp, tiles), p.splits);

  for (int base = 0, before = 0; base < p.query_count; base += 32) {
    const int count = ceil_div(tiles_of(base + lane_id()), share);
    int through = count;
#pragma unroll
    for (int lanes = 1; lanes < 32; lanes *= 2) {
      const int earlier = __shfl_up_sync(kWholeWarp, through, lanes);
      if (lane_id() >= lanes) through += earlier;
    }
    const QuerySplits own{base + lane_id(), before + through - count, count};
    if (const unsigned found = __ballot_sync(kWholeWarp, is_wanted(own))) {
      const int lane = __ffs(found) - 1;
      return {base + lane, __shfl_sync(kWholeWarp, own.first, lane),
              __shfl_sync(kWholeWarp, own.count, lane)};
    }
    before += __shfl_sync(kWholeWarp, through, 31);
  }
  return {};
}

// The query heads of a block, which share a key head.
constexpr int kHeadTile = 16;

__host__ DEVICE int head_tiles(const Attend& p) {
  return ceil_div(p.heads / p.kv_heads, kHeadTile);
}

inline unsigned split_blocks(const Attend& p) {
  return (p.splits + p.query_count) * p.kv_heads * head_tiles(p);
}

// What this block attends to: nothing, if `splits.count` is zero.
template <int kKeys>
struct SplitWork {
  QuerySplits splits;
  Query query;
  // Tiles of keys.
  int first_visible, begin, end;
  // `heads` counts on to the last of the key head's, and `skipped_heads` those of earlier blocks.
  int split, kv_head, first_head, heads, skipped_heads;

  DEVICE explicit SplitWork(const Attend& p) {
    const int blocks_a_split = p.kv_heads * head_tiles(p), group = p.heads / p.kv_heads;
    split = blockIdx.x / blocks_a_split;
    const auto holds_split = [&](const QuerySplits& of) { return split < of.first + of.count; };
    splits = p.splits ? find_query<kKeys>(p, holds_split) : QuerySplits{split, split, 1};
    if (splits.count == 0) return;
    query = p.queries[splits.query];
    const VisibleTiles<kKeys> visible(query.position, p.window);
    first_visible = visible.first;
    begin = visible.first + visible.count * (split - splits.first) / splits.count;
    end = visible.first + visible.count * (split - splits.first + 1) / splits.count;
    kv_head = blockIdx.x % p.kv_heads;
    skipped_heads = blockIdx.x % blocks_a_split / p.kv_heads * kHeadTile;
    first_head = kv_head * group + skipped_heads, heads = group - skipped_heads;
  }

  // A tile's first row in the pool. Tiles past the end stand for the last.
  DEVICE int64_t row_of(const Attend& p, int tile) const {
    const int key = min(tile, end - 1) * kKeys;
    return cache_row(p, __ldg(p.pages + query.first_page + key / kPageTokens), kv_head, key);
  }

  // The keys that the query sees from a tile's first on.
  DEVICE int rows_of(int tile) const { return query.position + 1 - tile * kKeys; }

  // The first head's row of the queries and results, and of the partial sums.
  DEVICE int64_t first_out(const Attend& p) const {
    return int64_t{query.token} * p.heads + first_head;
  }
  DEVICE int64_t first_partial(const Attend& p) const {
    return int64_t{split} * p.heads + first_head;
  }
};
