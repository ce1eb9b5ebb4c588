// Packed weights. A format says how a tile is written at load and how it becomes BF16 in registers.
//
// A tile is one panel of 64 weight rows by one K tile of 128 columns, in one run of bytes. Within
// each 16 rows the even ones come first, so that a thread's two rows of a tensor-core fragment are
// neighbours in the output, or a gate and its up. A row's place in the tile is its "slot".
//
//   kCodeBytes, kScaleBytes  the size of a tile
//   kWarpRunBytes            the codes that one warp decodes lie in runs of this size
//   kTerms                   BF16 numbers that add up to one weight
//   kPromoted                each K tile's sum has an F32 scale of its own
//   kChecksScales            `decode` is faster if it is told that no scale is extreme
//   kSumScale                what sums over `decode`'s fragments must be multiplied by
//   pack                     writes 32 columns of one row
//   row_scale                what the epilogue multiplies the row's sums by
//   decode                   gives this thread's fragments for 64 columns
#pragma once

#include "abi/weights.h"
#include "format/source.cuh"

constexpr int kPackCols = 32;

// The A operands of four 16 x 16 products. With g = lane / 4 and t = lane % 4, word i of each holds
// slot 16 warp + g + 8 (i % 2), columns 2 t + 8 (i / 2) and the next.
using Fragments = uint32_t[4][4];

DEVICE int slot_of(int row) { return (row & 48) | (row & 1) << 3 | (row & 15) >> 1; }
DEVICE int warp_in_panel() { return threadIdx.x / 32 % 4; }
DEVICE int thread_in_panel() { return threadIdx.x % 128; }

// The first of this thread's two weight rows.
DEVICE int even_row_of(int panel) { return panel * kPanelRows + thread_in_panel() / 4 * 2; }

// One tile in shared memory, and where it came from.
struct TileView {
  const uint8_t* codes;
  const uint8_t* scales;
  const Weights& weights;
  int group, panel, k_tile;
  bool may_have_extreme_scales = true;
};

// 32 columns of one row on their way into a tile.
struct Piece {
  float values[2][kChunk];  // Elements without their scales.
  const SourceRow& source;
  const Source& layout;
  uint8_t* codes;
  uint8_t* scales;
  int slot, col;
  uint32_t* has_extreme_scales;

  DEVICE int chunk() const { return col % kTileK / kChunk; }
  // The thread of a panel that decodes columns 2 t, 2 t + 1, 2 t + 8 and 2 t + 9 of this row.
  DEVICE int reader(int t) const { return slot / 16 * 32 + slot % 8 * 4 + t; }
  DEVICE int parity() const { return slot / 8 % 2; }
};

DEVICE uint32_t multiply(uint32_t pair, uint32_t by) {
  return bit_cast<uint32_t>(__hmul2(bit_cast<__nv_bfloat162>(pair), bit_cast<__nv_bfloat162>(by)));
}

constexpr __host__ DEVICE uint32_t bf16_power_of_two(int exponent) {
  return uint32_t(exponent + 127) * 0x00800080;
}

// Word t of 16 FP8 columns holds what thread t of a quad needs for a BF16 fragment. The FP8 GEMM
// takes the same bytes, because its tokens are permuted in the same way.
DEVICE uint4 encode_permuted_e4m3(const Chunk& v) {
  const auto word = [&](int t) {
    return encode_e4m3(v[2 * t], v[2 * t + 1]) | encode_e4m3(v[2 * t + 8], v[2 * t + 9]) << 16;
  };
  return {word(0), word(1), word(2), word(3)};
}

// Element codecs. They move a code's bits to where BF16 has them, which is exact for subnormals
// too, and leave the value 2^kMissingExponent too small.
struct E4M3 {
  static constexpr int kBytes = kPanelRows * kTileK, kMissingExponent = 120;
  static constexpr int kWarpRunBytes = kBytes / 4;

  static DEVICE void pack(const Piece& piece) {
    for (int i = 0; i < 2; ++i) {
      *reinterpret_cast<uint4*>(piece.codes + swizzled(piece.slot, piece.chunk() + i)) =
          encode_permuted_e4m3(piece.values[i]);
    }
  }

  static DEVICE void decode(const uint8_t* codes, int half, Fragments& a) {
    const int slot = 16 * warp_in_panel() + lane_id() % 16;
#pragma unroll
    for (int k = 0; k < 4; k += 2) {
      uint32_t words[4];
      ldmatrix_x4(words, codes + swizzled(slot, 4 * half + k + lane_id() / 16));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        // Sign-extending each byte puts a copy of the sign where the shift needs it.
        a[k + i / 2][i % 2] = permute_bytes(words[i], 0x9180) << 4 & 0x87f087f0;
        a[k + i / 2][i % 2 + 2] = permute_bytes(words[i], 0xb3a2) << 4 & 0x87f087f0;
      }
    }
  }
};

