// Generated from src/cuda/abi by scripts/generate-abi. Do not edit.

#pragma once

#include <cuda.h>
#include <cuda_runtime.h>
#include <cstdint>
#include "abi/common.h"

constexpr int kPageTokens = 64;

// The most queries that a block of a flash kernel takes.
constexpr int kQueryTileTokens = 128;

// The keys or the values of an FP8 cache.
struct Fp8Pool {
  Mut<uint8_t> bytes;
  int32_t width;
  float scale;
};

// One token of a step.
struct Query {
  // Its row in the step's activations.
  int32_t token;
  // Its place in its sequence.
  int32_t position;
  // Where its key goes: the page times 64, plus the row. Negative for a token that is padding.
  int32_t slot;
  // Where its sequence's pages begin in the step's list of pages.
  int32_t first_page;
};

// Rounds each query's keys and values into its slot.
struct StoreRows {
  // A latent cache's second pool is null.
  Fp8Pool pools[2];
  // `[tokens, heads, width]` for each pool.
  Const<void> rows[2];
  Const<Query> queries;
  Type dtype;
  int32_t query_count;
  int32_t heads;
};

// Row i of `out` is row `rows[i]` of the pool.
struct LoadRows {
  Fp8Pool pool;
  Const<uint32_t> rows;
  Mut<void> out;
  Type dtype;
  int32_t count;
};

// Some channels of every head, on their way from a projection to the queries or to the cache.
struct HeadCopy {
  Const<void> source;
  // The weights of an RMS norm over the channels. May be null.
  Const<float> norm;
  Mut<void> out;
  int64_t token_stride;
  int64_t head_stride;
  int32_t heads;
  int32_t width;
  int32_t out_width;
  // Where the channels begin in a head of `out`.
  int32_t first_col;
  float eps;
  int32_t rotates;
  // `out` is pages; otherwise it is `[tokens, heads, out_width]`.
  int32_t to_cache;
  // These are queries.
  int32_t grows;
};

struct RopeAndCache {
  // At most: queries and keys in two parts each, and values.
  HeadCopy copies[5];
  Const<Query> queries;
  // Radians a position, for each pair of channels.
  Const<float> frequencies;
  Type dtype;
  int32_t copy_count;
  int32_t query_count;
  int32_t pairs;
  // The channels of a pair are neighbours; otherwise they are `pairs` apart.
  int32_t interleaved;
  float amplitude;
  // Queries are multiplied by `1 + growth * ln(1 + position / growth_period)`, unless that is 0.
  int32_t growth_period;
  float growth;
  // Every run of eight channels is aligned, and lies on one side of each edge of the rotation.
  int32_t is_vectorized;
};

// Consecutive tokens of one sequence.
struct QueryTile {
  int32_t first_query;
  int32_t queries;
};

struct Attend {
  // `[tokens, heads, key_width]`
  Const<void> q;
  Const<void> keys;
  // Null in a latent cache (MLA), whose values are the first channels of its keys.
  Const<void> values;
  // A logit for each head that takes a share of the softmax and has no value. May be null.
  Const<float> sinks;
  // `[tokens, heads, value_width]`
  Mut<void> out;
  Const<Query> queries;
  Const<QueryTile> tiles;
  Const<int32_t> pages;
  // `[splits + query_count, heads, value_width]`: what each split of the keys adds up.
  Mut<float> partial_sums;
  // `[splits + query_count, heads, 2]`: each split's largest score and softmax denominator.
  Mut<float> partial_totals;
  Type dtype;
  int32_t tokens;
  // The decoding and scalar kernels take this many of the first queries.
  int32_t query_count;
  // The flash kernels take this many tiles.
  int32_t tile_count;
  int32_t pool_pages;
  int32_t heads;
  int32_t kv_heads;
  int32_t key_width;
  int32_t value_width;
  // A query sees this many keys at most, its own included.
  int32_t window;
  float scale;
  // Into about how many shares the keys of all decoding queries are cut. Zero: one for each.
  int32_t splits;
  int32_t sms;
  // Lanes of a warp that report a buffer as read. One is enough, but racecheck needs all 32.
  int32_t releasing_lanes;
  // The keys and values are `Fp8Pool`s. The keys' scale is then a factor of `scale`.
  int32_t is_fp8;
  float value_scale;
};

// Both in one launch, for a step of one token and a 16-bit cache with values. The copies are the
// whole heads of the keys, the values and the queries, in that order, and are vectorized.
struct RopeAndAttend {
  RopeAndCache rope;
  Attend attend;
};

extern "C" {

extern cudaError_t fp8_store_rows(const StoreRows *args, const Queue *queue);

extern cudaError_t fp8_load_rows(const LoadRows *args, const Queue *queue);

extern cudaError_t fp8_rope_and_cache(const RopeAndCache *args, const Queue *queue);

extern cudaError_t fp8_attend_decode(const Attend *args, const Queue *queue);

extern cudaError_t fp8_rope_and_attend(const RopeAndAttend *args, const Queue *queue);

extern cudaError_t fp8_attend_flash_mma(const Attend *args, const Queue *queue);

extern cudaError_t fp8_attend_flash_wgmma(const Attend *args, const Queue *queue);

extern cudaError_t fp8_attend_scalar(const Attend *args, const Queue *queue);

}  // extern "C"
