// Deals the tiles of a grouped product to thread blocks. A dense product is one group.
#pragma once

#include "formats.cuh"

// What one block multiplies next: `rows` tokens by the strips from `first_strip` on.
struct Work {
  int group, first_row, rows, first_strip;
  int group_tiles;
};

// `value / d` for a value under 2^31, given 2^63 / d rounded up.
DEVICE unsigned divide(unsigned value, uint64_t reciprocal) {
  return __umul64hi(2 * value, reciprocal);
}

// The steps of K that this block sums. Each term of the tokens counts as a step.
struct Steps {
  int begin, end;

  DEVICE explicit Steps(const Gemm& p) {
    const unsigned steps = p.weights.steps * p.tokens.terms, split = p.schedule.split;
    const unsigned rank = blockIdx.x % split;
    begin = steps * rank / split;
    end = steps * (rank + 1) / split;
  }
};

// Only the largest tiles pair, and the others' loops are the shorter for knowing it.
template <int kTokens>
DEVICE bool is_paired(const Gemm& p) {
  return kTokens == 128 && p.schedule.paired;
}

// Calls `body(work)` for each of this block's tiles. Every warp that calls it sees the same list.
//
// Blocks that run together cover a band of token tiles by a few columns, and so share L2.
template <int kTokens, class Body>
DEVICE void for_each_work(const Gemm& p, Body body) {
  const Schedule& schedule = p.schedule;
  const bool paired = is_paired<kTokens>(p);
  const int tile_rows = kTokens << paired, skipped_rows = (blockIdx.x & paired) * kTokens;
  // `__ldcg`: these reads may precede the wait that refreshes L1.
  const int token_tiles =
      schedule.tiles ? __ldcg(schedule.tile_count) : ceil_div(p.tokens.rows, tile_rows);
  const unsigned count = token_tiles * schedule.columns;
  const int band = 1 << schedule.band_log2;

  // Tiles can be so short that a division would show, so only the last band has one.
  const auto fetch = [&](unsigned index) {
    const int first = divide(index >> schedule.band_log2, schedule.by_columns) * band;
    const unsigned height = min(band, token_tiles - first),
                   place = index - first * schedule.columns;
    const int column = height == band ? place >> schedule.band_log2 : place / height;
    const int tile = first + place - column * height;
    const int4 found = schedule.tiles
                           ? __ldcg(reinterpret_cast<const int4*>(schedule.tiles + tile))
                           : int4{0, tile * tile_rows, p.tokens.rows - tile * tile_rows, 0};
    return Work{found.x, found.y, found.z, column * schedule.tile_strips, found.w};
  };

  unsigned index = cluster_id();
  if (index >= count) return;
  // The next tile is fetched a turn ahead, which hides the read.
  for (Work next = fetch(index); index < count;) {
    Work work = next;
    index += cluster_count();
    if (index < count) next = fetch(index);
    work.first_row += skipped_rows;
    work.rows = max(min(work.rows - skipped_rows, kTokens), 0);
    body(work);
  }
}

DEVICE const float* row_scales_of(const Gemm& p, const Work& work, int row) {
  return p.weights.row_scales + int64_t{work.group} * p.weights.strips * kStripRows + row;
}

// Where row `row` of the product lies among the tokens.
DEVICE int source_row_of(const Tokens& tokens, int row) {
  return tokens.source_row ? tokens.source_row[row] : row;
}

// Each of a block's `warps` calls this once its stores for `work` are done. The last to do so for
// a group reports the group complete.
DEVICE void report_finished(const Gemm& p, const Work& work, int warps) {
  if (!p.out.completed) return;
  __threadfence();
  __syncwarp();
  const uint32_t all = work.group_tiles * p.schedule.columns * warps;
  if (lane_id() == 0 && atomicAdd(p.out.finished + work.group, 1) == all - 1) {
    __threadfence_system();
    atomicAdd(p.out.completed + work.group, 1);
  }
}
