// The frame of both Hopper products: a ring of stages in shared memory, filled by producer warps
// and drained by two consumer warpgroups.
//
//   warps 0 to 7   consumers
//   warp 8         loads weights. They depend on no earlier kernel, so it starts before that has
//   ended. warps 10, 11   load tokens, by TMA, or row by row when they are gathered
#pragma once

#include <algorithm>

#include "hopper.cuh"
#include "scheduler.cuh"

constexpr int kConsumerWarps = 8, kWeightWarp = 8, kFirstTokenWarp = 10, kTokenThreads = 64;
constexpr int kPipelineThreads = 384, kMostStages = 16;

// One step of K. A "slab" is 128 bytes of each token: one for FP8 tokens, two for BF16.
template <class WeightFormat, int kStripCount, int kTokenCount, int kSlabCount>
struct alignas(1024) Stage {
  using Format = WeightFormat;
  static constexpr int kStrips = kStripCount, kTokens = kTokenCount, kSlabs = kSlabCount;

  uint8_t tokens[kSlabs][kTokens * 128];
  uint8_t codes[kStrips][Format::kCodeBytes];
  // The weights' scales; with FP8 tokens, theirs follow.
  uint8_t scales[std::max(kStrips * Format::kScaleBytes + (kSlabs == 1) * kTokens * 4, 1)];

  DEVICE uint8_t* weight_scales(int strip) { return scales + strip * Format::kScaleBytes; }
  DEVICE float* token_scales() { return reinterpret_cast<float*>(weight_scales(kStrips)); }
};

struct alignas(1024) RingBarriers {
  Barrier full[kMostStages], empty[kMostStages];
};

// Each warp walks the ring with its own copy of this.
template <class Stage>
class Ring {
 public:
  DEVICE Ring(uint8_t* shared, int stages, bool paired)
      : barriers_(*reinterpret_cast<RingBarriers*>(shared)), stages_(stages), paired_(paired) {}

  DEVICE void init() {
    if (threadIdx.x < stages_) {
      barriers_.full[threadIdx.x].init(1 + kTokenThreads);
      barriers_.empty[threadIdx.x].init(kConsumerWarps << paired_);
      Barrier::publish_inits();
    }
    paired_ ? cluster_sync() : __syncthreads();
  }

  DEVICE Stage* begin() const { return reinterpret_cast<Stage*>(&barriers_ + 1); }
  DEVICE Stage* end() const { return begin() + stages_; }
  DEVICE Stage& next() const { return begin()[index_]; }
  DEVICE int index() const { return index_; }
  DEVICE Barrier& full() const { return barriers_.full[index_]; }

  DEVICE Stage& await_empty() const {
    barriers_.empty[index_].await(parity_ ^ 1);
    return next();
  }

  DEVICE Stage& await_full() const {
    full().await(parity_);
    return next();
  }

  // In a pair either block's producer writes to both, so both must hear of it.
  DEVICE void release(int index) const {
    __syncwarp();
    if (lane_id() == 0) barriers_.empty[index].arrive();
    if (paired_ && lane_id() == 0) barriers_.empty[index].arrive_at(~blockIdx.x & 1);
  }

  DEVICE void advance() {
    if (++index_ == stages_) index_ = 0, parity_ ^= 1;
  }

 private:
  RingBarriers& barriers_;
  int stages_, index_ = 0, parity_ = 0;
  bool paired_;
};

// Run by one thread.
template <class Stage>
DEVICE void load_weights(const Gemm& p, Ring<Stage>& ring) {
  using Format = typename Stage::Format;
  const Weights& weights = p.weights;
  const Steps steps(p);
  const bool paired = p.schedule.paired;
  int until_prefetch = p.schedule.prefetch_steps ? ring.end() - ring.begin() : -1;
  if (p.schedule.tiles && !p.schedule.tiles_are_old) await_previous_kernel();

  for_each_work<Stage::kTokens>(p, [&](const Work& work) {
    const int strips = min(Stage::kStrips, weights.strips - work.first_strip);
    int64_t tile = tile_index(weights, work.group, work.first_strip, steps.begin / p.tokens.terms);
    // A short tile is over before the epilogue's own read could come from memory.
    bulk_prefetch_l2(row_scales_of(p, work, work.first_strip * kStripRows), strips * kStripRows * 4);
    int term = steps.begin % p.tokens.terms;
    for (int step = steps.begin; step < steps.end; ++step) {
      // The ring is full for the first time and stays so until tokens come: keep the memory busy.
      if (until_prefetch >= 0 && until_prefetch-- == 0) {
        const int tiles = min(p.schedule.prefetch_steps, (steps.end - step) / p.tokens.terms);
        for (int ahead = 0; ahead < tiles; ++ahead) {
          for (int strip = 0; strip < strips; ++strip) {
            bulk_prefetch_l2(
                weights.codes + (tile + strip * weights.steps + ahead) * Format::kCodeBytes,
                Format::kCodeBytes);
          }
        }
      }
      Stage& stage = ring.await_empty();
      ring.full().arrive_and_expect(strips * (Format::kCodeBytes + Format::kScaleBytes));
      const auto load = [&](uint8_t* to, const uint8_t* tiles, int strip, int bytes) {
        const uint8_t* from = tiles + (tile + strip * weights.steps) * bytes;
        paired ? bulk_load_to_pair(to, from, bytes, ring.full())
               : bulk_load(to, from, bytes, ring.full());
      };
#pragma unroll 1
      for (int strip = blockIdx.x & paired; strip < strips; strip += 1 + paired) {
        load(stage.codes[strip], weights.codes, strip, Format::kCodeBytes);
        if constexpr (Format::kScaleBytes > 0) {
          load(stage.weight_scales(strip), weights.scales, strip, Format::kScaleBytes);
        }
      }
      ring.advance();
      if (++term == p.tokens.terms) term = 0, ++tile;
    }
  });
}

