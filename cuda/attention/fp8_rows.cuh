// The rows of an FP8 cache. One head of a page is the E4M3 codes of its 64 rows, and then an E8M0
// scale for each row. Only a scale is ever NaN. `src/format/fp8_rows.rs` has the same rules.
#pragma once

#include "abi/attention.h"
#include "common/half_mma.cuh"

// Where a row's bytes lie in its pool.
struct Fp8Row {
  int64_t codes, scale;

  DEVICE Fp8Row(int64_t row, int width) {
    const int within = row % kPageTokens;
    const int64_t page = (row - within) * (width + 1);
    codes = page + within * width, scale = page + kPageTokens * width + within;
  }

  DEVICE float at(const void* pool, int col) const {
    const auto* bytes = static_cast<const uint8_t*>(pool);
    return decode_e4m3(bytes[codes + col]) * decode_e8m0(bytes[scale]);
  }
};

// The least power of two under which a row's largest magnitude is at most 448.
DEVICE uint32_t row_scale(uint32_t largest_bits) {
  return largest_bits >= 0x7f800000 ? kE8M0Nan : max(int(largest_bits + 0x1fffff >> 23) - 8, 1);
}

// Turns pairs of a row's codes into `T`, exactly. Without `kScales` it leaves out the row's scale.
template <class T, bool kScales = true>
class RowDecoder {
 public:
  DEVICE explicit RowDecoder(uint8_t scale) : RowDecoder(scale, scale) {}

  // For pairs that have one code from each of two rows.
  DEVICE RowDecoder(uint8_t first, uint8_t second)
      : factor_(bit_cast<Pair>(encode_pair<T>(factor_of(first), factor_of(second)))) {}

  // Bytes 0 and 1 of `codes`, or 2 and 3.
  DEVICE uint32_t pair(uint32_t codes, int half) const {
    return decode(permute_bytes(codes, half ? 0xb3a2 : 0x9180));
  }

  // The same byte of two rows' words.
  DEVICE uint32_t across(uint32_t first, uint32_t second, int byte) const {
    return decode(permute_bytes(first, 0xc480 + 0x1111 * byte, second));
  }

 private:
  // Each code is extended to 16 bits by its sign. That goes to the top, and the other bits to the
  // low end of the exponent and below.
  DEVICE uint32_t decode(uint32_t extended) const {
    Pair values = bit_cast<Pair>(kIsBf16 ? extended << 4 & 0x87f087f0 : extended << 7 & 0xbf80bf80);
    // BF16's bias is 120 above E4M3's, which is too much to put into the factor.
    if constexpr (kIsBf16) values = __hmul2(values, bit_cast<Pair>(0x7b807b80));
    static_assert(kScales || kIsBf16);
    return bit_cast<uint32_t>(kScales ? __hmul2(values, factor_) : values);
  }

  static constexpr bool kIsBf16 = std::is_same_v<T, bf16>;
  using Pair = std::conditional_t<kIsBf16, __nv_bfloat162, half2>;

  static DEVICE float factor_of(uint8_t scale) { return decode_e8m0(scale) * (kIsBf16 ? 1 : 256); }

  Pair factor_;
};
