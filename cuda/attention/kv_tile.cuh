// Queries, keys or values in shared memory, and attention's two products on them with `mma.sync`.
#pragma once

#include "attention/softmax.cuh"

// Where the row of `key` begins in a pool of `[pages, kv_heads, kPageTokens, width]`.
DEVICE int64_t cache_row(const Attend& p, int page, int kv_head, int key) {
  return (int64_t{page} * p.kv_heads + kv_head) * kPageTokens + key % kPageTokens;
}

// `kKeys` rows of 16-bit numbers, as swizzled panels of 64 channels.
template <class T, int kKeys, int kWidth>
struct alignas(128) KvTile {
  uint8_t panels[kWidth / 64][kKeys * 128];

  // Starts to copy `rows` rows of `width` channels. The rest of the tile becomes zeros, since a
  // weight of zero would not cancel a NaN that lies in the unused end of a page.
  template <int kThreads>
  DEVICE void load(const T* from, int rows, int width) {
    load<kThreads>(from, rows, width, width);
  }

  // The same for rows that lie `stride` apart.
  template <int kThreads>
  DEVICE void load(const T* from, int rows, int width, int stride) {
    static_assert(kKeys * 8 % kThreads == 0);
    const int first = threadIdx.x / 8, chunk = threadIdx.x % 8;
#pragma unroll
    for (int i = 0; i < kKeys * 8 / kThreads; ++i) {
      const int row = first + i * kThreads / 8;
#pragma unroll
      for (int panel = 0; panel < kWidth / 64; ++panel) {
        cp_async_16(panels[panel] + swizzled(first, chunk) + i * kThreads * 16,
                    from + (row * stride + 8 * chunk) + 64 * panel,
                    row < rows && 64 * panel + 8 * chunk < width);
      }
    }
  }

  // Eight channels from a multiple of eight on.
  DEVICE T* channels(int row, int col) {
    return reinterpret_cast<T*>(panels[col / 64] + swizzled(row, col / 8 % 8));
  }

  // Rows `first_row` to `first_row + 16` as A operands. With two parts, a part is every other run
  // of 32 channels.
  template <int kParts = 1>
  DEVICE void to_registers(uint32_t (&fragments)[kWidth / 16 / kParts][4], int first_row,
                           int part = 0) const {
#pragma unroll
    for (int step = 0; step < kWidth / 16 / kParts; ++step) {
      ldmatrix_x4(fragments[step], at(first_row + lane_id() % 16, step / 2 * 4 * kParts,
                                      4 * part + step % 2 * 2 + lane_id() / 16));
    }
  }

  // scores[16 x 2 kCount] += q * keys^T, for the keys from `first_key` on and a part of the
  // channels.
  template <int kParts = 1, int kCount>
  DEVICE void score(float (&scores)[kCount], const uint32_t (&q)[kWidth / 16 / kParts][4],
                    int first_key, int part = 0) const {
    float odd_steps[kCount] = {};  // With few keys, a second chain hides the product's latency.
#pragma unroll
    for (int step = 0; step < kWidth / 16 / kParts; step += 2) {
#pragma unroll
      for (int j = 0; j < kCount / 4; ++j) {
        uint32_t b[4];
        ldmatrix_x4(
            b, at(first_key + 8 * j + lane_id() % 8, 2 * step * kParts, 4 * part + lane_id() / 8));
        mma_16x8<T>(scores + 4 * j, q[step], b[0], b[1]);
        mma_16x8<T>((kCount <= 8 ? odd_steps : scores) + 4 * j, q[step + 1], b[2], b[3]);
      }
    }
    if constexpr (kCount <= 8) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) scores[i] += odd_steps[i];
    }
  }

  // sums[16 x 2 kCount] += weights * values, for the channels from `first_col` on.
  template <int kCount>
  DEVICE void mix(float (&sums)[kCount], const uint32_t (&weights)[kKeys / 16][4],
                  int first_col) const {
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
#pragma unroll
      for (int j = 0; j < kCount / 4; j += 2) {
        uint32_t b[4];
        ldmatrix_x4_trans(b, at(16 * step + lane_id() % 16, first_col / 8 + j, lane_id() / 16));
        mma_16x8<T>(sums + 4 * j, weights[step], b[0], b[1]);
        mma_16x8<T>(sums + 4 * j + 4, weights[step], b[2], b[3]);
      }
    }
  }

 private:
  // The 16-byte chunk `chunk + further` of a row, which lies in the same panel as `chunk`.
  DEVICE const uint8_t* at(int row, unsigned chunk, int further) const {
    return panels[chunk / 8] + swizzled(row, chunk % 8 + further);
  }
};
