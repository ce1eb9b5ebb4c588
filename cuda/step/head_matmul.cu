// A small product for each head, over plain weights: the two halves of absorbed MLA.
#include "abi/step.h"
#include "common/half_mma.cuh"
#include "common/launch.cuh"

namespace {

constexpr int kWarps = 4, kRows = 16, kTokens = 8;

template <class T>
DEVICE const T* x_row(const HeadMatmul& p, int token, int head) {
  return static_cast<const T*>(p.x) + token * p.token_stride + head * p.head_stride;
}

template <class T>
DEVICE const T* weight_row(const HeadMatmul& p, int head, int row) {
  return static_cast<const T*>(p.weight) + (int64_t{head} * p.rows + row) * p.cols;
}

template <class T>
DEVICE T& out_at(const HeadMatmul& p, int token, int head, int row) {
  return static_cast<T*>(p.out)[(int64_t{token} * p.heads + head) * p.rows + row];
}

// A block multiplies 16 weight rows by 8 tokens, and its warps divide the columns. A thread reads
// eight neighbouring columns of both operands, whose order within the sum does not matter.
template <class T>
__global__ void __launch_bounds__(32 * kWarps)
    head_matmul_mma(const __grid_constant__ HeadMatmul p) {
  __shared__ float of_warp[kWarps][32][4];
  pdl_launch_dependents();
  const int head = blockIdx.z, warp = threadIdx.x / 32;
  const int first_token = blockIdx.x * kTokens, first_row = blockIdx.y * kRows;
  if (threadIdx.x == 0 && first_token == 0) {
    bulk_prefetch_l2(weight_row<T>(p, head, first_row), kRows * p.cols * sizeof(T));
  }
  const T* x = x_row<T>(p, min(first_token + lane_id() / 4, p.tokens - 1), head);
  const T* weights = weight_row<T>(p, head, first_row + lane_id() / 4);
  pdl_wait();

  float sums[4] = {};
#pragma unroll 4
  for (int col = 32 * warp + lane_id() % 4 * 8; col < p.cols; col += 32 * kWarps) {
    const auto load = [&](const T* row) { return *reinterpret_cast<const uint4*>(row + col); };
    const uint4 upper = load(weights), lower = load(weights + 8 * p.cols), b = load(x);
    mma_16x8<T>(sums, {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
    mma_16x8<T>(sums, {upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
  }
  store_vector<4>(of_warp[warp][lane_id()], sums);
  __syncthreads();
  // Warp w finishes element w of each lane's four.
  float sum = 0;
#pragma unroll
  for (const auto& part : of_warp) sum += part[lane_id()][warp];
  const int token = first_token + lane_id() % 4 * 2 + warp % 2;
  if (token < p.tokens) out_at<T>(p, token, head, first_row + lane_id() / 4 + warp / 2 * 8) = sum;
}

// For F32, and for any size or alignment: a warp for each output.
template <class T>
__global__ void head_matmul_scalar(const __grid_constant__ HeadMatmul p) {
  pdl_wait_and_launch_dependents();
  const int token = blockIdx.x, row = blockIdx.y * kWarps + threadIdx.x / 32, head = blockIdx.z;
  if (row >= p.rows) return;
  const T *x = x_row<T>(p, token, head), *weights = weight_row<T>(p, head, row);
  float sum = 0;
  for (int col = lane_id(); col < p.cols; col += 32) sum += float(x[col]) * float(weights[col]);
  sum = warp_sum(sum);
  if (lane_id() == 0) out_at<T>(p, token, head, row) = sum;
}

}  // namespace

extern "C" cudaError_t fp8_head_matmul(const HeadMatmul* p, const Queue* queue) {
  const bool is_aligned = (uintptr_t(p->x) | uintptr_t(p->weight)) % 16 == 0 &&
                          (p->token_stride | p->head_stride) % 8 == 0;
  if (p->dtype != Type::F32 && is_aligned && p->cols % 32 == 0 && p->rows % kRows == 0) {
    const dim3 blocks(ceil_div(p->tokens, kTokens), p->rows / kRows, p->heads);
    return with_half_type(p->dtype, [&](auto tag) {
      return launch<head_matmul_mma<decltype(tag)>>({blocks, 32 * kWarps}, *queue, *p);
    });
  }
  const dim3 blocks(p->tokens, ceil_div(p->rows, kWarps), p->heads);
  return with_any_float_type(p->dtype, [&](auto tag) {
    return launch<head_matmul_scalar<decltype(tag)>>({blocks, 32 * kWarps}, *queue, *p);
  });
}
