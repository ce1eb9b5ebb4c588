// Normalizes and rotates the heads of a step's tokens, and writes their keys and values to the
// cache.
//
// A block takes heads of one token, which are counted through all the copies.
#include "attention/rope.cuh"
#include "common/launch.cuh"

namespace {

constexpr int kThreads = 256, kHeadsInBlock = kThreads / kHeadLanes;
// So many fill the chip with a block each, and then each angle is worked out once.
constexpr int kManyTokens = 512;

// The copy that has head `head` of all, which becomes its number within that copy. Past the last
// head, it is not below the copy's `heads`.
DEVICE const HeadCopy& find_copy(const RopeAndCache& p, int& head) {
  int index = 0;
  for (; index + 1 < p.copy_count && head >= p.copies[index].heads; ++index) {
    head -= p.copies[index].heads;
  }
  return p.copies[index];
}

template <class T, int kEach>
__global__ void __launch_bounds__(kThreads)
    rope_and_cache(const __grid_constant__ RopeAndCache p, int heads) {
  extern __shared__ __align__(16) float2 turns[];
  pdl_launch_dependents();
  const Query query = p.queries[blockIdx.x];
  const int first = blockIdx.y * kHeadsInBlock + threadIdx.x / kHeadLanes;
  const int stride = gridDim.y * kHeadsInBlock;
  int head = first;
  // A prefetch always goes to L2, so too many of the same lines would queue there.
  const HeadCopy& own = find_copy(p, head);
  const bool prefetches = gridDim.x < kManyTokens && (head == 0 || threadIdx.x < kHeadLanes);
  if (own.norm && prefetches) prefetch_head(own.norm, own.width);
  const TokenRope rope(p, query, turns);
  __syncthreads();
  pdl_wait();
#pragma unroll 1
  for (int index = first + stride; index < heads; index += stride) {
    const HeadCopy& copy = find_copy(p, head = index);
    prefetch_head(source_of<T>(copy, query.token, head), copy.width);
  }
#pragma unroll 1
  for (int index = first; index < heads; index += stride) {
    const HeadCopy& copy = find_copy(p, head = index);
    T* to = rope.target<T>(copy, head);
    if (!to) continue;
    rope.finish<T, kEach>(copy, head,
                          [&](int col, const float* values) { store_vector<kEach>(to + col, values); });
  }
}

}  // namespace

extern "C" cudaError_t fp8_rope_and_cache(const RopeAndCache* p, const Queue* queue) {
  int heads = 0;
  for (int i = 0; i < p->copy_count; ++i) heads += p->copies[i].heads;
  const int blocks_a_token = p->query_count < kManyTokens ? ceil_div(heads, kHeadsInBlock) : 1;
  const LaunchShape shape{dim3(p->query_count, blocks_a_token), kThreads,
                          turn_index(p->pairs) * sizeof(float2)};
  return with_any_float_type(p->dtype, [&](auto tag) {
    using T = decltype(tag);
    return p->is_vectorized ? launch<rope_and_cache<T, 8>>(shape, *queue, *p, heads)
                             : launch<rope_and_cache<T, 1>>(shape, *queue, *p, heads);
  });
}
