// Rounds rows of activations or weights, into candle's layout or into a GEMM's token operand.
#include "abi/quantize.h"
#include "format/tiles.cuh"
#include "quantize/recipe.cuh"

namespace {

constexpr int kMostThreads = 512;

DEVICE uint32_t chunk_amax(const Chunk& values, int begin = 0, int end = kChunk) {
  uint32_t amax = 0;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    if (i >= begin && i < end) amax = max(amax, magnitude_bits(values[i]));
  }
  return amax;
}

DEVICE uint32_t thread_block_max(uint32_t value) {
  __shared__ uint32_t of_warp[kMostThreads / 32];
  __syncthreads();
  value = __reduce_max_sync(kWholeWarp, value);
  if (lane_id() == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return __reduce_max_sync(kWholeWarp, lane_id() < blockDim.x / 32 ? of_warp[lane_id()] : 0);
}

DEVICE uint32_t row_amax(const InputRow& input, int cols) {
  uint32_t amax = 0;
  for (int col = threadIdx.x * kChunk; col < cols; col += blockDim.x * kChunk) {
    Chunk values;
    input.load(col, values);
    amax = max(amax, chunk_amax(values));
  }
  return thread_block_max(amax);
}

// Where the scales of a row begin in a row-major grid of blocks.
DEVICE int64_t first_block(const InputRows& input, int64_t row, int block_rows, int block_cols) {
  if (block_rows > 1) {
    const int64_t rows = input.source.rows;
    row = row / rows * ceil_div<int64_t>(rows, block_rows) + row % rows / block_rows;
  }
  return row * ceil_div(cols_of(input), block_cols);
}

__global__ void __launch_bounds__(kMostThreads) find_amax(const __grid_constant__ Amax p) {
  pdl_wait_and_launch_dependents();
  const int cols = cols_of(p.input);
  for (int64_t row = blockIdx.x; row < p.input.rows.count; row += gridDim.x) {
    const int group = group_of(p.input.rows, row);
    if (group < 0) continue;
    const InputRow input(p.input, row);
    if (p.per_group) {
      const uint32_t amax = row_amax(input, cols);
      if (threadIdx.x == 0) atomicMax(p.table + group, amax);
      continue;
    }
    uint32_t* table = p.table + first_block(p.input, row, p.block_rows, p.block_cols);
    for (int col = threadIdx.x * kChunk; col < cols; col += blockDim.x * kChunk) {
      Chunk values;
      input.load(col, values);
      for_each_block(col, cols, p.block_cols, [&](int block, int begin, int end) {
        atomicMax(table + block, chunk_amax(values, begin, end));
      });
    }
  }
}

// Finds the scales of one row. A source that is quantized already keeps its own.
class RowScales {
 public:
  DEVICE RowScales(const Quantize& p, const InputRow& input, int64_t row, int group)
      : p_(p), input_(input), row_(row), rounds_(p.rounds) {
    const bool is_nvfp4 = p.recipe.scale_type == Type::E4M3;
    if (p.input.source.scales) {
      outer_ = p.input.source.block_cols == INT_MAX ? input.scale(0) : input.global();
    } else if (p.given) {
      outer_ = p.given[p.shared_given ? 0 : group];
      global_ = GlobalScale::from_multiplier(outer_);
      // A layer marks an expert that was never calibrated with a scale of zero.
      if (outer_ == 0 && p.layout != Layout::Plain) rounds_ = false, outer_ = 1;
    } else if (p.group_amax && is_nvfp4) {
      global_ = global_scale(p.recipe, __uint_as_float(p.group_amax[group]));
      outer_ = global_.multiplier;
    } else if (rounds_ && p.recipe.block_cols == INT_MAX) {
      const uint32_t amax = p.group_amax ? p.group_amax[group] : row_amax(input, cols_of(p.input));
      outer_ = block_scale(p.recipe, __uint_as_float(amax)).stored;
    }
  }

  DEVICE bool rounds() const { return rounds_; }

  // The factor that all of the row has in common.
  DEVICE float outer() const { return outer_; }

  // Replaces values by what is to be encoded, and calls `found(block, begin, end, scale)` for each
  // block in the chunk. Whole warps call this together, also past the end of the row.
  template <class Found>
  DEVICE void divide(int col, Chunk& values, Found found) const {
    const Source& source = p_.input.source;
    const int cols = cols_of(p_.input), block_cols = p_.recipe.block_cols;
    if (source.scales && source.block_cols != INT_MAX) {
      for_each_block(col, cols, source.block_cols, [&](int block, int begin, int end) {
        found(block, begin, end, BlockScale{1, input_.scale(block)});
      });
    } else if (rounds_ && p_.block_amax) {
      const uint32_t* table =
          p_.block_amax + first_block(p_.input, row_, p_.recipe.block_rows, block_cols);
      for_each_block(col, cols, block_cols, [&](int block, int begin, int end) {
        const BlockScale scale = block_scale(p_.recipe, __uint_as_float(table[block]));
        divide_by(scale.divisor, values, begin, end);
        found(block, begin, end, scale);
      });
    } else if (rounds_ && block_cols == INT_MAX) {
      divide_all(values, outer_);
    } else if (rounds_) {
      uint32_t amax = chunk_amax(values);
      for (int lanes = 1; lanes < block_cols / kChunk; lanes *= 2) {
        amax = max(amax, __shfl_xor_sync(kWholeWarp, amax, lanes));
      }
      const BlockScale scale = block_scale(p_.recipe, __uint_as_float(amax), global_);
      divide_all(values, scale.divisor);
      if (col < cols) found(col >> (__ffs(block_cols) - 1), 0, kChunk, scale);
    }
  }

 private:
  static DEVICE void divide_by(float divisor, Chunk& values, int begin, int end) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (i >= begin && i < end) values[i] = quotient(values[i], divisor);
    }
  }

  const Quantize& p_;
  const InputRow& input_;
  int64_t row_;
  bool rounds_;
  float outer_ = 1;
  GlobalScale global_{1, 1};
};

