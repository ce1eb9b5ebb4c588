// Flash attention for prompts on any chip, with `mma.sync`.
//
// Each of eight warps keeps 16 queries in registers. The block copies one page of keys and values
// while it multiplies the one before.
#include "attention/kv_tile.cuh"
#include "attention/query_tile.cuh"
#include "common/launch.cuh"

namespace {

constexpr int kThreads = kQueryTileTokens / 16 * 32;

template <class T, int kKeyWidth, int kValueWidth>
struct Stage {
  KvTile<T, kPageTokens, kKeyWidth> keys;
  KvTile<T, kPageTokens, kValueWidth> values;
};

template <class T, int kKeyWidth, int kValueWidth>
__global__ void __launch_bounds__(kThreads) flash_mma(const __grid_constant__ Attend p) {
  extern __shared__ __align__(128) uint8_t memory[];
  auto* stages = reinterpret_cast<Stage<T, kKeyWidth, kValueWidth>*>(memory);
  const FlashWork work(p, blockIdx.x);
  const int begin = first_visible(work.position, p.window) / kPageTokens;
  const int end = ceil_div(work.keys(), kPageTokens);
  const auto load = [&](int page) {
    const int64_t row = cache_row(p, __ldg(p.pages + work.first_page + page), work.kv_head, 0);
    const int rows = work.keys() - page * kPageTokens;
    auto& stage = stages[page % 2];
    stage.keys.template load<kThreads>(static_cast<const T*>(p.keys) + row * p.key_width, rows,
                                       p.key_width);
    stage.values.template load<kThreads>(static_cast<const T*>(p.values) + row * p.value_width,
                                         rows, p.value_width);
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
  float sums[kValueWidth / 2] = {};
#pragma unroll 1
  for (int page = begin; page < end; ++page) {
    cp_async_wait<0>();
    __syncthreads();
    if (page + 1 < end) load(page + 1);
    float scores[kPageTokens / 2] = {};
    stages[page % 2].keys.score(scores, q, 0);
    work.mask(scores, page * kPageTokens, p.window);
    softmax.exponentiate(scores);
    softmax.rescale(sums);
    uint32_t weights[kPageTokens / 16][4];
    to_fragments<T>(scores, weights);
    stages[page % 2].values.mix(sums, weights, 0);
  }
  work.store<T>(p, softmax, sums, p.value_width);
}

template <class T, int kKeyWidth, int kValueWidth>
cudaError_t launch_flash(const Attend& p, const Queue& queue) {
  const LaunchShape shape{unsigned(p.tile_count * p.heads), kThreads,
                          2 * sizeof(Stage<T, kKeyWidth, kValueWidth>)};
  return launch<flash_mma<T, kKeyWidth, kValueWidth>>(shape, queue, p);
}

}  // namespace

// A head that is narrower than its kernel is padded with zeros in shared memory.
extern "C" cudaError_t fp8_attend_flash_mma(const Attend* p, const Queue* queue) {
  return with_half_type(p->dtype, [&](auto tag) {
    using T = decltype(tag);
    if (p->key_width <= 64 && p->value_width <= 64) return launch_flash<T, 64, 64>(*p, *queue);
    if (p->key_width <= 128) return launch_flash<T, 128, 128>(*p, *queue);
    return launch_flash<T, 192, 128>(*p, *queue);
  });
}
