// The ring of stages in shared memory that producers fill and consumers drain.
#pragma once

#include <algorithm>
#include <numeric>

#include "common/hopper.cuh"
#include "format/tiles.cuh"

constexpr int kConsumerWarps = 8, kCopierThreads = 64, kMostStages = 16;

// One K tile. A swizzle atom is 128 bytes of each token: one for FP8 tokens, two for BF16.
template <class WeightFormat, int kWeightRows, int kTokenCount, int kAtomCount>
struct alignas(1024) Stage {
  using Format = WeightFormat;
  static constexpr int kRows = kWeightRows, kTokens = kTokenCount, kAtoms = kAtomCount;
  // A tile may begin and end inside a panel, after a multiple of `kUnitRows`.
  static constexpr int kUnitRows = std::gcd(kRows, kPanelRows),
                       kPanels = ceil_div(kRows, kPanelRows);
  static_assert(kRows + kPanelRows - kUnitRows <= kPanels * kPanelRows);
  // Both consumer warpgroups read each stage, unless it has one panel: then each takes every other
  // K tile, as in sliced-K.
  static constexpr int kKSlices = kPanels == 1 ? 2 : 1, kSliceWarps = kConsumerWarps / kKSlices;

  uint8_t tokens[kAtoms][kTokens * 128];
  uint8_t codes[kPanels][Format::kCodeBytes];
  // The weights' scales; with FP8 tokens, theirs follow.
  uint8_t scales[std::max(kPanels * Format::kScaleBytes + (kAtoms == 1) * kTokens * 4, 1)];

  // The rows of its first panel that lie before a tile.
  static DEVICE int skipped_rows(int first_weight_row) {
    return first_weight_row & (kPanelRows - kUnitRows);
  }

  DEVICE uint8_t* weight_scales(int panel) { return scales + panel * Format::kScaleBytes; }
  DEVICE float* token_scales() { return reinterpret_cast<float*>(weight_scales(kPanels)); }
};

struct alignas(1024) RingBarriers {
  Barrier full[kMostStages], empty[kMostStages];
  Barrier copied[kMostStages];  // Gathered tokens have landed.
  Barrier partial_sums;         // A split GEMM's partial sums have landed.
};

// Each warp walks the ring with its own copy of this.
template <class Stage>
class Ring {
 public:
  DEVICE Ring(void* shared, int stages, bool paired, int releasing_lanes)
      : barriers_(*static_cast<RingBarriers*>(shared)),
        stages_(stages),
        releasing_lanes_(releasing_lanes),
        paired_(paired) {}

  // A stage is full after `producers` arrivals.
  DEVICE void init(int producers) {
    if (threadIdx.x < stages_) {
      barriers_.full[threadIdx.x].init(producers);
      barriers_.empty[threadIdx.x].init(Stage::kSliceWarps * releasing_lanes_ << paired_);
      barriers_.copied[threadIdx.x].init(kCopierThreads);
      if (threadIdx.x == 0) barriers_.partial_sums.init(32 * kConsumerWarps);
      publish_barrier_inits();
    }
    __syncthreads();
    if (paired_) cluster_sync();
  }

  DEVICE Stage* begin() const { return reinterpret_cast<Stage*>(&barriers_ + 1); }
  DEVICE Stage* end() const { return begin() + stages_; }
  DEVICE Stage& next() const { return begin()[index_]; }
  DEVICE Barrier& full() const { return barriers_.full[index_]; }
  DEVICE Barrier& copied() const { return barriers_.copied[index_]; }
  DEVICE Barrier& partial_sums() const { return barriers_.partial_sums; }

  DEVICE Stage& await_empty() const {
    barriers_.empty[index_].await(parity_ ^ 1);
    return next();
  }

  DEVICE void await_copied() const { copied().await(parity_); }

  DEVICE Stage& await_full() const {
    if (!is_full_) full().await(parity_);
    return next();
  }

  DEVICE void advance(int by = 1) {
    if ((index_ += by) >= stages_) index_ -= stages_, parity_ ^= 1;
  }

  // A consumer's `advance`. Called while products are in flight, it hides the look at the next
  // barrier. Returns what to `release` when they are done.
  DEVICE int advance_and_peek() {
    const int left = index_;
    advance(Stage::kKSlices);
    is_full_ = full().has_passed(parity_);
    return left;
  }

  // In a pair either block's producer writes to both, so both must hear of it.
  DEVICE void release(int index) const {
    __syncwarp();
    const bool releases = lane_id() < releasing_lanes_;
    if (releases) barriers_.empty[index].arrive();
    if (paired_ && releases) arrive_at(barriers_.empty[index], ~blockIdx.x & 1);
  }

 private:
  RingBarriers& barriers_;
  int stages_, releasing_lanes_, index_ = 0, parity_ = 0;
  bool paired_, is_full_ = false;
};
