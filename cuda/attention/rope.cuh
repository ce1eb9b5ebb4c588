// A head on its way from a projection to attention: its norm, RoPE, and where it is stored. Half a
// warp takes a head.
#pragma once

#include "abi/attention.h"
#include "common/half_mma.cuh"
#include "common/rms.cuh"

constexpr int kHeadLanes = 16;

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
    for (int col = threadIdx.x % kHeadLanes * kEach; col < copy_.width; col += kHeadLanes * kEach) {
      const auto stored = *reinterpret_cast<const Vector<T, kEach>*>(from_ + col);
#pragma unroll
      for (float value : stored.values) squares = fmaf(value * scale, value * scale, squares);
    }
    const unsigned own_half = 0xffff << (lane_id() & kHeadLanes);
#pragma unroll
    for (int lanes = kHeadLanes / 2; lanes > 0; lanes /= 2) {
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
    values[i] = fmaf(values[i], turn.x, partners[i] * (is_second ? turn.y : -turn.y));
  }
}

// Asks L1 for a head's channels, or for its norm's weights, so that their loads overlap.
template <class Number>
DEVICE void prefetch_head(const Number* channels, int width) {
  constexpr int kLine = 128 / sizeof(Number);
  for (int col = threadIdx.x % kHeadLanes * kLine; col < width; col += kHeadLanes * kLine) {
    prefetch_l1(channels + col);
  }
}

// What all heads of one token have in common.
class TokenRope {
 public:
  // The block makes it, and must synchronize before its use. `turns` is shared memory.
  DEVICE TokenRope(const RopeAndCache& p, const Query& query, float2* turns)
      : p_(p),
        query_(query),
        turns_(turns),
        growth_(p.growth_period ? fmaf(p.growth, log1pf(query.position / p.growth_period), 1) : 1) {
    for (int pair = threadIdx.x; pair < p.pairs; pair += blockDim.x) {
      float sine, cosine;
      sincosf(float(query.position) * __ldg(p.frequencies + pair), &sine, &cosine);
      turns[pair] = {cosine * p.amplitude, sine * p.amplitude};
    }
  }

  // Where `copy` puts a head. Null for the keys and values of padding.
  template <class T>
  DEVICE T* target(const HeadCopy& copy, int head) const {
    if (copy.to_cache && query_.slot < 0) return nullptr;
    const int64_t page = query_.slot / kPageTokens;
    const int64_t row = copy.to_cache
                            ? (page * copy.heads + head) * kPageTokens + query_.slot % kPageTokens
                            : int64_t{query_.token} * copy.heads + head;
    return static_cast<T*>(copy.out) + row * copy.out_width + copy.first_col;
  }

  // Calls `store(col, values)` with each of this lane's runs of the finished head.
  template <class T, int kEach, class Store>
  DEVICE void finish(const HeadCopy& copy, int head, Store store) const {
    const SourceHead<T, kEach> source(copy, query_.token, head);
    for (int col = threadIdx.x % kHeadLanes * kEach; col < copy.width; col += kHeadLanes * kEach) {
      float values[kEach];
      source.load(col, values);
      if (copy.rotates && col < 2 * p_.pairs) rotate(p_, source, turns_, col, values);
#pragma unroll
      for (float& value : values) value *= copy.grows ? growth_ : 1;
      store(col, values);
    }
  }

 private:
  const RopeAndCache& p_;
  const Query query_;
  const float2* turns_;
  float growth_;
};
