// Deals the tiles of a grouped product to thread blocks. A dense product is one group.
#pragma once

#include "formats.cuh"

// What one block multiplies next: `rows` tokens by the strips from `first_strip` on.
struct Work {
  int group, first_row, rows, first_strip;
  int group_tiles;
};

DEVICE int column_tiles(const Gemm& p) {
  return ceil_div(p.weights.strips, p.schedule.tile_strips);
}

// The steps of K that this block sums. Each term of the tokens counts as a step.
struct Steps {
  int begin, end;

  DEVICE explicit Steps(const Gemm& p) {
    const int steps = p.weights.steps * p.tokens.terms, split = p.schedule.split;
    const int rank = blockIdx.x % split;
    begin = steps * rank / split;
    end = steps * (rank + 1) / split;
  }
};

// Calls `body(work)` for each of this block's tiles. Every warp that calls it sees the same list.
template <int kTokens, class Body>
DEVICE void for_each_work(const Gemm& p, Body body) {
  const Schedule& schedule = p.schedule;
  const int cluster = schedule.split << schedule.paired, tile_rows = kTokens << schedule.paired;
  const int skipped_rows = (blockIdx.x & schedule.paired) * kTokens;
  // `__ldcg`: these reads may precede the wait that refreshes L1.
  const int token_tiles =
      schedule.tiles ? __ldcg(schedule.tile_count) : ceil_div(p.tokens.rows, tile_rows);
  const int columns = column_tiles(p), count = token_tiles * columns;

  // Blocks that run together cover a band of token tiles by a few columns, and so share L2.
  const auto fetch = [&](int index) {
    const int first = index / (schedule.band * columns) * schedule.band;
    const int height = min(schedule.band, token_tiles - first), within = index - first * columns;
    const int tile = first + within % height;
    const int4 found = schedule.tiles
                           ? __ldcg(reinterpret_cast<const int4*>(schedule.tiles + tile))
                           : int4{0, tile * tile_rows, p.tokens.rows - tile * tile_rows, 0};
    return Work{found.x, found.y, found.z, within / height * schedule.tile_strips, found.w};
  };

  int index = blockIdx.x / cluster;
  if (index >= count) return;
  // The next tile is fetched a turn ahead, which hides the read.
  for (Work next = fetch(index); index < count;) {
    Work work = next;
    index += gridDim.x / cluster;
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
  const uint32_t all = work.group_tiles * column_tiles(p) * warps;
  if (lane_id() == 0 && atomicAdd(p.out.finished + work.group, 1) == all - 1) {
    __threadfence_system();
    atomicAdd(p.out.completed + work.group, 1);
  }
}
