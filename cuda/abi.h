// The arguments of the launchers. `src/cuda/abi.rs` declares the same, and a test compares the two.
//
// Every launcher is `extern "C" cudaError_t fp8_NAME(const NAME*, const Queue*)`.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

// A tile of weights is a strip of rows by a step of columns.
constexpr int kStripRows = 64;
constexpr int kStepCols = 128;
// The most tokens that the copy engine brings at once.
constexpr int kBoxRows = 64;

enum class Type : int { F32, F16, Bf16, E4M3, E2M1, E8M0 };

// Where a kernel is launched.
struct Queue {
  cudaStream_t stream;
  int device;
  int dependent;  // Programmatic dependent launch: start before the previous kernel has ended.
};

// The nodes of a capture that a layer's allocations do not wait for: see `src/cuda/detour.rs`.
struct Detour {
  cudaGraphNode_t kernel, last_free;
};

// A stack of row-major matrices as candle holds it, quantized or not.
struct Source {
  const void* data;
  const void* scales;   // Null for plain values.
  const float* global;  // Null except in NVFP4.
  int64_t rows;         // Of one matrix.
  int cols;
  Type type, scale_type;
  int block_rows, block_cols;
  int shared_scale, shared_global;  // One number serves every matrix.
};

enum class GateKind : int {
  None,
  Silu,
  GeluErf,
  GeluTanh,
  Relu,
  Relu2,
  Relu6,
  Sigmoid,
  HardSigmoid,
  HardSwish,
  Mish,
  Elu,
  LeakyRelu
};

struct Gate {
  GateKind kind;
  float parameter;
};

enum class Rounding : int { Standard, RoundUp, Floor, CompressedTensors };

struct Recipe {
  Type element, scale_type;
  Rounding rounding;
  float amax_bound;  // Infinity if there is none.
  int block_rows, block_cols;
};

// The valid rows of each matrix in the masked layout.
struct Counts {
  const uint32_t* values;
  int is_signed;
  int limit;
};

// The rows that a row-wise kernel visits, and the group (expert) of each.
struct Rows {
  int64_t count;
  int64_t per_group;      // Without `groups`, runs of this many rows form a group.
  const int* source_row;  // Null: row i is row i of the source.
  const int* groups;      // A negative entry marks a row that is not in use.
  Counts counts;          // If given, only the first rows of each run are in use.
};

// How a source's values become the numbers that are rounded.
struct Reading {
  Source source;  // With a gate its rows are twice as wide as the result.
  Rows rows;
  Gate gate;
  int interleaved;  // Gate and up alternate; otherwise they are the two halves of a row.
};

// The largest magnitude of each block, or of each group, as bits. The table starts at zero.
struct Amax {
  Reading input;
  uint32_t* table;
  int block_rows, block_cols;
  int per_group;
};

enum class Layout : int {
  Plain,      // Codes and scales as in `Source`.
  Fp8Tokens,  // The token operand of the FP8 product.
  Bf16Terms,  // The token operand of the 16-bit products.
};

struct Quantize {
  Reading input;
  Recipe recipe;
  const float* given;          // Each group's tensor-wide scale,
  const uint32_t* group_amax;  // or what to make it from.
  const uint32_t* block_amax;  // For blocks that neighbouring threads cannot reduce.
  void* values;
  void* scales;        // Plain: block scales. Fp8Tokens: [steps, rows], or null.
  float* wide_scales;  // Plain: one a group. Otherwise one a row, or null.
  Layout layout;
  int rounds;  // Zero passes the values through.
  int terms;   // BF16 numbers that add up to one value.
  int shared_given;
};

// The first `bytes` of each of `parts` equal runs of steps, in every strip of FP8 weights.
struct WeightHeads {
  const uint8_t* codes;
  int strips, steps, parts, bytes;
};

// BF16 rows, aligned and at most 16384 wide in whole chunks, into the FP8 product's operand.
struct RoundTokens {
  const void* source;
  void* values;
  float* step_scales;  // [steps, out_rows],
  float* row_scales;   // or else [out_rows].
  const int* out_row;  // [rows, copies], negative for none. Null: one copy, in the same row.
  Counts counts;
  WeightHeads prefetch;  // What the product reads first. Given only if it needs no plan.
  Rounding rounding;
  int rows, cols, copies;
};

