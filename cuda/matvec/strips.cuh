// The main loop of a matrix-vector product.
//
// The K tiles of a block's strips are laid end to end, and each warp takes an equal run of them
// through a ring of its own. So the loop has no barrier, and no shape leaves a warp idle. A warp takes
// over half a microsecond for a K tile, so it is the number of warps that keeps up with memory.
#pragma once

#include "matvec/block.cuh"

template <class Format>
class StripProducts {
  using Ring = MatvecRing<Format>;
  using Stage = typename Ring::Stage;

 public:
  // Lane j gives the `strip_index` of the block's strip j. The ring starts to fill at once.
  DEVICE StripProducts(const Matvec& p, int stages, int strips, uint32_t strip_of_lane)
      : p_(p), stages_(stages), strip_of_lane_(strip_of_lane) {
    const unsigned k_tiles = p.weights.k_tiles, all = strips * k_tiles;
    share_ = max(ceil_div<unsigned>(all, kMatvecWarps), 1u);
    const unsigned begin = min(warp() * share_, all);
    first_ = {int(begin / k_tiles), int(begin % k_tiles)};
    own_tiles_ = min(share_, all - begin);
    seek(first_);
#pragma unroll 1
    for (int stage = 0; stage < (is_deep() ? Ring::kDeep : Ring::kShallow); ++stage) {
      load_next(Ring::begin()[stage], stage < own_tiles_);
    }
    // The next kernel's first loads should queue behind these.
    pdl_launch_dependents();
    has_extreme_scales_ = Format::kChecksScales && __ldg(p.weights.has_extreme_scales);
  }

  // Multiplies strip j by the row `row_of_lane` of lane j. The block calls it once it has written the
  // rows.
  DEVICE void multiply(int row_of_lane) {
    __syncthreads();
    Stage *stage = Ring::begin(), *const end = stage + stages_;
    int left = own_tiles_;
#pragma unroll 1
    for (Place at = first_; left > 0; at = {at.strip + 1, 0}) {
      const int row = __shfl_sync(kWholeWarp, row_of_lane, at.strip);
      const uint8_t* x = Ring::rows(stages_) + row * row_pitch(p_) + at.k_tile * kKTileBytes;
      const int left_after_strip = max(left - (p_.weights.k_tiles - at.k_tile), 0);
      float sums[4] = {};
#pragma unroll 1
      for (; left > left_after_strip; --left, x += kKTileBytes) {
        cp_async_wait<Ring::kDeep - 1>();
        if (!is_deep()) cp_async_wait<Ring::kShallow - 1>();
        __syncwarp();
        stage->multiply(p_.weights, x, sums, has_extreme_scales_);
        __syncwarp();
        load_next(*stage, left > stages_);
        stage = stage + 1 == end ? Ring::begin() : stage + 1;
      }
      if (lane_id() % 4 == 0) part(warp(), at.strip, lane_id() / 4) = {sums[0], sums[2]};
    }
    __syncthreads();
  }

  // The sums of this thread's `RowPair`, added up in the order of K.
  DEVICE float2 own_sums() const {
    const unsigned begin = RowPair::own_strip() * p_.weights.k_tiles;
    const unsigned end = begin + p_.weights.k_tiles;
    float2 sums{};
#pragma unroll
    for (unsigned warp = 0; warp < kMatvecWarps; ++warp) {
      const float2 more = part(warp, RowPair::own_strip(), threadIdx.x % kPairsInStrip);
      if (warp * share_ < end && (warp + 1) * share_ > begin) sums.x += more.x, sums.y += more.y;
    }
    return sums;
  }

 private:
  struct Place {
    int strip, k_tile;
  };

  static DEVICE unsigned warp() { return threadIdx.x / 32; }

  static DEVICE float2& part(int warp, int strip, int pair) {
    return MatvecShared::get().parts[warp + strip][pair];
  }

  // The waits count with one of two depths. A ring of any other is never refilled.
  DEVICE bool is_deep() const { return stages_ > Ring::kShallow; }

  DEVICE void seek(Place place) {
    ahead_ = place;
    source_ = Stage::source(p_.weights, __shfl_sync(kWholeWarp, strip_of_lane_, place.strip));
  }

  DEVICE void load_next(Stage& stage, bool is_needed) {
    if (is_needed) {
      stage.load(source_, ahead_.k_tile, l2_policy(true));
      if (++ahead_.k_tile == p_.weights.k_tiles) seek({ahead_.strip + 1, 0});
    }
    cp_async_commit();
  }

  const Matvec& p_;
  const int stages_;
  const uint32_t strip_of_lane_;
  Place first_, ahead_;
  StripSource source_;
  unsigned share_;
  int own_tiles_;
  bool has_extreme_scales_;
};