// Lane l knows where row `first + l` of the stage comes from; eight lanes copy a row.
template <class Stage>
DEVICE void gather_rows(const Tokens& tokens, int own_source, int rows, int step_byte, Stage& stage,
                        int first) {
  const int chunk = lane_id() % 8, byte = step_byte + chunk * 16;
#pragma unroll 1
  for (int eight = 0; eight < rows; eight += 8) {
#pragma unroll
    for (int four = 0; four < 8; four += 4) {
      const int row = four + lane_id() / 8;
      const int source = __shfl_sync(kWholeWarp, own_source, eight + row);
      if (source < 0) continue;
      const uint8_t* from =
          tokens.data + uint64_t{uint32_t(source)} * uint32_t(tokens.row_bytes) + byte;
#pragma unroll
      for (int slab = 0; slab < Stage::kSlabs; ++slab) {
        copy_async_16(stage.tokens[slab] + (first + eight) * 128 + swizzled(row, chunk),
                      from + slab * 128, byte + slab * 128 < tokens.row_bytes);
      }
    }
  }
}

// Run by two warps, each for half of the tile's rows. The rows past `work.rows` get any bytes, and
// give sums that nobody stores.
template <class Stage>
DEVICE void load_tokens(const Gemm& p, const CUtensorMap& map, Ring<Stage>& ring) {
  constexpr int kWarpRows = Stage::kTokens / 2, kLaneRows = ceil_div(kWarpRows, 32);
  const Tokens& tokens = p.tokens;
  const Steps steps(p);
  const bool by_tma = p.schedule.tokens_by_tma, is_leader = threadIdx.x == 32 * kFirstTokenWarp;
  const int first = (threadIdx.x / 32 - kFirstTokenWarp) * kWarpRows;
  if (by_tma && is_leader) prefetch_tensor_map(map);
  if (p.schedule.early_trigger) admit_next_kernel();
  take_turn();

  for_each_work<Stage::kTokens>(p, [&](const Work& work) {
    const int rows = min(work.rows - first, kWarpRows);
    int sources[kLaneRows];
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const int row = 32 * i + lane_id();
      sources[i] = row < rows ? source_row_of(tokens, work.first_row + first + row) : -1;
    }
    for (int step = steps.begin; step < steps.end; ++step) {
      Stage& stage = ring.await_empty();
      const int step_byte = step * Stage::kSlabs * 128;
      if (!by_tma) {
#pragma unroll
        for (int i = 0; i < kLaneRows; ++i) {
          gather_rows(tokens, sources[i], min(rows - 32 * i, 32), step_byte, stage, first + 32 * i);
        }
      } else if (is_leader) {
        ring.full().expect(sizeof stage.tokens);
        for (int slab = 0; slab < Stage::kSlabs; ++slab) {
          tensor_load(stage.tokens[slab], map, step_byte + slab * 128, work.first_row, ring.full());
        }
      }
      if (Stage::kSlabs == 1 && tokens.step_scales) {
#pragma unroll
        for (int i = 0; i < kLaneRows; ++i) {
          if (sources[i] < 0) continue;
          copy_async_4(stage.token_scales() + first + 32 * i + lane_id(),
                       tokens.step_scales + int64_t{step} * tokens.rows + sources[i]);
        }
      }
      ring.full().arrive_after_copies();
      ring.advance();
    }
  });
  commit_copies();
  await_copies<0>();
}

