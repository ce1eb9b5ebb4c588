// The ring of stages of the `mma.sync` GEMM, which all threads of a block fill with `cp.async`.
//
// A step of the main loop multiplies one atom: 128 bytes of each token. That is a K tile of FP8
// tokens, and half of one of BF16 tokens. Tokens have a ring of atoms apart from the weights' ring
// of K tiles, because two whole K tiles of the largest tile would not fit in 99 KiB.
//
// In tiles of 128 tokens no barrier holds the whole block. A warp refills a stage only in the middle of
// the next step, so warps drift apart, and one multiplies while its neighbour decodes. Smaller tiles
// wait for memory, and are faster with `__syncthreads` and loads that start at once.
#pragma once

#include <algorithm>

#include "common/barrier.cuh"
#include "gemm/scheduler.cuh"

template <class WeightFormat, int kTokenCount, int kPanelCount, int kAtomCount>
struct MmaRing {
  using Format = WeightFormat;
  static constexpr int kTokens = kTokenCount, kPanels = kPanelCount, kAtoms = kAtomCount;
  // A warp has 16 rows in each of two panels, so that a token fragment serves two products.
  static constexpr int kOwnPanels = std::min(kPanels, 2), kThreads = 128 * kPanels / kOwnPanels;

  static constexpr bool kDrifts = kTokens == 128;

  using Scheduler = TileScheduler<kTokens, true, (kTokens < 128)>;

  struct alignas(128) WeightStage {
    uint8_t codes[kPanels][Format::kCodeBytes];
    uint8_t scales[std::max(kPanels * Format::kScaleBytes, 1)];
  };

  struct alignas(128) TokenStage {
    uint8_t rows[kTokens * 128 + (kAtoms == 1) * kTokens * 4];

    // FP8 tokens' scales for the K tile.
    DEVICE float* scales() { return reinterpret_cast<float*>(rows + kTokens * 128); }
  };

  // Tokens are loaded less far ahead than weights, which saves two atoms.
  static constexpr int kSavedAtoms = 2 * (kAtoms - 1);
  static constexpr bool kIsSmallFp4 = kTokens == 16 && Format::kCodeBytes == E2M1::kBytes;
  static constexpr int kBudget = kIsSmallFp4       ? kMmaFp4SharedBytes
                                 : kThreads == 128 ? kMmaSmallSharedBytes
                                                   : kPortableSharedBytes;
  static constexpr int kWeightStages =
      std::clamp<int>((kBudget - 128 + kSavedAtoms * sizeof(TokenStage)) /
                          (sizeof(WeightStage) + kAtoms * sizeof(TokenStage)),
                      2, 6);
  static constexpr int kTokenStages = kAtoms * kWeightStages - kSavedAtoms;

  WeightStage weights[kWeightStages];
  TokenStage tokens[kTokenStages];
  // An atom has landed, and so have the weights that were asked for before it.
  Barrier full[kTokenStages];
  // All warps have read a step's stages.
  Barrier read;

  DEVICE void init(int releasing_lanes) {
    if (!kDrifts) return;
    if (threadIdx.x < kTokenStages) full[threadIdx.x].init(kThreads);
    if (threadIdx.x == 0) read.init(kThreads / 32 * releasing_lanes);
    __syncthreads();
  }
};

// The stage at `index`, which then moves on.
template <class Stage, int kStages>
DEVICE Stage& take(Stage (&stages)[kStages], int& index) {
  Stage& stage = stages[index];
  index = index + 1 == kStages ? 0 : index + 1;
  return stage;
}

// The main loop's place in the ring.
template <class Ring>
class MmaReader {
 public:
  DEVICE explicit MmaReader(Ring& ring) : ring_(ring) {}

  DEVICE auto& next_weights() { return take(ring_.weights, weight_stage_); }

  DEVICE auto& await_tokens() {
    if constexpr (Ring::kDrifts) {
      ring_.full[token_stage_].await(parity_);
      parity_ ^= token_stage_ == Ring::kTokenStages - 1;
    } else {
      cp_async_wait<Ring::kTokenStages - 2>();
      __syncthreads();
    }
    return take(ring_.tokens, token_stage_);
  }

  DEVICE void end_step(const Gemm& p) const {
    if (!Ring::kDrifts) return;
    __syncwarp();
    if (lane_id() < p.schedule.releasing_lanes) ring_.read.arrive();
  }

 private:
  Ring& ring_;
  int weight_stage_ = 0, token_stage_ = 0, parity_ = 0;
};

// Runs ahead of the main loop through the same tiles, so that the ring stays full between two.
// Token rows and panels that do not exist keep old bytes, and give sums that nobody stores.
template <class Ring>
class MmaLoader {
  using Format = typename Ring::Format;
  static constexpr int kRowsAtOnce = Ring::kThreads / 8, kOwnRows = Ring::kTokens / kRowsAtOnce;

