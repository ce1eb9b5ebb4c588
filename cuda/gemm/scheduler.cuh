// Deals the tiles of a grouped GEMM to thread blocks. A dense GEMM is one group.
#pragma once

#include "abi/gemm.h"
#include "format/tiles.cuh"

// What one block multiplies next: `rows` tokens by the panels from `first_panel` on.
struct WorkTile {
  int group, first_row, rows, first_panel;
  int group_tiles;
};

// `value / d` for a value under 2^31, given 2^63 / d rounded up.
DEVICE unsigned divide(unsigned value, uint64_t reciprocal) {
  return __umul64hi(2 * value, reciprocal);
}

// The K tiles that this block sums. Each term of the tokens counts as a K tile.
struct KTileRange {
  int begin, end;

  DEVICE explicit KTileRange(const Gemm& p) {
    const unsigned k_tiles = p.weights.k_tiles * p.tokens.terms, split = p.schedule.split;
    const unsigned rank = blockIdx.x % split;
    begin = k_tiles * rank / split;
    end = k_tiles * (rank + 1) / split;
  }
};

// Only the largest tiles pair, and the others' loops are the shorter for knowing it.
template <int kTokens>
DEVICE bool is_paired(const Gemm& p) {
  return kTokens == 128 && p.schedule.paired;
}

// Calls `body(work)` for each of this block's tiles. Every warp that calls it sees the same list.
//
// Thread block swizzle: blocks that run together cover a few token tiles by a few weight tiles, and
// so share L2.
template <int kTokens, class Body>
DEVICE void for_each_work_tile(const Gemm& p, Body body) {
  const Schedule& schedule = p.schedule;
  const bool paired = is_paired<kTokens>(p);
  const int tile_rows = kTokens << paired, skipped_rows = (blockIdx.x & paired) * kTokens;
  // `__ldcg`: these reads may precede the wait that refreshes L1.
  const int token_tiles =
      schedule.tiles ? __ldcg(schedule.tile_count) : ceil_div(p.tokens.rows, tile_rows);
  const unsigned count = token_tiles * schedule.n_tiles;
  const int swizzle = 1 << schedule.swizzle_log2;

  // Tiles can be so short that a division would show, so only the last swizzle group has one.
  const auto fetch = [&](unsigned index) {
    const int first = divide(index >> schedule.swizzle_log2, schedule.n_tiles_reciprocal) * swizzle;
    const unsigned height = min(swizzle, token_tiles - first),
                   place = index - first * schedule.n_tiles;
    const int column = height == swizzle ? place >> schedule.swizzle_log2 : place / height;
    const int tile = first + place - column * height;
    const int4 found = schedule.tiles
                           ? __ldcg(reinterpret_cast<const int4*>(schedule.tiles + tile))
                           : int4{0, tile * tile_rows, p.tokens.rows - tile * tile_rows, 0};
    return WorkTile{found.x, found.y, found.z, column * schedule.tile_panels, found.w};
  };

  unsigned index = cluster_id();
  if (index >= count) return;
  // The next tile is fetched one tile ahead, which hides the read.
  for (WorkTile next = fetch(index); index < count;) {
    WorkTile work = next;
    index += cluster_count();
    if (index < count) next = fetch(index);
    work.first_row += skipped_rows;
    work.rows = max(min(work.rows - skipped_rows, kTokens), 0);
    body(work);
  }
}

// The entry for one of this tile's weight rows, in an array over the padded rows of all groups.
DEVICE const float* entry_of(const float* array, const Gemm& p, const WorkTile& work, int row) {
  return array + int64_t{work.group} * p.weights.panels * kPanelRows + row;
}

DEVICE const float* row_scales_of(const Gemm& p, const WorkTile& work, int row) {
  return entry_of(p.weights.row_scales, p, work, row);
}

DEVICE const float* biases_of(const Gemm& p, const WorkTile& work, int row) {
  return entry_of(p.out.bias, p, work, row);
}

// Where row `row` of the GEMM lies among the tokens.
DEVICE int source_row_of(const Tokens& tokens, int row) {
  return tokens.source_row ? tokens.source_row[row] : row;
}

DEVICE bool has_row_factors(const Gemm& p) { return p.tokens.row_scales || p.out.row_weights; }

// What all sums of row `row` of the GEMM are multiplied by: its token's scale and routing weight.
DEVICE float row_factor(const Gemm& p, int row) {
  const float scale = p.tokens.row_scales ? p.tokens.row_scales[source_row_of(p.tokens, row)] : 1;
  return p.out.row_weights ? scale * p.out.row_weights[row] : scale;
}

// Each of a block's `warps` calls this once its stores for `work` are done. The last to do so for
// a group reports the group complete.
DEVICE void report_finished(const Gemm& p, const WorkTile& work, int warps) {
  if (!p.out.completed) return;
  __threadfence();
  __syncwarp();
  const uint32_t all = work.group_tiles * p.schedule.n_tiles * warps;
  if (lane_id() == 0 && atomicAdd(p.out.finished + work.group, 1) == all - 1) {
    __threadfence_system();
    atomicAdd(p.out.completed + work.group, 1);
  }
}
