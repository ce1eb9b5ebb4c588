// Finishes the sums of the FP8 GEMM, which has tokens on the rows of the tensor-core tile: a
// thread holds two tokens, and of every 16 weight rows four that are neighbours.
#pragma once

#include "adapter/fragments.cuh"
#include "common/hopper.cuh"
#include "gemm/epilogue_swap_ab.cuh"
#include "quantize/recipe.cuh"

// Outputs of 16 bits can leave through shared memory, so that TMA stores them while the
// next tile is multiplied.
__host__ DEVICE bool is_staged(const Gemm& p) {
  const bool has_16_bits = p.out.dtype == Type::Bf16 || p.out.dtype == Type::F16;
  return p.schedule.staged && !p.out.activation.gated && has_16_bits && p.weights.rows % 8 == 0;
}

// The padding spreads four rows over all banks.
template <int kRows>
using StagedRow = uint16_t[kRows + 16];

// The output as [token, whole tile, word], in boxes of a warp's 16 staged rows. Their padding falls
// outside the last axis, and is not stored.
template <int kRows>
bool make_output_map(TensorMap& map, const Gemm& p) {
  const cuuint64_t cols = p.weights.rows, any_rows = INT_MAX;
  return cols < kRows ||
         make_tensor_map(map, p.out.data, CU_TENSOR_MAP_DATA_TYPE_UINT32,
                         {kRows / 2, cols / kRows, any_rows}, {2 * kRows, 2 * cols},
                         {sizeof(StagedRow<kRows>) / 4, 1, 16}, CU_TENSOR_MAP_SWIZZLE_NONE);
}

// A warp's copy of a tile's biases. It arrives during the main loop, and needs no barrier.
template <int kRows>
struct SharedBiases {
  float4 values[kRows / 4];

  DEVICE void fetch(const Gemm& p, const WorkTile& work) {
    const float* from = biases_of(p, work, work.first_weight_row);
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kRows / 4; first += 32) {
      const int index = first + lane_id();
      if (index < kRows / 4) cp_async_16(values + index, from + 4 * index);
    }
    cp_async_commit();
  }

  static DEVICE void await() {
    cp_async_wait<0>();
    __syncwarp();
  }
};

template <int kRows>
class Fp8Epilogue {
  static constexpr int kQuads = kRows / 16;

 public:
  DEVICE Fp8Epilogue(const Gemm& p, const WorkTile& work, float (&sums)[kRows / 2])
      : p_(p), work_(work), sums_(sums), first_(work.first_weight_row) {}

  static DEVICE int token(int i) { return threadIdx.x / 32 * 16 + lane_id() / 4 + 8 * i; }

  // Applies the factors that are common to all K tiles. `kRowScales` is false if the weights have
  // none.
  template <bool kRowScales>
  DEVICE void scale(const float (&token_scales)[2], const SharedBiases<kRows>& shared_biases) {
    if (kRowScales || has_row_factors(p_) || p_.out.alpha) {
      const float4* row_scales = reinterpret_cast<const float4*>(row_scales_of(p_, work_, row(0)));
      for_each_quad([&](int quad) {
        const float4 by = kRowScales ? __ldg(row_scales + 4 * quad) : float4{1, 1, 1, 1};
        update(quad, by,
               [&](float sum, float scale, int i) { return sum * scale * token_scales[i]; });
      });
    }
    if (p_.out.bias) {
      const float4* biases = shared_biases.values + lane_id() % 4;
      for_each_quad([&](int quad) {
        update(quad, biases[4 * quad], [](float sum, float term, int) { return sum + term; });
      });
    }
  }