 public:
  DEVICE MmaLoader(const Gemm& p, Ring& ring) : p_(p), ring_(ring), tiles_(p) {
#pragma unroll 1
    for (int stage = 1; stage < Ring::kWeightStages; ++stage) {
      if (Ring::kAtoms == 2 && stage > 1) load_tokens(1);
      advance(), load_weights(), load_tokens(0);
    }
  }

  DEVICE ~MmaLoader() { cp_async_commit(), cp_async_wait<0>(); }

  // Fills the stages that the step before this one has read.
  DEVICE void load_during(int atom) {
    if (Ring::kDrifts) ring_.read.await(read_parity_ ^= 1);
    if (Ring::kAtoms == 2 && atom == 0) load_tokens(1);
    if (atom == 0) advance(), load_weights();
    if (atom == Ring::kAtoms - 1) load_tokens(0);
  }

 private:
  DEVICE void advance() {
    if (++k_tile_ < k_end_) return;
    rows_ = panels_ = 0;
    if (!tiles_.has_next()) return;
    const WorkTile work = tiles_.take();
    k_tile_ = work.k_tiles.begin, k_end_ = work.k_tiles.end;
    rows_ = work.rows, panels_ = p_.weights.panels - work.first_panel();
    first_tile_ = tile_index(p_.weights, work.group, work.first_panel(), 0);
    const auto source_of = [&](int row) {
      return row < rows_ ? source_row_of(p_.tokens, work.first_row + row) : 0;
    };
    source_ = source_of(threadIdx.x / 8 + threadIdx.x % kOwnRows * kRowsAtOnce);
    if constexpr (Ring::kAtoms == 1) scale_source_ = source_of(threadIdx.x);
  }

  DEVICE void load_weights() {
    auto& stage = take(ring_.weights, weight_stage_);
    const uint32_t tile = first_tile_ + weight_k_tile(p_, k_tile_);
    const auto tile_of = [&](int panel) { return uint64_t{tile + panel * p_.weights.k_tiles}; };
#pragma unroll
    for (int panel = 0; panel < Ring::kPanels; ++panel) {
      if (panel >= panels_) break;
      const uint8_t* codes = p_.weights.codes + tile_of(panel) * Format::kCodeBytes;
#pragma unroll
      for (int first = 0; first < Format::kCodeBytes; first += 16 * Ring::kThreads) {
        cp_async_16(stage.codes[panel] + 16 * threadIdx.x + first,
                    codes + 16 * threadIdx.x + first);
      }
    }
    if constexpr (constexpr int kBytes = Format::kScaleBytes; kBytes > 0) {
      const int byte = 16 * threadIdx.x, panel = byte / kBytes;
      if (panel < min(panels_, Ring::kPanels)) {
        cp_async_16(stage.scales + byte,
                    p_.weights.scales + tile_of(panel) * kBytes + byte % kBytes);
      }
    }
  }

  // Eight lanes take a row. Columns that do not exist are zeros.
  DEVICE void load_tokens(int atom) {
    const Tokens& tokens = p_.tokens;
    Barrier& full = ring_.full[token_stage_];
    auto& stage = take(ring_.tokens, token_stage_);
    const int first = threadIdx.x / 8, chunk = threadIdx.x % 8;
    const int byte = (k_tile_ * Ring::kAtoms + atom) * 128 + chunk * 16;
    const bool is_real = byte < tokens.row_bytes;
    const uint8_t* column = tokens.data + (is_real ? byte : 0);
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      // Each of the eight lanes keeps one of their rows, which saves registers.
      const uint32_t source = kOwnRows > 1 ? __shfl_sync(kWholeWarp, source_, i, 8) : source_;
      if (first + i * kRowsAtOnce >= rows_) continue;
      cp_async_16(stage.rows + swizzled(first, chunk) + i * kRowsAtOnce * 128,
                  row_address(column, source, tokens.row_bytes), is_real);
    }
    if (Ring::kAtoms == 1 && tokens.block_scales && threadIdx.x < rows_) {
      cp_async_4(stage.scales() + threadIdx.x,
                 tokens.block_scales + int64_t{k_tile_} * tokens.rows + scale_source_);
    }
    Ring::kDrifts ? full.arrive_after_copies() : cp_async_commit();
  }

  const Gemm& p_;
  Ring& ring_;
  typename Ring::Scheduler tiles_;
  int k_tile_ = 0, k_end_ = 0, rows_ = 0, panels_ = 0;
  uint32_t first_tile_ = 0, source_ = 0, scale_source_ = 0;
  int weight_stage_ = 0, token_stage_ = 0, read_parity_ = 0;
};
