// The warps that fill the ring. Token rows past `work.rows` get any bytes, and give sums that
// nobody stores.
#pragma once

#include "gemm/ring.cuh"
#include "gemm/scheduler.cuh"

// Run by one thread. Weights depend on no earlier kernel, so it starts before that has ended.
template <class Stage, class Scheduler>
DEVICE void load_weights(const Gemm& p, Ring<Stage>& ring, Scheduler& tiles) {
  using Format = typename Stage::Format;
  constexpr int kCodeBytes = Format::kCodeBytes, kScaleBytes = Format::kScaleBytes;
  const Weights& weights = p.weights;
  const bool paired = is_paired<Stage::kTokens>(p);
  const uint64_t policy = l2_policy(p.schedule.reads_weights_once);

  tiles.for_each([&](const WorkTile& work) {
    const int panels = min(Stage::kPanels, weights.panels - work.first_panel());
    const KTileRange k_tiles = work.k_tiles;
    uint32_t tile =
        tile_index(weights, work.group, work.first_panel(), weight_k_tile(p, k_tiles.begin));
    const auto tile_of = [&](int panel) { return uint64_t{tile + panel * weights.k_tiles}; };
    // A short tile is over before the epilogue's own read could come from memory.
    bulk_prefetch_l2(row_scales_of(p, work, work.first_weight_row), Stage::kRows * 4);
    if (p.out.bias) bulk_prefetch_l2(biases_of(p, work, work.first_weight_row), Stage::kRows * 4);
    // The tile's codes, among those of its panels.
    constexpr int kRowBytes = kCodeBytes / kPanelRows;
    const int begin = Stage::skipped_rows(work.first_weight_row) * kRowBytes;
    const int end = min(begin + Stage::kRows * kRowBytes, panels * kCodeBytes);
    int term = k_tiles.begin - weight_k_tile(p, k_tiles.begin) * p.tokens.terms;
    for (int k_tile = k_tiles.begin; k_tile < k_tiles.end; ++k_tile) {
      Stage& stage = ring.await_empty();
      arrive_and_expect(ring.full(), end - begin + panels * kScaleBytes);
      const auto load = [&](uint8_t* to, const uint8_t* from, int bytes) {
        paired ? bulk_load_to_pair(to, from, bytes, ring.full())
               : bulk_load(to, from, bytes, ring.full(), policy);
      };
#pragma unroll
      for (int panel = 0; panel < Stage::kPanels; ++panel) {
        if (panel >= panels || (paired && panel % 2 != blockIdx.x % 2)) continue;
        const bool ends_inside = panel == Stage::kPanels - 1 && Stage::kUnitRows < kPanelRows;
        const int from = panel == 0 ? begin : 0,
                  to = ends_inside ? end - panel * kCodeBytes : kCodeBytes;
        load(stage.codes[panel] + from, weights.codes + tile_of(panel) * kCodeBytes + from,
             to - from);
        if constexpr (kScaleBytes > 0) {
          load(stage.weight_scales(panel), weights.scales + tile_of(panel) * kScaleBytes,
               kScaleBytes);
        }
      }
      ring.advance();
      if (++term == p.tokens.terms) term = 0, ++tile;
    }
  });
}

