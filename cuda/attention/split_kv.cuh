// Deals the keys of the decoding queries out to thread blocks in equal shares ("splits").
//
// Lengths are read on the device, so one launch in a CUDA graph serves every step. A query gets
// splits in proportion to its keys, and there are at most `splits + query_count` in all.
#pragma once

#include "attention/softmax.cuh"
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
