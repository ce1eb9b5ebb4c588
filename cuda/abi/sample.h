// Generated from src/cuda/abi by scripts/generate-abi. Do not edit.

#pragma once

#include <cuda.h>
#include <cuda_runtime.h>
#include <cstdint>
#include "abi/common.h"

// The logits of a row that one block takes.
constexpr int kSampleChunk = 4096;

// The bins of one pass of the search for a cut.
constexpr int kCutBins = 2048;

// A pass reads one histogram, fills the next, and clears the third.
constexpr int kCutHistograms = 3;

constexpr int kMaxLikeliest = 20;

// What a block found in its chunk. A candidate is a value above its token, as one number.
struct ChunkSummary {
  // The candidate of the largest score, which is a logit after the penalties.
  uint64_t best_score;
  // The candidate that won the race of the tokens above the cut.
  uint64_t winner;
  // The same for those that tie with the cut, of which top-p may keep only some.
  uint64_t tied_winner;
  uint32_t ties;
  float largest_logit;
  // The sum of `exp(logit - largest_logit)`.
  float total;
};

// The search for the lowest score that top-k or top-p keeps. Scores are ordered integers here.
struct Cut {
  // The tokens or the mass still to take, from `high` down. 0 before top-p has its total.
  uint64_t wanted;
  uint32_t low;
  uint32_t high;
  // The row's largest score. It is not finite if the row has no distribution.
  float largest;
};

struct Logprob {
  uint32_t token;
  float logprob;
};

struct Sample {
  Const<float> logits;
  // A `Draw` for each row, and their contexts.
  Const<uint32_t> table;
  // `[rows, cols]`, written only for rows with a penalty.
  Mut<float> scores;
  // `[rows, chunks]`
  Mut<ChunkSummary> summaries;
  // `[rows, chunks, MAX_LIKELIEST]` candidates.
  Mut<uint64_t> likeliest;
  // `[rows, CUT_HISTOGRAMS, CUT_BINS]`
  Mut<uint64_t> histograms;
  // `[rows, CUT_HISTOGRAMS]`
  Mut<Cut> cuts;
  // `[rows, 1 + MAX_LIKELIEST]`
  Mut<Logprob> out;
  int64_t table_len;
  int32_t rows;
  int32_t cols;
  float negligible_score;
};

struct Draw {
  uint32_t key[2];
  float inverse_temperature;
  uint32_t top_k;
  uint32_t top_p;
  float min_p;
  float repetition_penalty;
  float presence_penalty;
  uint32_t context_start;
  uint32_t context_len;
  uint32_t prompt_len;
  uint32_t has_logprobs;
  uint32_t likeliest;
};

extern "C" {

extern cudaError_t fp8_sample(const Sample *args, const Queue *queue);

}  // extern "C"