// Run by one thread, once the previous kernel has ended. It loads tokens that are consecutive rows.
// For gathered ones it is the fence that the tensor cores need after ordinary copies, which would
// stall a warp that has work in flight.
template <class Stage, class Scheduler>
DEVICE void load_tokens(const Gemm& p, const TensorMap& map, Ring<Stage>& ring, Scheduler& tiles) {
  int until_pdl = p.schedule.pdl_delay;
  if (until_pdl == 0) pdl_launch_dependents();
  // A box is smaller only if it holds any tile whole.
  constexpr int kMostBoxes = ceil_div(Stage::kTokens, kBoxRows);
  const int box_rows = p.schedule.box_rows;
  tiles.for_each([&](const WorkTile& work) {
    const int boxes = kMostBoxes > 1 ? ceil_div(work.rows, kBoxRows) : 1;
    for (int k_tile = work.k_tiles.begin; k_tile < work.k_tiles.end; ++k_tile) {
      if (p.schedule.tokens_by_tma) {
        Stage& stage = ring.await_empty();
        arrive_and_expect(ring.full(), boxes * box_rows * Stage::kAtoms * 128);
#pragma unroll
        for (int i = 0; i < kMostBoxes * Stage::kAtoms; ++i) {
          const int box = i / Stage::kAtoms, atom = i % Stage::kAtoms;
          if (box == boxes) break;
          tensor_load(stage.tokens[atom] + box * kBoxRows * 128, map,
                      (k_tile * Stage::kAtoms + atom) * 128, work.first_row + box * kBoxRows,
                      ring.full());
        }
      } else {
        ring.await_copied();
        fence_async_proxy();
        ring.full().arrive();
      }
      ring.advance();
      if (--until_pdl == 0) pdl_launch_dependents();
    }
  });
}

// Run by `kCopierThreads`: the tokens' scales, and with `kGathers` the tokens, eight lanes a row.
template <bool kGathers, class Stage, class Scheduler>
DEVICE void copy_tokens(const Gemm& p, Ring<Stage>& ring, Scheduler& tiles) {
  constexpr int kRows = kGathers ? Stage::kTokens / 8 : 0;
  constexpr int kScales = Stage::kAtoms == 1 ? ceil_div(Stage::kTokens, kCopierThreads) : 0;
  const Tokens& tokens = p.tokens;
  const int thread = threadIdx.x % kCopierThreads, first = thread / 8, chunk = thread % 8;
  const uint32_t row_bytes = in_register(tokens.row_bytes);

  tiles.for_each([&](const WorkTile& work) {
    const auto source_of = [&](int row) {
      return row < work.rows ? source_row_of(tokens, work.first_row + row) : 0;
    };
    uint32_t rows[kRows + 1], scale_rows[kScales + 1];
#pragma unroll
    for (int i = 0; i < kRows; ++i) rows[i] = source_of(first + 8 * i);
#pragma unroll
    for (int i = 0; i < kScales; ++i) scale_rows[i] = source_of(thread + kCopierThreads * i);
    for (int k_tile = work.k_tiles.begin; k_tile < work.k_tiles.end; ++k_tile) {
      const int byte = k_tile * Stage::kAtoms * 128 + chunk * 16;
      const uint8_t* column = in_register(tokens.data + byte);
      // A branch or a predicate for each row would make the copies wait for each other, so rows and
      // columns that do not exist are filled with zeros, and skipped only in runs.
      int real_rows[Stage::kAtoms];
#pragma unroll
      for (int atom = 0; atom < Stage::kAtoms; ++atom) {
        real_rows[atom] = byte + atom * 128 < row_bytes ? work.rows - first : 0;
      }
      Stage& stage = ring.await_empty();
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (i % 4 == 0 && i > 0 && 8 * i >= work.rows) break;
        const uint8_t* from = row_address(column, rows[i], row_bytes);
#pragma unroll
        for (int atom = 0; atom < Stage::kAtoms; ++atom) {
          cp_async_16(stage.tokens[atom] + swizzled(first, chunk) + i * 8 * 128, from + atom * 128,
                      8 * i < real_rows[atom]);
        }
      }
#pragma unroll
      for (int i = 0; i < kScales; ++i) {
        const int row = thread + kCopierThreads * i;
        if (!tokens.block_scales || row >= work.rows) break;
        cp_async_4(stage.token_scales() + row,
                   tokens.block_scales + int64_t{k_tile} * tokens.rows + scale_rows[i]);
      }
      (kGathers ? ring.copied() : ring.full()).arrive_after_copies();
      ring.advance();
    }
  });
  cp_async_commit();
  cp_async_wait<0>();
}
