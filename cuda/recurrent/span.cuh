// The sequences of a pass. Their tables and the states that they start from were written before the
// pass began, so a kernel may read those before it waits for the one before.
#pragma once

#include "abi/recurrent.h"
#include "common/ptx.cuh"

struct Span {
  int first_row, tokens, before;

  DEVICE Span(const Spans& all, int index)
      : first_row(__ldg(all.starts + index)),
        tokens(__ldg(all.starts + index + 1) - first_row),
        before(__ldg(all.before + index)) {}

  // The state to save after a token, or 0.
  DEVICE int save(const Spans& all, int token) const { return __ldg(all.saves + first_row + token); }
};

// Tiles of `kTokens` tokens of one sequence are numbered without a table. Each sequence may leave
// one number unused.
template <int kTokens>
struct SpanTiles {
  static unsigned count(const Spans& all) { return all.rows / kTokens + all.count; }

  static DEVICE int first(const Spans& all, int sequence) {
    return (__ldg(all.starts + sequence) - __ldg(all.starts)) / kTokens + sequence;
  }

  static DEVICE int sequence_of(const Spans& all, int tile) {
    int low = 0;
    for (int high = all.count; high - low > 1;) {
      const int middle = (low + high) / 2;
      (first(all, middle) <= tile ? low : high) = middle;
    }
    return low;
  }
};
