// Finds where top-k and top-p cut a row, with no sort. Each pass makes a histogram of the scores
// between two bounds, and the next one narrows the bounds to the bin that holds the cut. Top-k
// counts tokens, and top-p then weighs those that top-k kept.
#pragma once

#include "sample/row.cuh"

constexpr int kBinBits = 11, kBinsEach = kCutBins / kThreads;
constexpr int kPassesEach = 3, kMostPasses = 2 * kPassesEach;
static_assert(1 << kBinBits == kCutBins && kPassesEach * kBinBits >= 32);

DEVICE int top_k_passes(const Row& row) { return row.draw.top_k ? kPassesEach : 0; }

DEVICE int passes(const Row& row) {
  return row.is_greedy() ? 0 : top_k_passes(row) + (row.draw.top_p ? kPassesEach : 0);
}

DEVICE uint64_t* histogram_of(const Row& row, int pass) {
  return row.p.histograms + (row.index * kCutHistograms + pass % kCutHistograms) * kCutBins;
}

DEVICE Cut& cut_of(const Row& row, int pass) {
  return row.p.cuts[row.index * kCutHistograms + pass % kCutHistograms];
}

// All the row's blocks share this.
DEVICE void clear_histogram(const Row& row, int pass) {
  if (pass >= passes(row)) return;
  for (int i = blockIdx.y * kThreads + threadIdx.x; i < kCutBins; i += gridDim.y * kThreads) {
    histogram_of(row, pass)[i] = 0;
  }
}

// A bin has 2 to this power scores. The first has the highest.
DEVICE int bin_shift(const Cut& cut) { return max(32 - __clz(cut.high - cut.low) - kBinBits, 0); }

DEVICE Cut first_cut(const Row& row) {
  const float largest = candidate_value(row.best_score());
  const float least = largest - row.p.negligible_score / row.draw.inverse_temperature;
  return {row.draw.top_k, ordered_bits(fmaxf(least, -FLT_MAX)), ordered_bits(largest), largest};
}

// What the search knows after its first `done` passes. Every block of the row works that out.
DEVICE Cut cut_after(const Row& row, int done) {
  if (done == 0) return first_cut(row);
  __shared__ Cut narrowed;
  const Cut cut = cut_of(row, done - 1);
  const auto [bins] = reinterpret_cast<const Vector<uint64_t, kBinsEach>*>(
      histogram_of(row, done - 1))[threadIdx.x];
  if (isnan(cut.largest)) return cut;
  uint64_t own = 0;
#pragma unroll
  for (uint64_t amount : bins) own += amount;
  auto [before, total] = block_scan(own);
  const uint64_t wanted =
      cut.wanted ? min(cut.wanted, total) : __umul64hi(total, uint64_t{row.draw.top_p} << 32);
  const int shift = bin_shift(cut);
#pragma unroll
  for (int i = 0; i < kBinsEach; before += bins[i++]) {
    if (before < wanted && wanted <= before + bins[i]) {
      const uint32_t high = cut.high - ((threadIdx.x * kBinsEach + i) << shift);
      narrowed = {wanted - before, high - min(high - cut.low, (1u << shift) - 1), high,
                  cut.largest};
    }
  }
  __syncthreads();
  if (done != top_k_passes(row) || !row.draw.top_p) return narrowed;
  return {0, narrowed.low, ordered_bits(cut.largest), cut.largest};
}

// Adds a block's chunk to the histogram of a pass.
DEVICE void fill_histogram(const Row& row, int pass) {
  // Shared memory adds only 32 bits at once. Neither part of a chunk's masses overflows them.
  constexpr int kLowBits = 20;
  static_assert(uint64_t{kSampleChunk} << kLowBits <= uint64_t{1} << 32 &&
                kUnitMass < uint64_t{1} << 2 * kLowBits);
  __shared__ uint32_t lows[kCutBins], highs[kCutBins];
  const Share share(row.scores(), row.p.cols);
  for (int bin = threadIdx.x; bin < kCutBins; bin += kThreads) lows[bin] = highs[bin] = 0;
  clear_histogram(row, pass + 1);
  const Cut cut = cut_after(row, pass);
  if (blockIdx.y == 0 && threadIdx.x == 0) cut_of(row, pass) = cut;
  if (isnan(cut.largest)) return;

  const int shift = bin_shift(cut);
  bool has_any = false;
#pragma unroll
  for (float score : share.values) {
    const uint32_t depth = cut.high - ordered_bits(score);
    if (depth > cut.high - cut.low) continue;
    has_any = true;
    if (pass < top_k_passes(row)) {
      atomicAdd(&lows[depth >> shift], 1);
    } else {
      const uint64_t mass = row.mass(score, cut.largest);
      atomicAdd(&lows[depth >> shift], uint32_t(mass % (1 << kLowBits)));
      if (mass >> kLowBits) atomicAdd(&highs[depth >> shift], uint32_t(mass >> kLowBits));
    }
  }
  if (!__syncthreads_or(has_any)) return;
  auto* histogram = reinterpret_cast<unsigned long long*>(histogram_of(row, pass));
#pragma unroll
  for (int bin = threadIdx.x; bin < kCutBins; bin += kThreads) {
    const uint64_t amount = (uint64_t{highs[bin]} << kLowBits) + lows[bin];
    if (amount) atomicAdd(&histogram[bin], amount);
  }
}