// Gathered tokens were written by ordinary copies, which the tensor cores do not see without a
// fence.
template <class Stage>
DEVICE Stage& await_operands(const Gemm& p, const Ring<Stage>& ring) {
  Stage& stage = ring.await_full();
  if (!p.schedule.tokens_by_tma && !p.schedule.debug) fence_async_proxy();
  return stage;
}

// Split K: the sums of consumer warp w go to block w % split of the cluster, which adds them in the
// order of the blocks. Returns whether this warp holds a total. The ring's memory carries them.
template <int kSums>
DEVICE bool add_across_cluster(const Gemm& p, void* ring_memory, float* sums) {
  const int split = p.schedule.split;
  if (split == 1) return true;
  const int warp = threadIdx.x / 32, owner = warp % split, rank = cluster_rank();
  const auto slot = [&](int from) {
    return static_cast<float4*>(ring_memory) + (warp / split * split + from) * kSums * 8 +
           lane_id();
  };
  cluster_sync();
  const uint32_t to = peer_address(slot(rank), owner);
#pragma unroll
  for (int i = 0; i < kSums; i += 4) store_to_peer(to + i * 128, sums + i);
  cluster_sync();
  if (owner != rank) return false;
#pragma unroll
  for (int i = 0; i < kSums; ++i) sums[i] = 0;
#pragma unroll 1
  for (int from = 0; from < split; ++from) {
#pragma unroll
    for (int i = 0; i < kSums; i += 4) {
      const float4 part = slot(from)[i * 8];
      sums[i] += part.x, sums[i + 1] += part.y, sums[i + 2] += part.z, sums[i + 3] += part.w;
    }
  }
  return true;
}

// Gives each warp its role. `consume(ring, work)` multiplies one tile and calls
// `add_across_cluster`. With `kLarge` the consumers take most of the producers' registers.
template <class Stage, bool kLarge, class Consume>
DEVICE void run_pipeline(const Gemm& p, const CUtensorMap& map, int stages, Consume consume) {
  extern __shared__ __align__(1024) uint8_t shared[];
  Ring<Stage> ring(shared, stages, p.schedule.paired);
  ring.init();
  // The shuffle tells the compiler that the roles do not split a warp.
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
  if (warp < kConsumerWarps) {
    if constexpr (kLarge) grow_registers<232>();
    await_previous_kernel();
    bool worked = false;
    for_each_work<Stage::kTokens>(p, [&](const Work& work) { consume(ring, work), worked = true; });
    await_bulk_stores();
    if (p.schedule.split > 1 && !worked) cluster_sync(), cluster_sync();
  } else {
    if constexpr (kLarge) shrink_registers<40>();
    if (warp == kWeightWarp && lane_id() == 0) load_weights(p, ring);
    if (warp >= kFirstTokenWarp) load_tokens(p, map, ring);
    __syncwarp();
    if (p.schedule.split > 1) cluster_sync(), cluster_sync();
  }
  // A block must outlive the signals that its partner sends it.
  if (p.schedule.paired) cluster_sync();
}

// Launches with as many stages as fit beside `extra_bytes`, which follow the ring.
template <auto kKernel, class Stage>
cudaError_t launch_pipeline(const Gemm& p, const Queue& queue, int extra_bytes = 0) {
  const Schedule& schedule = p.schedule;
  const int fixed_bytes = sizeof(RingBarriers) + extra_bytes;
  const int stages =
      std::min<int>((schedule.shared_bytes - fixed_bytes) / sizeof(Stage), kMostStages);
  const int warp_sum_bytes = Stage::kStrips * kStripRows * Stage::kTokens * 4 / kConsumerWarps;
  const int split_bytes =
      ceil_div(kConsumerWarps, schedule.split) * schedule.split * warp_sum_bytes;
  if (stages < 2 || (schedule.split > 1 && split_bytes > stages * sizeof(Stage))) {
    return cudaErrorInvalidConfiguration;
  }

  CUtensorMap map{};
  if (schedule.tokens_by_tma) {
    const cuuint64_t size[2] = {cuuint64_t(p.tokens.row_bytes), cuuint64_t(p.tokens.rows)};
    const cuuint32_t box[2] = {128, Stage::kTokens}, unit_strides[2] = {1, 1};
    const CUresult status = cuTensorMapEncodeTiled(
        &map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, const_cast<uint8_t*>(p.tokens.data), size, size,
        box, unit_strides, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
        CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (status != CUDA_SUCCESS) return cudaErrorInvalidValue;
  }
  const Shape shape{unsigned(schedule.blocks), kPipelineThreads,
                    fixed_bytes + stages * sizeof(Stage),
                    unsigned(schedule.split << schedule.paired)};
  return launch<kKernel>(shape, queue, p, map, stages);
}