struct PlainSink {
  static DEVICE void write_outer(const Quantize& p, int64_t row, int group, float scale) {
    if (p.recipe.block_rows == 1 && p.recipe.block_cols == INT_MAX) {
      static_cast<float*>(p.scales)[row] = scale;
    } else if (p.outer_scales && row % p.input.rows.per_group == 0) {
      p.outer_scales[group] = scale;
    }
  }

  static DEVICE void write(const Quantize& p, const RowScales& scales, int64_t row, int col,
                           Chunk& values) {
    const Recipe& recipe = p.recipe;
    scales.divide(col, values, [&](int block, int begin, int, const BlockScale& scale) {
      const bool opens_block = (col + begin) % recipe.block_cols == 0 &&
                               row % p.input.source.rows % recipe.block_rows == 0;
      if (!opens_block) return;
      const int64_t index = first_block(p.input, row, recipe.block_rows, recipe.block_cols) + block;
      if (recipe.scale_type == Type::F32) {
        static_cast<float*>(p.scales)[index] = scale.stored;
      } else {
        static_cast<uint8_t*>(p.scales)[index] = scale.code;
      }
    });
    const int cols = cols_of(p.input);
    if (recipe.element == Type::E4M3) {
      return store_floats(static_cast<__nv_fp8_e4m3*>(p.values) + row * cols + col, values,
                          cols - col);
    }
    uint8_t* codes = static_cast<uint8_t*>(p.values) + (row * cols + col) / 2;
#pragma unroll
    for (int i = 0; i < kChunk; i += 2) {
      if (col + i < cols) codes[i / 2] = encode_e2m1(values[i]) | encode_e2m1(values[i + 1]) << 4;
    }
  }
};

struct TokenSink {
  static DEVICE void write_outer(const Quantize& p, int64_t row, int, float scale) {
    if (p.outer_scales) p.outer_scales[row] = scale;
  }