// A word holds eight columns of one row as four pairs. Three pairs lie where a shift and a mask
// make BF16 of them. The fourth fills the gaps, and one multiplication moves all its bits home.
struct E2M1 {
  static constexpr int kBytes = kPanelRows * kTileK / 2, kMissingExponent = 126;
  static constexpr int kWarpRunBytes = 32 * 16;
  static constexpr uint32_t kBits = 0x81c081c0;
  static constexpr uint32_t kSign = 0x80008000, kTopBit = 0x01000100, kLowBits = 0x00c000c0;

  static DEVICE void pack(const Piece& piece) {
    for (int t = 0; t < 4; ++t) {
      uint32_t pairs[4];
      for (int i = 0; i < 4; ++i) {
        const float* two = piece.values[i / 2] + 2 * t + i % 2 * 8;
        const uint32_t codes = encode_e2m1(two[0]) | encode_e2m1(two[1]) << 16;
        pairs[i] = (codes & 0x00080008) << 12 | (codes & 0x00070007) << 6;
      }
      const int half = piece.chunk() / 4, word = piece.chunk() % 4 + piece.parity();
      reinterpret_cast<uint32_t*>(piece.codes)[(half * 128 + piece.reader(t)) * 4 + word] =
          pairs[0] | pairs[1] >> 3 | pairs[2] >> 6 | (pairs[3] & kSign) >> 4 |
          (pairs[3] & kTopBit) << 2 | (pairs[3] & kLowBits) << 7;
    }
  }

  static DEVICE void decode(const uint8_t* codes, int half, Fragments& a) {
    const auto words =
        reinterpret_cast<const Vector<uint32_t, 4>*>(codes)[half * 128 + thread_in_panel()];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t word = words.values[i];
      const int k = i / 2 * 2, parity = i % 2;
      a[k][parity] = word & kBits;
      a[k][parity + 2] = word << 3 & kBits;
      a[k + 1][parity] = word << 6 & kBits;
      a[k + 1][parity + 2] = (word >> 10 & 0x001b001b) * 0x4108 & kBits;
    }
  }
};

DEVICE void multiply_all(Fragments& a, uint32_t by) {
#pragma unroll
  for (int i = 0; i < 16; ++i) a[i / 4][i % 4] = multiply(a[i / 4][i % 4], by);
}

// Byte scales. A word holds two blocks of a thread's two rows, so that one mask picks both rows.
template <int kBlockCols>
struct ByteScales {
  static constexpr int kPerKTile = kTileK / kBlockCols, kBytes = kPanelRows * kPerKTile;

  static DEVICE void pack(const Piece& piece, int block_in_piece, uint8_t byte) {
    const int block = piece.col % kTileK / kBlockCols + block_in_piece;
    piece.scales[piece.reader(0) / 4 * 2 * kPerKTile + block / 2 * 4 + piece.parity() * 2 +
                 block % 2] = byte;
  }

  // Those of this thread's rows in 64 columns.
  using Words = Vector<uint32_t, kPerKTile / 4>;

  static DEVICE Words load(const uint8_t* scales, int half) {
    return reinterpret_cast<const Words*>(scales)[thread_in_panel() / 4 * 2 + half];
  }

  // `widen(word, second)` gives the BF16 scales of both rows for the word's first or second block.
  template <class Widen>
  static DEVICE void apply(const Words& words, Fragments& a, Widen widen) {
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const int block = k * 16 / kBlockCols;
      const auto rows = bit_cast<__nv_bfloat162>(widen(words.values[block / 2], block % 2));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const __nv_bfloat162 scale = i % 2 ? __high2bfloat162(rows) : __low2bfloat162(rows);
        a[k][i] = multiply(a[k][i], bit_cast<uint32_t>(scale));
      }
    }
  }
};

struct FormatDefaults {
  static constexpr int kScaleBytes = 0, kTerms = 1;
  static constexpr bool kPromoted = false, kChecksScales = false;
  static constexpr float kSumScale = 1;
  static DEVICE float row_scale(const SourceRow&) { return 1; }
};

