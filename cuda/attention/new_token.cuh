// The work of `rope_and_cache.cu` inside the decoding kernel, for a step of one token.
//
// Each block finishes the query heads that it needs. The block with the last keys also finishes the
// new key and value, which go to the cache and straight into its tiles.
#pragma once

#include "attention/kv_tile.cuh"
#include "attention/rope.cuh"

// The heads of one block.
struct BlockHeads {
  int kv_head, first_head, heads;
  bool has_new_key;
  // Several blocks may finish a head, and one stores it.
  bool stores_queries, stores_key;
};

template <class T, int kWidth, int kThreads>
class NewToken {
 public:
  struct Shared {
    alignas(16) T key_and_value[2][kWidth];
    alignas(16) float2 turns[turn_index(kWidth / 2)];
  };

  // Reads only constants. The block must synchronize before `finish`.
  template <class QueryTile>
  DEVICE NewToken(const RopeAndCache& p, const Query& query, Shared& shared, QueryTile& q)
      : p_(p), token_(query.token), shared_(shared), rope_(p, query, shared.turns) {
    if (const int index = threadIdx.x / kHeadLanes; index <= kQueries && p.copies[index].norm) {
      prefetch_head(p.copies[index].norm, p.copies[index].width);
    }
    clear(q), clear(shared.key_and_value);
  }

  template <class QueryTile>
  DEVICE void finish(const BlockHeads& own, QueryTile& q) const {
    constexpr int kAtOnce = kThreads / kHeadLanes;
    // Jobs 0 and 1 are the key and the value, and the queries follow.
    const int first = threadIdx.x / kHeadLanes + (own.has_new_key ? 0 : kQueries);
    const int end = kQueries + own.heads;
    const auto head_of = [&](int job) {
      return job < kQueries ? own.kv_head : own.first_head + job - kQueries;
    };
#pragma unroll 1
    for (int job = first + kAtOnce; job < end; job += kAtOnce) {
      const HeadCopy& copy = p_.copies[kQueries];
      prefetch_head(source_of<T>(copy, token_, head_of(job)), copy.width);
    }
#pragma unroll 1
    for (int job = first; job < end; job += kAtOnce) {
      const HeadCopy& copy = p_.copies[min(job, kQueries)];
      const bool stores = job < kQueries ? own.stores_key : own.stores_queries;
      T* to = stores ? rope_.target<T>(copy, head_of(job)) : nullptr;
      rope_.finish<T, 8>(copy, head_of(job), [&](int col, const float* values) {
        T* near = job < kQueries ? shared_.key_and_value[job] + col : q.channels(job - kQueries, col);
        store_vector<8>(near, values);
        if (to) store_vector<8>(to + col, values);
      });
    }
  }

  // Replaces what the cache gave for the new token's row. A barrier must come before and after.
  template <class Tile>
  DEVICE void put(int row, Tile& keys, Tile& values) const {
    const int side = threadIdx.x / (kWidth / 8), col = threadIdx.x % (kWidth / 8) * 8;
    static_assert(2 * kWidth / 8 <= kThreads);
    if (side >= 2) return;
    *reinterpret_cast<uint4*>((side ? values : keys).channels(row, col)) =
        *reinterpret_cast<const uint4*>(shared_.key_and_value[side] + col);
  }

 private:
  // Their place among the copies.
  static constexpr int kQueries = 2;

  template <class Array>
  static DEVICE void clear(Array& array) {
    for (int i = threadIdx.x; i < sizeof array / 16; i += kThreads) {
      reinterpret_cast<uint4*>(&array)[i] = {};
    }
  }

  const RopeAndCache& p_;
  const int token_;
  Shared& shared_;
  const TokenRope rope_;
};

// Stands in its place where an earlier kernel has done that work.
struct CachedToken {
  struct Shared {};

  template <class... Unused>
  DEVICE CachedToken(Unused&...) {}
};
