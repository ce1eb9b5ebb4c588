// Flash attention for prompts on any chip, with `mma.sync`.
//
// Each of eight warps keeps 16 queries in registers. The block copies one tile of keys and values
// while it multiplies the one before. Where a head's sums would not fit beside its query, several
// blocks divide the values' channels, and each works out all scores.
#include "attention/query_tile.cuh"
#include "attention/tile_ring.cuh"
#include "common/launch.cuh"

namespace {

constexpr int kThreads = kQueryTileTokens / 16 * 32;

template <class Number, int kKeyCount, int kKeyChannels, int kValueChannels, bool kIsFp8>
struct Shared {
  using T = Number;
  static constexpr int kKeys = kKeyCount, kKeyWidth = kKeyChannels, kValueWidth = kValueChannels;
  static constexpr bool kFp8 = kIsFp8;

  TileRing<T, kKeys, kKeyWidth, 2, kFp8> keys;
  TileRing<T, kKeys, kValueWidth, 2, kFp8> values;
  FlashWork work;  // The widest heads leave no registers for it.
};

template <class Shared>
__global__ void __launch_bounds__(kThreads) flash_mma(const __grid_constant__ Attend p) {
  using T = typename Shared::T;
  constexpr int kKeys = Shared::kKeys, kKeyWidth = Shared::kKeyWidth;
  extern __shared__ __align__(128) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) shared.work = FlashWork(p, blockIdx.x);
  __syncthreads();
  const FlashWork& work = shared.work;
  const int first_col = kKeyWidth > 256 ? blockIdx.y * Shared::kValueWidth : 0;
  const int begin = first_visible(work.position, p.window) / kKeys;
  const int end = ceil_div(work.keys(), kKeys);
  const auto load = [&](int tile) {
    const unsigned key = tile * kKeys;
    const int page = __ldg(p.pages + work.first_page + key / kPageTokens), rows = work.keys() - key;
    const int64_t row = cache_row(p, page, work.kv_head, key);
    shared.keys.template load<kThreads>(tile % 2, {p.keys, row, rows, p.key_width});
    shared.values.template load<kThreads>(tile % 2, {p.values, row, rows, p.value_width, first_col});
    cp_async_commit();
  };
  const auto q_row = [&](int row) -> const uint32_t* {
    const int64_t index = int64_t{work.token + work.own_query(row)} * p.heads + work.head;
    const bool is_real = work.own_query(row) < work.queries;
    return is_real ? static_cast<const uint32_t*>(p.q) + index * (p.key_width / 2) : nullptr;
  };
  pdl_wait_and_launch_dependents();
  load(begin);
  uint32_t q[kKeyWidth / 16][4];
#pragma unroll
  for (int i = 0; i < kKeyWidth / 4; ++i) {
    const uint32_t* row = q_row(i % 2);
    q[i / 4][i % 4] = row && i / 2 * 8 < p.key_width ? row[i / 2 * 4 + lane_id() % 4] : 0;
  }

  OnlineSoftmax softmax(p.scale);
  float sums[Shared::kValueWidth / 2] = {};
#pragma unroll 1
  for (int tile = begin; tile < end; ++tile) {
    cp_async_wait<0>();
    __syncthreads();
    if (tile + 1 < end) load(tile + 1);
    if constexpr (Shared::kFp8) {
      shared.keys.template widen<kThreads>(tile % 2, work.keys() - tile * kKeys);
      shared.values.template widen<kThreads>(tile % 2, work.keys() - tile * kKeys);
      __syncthreads();
    }
    float scores[kKeys / 2] = {};
    shared.keys[tile % 2].score(scores, q, 0);
    work.mask(scores, tile * kKeys, p.window);
    softmax.exponentiate(scores);
    softmax.rescale(sums);
    uint32_t weights[kKeys / 16][4];
    to_fragments<T>(scores, weights);
    shared.values[tile % 2].mix(sums, weights, 0);
  }
  if constexpr (Shared::kFp8) {
#pragma unroll
    for (float& sum : sums) sum *= p.value_scale;
  }
  work.store<T>(p, softmax, sums, first_col, p.value_width);
}

template <class Shared>
cudaError_t launch_flash(const Attend& p, const Queue& queue) {
  const dim3 blocks(p.tile_count * p.heads, ceil_div(p.value_width, Shared::kValueWidth));
  return launch<flash_mma<Shared>>({blocks, kThreads, sizeof(Shared)}, queue, p);
}

}  // namespace

// A head that is narrower than its kernel is padded with zeros in shared memory.
extern "C" cudaError_t fp8_attend_flash_mma(const Attend* p, const Queue* queue) {
  return with_cache_type(*p, [&](auto tag, auto is_fp8) {
    using T = decltype(tag);
    constexpr bool kFp8 = decltype(is_fp8)::value;
    const auto fits = [&](int keys, int values) {
      return p->key_width <= keys && p->value_width <= values;
    };
    if (fits(64, 64)) return launch_flash<Shared<T, 64, 64, 64, kFp8>>(*p, *queue);
    if (fits(128, 128)) return launch_flash<Shared<T, 64, 128, 128, kFp8>>(*p, *queue);
    if (fits(192, 128)) return launch_flash<Shared<T, 64, 192, 128, kFp8>>(*p, *queue);
    if (fits(256, 256)) return launch_flash<Shared<T, 32, 256, 256, kFp8>>(*p, *queue);
    return launch_flash<Shared<T, 32, 512, 128, kFp8>>(*p, *queue);
  });
}