// E4M3 with a scale for each row or for the tensor.
struct Fp8 : FormatDefaults {
  static constexpr int kCodeBytes = E4M3::kBytes, kWarpRunBytes = E4M3::kWarpRunBytes;
  // Codes decode to under 2, not to 448, so that sums overflow no sooner than the tokens' own
  // would.
  static constexpr int kHeadroom = 8;
  static constexpr float kSumScale = 1 << kHeadroom;
  static DEVICE float row_scale(const SourceRow& row) { return row.scale(0); }
  static DEVICE void pack(Piece& piece) { E4M3::pack(piece); }
  static DEVICE void decode(const TileView& tile, int half, int, Fragments& a) {
    E4M3::decode(tile.codes, half, a);
    multiply_all(a, bf16_power_of_two(E4M3::kMissingExponent - kHeadroom));
  }
};

// E4M3 with one scale for a tile's even rows and one for its odd rows, padded to a copy's minimum.
struct Fp8Block : Fp8 {
  static constexpr int kScaleBytes = 16;
  static constexpr bool kPromoted = true;
  static DEVICE float row_scale(const SourceRow&) { return 1; }
  static DEVICE float2 block_scales(const uint8_t* scales) {
    return *reinterpret_cast<const float2*>(scales);
  }
  static DEVICE void pack(Piece& piece) {
    E4M3::pack(piece);
    if (piece.slot % 8 == 0 && piece.slot < 16 && piece.chunk() == 0) {
      reinterpret_cast<float*>(piece.scales)[piece.parity()] =
          piece.source.scale(piece.col / piece.layout.block_cols);
    }
  }
};

// A scale is stored with the missing exponent added, so that one multiplication applies both. The
// top bit of the byte says that this sum is a BF16 number, as it is for any trained weight.
template <class ElementCodec>
struct Mx : FormatDefaults {
  using Element = ElementCodec;
  using Scales = ByteScales<32>;
  static constexpr int kCodeBytes = Element::kBytes, kScaleBytes = Scales::kBytes;
  static constexpr int kWarpRunBytes = Element::kWarpRunBytes;
  static constexpr int kAdded = Element::kMissingExponent + 1;
  static constexpr bool kChecksScales = true;

  static DEVICE void pack(Piece& piece) {
    Element::pack(piece);
    const uint8_t byte = piece.source.scale_code(piece.col / 32) + kAdded;
    Scales::pack(piece, 0, byte);
    for (int i = 0; i < kPackCols; ++i) {
      if (byte < 0x80 && piece.values[i / kChunk][i % kChunk] != 0) *piece.has_extreme_scales = 1;
    }
  }

  static DEVICE uint32_t exponents(uint32_t word, bool second) {
    return (second ? word >> 1 : word << 7) & 0x7f807f80;
  }

  // Blocks of zeros may have any scale, which must not borrow from its neighbour.
  static DEVICE uint32_t widen_scales(uint32_t word, bool second) {
    return exponents((word | 0x80808080) - 0x01010101, second);
  }

  static DEVICE void decode(const TileView& tile, int half, int, Fragments& a) {
    Element::decode(tile.codes, half, a);
    typename Scales::Words words = Scales::load(tile.scales, half);
    uint32_t& word = words.values[0];
    if (!tile.may_have_extreme_scales) {
      Scales::apply(words, a, widen_scales);
    } else if (__builtin_expect(__any_sync(kWholeWarp, ~word & 0x80808080), 0)) {
      multiply_all(a, bf16_power_of_two(Element::kMissingExponent));
      word = __vsub4(word, kAdded * 0x01010101);
      // Code 0 is 2^-127, a BF16 subnormal.
      Scales::apply(words, a, [&](uint32_t word, bool second) {
        return __vmaxu2(exponents(word, second), 0x00400040);
      });
    } else {
      word -= 0x01010101;
      Scales::apply(words, a, exponents);
    }
  }
};

// A scale is stored as the middle byte of the BF16 number |scale| * 2^119, which is normal for
// every E4M3 code but zero. The scale's sign, or its being zero, moves into the elements.
struct Nvfp4 : FormatDefaults {
  using Element = E2M1;
  using Scales = ByteScales<16>;
  static constexpr int kCodeBytes = E2M1::kBytes, kScaleBytes = Scales::kBytes;
  static constexpr int kWarpRunBytes = E2M1::kWarpRunBytes;

  static DEVICE float row_scale(const SourceRow& row) { return row.global() * 0x1p7f; }

  static DEVICE void pack(Piece& piece) {
    for (int i = 0; i < 2 && piece.col + i * kChunk < piece.layout.cols; ++i) {
      const float scale = piece.source.scale(piece.col / kChunk + i);
      for (float& value : piece.values[i]) value *= (scale > 0) - (scale < 0);
      Scales::pack(piece, i, __float_as_uint(scale * 0x1p119f) >> 20);
    }
    E2M1::pack(piece);
  }