  static DEVICE int k_tiles(const Quantize& p) { return ceil_div(cols_of(p.input), kTileK); }
};

// Rows padded to whole K tiles, in the column order of the weights' tiles.
struct Fp8Sink : TokenSink {
  static DEVICE void write(const Quantize& p, const RowScales& scales, int64_t row, int col,
                           Chunk& values) {
    scales.divide(col, values, [&](int, int, int, const BlockScale& scale) {
      if (col % kTileK != 0) return;
      static_cast<float*>(p.scales)[col / kTileK * p.input.rows.count + row] = scale.stored;
    });
    if (col / kTileK >= k_tiles(p)) return;
    static_cast<uint4*>(p.values)[(row * k_tiles(p) * kTileK + col) / kChunk] =
        encode_permuted_e4m3(values);
  }
};

// [row, K tile, term, 128]: to the GEMM, a term is one more K tile over the same weights.
struct Bf16Sink : TokenSink {
  static DEVICE void write(const Quantize& p, const RowScales& scales, int64_t row, int col,
                           Chunk& values) {
    Chunk factors;
#pragma unroll
    for (float& factor : factors) factor = 1;
    scales.divide(col, values, [&](int, int begin, int end, const BlockScale& scale) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        if (i >= begin && i < end) factors[i] = scale.stored;
      }
    });
    if (col / kTileK >= k_tiles(p)) return;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (scales.rounds()) {
        values[i] = p.recipe.element == Type::E4M3 ? decode_e4m3(encode_e4m3(values[i]))
                                                   : decode_e2m1(encode_e2m1(values[i]));
      }
      values[i] *= factors[i];
    }
    using Term = Vector<uint32_t, kChunk / 2>;
    bf16* first = static_cast<bf16*>(p.values) +
                  (row * k_tiles(p) + col / kTileK) * p.terms * kTileK + col % kTileK;
    for (int index = 0; index < p.terms; ++index) {
      Term term;
#pragma unroll
      for (int i = 0; i < kChunk / 2; ++i)
        term.values[i] = take_bf16_term(values[2 * i], values[2 * i + 1]);
      *reinterpret_cast<Term*>(first + index * kTileK) = term;
    }
  }
};

template <class Sink>
__global__ void __launch_bounds__(kMostThreads, 2)
    quantize_rows(const __grid_constant__ Quantize p) {
  pdl_wait_and_launch_dependents();
  const int cols = cols_of(p.input);
  for (int64_t row = blockIdx.x; row < p.input.rows.count; row += gridDim.x) {
    const int group = group_of(p.input.rows, row);
    if (group < 0) continue;
    const InputRow input(p.input, row);
    const RowScales scales(p, input, row, group);
    if (threadIdx.x == 0) Sink::write_outer(p, row, group, scales.outer());
    for (int col = threadIdx.x * kChunk; col - lane_id() * kChunk < cols;
         col += blockDim.x * kChunk) {
      Chunk values;
      input.load(col, values);
      Sink::write(p, scales, row, col, values);
    }
  }
}

}  // namespace

extern "C" cudaError_t fp8_amax(const Amax* p, const Queue* queue) {
  return launch<find_amax>(row_wise_shape(p->input.rows.count, cols_of(p->input)), *queue, *p);
}

extern "C" cudaError_t fp8_quantize(const Quantize* p, const Queue* queue) {
  const LaunchShape shape = row_wise_shape(p->input.rows.count, cols_of(p->input));
  switch (p->layout) {
    case Layout::Plain:
      return launch<quantize_rows<PlainSink>>(shape, *queue, *p);
    case Layout::Fp8Tokens:
      return launch<quantize_rows<Fp8Sink>>(shape, *queue, *p);
    case Layout::Bf16Terms:
      return launch<quantize_rows<Bf16Sink>>(shape, *queue, *p);
  }
  return cudaErrorInvalidValue;
}
