// What a block of either flash kernel works on: up to 128 consecutive queries of one head.
#pragma once

#include "attention/softmax.cuh"

struct FlashWork {
  int token, queries, position, first_page;  // `token` and `position` are the first query's.
  int head, kv_head;

  // Tiles are listed longest first, and the heads of a tile are neighbours, so they share L2.
  DEVICE FlashWork(const Attend& p, int index) : head(index % p.heads) {
    const QueryTile tile = p.tiles[index / p.heads];
    const Query& first = p.queries[tile.first_query];
    token = first.token, queries = tile.queries, position = first.position;
    first_page = first.first_page, kv_head = head / (p.heads / p.kv_heads);
  }

  // The end of the keys that any of the queries sees.
  DEVICE int keys() const { return position + queries; }

  // One of this thread's two queries. A warp has 16.
  static DEVICE int own_query(int row) { return threadIdx.x / 32 * 16 + lane_id() / 4 + 8 * row; }

  // Only the tiles on the diagonal and at the far end of the window pay for a mask.
  template <int kCount>
  DEVICE void mask(float (&scores)[kCount], int first_key, int window) const {
    if (first_key + 2 * kCount - 1 > position || first_key < keys() - window) {
      mask_scores(scores, first_key, {position + own_query(0), position + own_query(1)}, window);
    }
  }

  // The sums are the channels from `first_col` on, of a head of `width`.
  template <class T, int kCount>
  DEVICE void store(const Attend& p, const OnlineSoftmax& softmax, const float (&sums)[kCount],
                    int first_col, int width) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float total = softmax.total(row) + sink_weight(p, head, softmax.peak(row));
      if (own_query(row) >= queries) continue;
      const int64_t index = int64_t{token + own_query(row)} * p.heads + head;
      store_row(static_cast<T*>(p.out) + index * width + first_col, sums, row, rcp_approx(total),
                width - first_col);
    }
  }
};
