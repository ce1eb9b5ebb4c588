// Merges the splits of each decoding query by their log-sum-exp, in a fixed order.
#pragma once

#include <algorithm>

#include "attention/split_kv.cuh"

// Four channels of attention over some of the keys, before the division by `total`.
struct Partial {
  float4 sums;
  float peak, total;

  static DEVICE Partial of_no_keys() { return {{}, kNoScore, 0}; }

  DEVICE float denominator(const Attend& p, int head) const {
    return total + sink_weight(p, head, peak);
  }

  template <class T>
  DEVICE void store(T* to, float factor) const {
    const float values[4] = {sums.x * factor, sums.y * factor, sums.z * factor, sums.w * factor};
    store_vector<4>(to, values);
  }
};

// Rescales `parts` to their common peak, and adds them up.
template <int kCount>
DEVICE Partial merged(const Partial (&parts)[kCount]) {
  Partial all = Partial::of_no_keys();
#pragma unroll
  for (int i = 0; i < kCount; ++i) all.peak = fmaxf(all.peak, parts[i].peak);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const float weight = exp2_approx(parts[i].peak - all.peak);
    all.sums.x += weight * parts[i].sums.x, all.sums.y += weight * parts[i].sums.y;
    all.sums.z += weight * parts[i].sums.z, all.sums.w += weight * parts[i].sums.w;
    all.total += weight * parts[i].total;
  }
  return all;
}

constexpr int kMergeWarps = 8, kSplitsInFlight = 5;

// A "reader" is a run of lanes that takes a split at a time, four channels a lane. The more splits
// a query has, the more and the shorter its readers, so that a thread has few loads to wait for.
struct Readers {
  int lanes, count;

  __host__ DEVICE int threads() const { return lanes * count; }
};

// The readers of a head are one warp, which shares its block with other heads, or a whole block.
template <class T, int kKeys>
__global__ void __launch_bounds__(32 * kMergeWarps)
    merge_splits(const __grid_constant__ Attend p, Readers readers) {
  __shared__ Partial of_warp[kMergeWarps][8];
  pdl_launch_dependents();
  const QuerySplits splits =
      find_query<kKeys>(p, [](const QuerySplits& of) { return of.query == blockIdx.y; });
  const int head = (blockIdx.x * blockDim.x + threadIdx.x) / readers.threads();
  const int reader = threadIdx.x / readers.lanes % readers.count;
  const int col = 4 * (blockIdx.z * readers.lanes + threadIdx.x % readers.lanes);
  const int64_t out_row = int64_t{p.queries[blockIdx.y].token} * p.heads + head;
  if (p.sinks && head < p.heads) prefetch_l1(p.sinks + head);
  pdl_wait();
  if (splits.count == 1 || head >= p.heads) return;

  const auto read = [&](int split) {
    if (split >= splits.count || col >= p.value_width) return Partial::of_no_keys();
    const int64_t row = int64_t{splits.first + split} * p.heads + head;
    const float2 totals = reinterpret_cast<const float2*>(p.partial_totals)[row];
    const float* sums = p.partial_sums + row * p.value_width + col;
    return Partial{*reinterpret_cast<const float4*>(sums), totals.x, totals.y};
  };
  Partial own = Partial::of_no_keys();
#pragma unroll 1
  for (int first = reader; first < splits.count; first += kSplitsInFlight * readers.count) {
    Partial parts[kSplitsInFlight + 1] = {own};
#pragma unroll
    for (int i = 0; i < kSplitsInFlight; ++i) parts[i + 1] = read(first + i * readers.count);
    own = merged(parts);
  }
  const auto merge_over_warp = [&] {
#pragma unroll
    for (int lanes = 8; lanes < 32; lanes *= 2) {
      const auto swap = [&](float value) { return __shfl_xor_sync(kWholeWarp, value, lanes); };
      const float4 sums{swap(own.sums.x), swap(own.sums.y), swap(own.sums.z), swap(own.sums.w)};
      own = merged({own, Partial{sums, swap(own.peak), swap(own.total)}});
    }
  };
  if (readers.count > 1) merge_over_warp();
  if (const int warps = readers.threads() / 32; warps > 1) {
    if (lane_id() < 8) of_warp[threadIdx.x / 32][lane_id()] = own;
    __syncthreads();
    const auto from = [&](int warp) {
      return warp < warps ? of_warp[warp][lane_id() % 8] : Partial::of_no_keys();
    };
    own = merged({from(lane_id() / 8), from(lane_id() / 8 + 4)});
    merge_over_warp();
  }
  if (reader > 0 || col >= p.value_width) return;
  own.store(static_cast<T*>(p.out) + out_row * p.value_width + col, 1 / own.denominator(p, head));
}

template <class T, int kKeys>
cudaError_t launch_merge(const Attend& p, const Queue& queue) {
  const int splits_each = ceil_div(p.splits, p.query_count);
  const int warps = std::min(ceil_div(splits_each, 4 * kSplitsInFlight), kMergeWarps);
  const Readers readers =
      splits_each <= 2 * kSplitsInFlight ? Readers{32, 1} : Readers{8, 4 * warps};
  const int heads = warps == 1 ? kMergeWarps : 1;
  const dim3 blocks(ceil_div(p.heads, heads), p.query_count,
                    ceil_div(p.value_width, 4 * readers.lanes));
  return launch<merge_splits<T, kKeys>>({blocks, unsigned(heads * readers.threads())}, queue, p,
                                        readers);
}
