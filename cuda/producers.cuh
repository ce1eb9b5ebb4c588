// The warps that fill the ring. Token rows past `work.rows` get any bytes, and give sums that
// nobody stores.
#pragma once

#include "ring.cuh"
#include "scheduler.cuh"

// Run by one thread. Weights depend on no earlier kernel, so it starts before that has ended.
template <class Stage>
DEVICE void load_weights(const Gemm& p, const Steps& steps, Ring<Stage>& ring) {
  using Format = typename Stage::Format;
  constexpr int kCodeBytes = Format::kCodeBytes, kScaleBytes = Format::kScaleBytes;
  const Weights& weights = p.weights;
  const bool paired = is_paired<Stage::kTokens>(p);
  const int first_step = steps.begin / p.tokens.terms, first_term = steps.begin % p.tokens.terms;
  if (p.schedule.tiles && !p.schedule.tiles_are_old) await_previous_kernel();

  for_each_work<Stage::kTokens>(p, [&](const Work& work) {
    const int strips = min(Stage::kStrips, weights.strips - work.first_strip);
    uint32_t tile = tile_index(weights, work.group, work.first_strip, first_step);
    const auto tile_of = [&](int strip) { return uint64_t{tile + strip * weights.steps}; };
    // A short tile is over before the epilogue's own read could come from memory.
    bulk_prefetch_l2(row_scales_of(p, work, work.first_strip * kStripRows),
                     strips * kStripRows * 4);
    for (int step = steps.begin, term = first_term; step < steps.end; ++step) {
      Stage& stage = ring.await_empty();
      ring.full().arrive_and_expect(strips * (kCodeBytes + kScaleBytes));
      const auto load = [&](uint8_t* to, const uint8_t* from, int bytes) {
        paired ? bulk_load_to_pair(to, from, bytes, ring.full())
               : bulk_load(to, from, bytes, ring.full());
      };
#pragma unroll
      for (int strip = 0; strip < Stage::kStrips; ++strip) {
        if (strip >= strips || (paired && strip % 2 != blockIdx.x % 2)) continue;
        load(stage.codes[strip], weights.codes + tile_of(strip) * kCodeBytes, kCodeBytes);
        if constexpr (kScaleBytes > 0) {
          load(stage.weight_scales(strip), weights.scales + tile_of(strip) * kScaleBytes,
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
template <class Stage>
DEVICE void supply_tokens(const Gemm& p, const CUtensorMap& map, const Steps& steps,
                          Ring<Stage>& ring) {
  const int admitting_step = steps.end - p.schedule.admit_lead;
  if (admitting_step <= steps.begin) admit_next_kernel();
  // A box is smaller only if it holds any tile whole.
  constexpr int kMostBoxes = ceil_div(Stage::kTokens, kBoxRows);
  const int box_rows = p.schedule.box_rows;
  for_each_work<Stage::kTokens>(p, [&](const Work& work) {
    const int boxes = kMostBoxes > 1 ? ceil_div(work.rows, kBoxRows) : 1;
    for (int step = steps.begin; step < steps.end; ++step) {
      if (p.schedule.tokens_by_tma) {
        Stage& stage = ring.await_empty();
        ring.full().arrive_and_expect(boxes * box_rows * Stage::kSlabs * 128);
#pragma unroll
        for (int i = 0; i < kMostBoxes * Stage::kSlabs; ++i) {
          const int box = i / Stage::kSlabs, slab = i % Stage::kSlabs;
          if (box == boxes) break;
          tensor_load(stage.tokens[slab] + box * kBoxRows * 128, map,
                      (step * Stage::kSlabs + slab) * 128, work.first_row + box * kBoxRows,
                      ring.full());
        }
      } else {
        ring.await_copied();
        fence_async_proxy();
        ring.full().arrive();
      }
      ring.advance();
      if (step == admitting_step) admit_next_kernel();
    }
  });
}

// Opaque, or the compiler would keep two registers for every row of a tile.
DEVICE const uint8_t* row_address(const uint8_t* first, uint32_t row, uint32_t row_bytes) {
  const uint8_t* address;
  asm volatile("mad.wide.u32 %0, %1, %2, %3;"
               : "=l"(address)
               : "r"(row), "r"(row_bytes), "l"(first));
  return address;
}

// Run by `kCopierThreads`: the tokens' scales, and with `kGathers` the tokens, eight lanes a row.
template <bool kGathers, class Stage>
DEVICE void copy_tokens(const Gemm& p, const Steps& steps, Ring<Stage>& ring) {
  constexpr int kRows = kGathers ? Stage::kTokens / 8 : 0;
  constexpr int kScales = Stage::kSlabs == 1 ? Stage::kTokens / kCopierThreads : 0;
  const Tokens& tokens = p.tokens;
  const int thread = threadIdx.x % kCopierThreads, first = thread / 8, chunk = thread % 8;
  const uint32_t row_bytes = in_register(tokens.row_bytes);

  for_each_work<Stage::kTokens>(p, [&](const Work& work) {
    const auto source_of = [&](int row) {
      return row < work.rows ? source_row_of(tokens, work.first_row + row) : 0;
    };
    uint32_t rows[kRows + 1], scale_rows[kScales + 1];
#pragma unroll
    for (int i = 0; i < kRows; ++i) rows[i] = source_of(first + 8 * i);
#pragma unroll
    for (int i = 0; i < kScales; ++i) scale_rows[i] = source_of(thread + kCopierThreads * i);
    for (int step = steps.begin; step < steps.end; ++step) {
      const int byte = step * Stage::kSlabs * 128 + chunk * 16;
      const uint8_t* column = in_register(tokens.data + byte);
      // A branch or a predicate for each row would make the copies wait for each other, so rows and
      // columns that do not exist are filled with zeros, and skipped only in runs.
      int real_rows[Stage::kSlabs];
#pragma unroll
      for (int slab = 0; slab < Stage::kSlabs; ++slab) {
        real_rows[slab] = byte + slab * 128 < row_bytes ? work.rows - first : 0;
      }
      Stage& stage = ring.await_empty();
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (i % 4 == 0 && i > 0 && 8 * i >= work.rows) break;
        const uint8_t* from = row_address(column, rows[i], row_bytes);
#pragma unroll
        for (int slab = 0; slab < Stage::kSlabs; ++slab) {
          copy_async_16(stage.tokens[slab] + swizzled(first, chunk) + i * 8 * 128,
                        from + slab * 128, 8 * i < real_rows[slab]);
        }
      }
#pragma unroll
      for (int i = 0; i < kScales; ++i) {
        const int row = thread + kCopierThreads * i;
        if (!tokens.step_scales || row >= work.rows) break;
        copy_async_4(stage.token_scales() + row,
                     tokens.step_scales + int64_t{step} * tokens.rows + scale_rows[i]);
      }
      (kGathers ? ring.copied() : ring.full()).arrive_after_copies();
      ring.advance();
    }
  });
  commit_copies();
  await_copies<0>();
}
