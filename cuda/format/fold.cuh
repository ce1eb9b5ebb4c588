// Folding: the block scales of MXFP8, MXFP4 and NVFP4 are multiplied into the elements, which are
// rounded to E4M3 under one scale for each row. The FP8 tensor cores can then take them.
//
// `src/cuda/fold.rs` decides, from what `fold.cu` measures, whether a matrix may be folded.
#pragma once

#include "format/tiles.cuh"

// Two BF16 pairs that are 2^120 too small as four E4M3 bytes: the inverse of `E4M3::decode`.
DEVICE uint32_t narrow_to_e4m3(uint32_t first, uint32_t second) {
  // Ties are common in NVFP4. They go down in one half and up in the other, which adds no bias.
  constexpr uint32_t kHalfStep = 0x0080007f, kHighBytes = 0x7531;
  const uint32_t magnitudes =
      __byte_perm((first << 4) + kHalfStep, (second << 4) + kHalfStep, kHighBytes);
  return select_bits(0x80808080, __byte_perm(first, second, kHighBytes), magnitudes);
}

// The fold factors of this thread's two rows in one panel.
class RowFold {
 public:
  DEVICE RowFold(const Fold& p, int group, int panel)
      : factors_(*reinterpret_cast<const float2*>(
            p.factors + row_index(p.weights, group, even_row_of(panel)))) {}

  // The factor of a row whose largest decoded value is `amax`. It makes that at most 448 * 2^-120.
  static DEVICE float factor_for(float amax) {
    int exponent;
    const float fraction = frexpf(amax, &exponent);
    return ldexpf(1, (fraction <= 448.f / 512 ? 9 : 8) - exponent - E4M3::kMissingExponent);
  }

  // What an E4M3 value of 1 stands for, in decoded values.
  static DEVICE float unit_of(float factor) { return 0x1p-120f / factor; }
  DEVICE float unit(int parity) const { return unit_of(parity ? factors_.y : factors_.x); }

  // This thread's codes of a whole K tile. `a[k][i]` is its word of the 16 columns number
  // 2 k + i / 2, in the even row if i is even.
  template <class Format>
  DEVICE void fold(const uint8_t* codes, const uint8_t* scales, Fragments& a) const {
    using Scales = typename Format::Scales;
    const uint32_t factors =
        __byte_perm(__float_as_uint(factors_.x), __float_as_uint(factors_.y), 0x7632);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Fragments wide;
      Format::Element::decode(codes, half, wide);
      Scales::apply(Scales::load(scales, half), wide, [&](uint32_t word, bool second) {
        return multiply(Format::widen_scales(word, second), factors);
      });
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        a[2 * half + i / 4][i % 4] = narrow_to_e4m3(wide[i / 2][i % 2], wide[i / 2][i % 2 + 2]);
      }
    }
  }

 private:
  float2 factors_;
};

// `with_format` for the formats that can be folded.
template <class Body>
cudaError_t with_foldable_format(TileFormat format, Body body) {
  if (format == TileFormat::Mxfp8) return body(Mx<E4M3>{});
  if (format == TileFormat::Mxfp4) return body(Mx<E2M1>{});
  return format == TileFormat::Nvfp4 ? body(Nvfp4{}) : cudaErrorInvalidValue;
}