  static DEVICE uint32_t widen_scales(uint32_t word, bool second) {
    return select_bits(0x0ff00ff0, second ? word >> 4 : word << 4, 0x70007000);
  }

  static DEVICE void decode(const TileView& tile, int half, int, Fragments& a) {
    E2M1::decode(tile.codes, half, a);
    Scales::apply(Scales::load(tile.scales, half), a, widen_scales);
  }
};

// Unquantized weights, in fragment order. Those that are not BF16 become two terms.
template <class T, int kTermCount>
struct Plain : FormatDefaults {
  using Fragment = Vector<T, 8>;
  static constexpr int kCodeBytes = kPanelRows * kTileK * sizeof(T), kTerms = kTermCount;
  static constexpr int kWarpRunBytes = 32 * sizeof(Fragment);

  static DEVICE void pack(Piece& piece) {
    for (int i = 0; i < kPackCols; ++i) {
      const int chunk = piece.chunk() + i / kChunk, col = i % kChunk;
      Fragment& to =
          reinterpret_cast<Fragment*>(piece.codes)[chunk * 128 + piece.reader(col % 8 / 2)];
      to.values[col / 8 * 4 + piece.parity() * 2 + col % 2] = T(piece.values[i / kChunk][col]);
    }
  }

  static DEVICE void decode(const TileView& tile, int half, int term, Fragments& a) {
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const Fragment from =
          reinterpret_cast<const Fragment*>(tile.codes)[(4 * half + k) * 128 + thread_in_panel()];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (kTerms == 1) {
          a[k][i] = bit_cast<Vector<uint32_t, 4>>(from).values[i];
        } else {
          float low = from.values[2 * i], high = from.values[2 * i + 1];
          for (int taken = 0; taken <= term; ++taken) a[k][i] = take_bf16_term(low, high);
        }
      }
    }
  }
};

// E4M3 in blocks that do not line up with tiles: each weight looks its scale up in global memory.
struct Fp8Fine : Fp8 {
  static constexpr int kTerms = 3;
  static DEVICE float row_scale(const SourceRow&) { return 1; }

  static DEVICE float* scales_of(const Weights& weights, int group, int row) {
    const int64_t index = int64_t{group} * weights.panels * kPanelRows + row;
    return reinterpret_cast<float*>(weights.scales) + index * weights.blocks;
  }

  static DEVICE void decode(const TileView& tile, int half, int term, Fragments& a) {
    Fp8::decode(tile, half, 0, a);
    const Weights& weights = tile.weights;
    const float* scales = scales_of(weights, tile.group, even_row_of(tile.panel));
    const auto block_of = [&](int col) {
      return min(col / weights.block_cols, weights.blocks - 1);
    };
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      uint32_t& pair = a[i / 4][i % 4];
      const int col = tile.k_tile * kTileK + half * 64 + i / 2 * 8 + lane_id() % 4 * 2;
      const float* row = scales + i % 2 * weights.blocks;
      float low = __uint_as_float(pair << 16) * __ldg(row + block_of(col));
      float high = __uint_as_float(pair & 0xffff0000) * __ldg(row + block_of(col + 1));
      for (int taken = 0; taken <= term; ++taken) pair = take_bf16_term(low, high);
    }
  }
};

// Calls `body` with a value of the struct that `format` names.
template <class Body>
cudaError_t with_format(TileFormat format, Body body) {
  switch (format) {
    case TileFormat::Fp8:
      return body(Fp8{});
    case TileFormat::Fp8Block:
      return body(Fp8Block{});
    case TileFormat::Mxfp8:
      return body(Mx<E4M3>{});
    case TileFormat::Nvfp4:
      return body(Nvfp4{});
    case TileFormat::Mxfp4:
      return body(Mx<E2M1>{});
    case TileFormat::Bf16:
      return body(Plain<bf16, 1>{});
    case TileFormat::Fp8Fine:
      return body(Fp8Fine{});
    case TileFormat::F16:
      return body(Plain<half, 2>{});
    case TileFormat::F32:
      return body(Plain<float, 3>{});
  }
  return cudaErrorInvalidValue;
}

DEVICE int64_t tile_index(const Weights& weights, int group, int panel, int k_tile) {
  return (int64_t{group} * weights.panels + panel) * weights.k_tiles + k_tile;
}

// Where a row is in an array over the padded rows of all groups.
DEVICE int64_t row_index(const Weights& weights, int group, int row) {
  return int64_t{group} * weights.panels * kPanelRows + row;
}