  // The sums of `wgmma` lie as those of `mma.sync` do, so a LoRA's update goes right into them.
  DEVICE void add_update() {
    constexpr int kRowWords = kRankChunk / 8, kInFlight = kRows / 16;
    const auto [inner, up, ranks, padded_rows] = p_.out.update;
#pragma unroll 1
    for (int chunk = 0; chunk < ranks / kRankChunk; ++chunk) {
      const int rank = chunk * kRankChunk + lane_id() % 4 * 8;
      const uint4 upper = *eight_at(inner, work_.first_row + token(0), p_.tokens.rows, rank, ranks);
      const uint4 lower = *eight_at(inner, work_.first_row + token(1), p_.tokens.rows, rank, ranks);
      const int64_t first_row = int64_t{chunk} * padded_rows + first_;
      const uint4* own = static_cast<const uint4*>(up) + first_row * kRowWords + lane_id();
#pragma unroll
      for (int first = 0; first < kRows / 8; first += kInFlight) {
        uint4 factors[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) factors[i] = __ldg(own + (first + i) * 8 * kRowWords);
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          multiply_32<bf16>(sums_ + 4 * (first + i), upper, lower, factors[i]);
        }
      }
    }
  }

  // Called before the main loop, for the first ranks.
  static DEVICE void prefetch_update(const Gemm& p, const WorkTile& work) {
    const auto [inner, up, ranks, padded_rows] = p.out.update;
    prefetch_l1(eight_at(inner, work.first_row + token(lane_id() % 2), p.tokens.rows, 0, ranks));
    prefetch_l1(eight_at(up, work.first_weight_row + threadIdx.x, padded_rows, 0, kRankChunk));
  }

  DEVICE void store(StagedRow<kRows>* staging, const TensorMap& map) {
    if (p_.out.activation.function != Function::None) activate();
    if (is_staged(p_)) {
      p_.out.dtype == Type::Bf16 ? stage<bf16>(staging) : stage<half>(staging);
      return send(staging, map);
    }
    const bool gated = p_.out.activation.gated;
    if constexpr (kRows == 2 * kTileK) {
      if (p_.out.dtype == Type::E4M3)
        return gated ? store_quantized<true>() : store_quantized<false>();
    }
    with_float_type(p_.out.dtype, [&](auto tag) { store_directly<decltype(tag)>(gated); });
  }

 private:
  // The first of the four weight rows, and row `j` of them for token `i`.
  DEVICE int row(int quad) const { return first_ + 16 * quad + lane_id() % 4 * 4; }
  DEVICE float& sum(int quad, int i, int j) const {
    return sums_[8 * quad + j % 2 * 4 + 2 * i + j / 2];
  }

  // Row scales and biases are padded to whole tiles. Sums past the last row are never stored.
  template <class Body>
  DEVICE void for_each_quad(Body body) const {
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) body(quad);
  }

  template <class Change>
  DEVICE void update(int quad, float4 by_row, Change change) {
    const float operands[4] = {by_row.x, by_row.y, by_row.z, by_row.w};
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      float& value = sum(quad, n / 4, n % 4);
      value = change(value, operands[n % 4], n / 4);
    }
  }

  // With a gate, the two results of a quad are left in its rows 0 and 2.
  DEVICE void activate() {
    activate_pairs(p_.out.activation, [&](auto body) {
      for_each_quad([&](int quad) {
#pragma unroll
        for (int n = 0; n < 4; ++n)
          body(sum(quad, n / 2, n % 2 * 2), sum(quad, n / 2, n % 2 * 2 + 1));
      });
    });
  }

  template <class T>
  DEVICE void store_quad(T* to, int quad, int i) const {
    const float four[4] = {sum(quad, i, 0), sum(quad, i, 1), sum(quad, i, 2), sum(quad, i, 3)};
    store_vector<4>(to, four);
  }

  // A warp has 16 rows of the staging area to itself.
  template <class T>
  DEVICE void stage(StagedRow<kRows>* staging) const {
    await_bulk_reads();
    __syncwarp();
#pragma unroll
    for (int n = 0; n < 2 * kQuads; ++n) {
      const int quad = n / 2, i = n % 2;
      store_quad(reinterpret_cast<T*>(staging[token(i)]) + row(quad) - first_, quad, i);
    }
    fence_async_proxy();
    __syncwarp();
  }

  DEVICE void send(const StagedRow<kRows>* staging, const TensorMap& map) const {
    const int own = __shfl_sync(kWholeWarp, threadIdx.x / 32 * 16, 0), cols = p_.weights.rows;
    if (elect_one()) {
      // Each copy holds the warp up, so rows go one by one only at a ragged edge.
      if (own + 16 <= work_.rows && first_ + kRows <= cols) {
        tensor_store(map, 0, first_ / kRows, work_.first_row + own, staging[own]);
      } else {
        auto* to = static_cast<uint16_t*>(p_.out.data) + int64_t{work_.first_row} * cols + first_;
#pragma unroll 1
        for (int row = own; row < min(own + 16, work_.rows); ++row) {
          bulk_store(to + int64_t{row} * cols, staging[row], 2 * min(kRows, cols - first_));
        }
      }
      commit_bulk_stores();
      if (p_.out.completed) await_bulk_stores();
    }
    __syncwarp();
  }

  template <class T>
  DEVICE void store_directly(bool gated) const {
    const int cols = p_.weights.rows >> gated;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (token(i) >= work_.rows) break;
      T* to = static_cast<T*>(p_.out.data) + int64_t{work_.first_row + token(i)} * cols;
      if (!gated && cols % 4 == 0) {
        for_each_quad([&](int quad) {
          if (row(quad) < cols) store_quad(to + row(quad), quad, i);
        });
        continue;
      }
      for_each_quad([&](int quad) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const int col = (row(quad) + j) >> gated;
          if (!(gated && j % 2) && col < cols) to[col] = sum(quad, i, j);
        }
      });
    }
  }

  // Writes the next GEMM's FP8 tokens. The tile's results are one of its K tiles, or two without a
  // gate, and four lanes hold a token's.
  template <bool kGated>
  DEVICE void store_quantized() const {
    constexpr int kStride = 1 + kGated, kKTileQuads = kTileK * kStride / 16;
    if (first_ + kRows > p_.weights.rows) {
      for_each_quad([&](int quad) {
#pragma unroll
        for (int n = 0; n < 8; n += kStride) {
          if (row(quad) + n % 4 >= p_.weights.rows) sum(quad, n / 4, n % 4) = 0;
        }
      });
    }
    const int k_tiles = ceil_div(p_.weights.rows, kTileK * kStride);
#pragma unroll
    for (int n = 0; n < 2 * kQuads / kKTileQuads; ++n) {
      const int i = n % 2, first_quad = n / 2 * kKTileQuads;
      const int k_tile = first_ / (kTileK * kStride) + n / 2;
      const float scale = scale_of<kStride, kKTileQuads>(first_quad, i), reciprocal = 1 / scale;
      const bool is_real = token(i) < work_.rows && k_tile < k_tiles;
      const int64_t out_row = work_.first_row + token(i);
      if (is_real && lane_id() % 4 == 0)
        p_.out.block_scales[int64_t{k_tile} * p_.out.rows + out_row] = scale;

      // Word t of 16 columns holds the pairs t and t + 4: see `encode_permuted_e4m3`.
      const int t = lane_id() % 4;
      uint32_t* to = static_cast<uint32_t*>(p_.out.data) +
                     (out_row * k_tiles + k_tile) * (kTileK / 4) + (kGated ? t : t % 2 * 2 + t / 2);
      const auto pair = [&](int quad, int j) {
        return encode_e4m3(sum(quad, i, j) * reciprocal, sum(quad, i, j + kStride) * reciprocal);
      };
#pragma unroll
      for (int chunk = 0; chunk < kTileK / 16; ++chunk) {
        const int quad = first_quad + chunk * kStride;
        uint32_t word = pair(quad, 0) | (kGated ? pair(quad + 1, 0) : pair(quad, 2)) << 16;
        if constexpr (!kGated) {
          // Lane t has the pairs 2 t and 2 t + 1, and trades one of them.
          word = __byte_perm(word, __shfl_xor_sync(kWholeWarp, word, 2), t < 2 ? 0x5410 : 0x3276);
        }
        if (is_real) to[4 * chunk] = word;
      }
    }
  }

  // The FP8 scale of token `i` over `kCount` quads.
  template <int kStride, int kCount>
  DEVICE float scale_of(int first_quad, int i) const {
    float largest = 0;
#pragma unroll
    for (int n = 0; n < 4 * kCount; n += 2 * kStride) {
      const int quad = first_quad + n / 4, j = n % 4;
      largest =
          max_or_nan(largest, max_or_nan(fabsf(sum(quad, i, j)), fabsf(sum(quad, i, j + kStride))));
    }
    // The floor keeps the scale's reciprocal finite.
    uint32_t amax = max(magnitude_bits(largest), magnitude_bits(kE4M3Max * FLT_MIN));
    amax = max(amax, __shfl_xor_sync(kWholeWarp, amax, 1));
    amax = max(amax, __shfl_xor_sync(kWholeWarp, amax, 2));
    const Recipe recipe{Type::E4M3, Type::F32, p_.out.rounding, p_.out.amax_bound, 1, kTileK};
    return block_scale(recipe, __uint_as_float(amax)).stored;
  }

  const Gemm& p_;
  const WorkTile& work_;
  float (&sums_)[kRows / 2];
  int first_;
};
