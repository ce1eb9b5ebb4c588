// Normalizes and rotates the heads of a step's tokens, and writes their keys and values to the
// cache.
//
// Half a warp takes a head. A block takes heads of one token, which are counted through all the
// copies.
#include "abi/attention.h"
#include "common/half_mma.cuh"
#include "common/launch.cuh"
#include "common/rms.cuh"

namespace {

constexpr int kThreads = 256, kLanes = 16, kHeadsInBlock = kThreads / kLanes;

template <class T>
DEVICE const T* source_of(const HeadCopy& copy, int token, int head) {
  return static_cast<const T*>(copy.source) + token * copy.token_stride + head * copy.head_stride;
}

// One head of the source, normalized, in runs of `kEach` channels.
template <class T, int kEach>
class SourceHead {
 public:
  using Values = float[kEach];

  DEVICE SourceHead(const HeadCopy& copy, int token, int head)
      : copy_(copy), from_(source_of<T>(copy, token, head)) {
    if (!copy.norm) return;
    factor_ = rms_factor(rcp_approx(copy.width), copy.eps,
                         [&](float scale) { return squares_of(scale); });
  }

  DEVICE void load(int col, Values& values) const {
    const auto stored = *reinterpret_cast<const Vector<T, kEach>*>(from_ + col);
#pragma unroll
    for (int i = 0; i < kEach; ++i) values[i] = stored.values[i];
    if (!copy_.norm) return;
    const auto weights = *reinterpret_cast<const Vector<float, kEach>*>(copy_.norm + col);
#pragma unroll
    for (int i = 0; i < kEach; ++i) values[i] = values[i] * factor_ * weights.values[i];
  }

 private:
  DEVICE float squares_of(float scale) const {
    float squares = 0;
    for (int col = threadIdx.x % kLanes * kEach; col < copy_.width; col += kLanes * kEach) {
      const auto stored = *reinterpret_cast<const Vector<T, kEach>*>(from_ + col);
#pragma unroll
      for (float value : stored.values) squares = fmaf(value * scale, value * scale, squares);
    }
    const unsigned own_half = 0xffff << (lane_id() & kLanes);
#pragma unroll
    for (int lanes = kLanes / 2; lanes > 0; lanes /= 2) {
      squares += __shfl_xor_sync(own_half, squares, lanes);
    }
    return squares;
  }

  const HeadCopy& copy_;
  const T* from_;
  float factor_ = 1;
};

// Rotates the channels from `col` on. `turns` has the cosine and sine of each pair.
template <class T, int kEach>
DEVICE void rotate(const RopeAndCache& p, const SourceHead<T, kEach>& head, const float2* turns,
                   int col, float (&values)[kEach]) {
  float partners[kEach];
  if (!p.interleaved) {
    head.load(col < p.pairs ? col + p.pairs : col - p.pairs, partners);
  } else if constexpr (kEach == 1) {
    head.load(col ^ 1, partners);
  } else {
#pragma unroll
    for (int i = 0; i < kEach; ++i) partners[i] = values[i ^ 1];
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const bool is_second = p.interleaved ? (col + i) % 2 : col >= p.pairs;
    const float2 turn = turns[p.interleaved ? (col + i) / 2 : col + i - is_second * p.pairs];
    values[i] = values[i] * turn.x + partners[i] * (is_second ? turn.y : -turn.y);
  }
}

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
DEVICE void copy_head(const RopeAndCache& p, const Query& query, const float2* turns, float growth,
                      int head) {
  const HeadCopy& copy = find_copy(p, head);
  if (copy.to_cache && query.slot < 0) return;
  const int64_t page = query.slot / kPageTokens;
  const int64_t row = copy.to_cache
                          ? (page * copy.heads + head) * kPageTokens + query.slot % kPageTokens
                          : int64_t{query.token} * copy.heads + head;
  T* to = static_cast<T*>(copy.out) + row * copy.out_width + copy.first_col;
  const SourceHead<T, kEach> source(copy, query.token, head);
  for (int col = threadIdx.x % kLanes * kEach; col < copy.width; col += kLanes * kEach) {
    float values[kEach];
    source.load(col, values);
    if (copy.rotates && col < 2 * p.pairs) rotate(p, source, turns, col, values);
#pragma unroll
    for (float& value : values) value *= copy.grows ? growth : 1;
    store_vector<kEach>(to + col, values);
  }
}

// Asks L1 for a head's channels, or for its norm's weights, so that their loads overlap.
template <class Number>
DEVICE void prefetch_head(const Number* channels, int width) {
  constexpr int kLine = 128 / sizeof(Number);
  for (int col = threadIdx.x % kLanes * kLine; col < width; col += kLanes * kLine) {
    prefetch_l1(channels + col);
  }
}

template <class T, int kEach>
__global__ void __launch_bounds__(kThreads)
    rope_and_cache(const __grid_constant__ RopeAndCache p, int heads) {
  extern __shared__ float2 turns[];
  pdl_launch_dependents();
  const Query query = p.queries[blockIdx.x];
  const int first = blockIdx.y * kHeadsInBlock + threadIdx.x / kLanes;
  const int stride = gridDim.y * kHeadsInBlock;
  int head = first;
  if (const HeadCopy& copy = find_copy(p, head); copy.norm) prefetch_head(copy.norm, copy.width);
  for (int pair = threadIdx.x; pair < p.pairs; pair += kThreads) {
    float sine, cosine;
    sincosf(float(query.position) * __ldg(p.frequencies + pair), &sine, &cosine);
    turns[pair] = {cosine * p.amplitude, sine * p.amplitude};
  }
  const float growth =
      p.growth_period ? 1 + p.growth * log1pf(query.position / p.growth_period) : 1;
  __syncthreads();
  pdl_wait();
#pragma unroll 1
  for (int index = first + stride; index < heads; index += stride) {
    const HeadCopy& copy = find_copy(p, head = index);
    prefetch_head(source_of<T>(copy, query.token, head), copy.width);
  }
#pragma unroll 1
  for (int index = first; index < heads; index += stride)
    copy_head<T, kEach>(p, query, turns, growth, index);
}

// Whether every run of eight channels is aligned, and lies on one side of each edge of the
// rotation.
bool is_vectorized(const RopeAndCache& p) {
  uint64_t all = p.pairs;
  for (int i = 0; i < p.copy_count; ++i) {
    const HeadCopy& copy = p.copies[i];
    const auto addresses = uintptr_t(copy.source) | uintptr_t(copy.out) | uintptr_t(copy.norm);
    all |= addresses / 2 | copy.token_stride | copy.head_stride | copy.width | copy.out_width |
           copy.first_col;
  }
  return all % 8 == 0;
}

}  // namespace

extern "C" cudaError_t fp8_rope_and_cache(const RopeAndCache* p, const Queue* queue) {
  int heads = 0;
  for (int i = 0; i < p->copy_count; ++i) heads += p->copies[i].heads;
  // Many tokens fill the chip with a block each, and then each angle is worked out once.
  const int blocks_a_token = p->query_count < 1024 ? ceil_div(heads, kHeadsInBlock) : 1;
  const LaunchShape shape{dim3(p->query_count, blocks_a_token), kThreads,
                          p->pairs * sizeof(float2)};
  return with_any_float_type(p->dtype, [&](auto tag) {
    using T = decltype(tag);
    return is_vectorized(*p) ? launch<rope_and_cache<T, 8>>(shape, *queue, *p, heads)
                             : launch<rope_and_cache<T, 1>>(shape, *queue, *p, heads);
  });
}
