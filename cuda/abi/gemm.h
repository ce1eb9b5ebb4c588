// Generated from src/cuda/abi by scripts/generate-abi. Do not edit.

#pragma once

#include <cuda.h>
#include <cuda_runtime.h>
#include <cstdint>
#include "abi/common.h"
#include "abi/weights.h"

// The most tokens that one TMA copy brings.
constexpr int kBoxRows = 64;

// The BF16 GEMM's time grows with a tile's tokens in steps of this many.
constexpr int kTokenStep = 16;

// The most warps of a block that hold sums.
constexpr int kStreamKWarps = 8;

// The shared memory that an `mma.sync` block of four warps keeps to, so that two fit an SM of sm_80.
constexpr int kMmaSmallSharedBytes = (81 * 1024);

// The same for 16 tokens and FP4 weights, whose decoding needs more warps: two fit in 100 KiB.
constexpr int kMmaFp4SharedBytes = (49 * 1024);

constexpr int kGemvWarps = 8;

struct Tokens {
  Const<uint8_t> data;
  // Null: row i of the GEMM is row i of `data`.
  Const<int32_t> source_row;
  // `[k_tiles, rows]`, or null.
  Const<float> block_scales;
  // `[rows]`, or null.
  Const<float> row_scales;
  int32_t rows;
  int32_t row_bytes;
  // Those past `rows` hold anything.
  int32_t readable_rows;
  // BF16 numbers that add up to one value. Each takes a K tile of its own.
  int32_t terms;
};

// Consecutive rows of one group: as many as a thread block, or a pair of them, multiplies at once.
struct alignas(16) Tile {
  int32_t group;
  int32_t first_row;
  int32_t rows;
  // How many tiles the group has.
  int32_t group_tiles;
};

struct Schedule {
  // Null: one group of `Tokens::rows` rows.
  Const<Tile> tiles;
  Const<int32_t> tile_count;
  // 2^63 / `n_tiles`, rounded up.
  uint64_t n_tiles_reciprocal;
  int32_t tile_tokens;
  // Without `tiles`: the rows from one tile to the next, which may be fewer than a tile holds.
  int32_t dense_tile_rows;
  // The weight rows in a tile. Only the FP8 `wgmma` GEMM takes parts of panels.
  int32_t tile_width;
  // Tiles across the weight rows.
  int32_t n_tiles;
  // Thread block swizzle: 2 to this power token tiles are walked side by side.
  int32_t swizzle_log2;
  int32_t blocks;
  // Split-K: blocks of a cluster that share one tile. Then no block has two tiles. In the GEMV,
  // warps that share 16 weight rows.
  int32_t split;
  // Clusters of two blocks share each load of weights, by multicast.
  int32_t paired;
  // The FP8 tensor cores' sums move to F32 after every K tile.
  int32_t promoted;
  int32_t shared_bytes;
  // Each group has one tile of tokens, as a rule, so that L2 need not keep its weights.
  int32_t reads_weights_once;
  // The tile list was complete before the previous kernel started work.
  int32_t tiles_are_ready;
  int32_t tokens_by_tma;
  // Tokens that one TMA copy brings.
  int32_t box_rows;
  // The FP8 GEMM's 16-bit output leaves through shared memory.
  int32_t staged;
  // Lanes of a warp that release a stage. One is enough, but racecheck needs all 32.
  int32_t releasing_lanes;
  // The next kernel may start when each block has loaded this many K tiles, or has ended.
  int32_t pdl_delay;
};

// A LoRA's `inner up^T`, in BF16, with ranks that are padded as in `LowRank`.
struct LowRankUpdate {
  // `[rows, ranks]`
  Const<void> inner;
  // `[ranks / RANK_CHUNK, padded_rows, RANK_CHUNK]`, with room for the whole of the last tile. Of
  // every 16 rows the even ones come first.
  Const<void> up;
  int32_t ranks;
  int32_t padded_rows;
};

struct Output {
  Mut<void> data;
  // `[groups, 64 * panels]` and one tile more, or null.
  Const<float> bias;
  // `[groups]`, or null.
  Const<float> alpha;
  // A factor for each row of the GEMM, or null. Like `alpha`, it comes before the bias.
  Const<float> row_weights;
  // With `Type::E4M3`, where the output is the next GEMM's `Tokens`.
  Mut<float> block_scales;
  // `[groups]` counters of finished warps, zero at the start. Only with `completed`.
  Mut<uint32_t> finished;
  // `[groups]`, or null. An entry goes up by one when its group is written.
  Mut<uint32_t> completed;
  Type dtype;
  // If gated, it combines each even weight row with the odd one after it.
  Activation activation;
  // The rule for the scales of `Type::E4M3`, and the largest magnitude that they cover.
  Rounding rounding;
  float amax_bound;
  int32_t rows;
  // Added after the bias, by `fp8_gemm_a8` alone.
  LowRankUpdate update;
};

// Stream-K: the tiles that do not fill a whole wave are laid end to end, and each cluster of blocks
// takes an equal share of their K tiles.
struct StreamK {
  // A tile's worth for each block.
  Mut<float> partial_sums;
  // `[blocks, STREAM_K_WARPS]`, with any content at the start. `launch_id` marks a warp's partial
  // sums as written.
  Mut<uint64_t> flags;
  // Random, so that no earlier content of `flags` can be taken for it.
  uint64_t launch_id;
  // The tiles before this one are multiplied whole. A multiple of the number of clusters.
  int32_t first_tile;
  // Fewer than a tile has, and at least a 32nd of them. 0: no tile is shared.
  int32_t share;
  // The K tiles from the start of one tile to the next. Padding can cut all tiles alike.
  int32_t tile_stride;
};

struct Gemm {
  Weights weights;
  Tokens tokens;
  Schedule schedule;
  // From its `update` on, most kernels read nothing, which spares a miss of the constant cache.
  Output out;
  StreamK stream_k;
};

extern "C" {

extern cudaError_t fp8_gemm_mma(const Gemm *args, const Queue *queue);

extern cudaError_t fp8_gemm_mma_a8(const Gemm *args, const Queue *queue);

extern cudaError_t fp8_gemv(const Gemm *args, const Queue *queue);

extern cudaError_t fp8_gemm_a16(const Gemm *args, const Queue *queue);

extern cudaError_t fp8_gemm_a8(const Gemm *args, const Queue *queue);

extern cudaError_t fp8_gemm_a8_swap_ab(const Gemm *args, const Queue *queue);

}  // extern "C"
