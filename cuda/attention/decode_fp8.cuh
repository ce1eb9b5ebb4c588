// Attention for single queries over an FP8 cache, whose codes are widened in registers.
//
// With half of the bytes for each key, an SM has no time to pass tiles from warp to warp. So a warp
// takes 16 keys of each page through a ring of its own, and keeps a softmax of its own. A lane reads
// 16 neighbouring channels at a time, since the products allow the channels in any order.
#pragma once

#include "attention/fp8_rows.cuh"
#include "attention/merge.cuh"

template <class T, int kWidth>
class Fp8Decoder {
 public:
  static constexpr int kWarps = 4, kThreads = 32 * kWarps, kOwnKeys = kPageTokens / kWarps;
  static constexpr int kStages = 3;
  // The lanes that share a key read 64 of its channels at a time, and 128 of a value's.
  static constexpr int kKeyRuns = kWidth / 64, kValueRuns = ceil_div(kWidth, 128);

  // With g = lane / 4 and t = lane % 4, a lane reads the chunks t, t + 4, ... of the keys g and g + 8,
  // and g, g + 8, ... of the values 2 t, 2 t + 1, 2 t + 8 and 2 t + 9.
  using Chunk = Vector<uint32_t, 4>;
  struct Stage {
    Chunk keys[kOwnKeys][8 * kValueRuns], values[kOwnKeys][8 * kValueRuns];
    uint8_t scales[2][kOwnKeys];

    // The swizzles spread those reads over all banks.
    DEVICE Chunk& key(int row, int chunk) { return keys[row][chunk ^ (row & 1) << 2]; }
    DEVICE Chunk& value(int row, int chunk) { return values[row][chunk ^ (row & 6)]; }
  };

  // What a warp has found for one head.
  struct Part {
    alignas(16) float sums[128 * kValueRuns];
    float peak, total;
  };

  union Shared {
    Stage stages[kWarps][kStages];
    Part parts[kWarps][kHeadTile];
  };

  DEVICE Fp8Decoder(const Attend& p, const T* q, int heads) : p_(p), softmax_(p.scale) {
#pragma unroll
    for (int i = 0; i < 2 * 4 * kKeyRuns; ++i) {
      const int step = i / 2, head = g() + i % 2 * 8, col = step / 4 * 64 + 16 * t() + step % 4 * 4;
      const auto* four = reinterpret_cast<const uint2*>(q + head * p.key_width + col);
      const uint2 pairs = head < heads && col < p.key_width ? __ldcg(four) : uint2{};
      q_[step][i % 2] = pairs.x, q_[step][i % 2 + 2] = pairs.y;
    }
  }

  // Starts to copy `count` keys and values from the pool's `row` on. The others become zeros.
  static DEVICE void load(const Attend& p, Stage& stage, int64_t row, int count) {
    const Fp8Row keys(row, p.key_width), values(row, p.value_width);
    const auto* key_pool = static_cast<const uint8_t*>(p.keys);
    const auto* value_pool = static_cast<const uint8_t*>(p.values);
    // Neighbouring lanes copy neighbouring bytes: requests for parts of lines halve the bandwidth.
    constexpr int kChunks = kWidth / 16;
    const int chunk = lane_id() % kChunks, col = 16 * chunk;
#pragma unroll
    for (int first = 0; first < kOwnKeys; first += 32 / kChunks) {
      const int key = first + lane_id() / kChunks;
      cp_async_16(&stage.key(key, chunk), key_pool + keys.codes + (key * p.key_width + col),
                  key < count && col < p.key_width);
      cp_async_16(&stage.value(key, chunk), value_pool + values.codes + (key * p.value_width + col),
                  key < count && col < p.value_width);
    }
    if (lane_id() >= 2) return;
    cp_async_16(stage.scales[lane_id()],
                lane_id() ? value_pool + values.scale : key_pool + keys.scale);
  }

  // Takes in the keys from `first_key` on, for the query at `position`.
  DEVICE void attend(Stage& stage, int first_key, int position) {
    // BF16 has the range to take a row's scale on its score and its weight, and not on each code.
    constexpr bool kScalesCodes = !std::is_same_v<T, bf16>;
    using Decoder = RowDecoder<T, kScalesCodes>;
    const bool hides_some = first_key + kOwnKeys > position || position - first_key >= p_.window;
    if (hides_some) {
      // The scales past the query's own may be anything.
      const int key = lane_id() % kOwnKeys;
      if (first_key + key > position) stage.scales[lane_id() / kOwnKeys][key] = 1;
      __syncwarp();
    }
    const auto& [key_scales, value_scales] = stage.scales;
    const auto scale = [&](float (&scores)[kOwnKeys / 2], const uint8_t* scales) {
#pragma unroll
      for (int i = 0; i < kOwnKeys / 2 && !kScalesCodes; ++i) {
        scores[i] *= decode_e8m0(scales[value_key(i / 4 * 2 + i % 2)]);
      }
    };
    float scores[kOwnKeys / 2] = {};
    const Decoder of_key[2] = {Decoder(key_scales[g()]), Decoder(key_scales[g() + 8])};
#pragma unroll
    for (int run = 0; run < kKeyRuns; ++run) {
      const Chunk codes[2] = {stage.key(g(), 4 * run + t()), stage.key(g() + 8, 4 * run + t())};
#pragma unroll
      for (int i = 0; i < 2 * 4; ++i) {
        const uint32_t word = codes[i % 2].values[i / 2];
        mma_16x8<T>(scores + i % 2 * 4, q_[4 * run + i / 2], of_key[i % 2].pair(word, 0),
                    of_key[i % 2].pair(word, 1));
      }
    }
    scale(scores, key_scales);
    if (hides_some) mask_scores(scores, first_key, {position, position}, p_.window);
    softmax_.exponentiate(scores);
    softmax_.rescale(sums_);
    scale(scores, value_scales);
    uint32_t weights[1][4];
    to_fragments<T>(scores, weights);

    const Decoder early(value_scales[value_key(0)], value_scales[value_key(1)]);
    const Decoder late(value_scales[value_key(2)], value_scales[value_key(3)]);
#pragma unroll
    for (int run = 0; run < kValueRuns; ++run) {
      Chunk codes[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) codes[i] = stage.value(value_key(i), 8 * run + g());
#pragma unroll
      for (int byte = 0; byte < 16; ++byte) {
        const auto word = [&](int i) { return codes[i].values[byte / 4]; };
        mma_16x8<T>(sums_ + 4 * (16 * run + byte), weights[0],
                    early.across(word(0), word(1), byte % 4), late.across(word(2), word(3), byte % 4));
      }
    }
  }

