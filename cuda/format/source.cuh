// Reads tensors in candle's own layout, 16 columns at a time, at any alignment.
#pragma once

#include "common/activation.cuh"
#include "common/launch.cuh"
#include "common/numbers.cuh"

constexpr int kChunk = 16;
using Chunk = float[kChunk];

// Row `row` of a `Source`, counted through all its matrices.
class SourceRow {
 public:
  DEVICE SourceRow(const Source& source, int64_t row) : source_(source), first_(row * source.cols) {
    if (!source.scales) return;
    const int64_t matrix = row / source.rows;
    const int64_t grid_row = matrix * ceil_div<int64_t>(source.rows, source.block_rows) +
                             row % source.rows / source.block_rows;
    if (!source.shared_scale) first_scale_ = grid_row * ceil_div(source.cols, source.block_cols);
    if (source.global) global_ = source.global[source.shared_global ? 0 : matrix];
  }

  // The elements from `col` on, without their scales; zero past the end of the row.
  DEVICE void load(int col, Chunk& values) const {
    const int valid = source_.cols - col;
    const uint8_t* bytes = static_cast<const uint8_t*>(source_.data);
    if (source_.dtype == Type::E4M3) {
      load_floats(values, reinterpret_cast<const __nv_fp8_e4m3*>(bytes) + first_ + col, valid);
    } else if (source_.dtype == Type::E2M1) {
#pragma unroll
      for (int i = 0; i < kChunk; i += 2) {
        const uint8_t pair = i < valid ? bytes[(first_ + col + i) / 2] : 0;
        values[i] = decode_e2m1(pair);
        values[i + 1] = decode_e2m1(pair >> 4);
      }
    } else {
      with_float_type(source_.dtype, [&](auto tag) {
        load_floats(values, static_cast<const decltype(tag)*>(source_.data) + first_ + col, valid);
      });
    }
  }

  DEVICE float plain_value(int col) const {
    return load_float(source_.data, source_.dtype, first_ + col);
  }

  DEVICE uint8_t scale_code(int block) const {
    return static_cast<const uint8_t*>(source_.scales)[first_scale_ + block];
  }

  DEVICE float scale(int block) const {
    if (source_.scale_type == Type::E8M0) return decode_e8m0(scale_code(block));
    if (source_.scale_type == Type::E4M3) return decode_e4m3(scale_code(block));
    return static_cast<const float*>(source_.scales)[first_scale_ + block];
  }

  DEVICE float global() const { return global_; }

 private:
  const Source& source_;
  int64_t first_, first_scale_ = 0;
  float global_ = 1;
};

// Calls `body(block, begin, end)` for each block of `block_cols` that the chunk at `col` meets.
// Elements `begin` to `end` of the chunk lie in it.
template <class Body>
DEVICE void for_each_block(int col, int cols, int block_cols, Body body) {
  for (int begin = 0; begin < kChunk && begin < cols - col;) {
    const int block = (col + begin) / block_cols;
    const int end = begin + min(block_cols - (col + begin) % block_cols, kChunk - begin);
    body(block, begin, end);
    begin = end;
  }
}

DEVICE int count_of(const Counts& counts, int group) {
  const uint32_t count = counts.values[group];
  return counts.is_signed && int(count) < 0 ? 0 : min(count, uint32_t(counts.limit));
}

// Negative for a row that is not in use.
DEVICE int group_of(const Rows& rows, int64_t row) {
  if (rows.groups) return rows.groups[row];
  if (!rows.counts.values && row < rows.per_group) return 0;
  const int group = row / rows.per_group;
  return rows.counts.values && row % rows.per_group >= count_of(rows.counts, group) ? -1 : group;
}

__host__ DEVICE int cols_of(const InputRows& input) {
  return input.source.cols >> input.activation.gated;
}

// One of the `InputRows`: gathered, activated and weighted.
class InputRow : public SourceRow {
 public:
  DEVICE InputRow(const InputRows& input, int64_t row)
      : SourceRow(input.source, input.rows.source_row ? input.rows.source_row[row] : row),
        input_(input),
        weight_(input.row_weights ? input.row_weights[row] : 1) {}

  DEVICE void load(int col, Chunk& values) const {
    if (input_.activation.function == Function::None) {
      SourceRow::load(col, values);
    } else {
#pragma unroll
      for (int i = 0; i < kChunk; ++i)
        values[i] = col + i < cols_of(input_) ? activated(col + i) : 0;
    }
    if (!input_.row_weights) return;
#pragma unroll
    for (float& value : values) value *= weight_;
  }

 private:
  // Rounded to the source's type as if it were a tensor of its own, unless that would overflow.
  DEVICE float activated(int col) const {
    const Activation& activation = input_.activation;
    const int first = col << (activation.gated & input_.interleaved);
    float gate = plain_value(first), up = 1, rounded;
    if (activation.gated) {
      up = plain_value(first + (input_.interleaved ? 1 : cols_of(input_)));
      clamp_and_offset(activation, gate, up);
    }
    const float value = apply_function(activation, gate) * up;
    with_float_type(input_.source.dtype, [&](auto tag) { rounded = decltype(tag)(value); });
    return isinf(rounded) ? value : rounded;
  }

  const InputRows& input_;
  float weight_;
};

// A block for each row, and a thread for each chunk of it.
inline LaunchShape row_wise_shape(int64_t rows, int cols) {
  const int warps = ceil_div(cols, 32 * kChunk), rounds = ceil_div(warps, 16);
  return {capped_blocks(rows), 32u * (warps ? ceil_div(warps, rounds) : 1)};
}
