// Conversions that round nothing new: dequantizing, and swizzling scales.
#include "abi/quantize.h"
#include "format/source.cuh"

namespace {

constexpr int kThreads = 256;

__global__ void dequantize(const __grid_constant__ Dequantize p) {
  pdl_wait_and_launch_dependents();
  const int cols = p.source.cols;
  for (int64_t row = blockIdx.x; row < p.rows; row += gridDim.x) {
    const SourceRow source(p.source, row);
    for (int col = threadIdx.x * kChunk; col < cols; col += blockDim.x * kChunk) {
      Chunk values;
      source.load(col, values);
      for_each_block(col, cols, p.source.block_cols, [&](int block, int begin, int end) {
        const float scale = source.scale(block) * source.global();
#pragma unroll
        for (int i = 0; i < kChunk; ++i) {
          if (i >= begin && i < end) values[i] *= scale;
        }
      });
      with_float_type(p.dtype, [&](auto tag) {
        store_floats(static_cast<decltype(tag)*>(p.out) + row * cols + col, values, cols - col);
      });
    }
  }
}

template <class Body>
DEVICE void for_each_index(int64_t count, Body body) {
  const int64_t stride = int64_t{gridDim.x} * kThreads;
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < count; i += stride) body(i);
}

__host__ DEVICE int64_t tiles_of(const Swizzle& p) {
  return ceil_div<int64_t>(p.rows, 128) * ceil_div<int64_t>(p.cols, 4);
}

// A thread for each byte of the padded layout, so that the padding is written too.
__global__ void swizzle(const Swizzle p) {
  pdl_wait_and_launch_dependents();
  const int64_t tiles_across = ceil_div<int64_t>(p.cols, 4);
  for_each_index(p.matrices * tiles_of(p) * 512, [&](int64_t padded) {
    const int64_t matrix = padded / 512 / tiles_of(p), tile = padded / 512 % tiles_of(p);
    const int64_t row = tile / tiles_across * 128 + padded % 16 / 4 * 32 + padded % 512 / 16;
    const int64_t col = tile % tiles_across * 4 + padded % 4;
    const int64_t plain = (matrix * p.rows + row) * p.cols + col;
    const bool is_real = row < p.rows && col < p.cols;
    if (!p.inverse) {
      p.out[padded] = is_real ? p.from[plain] : 0;
    } else if (is_real) {
      p.out[plain] = p.from[padded];
    }
  });
}

LaunchShape element_wise_shape(int64_t count) {
  return {capped_blocks(ceil_div<int64_t>(count, kThreads)), kThreads};
}

}  // namespace

extern "C" cudaError_t fp8_dequantize(const Dequantize* p, const Queue* queue) {
  return launch<dequantize>(row_wise_shape(p->rows, p->source.cols), *queue, *p);
}

extern "C" cudaError_t fp8_swizzle(const Swizzle* p, const Queue* queue) {
  return launch<swizzle>(element_wise_shape(p->matrices * tiles_of(*p) * 512), *queue, *p);
}
