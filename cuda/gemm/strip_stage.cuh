// One K tile of a strip of 16 weight rows for each warp, on its way through shared memory.
//
// Four warps fill the quarters of one weight tile, each from a strip and a K tile of its own, so
// that the format decodes them as it would a whole tile.
#pragma once

#include <algorithm>

#include "abi/matvec.h"
#include "common/launch.cuh"
#include "format/tiles.cuh"

// `policy` is an `l2_policy`.
DEVICE void cp_async_16_under(uint64_t policy, void* shared, const void* global) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(
                   shared_address(shared)),
               "l"(global), "l"(policy)
               : "memory");
}

// `with_format` for the formats whose weights are one BF16 number each.
template <class Body>
cudaError_t with_one_term_format(TileFormat name, Body body) {
  return with_format(name, [&](auto format) {
    if constexpr (decltype(format)::kTerms == 1) return body(format);
    return cudaErrorInvalidValue;
  });
}

// A strip's number among those of all groups.
DEVICE uint32_t strip_index(const Weights& weights, int group, int strip) {
  return group * weights.panels * (kPanelRows / kStripRows) + strip;
}

// A lane's first 16 bytes of a strip's first K tile.
struct StripSource {
  const uint8_t *codes, *scales;
};

template <class Format, int kWarps>
struct alignas(128) StripStage {
  // A tile's two block scales are copied whole.
  static constexpr int kScaleBytes = Format::kScaleBytes / (Format::kPromoted ? 1 : 4);
  static constexpr int kRun = Format::kWarpRunBytes;

  uint8_t codes[kWarps / 4][Format::kCodeBytes];
  uint8_t scales[kWarps][std::max(kScaleBytes, 16)];

  // `strip` is a `strip_index`.
  static DEVICE StripSource source(const Weights& weights, uint32_t strip) {
    const uint32_t tile = strip / 4 * weights.k_tiles, quarter = strip % 4, byte = 16 * lane_id();
    const uint32_t first_scale = Format::kPromoted ? 0 : quarter * kScaleBytes;
    return {row_address(weights.codes + quarter * kRun + byte, tile, Format::kCodeBytes),
            row_address(weights.scales + first_scale + byte, tile, Format::kScaleBytes)};
  }

  DEVICE void load(const StripSource& source, uint32_t k_tile, uint64_t policy) {
    const uint8_t* from = row_address(source.codes, k_tile, Format::kCodeBytes);
    uint8_t* to = codes[warp() / 4] + warp() % 4 * kRun + 16 * lane_id();
#pragma unroll
    for (int byte = 0; byte < Format::kCodeBytes / 4; byte += 32 * 16) {
      const int offset = byte / kRun * 4 * kRun + byte % kRun;
      cp_async_16_under(policy, to + offset, from + offset);
    }
    if (16 * lane_id() < kScaleBytes) {
      cp_async_16_under(policy, scales[warp()] + 16 * lane_id(),
                        row_address(source.scales, k_tile, Format::kScaleBytes));
    }
  }

  // Lane l gives the K tile of token l % 8, in BF16.
  DEVICE void multiply(const Weights& weights, const uint8_t* token, float (&sums)[4],
                       bool may_have_extreme_scales = true) const {
    const uint8_t* own_scales = scales[Format::kPromoted ? warp() : warp() / 4 * 4];
    const TileView tile{codes[warp() / 4], own_scales, weights, 0, 0, 0, may_have_extreme_scales};
    float halves[2][4] = {};  // Two chains hide the products' latency.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Fragments a;
      Format::decode(tile, half, 0, a);
#pragma unroll
      for (int k = 0; k < 4; k += 2) {
        uint32_t b[4];
        ldmatrix_x4(b, token + lane_id() / 8 * 16 + 128 * half + 32 * k);
        mma_bf16(halves[half], a[k], b[0], b[1]);
        mma_bf16(halves[half], a[k + 1], b[2], b[3]);
      }
    }
    float2 by{1, 1};
    if constexpr (Format::kPromoted) by = Format::block_scales(own_scales);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sums[i] = fmaf(halves[0][i] + halves[1][i], i < 2 ? by.x : by.y, sums[i]);
    }
  }

 private:
  static DEVICE int warp() { return threadIdx.x / 32; }
};
