// Rounds a step's keys and values into an FP8 cache, and reads rows of one back. A warp takes a row.
#include "attention/fp8_rows.cuh"
#include "common/launch.cuh"

namespace {

constexpr int kWarps = 4, kThreads = 32 * kWarps, kEach = 4;

template <class T>
__global__ void __launch_bounds__(kThreads) store_rows(const __grid_constant__ StoreRows p) {
  pdl_launch_dependents();
  const Query query = p.queries[blockIdx.x];
  const Fp8Pool& pool = p.pools[blockIdx.z];
  const int head = blockIdx.y * kWarps + threadIdx.x / 32, width = pool.width;
  const T* from = static_cast<const T*>(p.rows[blockIdx.z]) + (int64_t{query.token} * p.heads + head) * width;
  const float inverse = __frcp_rn(pool.scale);
  pdl_wait();
  if (query.slot < 0 || head >= p.heads) return;

  float values[kEach];
  uint32_t largest = 0;
  for (int col = lane_id() * kEach; col < width; col += 32 * kEach) {
    load_floats(values, from + col, width - col);
#pragma unroll
    for (float value : values) largest = max(largest, magnitude_bits(value * inverse));
  }
  const uint32_t scale = row_scale(__reduce_max_sync(kWholeWarp, largest));
  const float factor = __uint_as_float(254 - scale << 23);
  const int64_t page = query.slot / kPageTokens;
  const Fp8Row to((page * p.heads + head) * kPageTokens + query.slot % kPageTokens, width);
  if (lane_id() == 0) pool.bytes[to.scale] = scale;
  for (int col = lane_id() * kEach; col < width; col += 32 * kEach) {
    load_floats(values, from + col, width - col);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const uint8_t code = scale == kE8M0Nan ? 0 : encode_e4m3(values[i] * inverse * factor);
      if (col + i < width) pool.bytes[to.codes + col + i] = code;
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) load_rows(const __grid_constant__ LoadRows p) {
  pdl_wait_and_launch_dependents();
  const int64_t index = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  if (index >= p.count) return;
  const Fp8Row from(p.rows[index], p.pool.width);
  for (int col = lane_id(); col < p.pool.width; col += 32) {
    static_cast<T*>(p.out)[index * p.pool.width + col] = from.at(p.pool.bytes, col) * p.pool.scale;
  }
}

}  // namespace

extern "C" cudaError_t fp8_store_rows(const StoreRows* p, const Queue* queue) {
  const dim3 blocks(p->query_count, ceil_div(p->heads, kWarps), p->pools[1].bytes ? 2 : 1);
  return with_any_float_type(p->dtype, [&](auto tag) {
    return launch<store_rows<decltype(tag)>>({blocks, kThreads}, *queue, *p);
  });
}

extern "C" cudaError_t fp8_load_rows(const LoadRows* p, const Queue* queue) {
  const LaunchShape shape{unsigned(ceil_div(p->count, kWarps)), kThreads};
  return with_any_float_type(
      p->dtype, [&](auto tag) { return launch<load_rows<decltype(tag)>>(shape, *queue, *p); });
}
