// Deals the tiles of a grouped GEMM to thread blocks. A dense GEMM is one group.
#pragma once

#include "abi/gemm.h"
#include "format/tiles.cuh"

// The K tiles of a tile that one block sums. Each term of the tokens counts as a K tile.
struct KTileRange {
  int begin, end;
};

// What one block multiplies next: `rows` tokens by the weights from `first_weight_row` on.
struct WorkTile {
  int group, first_row, rows, first_weight_row;
  int group_tiles;
  KTileRange k_tiles;

  DEVICE int first_panel() const { return unsigned(first_weight_row) / kPanelRows; }
};

inline bool tile_is(const Gemm& p, int tokens, int width) {
  return p.schedule.tile_tokens == tokens && p.schedule.tile_width == width;
}

DEVICE int k_tile_count(const Gemm& p) { return p.weights.k_tiles * p.tokens.terms; }

// The weights' K tile that a K tile of the tokens meets. Tokens have one to three terms.
DEVICE int weight_k_tile(const Gemm& p, unsigned k_tile) {
  const uint32_t half_reciprocal =
      p.tokens.terms == 3 ? (1u << 31) / 3 : (1u << 31) >> (p.tokens.terms - 1);
  return __umulhi(2 * k_tile + 1, half_reciprocal);
}

// `value / d` for a value under 2^31, given 2^63 / d rounded up.
DEVICE unsigned divide(unsigned value, uint64_t reciprocal) {
  return __umul64hi(2 * value, reciprocal);
}

// The length of the tile list, or of the one that a dense GEMM implies. `__ldcg`: this read, and
// the next function's, may precede the wait that refreshes L1.
DEVICE int token_tile_count(const Gemm& p, int tile_rows) {
  return p.schedule.tiles ? __ldcg(p.schedule.tile_count) : ceil_div(p.tokens.rows, tile_rows);
}

// A `Tile`.
DEVICE int4 token_tile(const Gemm& p, int index) {
  const int rows = p.schedule.dense_tile_rows;
  return p.schedule.tiles ? __ldcg(reinterpret_cast<const int4*>(p.schedule.tiles + index))
                          : int4{0, index * rows, min(p.tokens.rows - index * rows, rows), 0};
}

// Only the largest tiles pair, and the others' loops are the shorter for knowing it.
template <int kTokens>
DEVICE bool is_paired(const Gemm& p) {
  return kTokens == 128 && p.schedule.paired;
}

// Lists this block's tiles: one of each wave, and then its share of those that stream-K divides.
// Every warp that makes one sees the same list. Fetching a tile ahead hides the read, and costs
// seven registers.
template <int kTokens, bool kMayStream = true, bool kFetchesAhead = true>
class TileScheduler {
 public:
  DEVICE explicit TileScheduler(const Gemm& p) : p_(p), index_(cluster_id()) {
    if (!kMayStream) next_k_tiles_ = k_tiles();
    token_tiles_ = token_tile_count(p, kTokens << is_paired<kTokens>(p));
    end_ = token_tiles_ * p.schedule.n_tiles;
    if (kMayStream && p.stream_k.share) {
      const Share share = own_share();
      const bool spills = share.k_tile + p.stream_k.share > p.stream_k.tile_stride;
      const int tiles = (share.tile < end_) + (spills && share.tile + 1 < end_);
      end_ = p.stream_k.first_tile + tiles * cluster_count();
    }
    if (kFetchesAhead && has_next()) fetch();
  }

  DEVICE bool has_next() const { return index_ < end_; }

  DEVICE WorkTile take() {
    if (!kFetchesAhead) fetch();
    WorkTile work{next_.x, next_.y, next_.z, next_weight_row_, next_.w, next_k_tiles_};
    if (is_paired<kTokens>(p_)) {
      // The two blocks keep in step, so they end soonest with equal halves.
      const int half = min(ceil_div<unsigned>(work.rows, 2 * kTokenStep) * kTokenStep, work.rows);
      work.first_row += blockIdx.x % 2 * half;
      work.rows = blockIdx.x % 2 ? work.rows - half : half;
    }
    index_ += cluster_count();
    if (kFetchesAhead && has_next()) fetch();
    return work;
  }

  template <class Body>
  DEVICE void for_each(Body body) {
    while (has_next()) body(take());
  }

 private:
  // Where a cluster's share begins.
  struct Share {
    unsigned tile, k_tile;
  };

  // Shares are dealt from the last cluster down. A tile's first share then waits only for blocks
  // that were started before it, which cannot deadlock.
  DEVICE Share own_share() const {
    const StreamK& stream_k = p_.stream_k;
    const unsigned start = (cluster_count() - 1 - cluster_id()) * stream_k.share;
    const unsigned tile = start / stream_k.tile_stride;
    return {stream_k.first_tile + tile, start - tile * stream_k.tile_stride};
  }

  DEVICE bool is_streamed() const {
    return kMayStream && p_.stream_k.share && index_ >= p_.stream_k.first_tile;
  }

  // Whether this is the second of the two tiles that a share can touch.
  DEVICE bool is_spill() const { return index_ >= p_.stream_k.first_tile + cluster_count(); }

  DEVICE KTileRange k_tiles() const {
    const int all = k_tile_count(p_);
    if (is_streamed()) {
      const int begin = own_share().k_tile - is_spill() * p_.stream_k.tile_stride;
      return {max(begin, 0), min(begin + p_.stream_k.share, all)};
    }
    const unsigned split = p_.schedule.split;
    if (split == 1) return {0, all};
    const unsigned rank = blockIdx.x % split;
    return {int(all * rank / split), int(all * (rank + 1) / split)};
  }

  // Thread block swizzle: blocks that run together cover a few token tiles by a few weight tiles,
  // and so share L2.
  DEVICE void fetch() {
    const Schedule& schedule = p_.schedule;
    const unsigned index = is_streamed() ? own_share().tile + is_spill() : index_;
    const int swizzle = 1 << schedule.swizzle_log2;
    // Tiles can be so short that a division would show, so only the last swizzle group has one.
    const int first = divide(index >> schedule.swizzle_log2, schedule.n_tiles_reciprocal) * swizzle;
    const unsigned height = min(swizzle, token_tiles_ - first);
    const unsigned place = index - first * schedule.n_tiles;
    const int column = height == swizzle ? place >> schedule.swizzle_log2 : place / height;
    next_ = token_tile(p_, first + place - column * height);
    next_weight_row_ = column * schedule.tile_width;
    if (kMayStream) next_k_tiles_ = k_tiles();
  }

  const Gemm& p_;
  unsigned index_, end_;
  int token_tiles_, next_weight_row_;
  int4 next_;  // A `Tile`.
  KTileRange next_k_tiles_;
};

DEVICE const float* row_scales_of(const Gemm& p, const WorkTile& work, int row) {
  return p.weights.row_scales + row_index(p.weights, work.group, row);
}

DEVICE const float* biases_of(const Gemm& p, const WorkTile& work, int row) {
  return p.out.bias + row_index(p.weights, work.group, row);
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
