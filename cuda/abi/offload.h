// Generated from src/cuda/abi by scripts/generate-abi. Do not edit.

#pragma once

#include <cuda.h>
#include <cuda_runtime.h>
#include <cstdint>
#include "abi/common.h"
#include "abi/gemm.h"

// The most experts that the CPU computes for one call.
constexpr int kMailboxJobs = 32;

// The CPU takes part only in calls of up to so many tokens, and of `MAILBOX_TILES` tiles.
constexpr int kMailboxTokens = 8;

constexpr int kMailboxTiles = 256;

// Where one expert of a layer stands.
struct Standing {
  // The layer's experts have each seat once. The first seats are its cache's slots, and the
  // others are those of a staging buffer, which hold an expert for one call.
  int32_t seat;
  // The calls that have used it, with less weight on older ones.
  float score;
};

struct Miss {
  int32_t expert;
  int32_t slot;
};

struct CacheCounters {
  uint64_t hits;
  uint64_t misses;
  uint64_t missed_bytes;
  // The misses that the CPU computed.
  uint64_t cpu_jobs;
  // The number of the last request to the CPU.
  uint32_t request;
};

// An expert that has one row, for the CPU.
struct CpuJob {
  int32_t expert;
  int32_t token;
  // Multiplies the token.
  float factor;
};

// The start of the pinned memory through which the GPU asks the CPU, and the CPU answers. Each writes
// the request's number last.
struct Mailbox {
  uint32_t asked;
  int32_t layer;
  int32_t job_count;
  CpuJob jobs[32];
  uint32_t answered;
  // Set by either side, and for good.
  uint32_t has_failed;
};

// The CPU's part in one call. All rows are BF16, and aligned to 16 bytes.
struct CpuExperts {
  // Null if it has none.
  Mut<Mailbox> mailbox;
  // The call's tokens, and their copy in pinned memory.
  Const<uint8_t> x;
  Mut<uint8_t> tokens;
  // In pinned memory, a row for each job.
  Const<uint8_t> results;
  // These two are the plan's.
  Const<int32_t> source_row;
  Const<float> row_weights;
  // `[MAILBOX_JOBS]`: each job's row of `rows`, and then -1.
  Mut<int32_t> job_rows;
  // The second GEMM's output.
  Mut<uint8_t> rows;
  Mut<CacheCounters> counters;
  int32_t layer;
  int32_t token_count;
  int32_t row_bytes;
  // Of the misses, so that the CPU and the bus end together. It is in pinned memory, and may change.
  Const<float> share;
};

// Turns the group of each tile from an expert into its slot, and lists the experts to be fetched.
struct PlaceExperts {
  Mut<Tile> tiles;
  Mut<int32_t> tile_count;
  // `[experts]`
  Mut<Standing> standings;
  // With room for every expert.
  Mut<Miss> misses;
  Mut<int32_t> miss_count;
  Mut<CacheCounters> counters;
  // The tiles of the experts that it takes leave the list.
  CpuExperts cpu;
  int64_t expert_bytes;
  // The routed ones. Any further groups are shared experts, whose slots follow the cache's.
  int32_t experts;
  int32_t cache_slots;
  int32_t first_staging_slot;
  // A missing expert may take the seat of one that is used less.
  int32_t may_evict;
};

// Something that a GEMM has for each group, such as codes or biases.
struct ExpertArray {
  // `[slots, bytes]`
  Mut<uint8_t> slots;
  // Where it lies in an expert's host memory. Both numbers are multiples of 16.
  int64_t offset;
  int64_t bytes;
};

// Copies experts from pinned memory into their slots.
struct FetchExperts {
  // `[experts, stride]`
  Const<uint8_t> host;
  Const<Miss> misses;
  Const<int32_t> miss_count;
  ExpertArray arrays[8];
  int64_t stride;
  // The bytes of an expert that come before this one are in its slot already.
  int64_t first_byte;
  int32_t blocks;
};

// Row i of `out` is row `ids[i]` of a table in pinned memory, or NaN if there is no such row.
struct FetchRows {
  // Its rows are padded to multiples of 16 bytes.
  Const<uint8_t> table;
  Const<uint32_t> ids;
  Mut<uint8_t> out;
  uint32_t table_rows;
  int32_t rows;
  int32_t row_bytes;
};

extern "C" {

extern cudaError_t fp8_place_experts(const PlaceExperts *args, const Queue *queue);

extern cudaError_t fp8_fetch_experts(const FetchExperts *args, const Queue *queue);

// Waits for the CPU, and copies its results into their rows. If it fails, those are NaN.
extern cudaError_t fp8_collect_experts(const CpuExperts *args, const Queue *queue);

extern cudaError_t fp8_fetch_rows(const FetchRows *args, const Queue *queue);

}  // extern "C"
