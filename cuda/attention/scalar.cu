// Attention without tensor cores, for F32 and for head widths that no other kernel takes.
//
// A block takes one head of one query. Its warps score a run of keys in turn, and then each thread
// adds up its channels of their values.
#include "attention/fp8_rows.cuh"
#include "attention/kv_tile.cuh"
#include "common/launch.cuh"

namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps;

template <class T>
DEVICE float cached(const Attend& p, const void* pool, int64_t row, int width, int col) {
  if (p.is_fp8) return Fp8Row(row, width).at(pool, col);
  return static_cast<const T*>(pool)[row * width + col];
}

template <class T>
__global__ void __launch_bounds__(kThreads) attend_scalar(const __grid_constant__ Attend p) {
  extern __shared__ float sums[];
  __shared__ float scores[kPageTokens], weights[kPageTokens];
  const Query query = p.queries[blockIdx.x];
  const int head = blockIdx.y, kv_head = head / (p.heads / p.kv_heads);
  const int64_t index = int64_t{query.token} * p.heads + head;
  const T* q = static_cast<const T*>(p.q) + index * p.key_width;
  const int value_stride = p.values ? p.value_width : p.key_width;
  for (int col = threadIdx.x; col < p.value_width; col += kThreads) sums[col] = 0;
  pdl_wait_and_launch_dependents();

  float peak = kNoScore, total = 0;
  for (int key = first_visible(query.position, p.window); key <= query.position;) {
    const int count = min(kPageTokens - key % kPageTokens, query.position + 1 - key);
    const int64_t row = cache_row(p, p.pages[query.first_page + key / kPageTokens], kv_head, key);
    for (int i = threadIdx.x / 32; i < count; i += kWarps) {
      float dot = 0;
      for (int col = lane_id(); col < p.key_width; col += 32) {
        dot += float(q[col]) * cached<T>(p, p.keys, row + i, p.key_width, col);
      }
      dot = warp_sum(dot);
      if (lane_id() == 0) scores[i] = dot * p.scale * kLog2E;
    }
    __syncthreads();
    const float earlier = peak;
    for (int i = 0; i < count; ++i) peak = fmaxf(peak, scores[i]);
    if (threadIdx.x < count) weights[threadIdx.x] = exp2f(scores[threadIdx.x] - peak);
    __syncthreads();

    const float decay = exp2f(earlier - peak);
    const void* values = p.values ? p.values : p.keys;
    for (int col = threadIdx.x; col < p.value_width; col += kThreads) {
      float sum = 0;
      for (int i = 0; i < count; ++i) {
        sum += weights[i] * cached<T>(p, values, row + i, value_stride, col);
      }
      sums[col] = sums[col] * decay + sum;
    }
    float added = 0;
    for (int i = 0; i < count; ++i) added += weights[i];
    total = total * decay + added;
    key += count;
  }
  total += sink_weight(p, head, peak);
  for (int col = threadIdx.x; col < p.value_width; col += kThreads) {
    static_cast<T*>(p.out)[index * p.value_width + col] = sums[col] * p.value_scale / total;
  }
}

}  // namespace

extern "C" cudaError_t fp8_attend_scalar(const Attend* p, const Queue* queue) {
  const LaunchShape shape{dim3(p->query_count, p->heads), kThreads, sizeof(float) * p->value_width};
  return with_any_float_type(
      p->dtype, [&](auto tag) { return launch<attend_scalar<decltype(tag)>>(shape, *queue, *p); });
}
