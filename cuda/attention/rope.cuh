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

// Where a pair's turn lies in shared memory. Lanes read runs of eight, which the gaps spread over
// all banks.
__host__ DEVICE constexpr int turn_index(int pair) { return pair + pair / 8 * 2; }

DEVICE float turned(float value, float partner, float2 turn) {
  return fmaf(value, turn.x, partner * turn.y);
}

// Rotates the channels from `col` on. `turns` has the cosine and sine of each pair.
template <class T, int kEach>
DEVICE void rotate(const RopeAndCache& p, const SourceHead<T, kEach>& head, const float2* turns,
                   int col, float (&values)[kEach]) {
  float partners[kEach];
  if constexpr (kEach > 1) {
    if (p.interleaved) {
      const auto own =
          *reinterpret_cast<const Vector<float2, kEach / 2>*>(turns + turn_index(col / 2));
#pragma unroll
      for (int i = 0; i < kEach; ++i) partners[i] = i % 2 ? values[i - 1] : -values[i + 1];
#pragma unroll
      for (int i = 0; i < kEach; ++i) values[i] = turned(values[i], partners[i], own.values[i / 2]);
      return;
    }
  }
  const bool is_second = p.interleaved ? col % 2 : col >= p.pairs;
  const int distance = p.interleaved ? 1 : p.pairs, first = col - is_second * distance;
  head.load(is_second ? first : col + distance, partners);
  const auto own =
      *reinterpret_cast<const Vector<float2, kEach>*>(turns + turn_index(first >> p.interleaved));
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    values[i] = turned(values[i], is_second ? partners[i] : -partners[i], own.values[i]);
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
      turns[turn_index(pair)] = {cosine * p.amplitude, sine * p.amplitude};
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
      if (copy.grows) {
#pragma unroll
        for (float& value : values) value *= growth_;
      }
      store(col, values);
    }
  }

 private:
  const RopeAndCache& p_;
  const Query query_;
  const float2* turns_;
  float growth_;
};
