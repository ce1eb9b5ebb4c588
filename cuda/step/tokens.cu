// The two ends of a step: rows of a table by their ids, and the id of each row's largest logit.
#include "abi/step.h"
#include "common/candidate.cuh"
#include "common/half_mma.cuh"
#include "common/launch.cuh"

namespace {

constexpr int kThreads = 256, kEach = 8;

template <class T>
__global__ void gather_rows(const GatherRows p) {
  pdl_wait_and_launch_dependents();
  const T* from = static_cast<const T*>(p.table) + int64_t{p.ids[blockIdx.x]} * p.cols;
  const int col = (blockIdx.y * kThreads + threadIdx.x) * kEach;
  float values[kEach];
  load_floats(values, from + col, p.cols - col);
#pragma unroll
  for (float& value : values) value *= p.scale;
  store_floats(static_cast<T*>(p.out) + int64_t{blockIdx.x} * p.cols + col, values, p.cols - col);
}

__global__ void feed_tokens(const FeedTokens p) {
  pdl_wait();
  for (int row = threadIdx.x; row < p.rows; row += kThreads) {
    const uint32_t id = p.drawn[min(row, p.count - 1) * p.row_words];
    p.ids[row] = id < p.vocab_size ? id : 0;
  }
}

// Each warp finds the best of its share of a row.
__global__ void find_candidates(const Argmax p) {
  pdl_wait_and_launch_dependents();
  const float* logits = p.logits + int64_t{blockIdx.x} * p.cols;
  const int thread = blockIdx.y * kThreads + threadIdx.x;
  uint64_t best = 0;
#pragma unroll 8
  for (int col = thread; col < p.cols; col += 32 * kArgmaxCandidates) {
    best = max(best, candidate(logits[col], col));
  }
  best = warp_max(best);
  if (lane_id() == 0) p.candidates[int64_t{blockIdx.x} * kArgmaxCandidates + thread / 32] = best;
}

__global__ void pick_candidate(const Argmax p) {
  pdl_wait_and_launch_dependents();
  uint64_t best = 0;
#pragma unroll
  for (int i = 0; i < kArgmaxCandidates; i += 32) {
    best = max(best, p.candidates[int64_t{blockIdx.x} * kArgmaxCandidates + i + lane_id()]);
  }
  best = warp_max(best);
  if (lane_id() == 0) p.ids[blockIdx.x] = candidate_index(best);
}

}  // namespace

extern "C" cudaError_t fp8_gather_rows(const GatherRows* p, const Queue* queue) {
  const LaunchShape shape{dim3(p->rows, ceil_div(p->cols, kThreads * kEach)), kThreads};
  return with_any_float_type(
      p->dtype, [&](auto tag) { return launch<gather_rows<decltype(tag)>>(shape, *queue, *p); });
}

extern "C" cudaError_t fp8_feed_tokens(const FeedTokens* p, const Queue* queue) {
  return launch<feed_tokens>({1, kThreads}, *queue, *p);
}

extern "C" cudaError_t fp8_argmax(const Argmax* p, const Queue* queue) {
  const LaunchShape shape{dim3(p->rows, 32 * kArgmaxCandidates / kThreads), kThreads};
  if (cudaError_t status = launch<find_candidates>(shape, *queue, *p)) return status;
  return launch<pick_candidate>({unsigned(p->rows), 32}, *queue, *p);
}
