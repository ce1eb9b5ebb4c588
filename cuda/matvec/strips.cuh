// The main loop of a matrix-vector product.
//
// The K tiles of a block's strips are laid end to end, and each warp takes an equal run of them
// through a ring of its own. So the loop has no barrier, and no shape leaves a warp idle.
#pragma once

#include "matvec/block.cuh"

// `cp_async_wait` for a count that is known only at run time.
template <int kLeast, int kMost>
DEVICE void cp_async_wait_between(int pending) {
  constexpr int kMiddle = (kLeast + kMost) / 2;
  if constexpr (kLeast == kMost) {
    cp_async_wait<kLeast>();
  } else if (pending <= kMiddle) {
    cp_async_wait_between<kLeast, kMiddle>(pending);
  } else {
    cp_async_wait_between<kMiddle + 1, kMost>(pending);
  }
}

template <class Format>
class StripProducts {
  using Stage = MatvecStage<Format>;

 public:
  // Lane j gives the `strip_index` of the block's strip j. The ring starts to fill at once.
  DEVICE StripProducts(const Matvec& p, int stages, int strips, uint32_t strip_of_lane)
      : p_(p),
        ring_(reinterpret_cast<Stage*>(&MatvecShared::get() + 1)),
        stages_(stages),
        strip_of_lane_(strip_of_lane),
        warp_(__shfl_sync(kWholeWarp, threadIdx.x / 32, 0)) {
    const unsigned k_tiles = p.weights.k_tiles, all = strips * k_tiles;
    const unsigned share = max(ceil_div<unsigned>(all, kMatvecWarps), 1u);
    const unsigned begin = min(warp_ * share, all);
    first_ = {int(begin / k_tiles), int(begin % k_tiles)};
    unloaded_ = own_tiles_ = min(share, all - begin);
    seek(first_);
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage) load_next(ring_[stage]);
    const unsigned own_start = RowPair::own_strip() * k_tiles;
    first_warp_ = own_start / share, last_warp_ = (own_start + k_tiles - 1) / share;
    has_extreme_scales_ = Format::kChecksScales && __ldg(p.weights.has_extreme_scales);
  }

  // Multiplies strip j by the `tokens` rows from row `row_of_lane` of lane j on. The block calls it
  // once it has written the rows.
  DEVICE void multiply(int tokens, int row_of_lane) {
    __syncthreads();
    const uint8_t* rows = shared_rows<Format>(stages_) + (lane_id() & (tokens - 1)) * row_pitch(p_);
    int stage = 0, left = own_tiles_;
#pragma unroll 1
    for (Place at = first_; left > 0; at = {at.strip + 1, 0}) {
      const int row = __shfl_sync(kWholeWarp, row_of_lane, at.strip);
      const uint8_t* x = rows + row * row_pitch(p_) + at.k_tile * kKTileBytes;
      const int count = min(left, p_.weights.k_tiles - at.k_tile);
      float sums[4] = {};
#pragma unroll 1
      for (int i = 0; i < count; ++i, x += kKTileBytes) {
        cp_async_wait_between<0, kMostMatvecStages - 1>(stages_ - 1);
        __syncwarp();
        ring_[stage].multiply(p_.weights, x, sums, has_extreme_scales_);
        __syncwarp();
        load_next(ring_[stage]);
        stage = stage + 1 == stages_ ? 0 : stage + 1;
      }
      left -= count;
      if (lane_id() % 4 == 0) part(warp_, at.strip, lane_id() / 4) = bit_cast<float4>(sums);
    }
    __syncthreads();
  }

  // The sums of this thread's `RowPair`, added up in the order of K.
  DEVICE float4 own_sums() const {
    float4 sums{};
#pragma unroll
    for (int warp = 0; warp < kMatvecWarps; ++warp) {
      if (warp < first_warp_ || warp > last_warp_) continue;
      const float4 more = part(warp, RowPair::own_strip(), threadIdx.x % kPairsInStrip);
      sums.x += more.x, sums.y += more.y, sums.z += more.z, sums.w += more.w;
    }
    return sums;
  }

 private:
  struct Place {
    int strip, k_tile;
  };

  static DEVICE float4& part(int warp, int strip, int pair) {
    return MatvecShared::get().parts[warp + strip][pair];
  }

  DEVICE void seek(Place place) {
    ahead_ = place;
    source_ = Stage::source(p_.weights, __shfl_sync(kWholeWarp, strip_of_lane_, place.strip));
  }

  DEVICE void load_next(Stage& stage) {
    if (unloaded_ > 0) {
      stage.load(source_, ahead_.k_tile, l2_policy(true));
      if (++ahead_.k_tile == p_.weights.k_tiles) seek({ahead_.strip + 1, 0});
      --unloaded_;
    }
    cp_async_commit();
    // The next kernel's loads should queue right behind this block's last.
    if (warp_ == 0 && unloaded_ <= p_.pdl_lead) pdl_launch_dependents();
  }

  const Matvec& p_;
  Stage* const ring_;
  const int stages_;
  const uint32_t strip_of_lane_;
  const int warp_;
  Place first_, ahead_;
  StripSource source_;
  int own_tiles_, unloaded_, first_warp_, last_warp_;
  bool has_extreme_scales_;
};