  DEVICE void store(Part (&parts)[kHeadTile]) const {
#pragma unroll
    for (int i = 0; i < 64 * kValueRuns; ++i) {
      const int col = i / 64 * 128 + 16 * (2 * t() + i % 2) + i / 4 % 16;
      parts[g() + i % 4 / 2 * 8].sums[col] = sums_[i];
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float total = softmax_.total(row);
      if (t() == 0) parts[g() + 8 * row].peak = softmax_.peak(row), parts[g() + 8 * row].total = total;
    }
  }

 private:
  static DEVICE int g() { return lane_id() / 4; }
  static DEVICE int t() { return lane_id() % 4; }
  static DEVICE int value_key(int i) { return 2 * t() + i % 2 + i / 2 * 8; }

  const Attend& p_;
  OnlineSoftmax softmax_;
  uint32_t q_[4 * kKeyRuns][4];
  float sums_[64 * kValueRuns] = {};
};

// Joins the warps' parts in their order, and stores them as the result or as a split's share of it.
template <class T, class Part, int kWarps>
DEVICE void join_parts(const Attend& p, const SplitWork<kPageTokens>& work,
                       const Part (&parts)[kWarps][kHeadTile]) {
#pragma unroll 1
  for (int at = 4 * threadIdx.x; at < min(work.heads, kHeadTile) * p.value_width; at += 128 * kWarps) {
    const int head = at / p.value_width, col = at - head * p.value_width;
    Partial of_warps[kWarps];
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const auto& [sums, peak, total] = parts[warp][head];
      of_warps[warp] = {*reinterpret_cast<const float4*>(sums + col), peak, total};
    }
    const Partial all = merged(of_warps);
    if (work.splits.count == 1) {
      all.store(static_cast<T*>(p.out) + work.first_out(p) * p.value_width + at,
                p.value_scale / all.denominator(p, work.first_head + head));
    } else {
      all.store(p.partial_sums + work.first_partial(p) * p.value_width + at, p.value_scale);
      auto* totals = reinterpret_cast<float2*>(p.partial_totals) + work.first_partial(p);
      if (col == 0) totals[head] = {all.peak, all.total};
    }
  }
}

template <class T, int kWidth>
__global__ void __launch_bounds__(Fp8Decoder<T, kWidth>::kThreads, kWidth > 128 ? 2 : 3)
    attend_fp8_split(const __grid_constant__ Attend p) {
  using Decoder = Fp8Decoder<T, kWidth>;
  constexpr int kStages = Decoder::kStages;
  extern __shared__ __align__(128) uint8_t memory[];
  auto& shared = *reinterpret_cast<typename Decoder::Shared*>(memory);
  const int warp = threadIdx.x / 32, own_key = warp * Decoder::kOwnKeys;

  pdl_launch_dependents();
  const SplitWork<kPageTokens> work(p);
  if (work.splits.count == 0) return;
  const auto load = [&](int stage, int tile, int64_t row) {
    const int count = work.rows_of(tile) - own_key;
    if (tile < work.end) Decoder::load(p, shared.stages[warp][stage], row + own_key, count);
    cp_async_commit();
  };
  int64_t rows[kStages + 1];
#pragma unroll
  for (int i = 0; i <= kStages; ++i) rows[i] = work.row_of(p, work.begin + i);
  pdl_wait();

#pragma unroll
  for (int stage = 0; stage < kStages; ++stage) load(stage, work.begin + stage, rows[stage]);
  Decoder decoder(p, static_cast<const T*>(p.q) + work.first_out(p) * p.key_width, work.heads);
#pragma unroll 1
  for (int tile = work.begin, stage = 0; tile < work.end; ++tile) {
    cp_async_wait<kStages - 1>();
    __syncwarp();
    decoder.attend(shared.stages[warp][stage], tile * kPageTokens + own_key, work.query.position);
    __syncwarp();
    load(stage, tile + kStages, rows[kStages]);
    rows[kStages] = work.row_of(p, tile + kStages + 1);
    stage = stage + 1 == kStages ? 0 : stage + 1;
  }
  __syncthreads();
  decoder.store(shared.parts[warp]);
  __syncthreads();
  join_parts<T>(p, work, shared.parts);
}