struct Dequantize {
  Source source;
  void* out;
  int64_t rows;
  Type type;
};

struct Swizzle {
  const uint8_t* from;
  uint8_t* out;
  int64_t matrices, rows, cols;
  int inverse;
};

enum class TileFormat : int { Fp8, Fp8Block, Mxfp8, Nvfp4, Mxfp4, Bf16, Fp8Fine, F16, F32 };

// Weights in tiles: see formats.cuh.
struct Weights {
  uint8_t* codes;     // [groups, strips, steps] tiles.
  uint8_t* scales;    // As many tiles of scales; in Fp8Fine, F32 [groups, 64 * strips, blocks].
  float* row_scales;  // [groups, 64 * strips]
  TileFormat format;
  int rows, strips, steps;
  int block_cols, blocks;  // Of Fp8Fine.
};

// Row r of matrix m goes to row `first_row + r * row_step` of group `first_group + m`.
struct Pack {
  Source source;
  Weights weights;
  int matrices, first_group, first_row, row_step;
};

// Consecutive rows of one group: as many as a thread block, or a pair of them, multiplies at once.
struct alignas(16) Tile {
  int group, first_row, rows;
  int group_tiles;
};
static_assert(sizeof(Tile) == alignof(Tile));

struct Tokens {
  const uint8_t* data;
  const int* source_row;     // Null: row i of the product is row i of `data`.
  const float* step_scales;  // [steps, rows], or null.
  const float* row_scales;   // [rows], or null.
  int rows, row_bytes;
  int readable_rows;  // Those past `rows` hold anything.
  int terms;
};

struct Output {
  void* data;
  const float* bias;   // Padded to whole tiles, or null.
  const float* alpha;  // [groups], or null.
  float* step_scales;  // With Type::E4M3: the output is the next product's `Tokens`.
  uint32_t* finished;  // [groups], zero at the start. Only with `completed`.
  uint32_t* completed;
  Type type;
  Gate gate;  // Combines each even weight row with the odd one after it.
  Rounding rounding;
  int rows;
};

struct Schedule {
  const Tile* tiles;  // Null: one group of `Tokens::rows` rows.
  const int* tile_count;
  uint64_t by_columns;  // 2^63 / columns, rounded up.
  int tile_tokens, tile_strips;
  int columns;    // Tiles across the weight rows.
  int band_log2;  // Token tiles that are walked side by side.
  int blocks;
  int split;  // Blocks of a cluster that share the K axis of one tile. Then no block has two tiles.
  int paired;  // Clusters of two blocks share each load of weights.
  int promoted;
  int shared_bytes;
  int tiles_are_old;  // The tile list was complete before the previous kernel started work.
  int tokens_by_tma;
  int box_rows;         // Tokens that one such copy brings.
  int staged;           // The FP8 product's 16-bit output leaves through shared memory.
  int releasing_lanes;  // One speaks for its warp, but racecheck needs to hear from all 32.
  // The next kernel may start when so many steps of the first tile are left to load. Zero: never.
  int admit_lead;
};

struct Gemm {
  Weights weights;
  Tokens tokens;
  Output out;
  Schedule schedule;
};

struct Route {
  const void* logits;
  const float* bias;
  float* weights;
  uint32_t* ids;
  Type type;
  int tokens, experts, top_k, groups, kept_groups;
  int sigmoid, renormalize;
  float scaling_factor;
};

// Routes, and sorts the (token, choice) slots of the experts held here into rows and tiles.
struct Plan {
  Route route;
  Tile* tiles;
  int* tile_count;
  int* source_row;
  int* groups;
  int* slot_row;  // Negative for an expert that is held elsewhere.
  int first_expert, experts, tile_rows;
};

struct PlanMasked {
  Counts counts;
  Tile* tiles;
  int* tile_count;
  uint32_t* finished;
  uint32_t* completed;
  int experts, tile_rows;
};

struct ZeroIdleRows {
  Counts counts;
  uint8_t* data;
  int64_t row_bytes;
  int experts;
};

struct Combine {
  const void* rows;
  const int* slot_row;
  const float* weights;
  void* out;
  Type row_type, type;
  int tokens, top_k, cols;
};
