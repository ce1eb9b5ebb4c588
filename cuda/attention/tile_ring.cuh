// The stages through which tiles of keys, or of values, come from the cache to the tensor cores.
#pragma once

#include "attention/fp8_rows.cuh"
#include "attention/kv_tile.cuh"

// A tile in a pool: `rows` rows of `width` channels from `row` on, less the first `skipped` channels.
struct CachedTile {
  const void* pool;
  int64_t row;
  int rows, width, skipped = 0;
};

template <class T, int kKeys, int kWidth, int kStages, bool kIsFp8>
struct TileRing {
  KvTile<T, kKeys, kWidth> tiles[kStages];

  static DEVICE void prefetch(const CachedTile& from) {
    bulk_prefetch_l2(start(from), kKeys * from.width * sizeof(T));
  }

  template <int kThreads>
  DEVICE void load(int stage, const CachedTile& from) {
    tiles[stage].template load<kThreads>(start(from), from.rows, from.width - from.skipped, from.width);
  }

  DEVICE auto& operator[](int stage) { return tiles[stage]; }

 private:
  static DEVICE const T* start(const CachedTile& from) {
    return static_cast<const T*>(from.pool) + from.row * from.width + from.skipped;
  }
};

// The stages hold codes, and `widen` turns one of them into the only tile.
template <class T, int kKeys, int kWidth, int kStages>
struct TileRing<T, kKeys, kWidth, kStages, true> {
  KvTile<T, kKeys, kWidth> tile;
  uint2 codes[kStages][kKeys * kWidth / 8];
  uint8_t scales[kStages][kKeys];

  static DEVICE void prefetch(const CachedTile& from) {
    bulk_prefetch_l2(bytes(from) + Fp8Row(from.row, from.width).codes, kKeys * from.width);
  }

  template <int kThreads>
  DEVICE void load(int stage, const CachedTile& from) {
    constexpr int kChunks = kWidth / 16;
    static_assert(kKeys * kChunks % kThreads == 0);
    const Fp8Row first(from.row, from.width);
#pragma unroll
    for (int i = 0; i < kKeys * kChunks / kThreads; ++i) {
      const unsigned chunk = i * kThreads + threadIdx.x;
      const int row = chunk / kChunks, col = from.skipped + chunk % kChunks * 16;
      cp_async_16(codes[stage] + 2 * chunk, bytes(from) + first.codes + (row * from.width + col),
                  row < from.rows && col < from.width);
    }
    if (const int row = 16 * threadIdx.x; row < kKeys) {
      cp_async_16(scales[stage] + row, bytes(from) + first.scale + row);
    }
  }

  // The scales past the first `rows` may be anything. A barrier must come before and after.
  template <int kThreads>
  DEVICE void widen(int stage, int rows) {
    constexpr int kChunks = kWidth / 8;
#pragma unroll 4
    for (unsigned at = threadIdx.x; at < kKeys * kChunks; at += kThreads) {
      const int row = at / kChunks, chunk = at % kChunks;
      const RowDecoder<T> decoder(row < rows ? scales[stage][row] : 1);
      const uint2 eight = codes[stage][at];
      *reinterpret_cast<uint4*>(tile.panels[chunk / 8] + swizzled(row, chunk % 8)) = {
          decoder.pair(eight.x, 0), decoder.pair(eight.x, 1), decoder.pair(eight.y, 0),
          decoder.pair(eight.y, 1)};
    }
  }

  DEVICE const auto& operator[](int) const { return tile; }

 private:
  static DEVICE const uint8_t* bytes(const CachedTile& from) {
    return static_cast<const uint8_t*>(from.pool);
  }
};

// Calls `body` on the host with a value of the queries' type, and with whether the cache is FP8.
template <class Body>
cudaError_t with_cache_type(const Attend& p, Body body) {
  return with_half_type(p.dtype, [&](auto tag) {
    return p.is_fp8 ? body(tag, std::true_type{}) : body(tag, std::false_type{});
  });
}
