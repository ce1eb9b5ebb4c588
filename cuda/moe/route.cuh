// Top-k routing of one token by one warp.
#pragma once

#include <type_traits>

#include "abi/moe.h"
#include "common/activation.cuh"
#include "common/launch.cuh"
#include "common/numbers.cuh"

// Selection works on keys: unsigned numbers that order as the scores do, above these two.
constexpr uint32_t kExcluded = 0, kNanKey = 1;

DEVICE uint32_t key_of(float score) {
  const uint32_t bits = __float_as_uint(score + 0.f);  // Adding zero merges -0 and +0.
  return isnan(score) ? kNanKey : bits >> 31 ? ~bits : bits | 0x80000000;
}

DEVICE float score_of(uint32_t key) {
  return key <= kNanKey ? -INFINITY : __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key);
}

__host__ DEVICE int router_words(const Route& p) { return 2 * p.experts + p.groups; }

// Expert e belongs to lane e % 32, which has up to `kEach` of them. A few stay in registers.
template <int kEach>
class TokenRouter {
 public:
  // `shared` has `router_words`.
  DEVICE TokenRouter(const Route& p, uint32_t* shared)
      : p_(p),
        scores_(reinterpret_cast<float*>(shared)),
        shared_keys_(shared + p.experts),
        group_keys_(shared + 2 * p.experts) {}

  // Writes the token's `top_k` ids and weights.
  DEVICE void route(int64_t token, uint32_t* ids, float* weights) {
    // Passing over a NaN would hide a damaged router, which has lost that expert.
    const float factor = score(token) ? NAN : p_.scaling_factor;
    if (p_.kept_groups < p_.groups) exclude_weak_groups();
    choose(factor, ids, weights);
    __syncwarp();
  }

 private:
  // Calls `body(i, expert)`, also for some experts past the last: branches would be slower.
  template <class Body>
  DEVICE void for_own_experts(Body body) const {
    const int count = kEach <= 16 ? kEach : ceil_div(p_.experts, 32);
#pragma unroll(kEach <= 16 ? kEach : 1)
    for (int i = 0; i < count; ++i) body(i, 32 * i + lane_id());
  }

  // Returns whether any of the token's scores is NaN.
  DEVICE bool score(int64_t token) {
    float scores[kEach], biases[kEach];
    with_float_type(p_.dtype, [&](auto tag) {
      const auto* logits = static_cast<const decltype(tag)*>(p_.logits) + token * p_.experts;
      for_own_experts([&](int i, int e) { scores[i] = __ldcg(logits + min(e, p_.experts - 1)); });
    });
    for_own_experts([&](int i, int e) { biases[i] = p_.bias && e < p_.experts ? p_.bias[e] : 0; });
    if (p_.scoring == Scoring::Sigmoid) {
      for_own_experts([&](int i, int) { scores[i] = 1 / (1 + expf(-scores[i])); });
    } else if (p_.scoring == Scoring::SqrtSoftplus) {
      for_own_experts([&](int i, int) { scores[i] = sqrtf(softplus(scores[i])); });
    } else {
      float largest = -INFINITY, sum = 0;
      for_own_experts([&](int i, int) { largest = fmaxf(largest, scores[i]); });
      largest = score_of(__reduce_max_sync(kWholeWarp, key_of(largest)));
      for_own_experts(
          [&](int i, int e) { sum += scores[i] = e < p_.experts ? expf(scores[i] - largest) : 0; });
      const float share = 1 / warp_sum(sum);
      for_own_experts([&](int i, int) { scores[i] = __fmul_rn(scores[i], share); });
    }
    bool has_nan = false;
    for_own_experts([&](int i, int e) {
      has_nan |= isnan(scores[i]);
      keys_[i] = e < p_.experts ? key_of(scores[i] + biases[i]) : kExcluded;
      if (e < p_.experts) scores_[e] = scores[i];
    });
    __syncwarp();
    return __any_sync(kWholeWarp, has_nan);
  }

  DEVICE void exclude_weak_groups() {
    const int size = p_.experts / p_.groups;
    for_own_experts([&](int i, int e) {
      if (e < p_.experts) shared_keys_[e] = keys_[i];
    });
    __syncwarp();
    for (int group = lane_id(); group < p_.groups; group += 32) {
      uint32_t best = kExcluded, second = kExcluded;
      for (int i = 0; i < size; ++i) {
        const uint32_t key = shared_keys_[group * size + i];
        second = max(second, min(best, key));
        best = max(best, key);
      }
      group_keys_[group] = p_.bias && size > 1 ? key_of(score_of(best) + score_of(second)) : best;
    }
    __syncwarp();
    for (int group = lane_id(); group < p_.groups; group += 32) {
      int better = 0;
      for (int other = 0; other < p_.groups; ++other) {
        better += group_keys_[other] > group_keys_[group] ||
                  (group_keys_[other] == group_keys_[group] && other < group);
      }
      shared_keys_[group] = better < p_.kept_groups;
    }
    __syncwarp();
    for_own_experts([&](int i, int e) {
      if (e < p_.experts && !shared_keys_[e / size]) keys_[i] = kExcluded;
    });
  }

  DEVICE void choose(float factor, uint32_t* ids, float* weights) {
    uint32_t chosen[2] = {};  // Lane l keeps choices l and l + 32.
#pragma unroll 1
    for (int choice = 0; choice < p_.top_k; ++choice) {
      uint32_t best = kExcluded, expert = UINT_MAX;
      for_own_experts([&](int i, int) { best = max(best, keys_[i]); });
      best = __reduce_max_sync(kWholeWarp, best);
      for_own_experts([&](int i, int e) { expert = min(expert, keys_[i] == best ? e : UINT_MAX); });
      expert = __reduce_min_sync(kWholeWarp, expert);
      for_own_experts([&](int i, int e) { keys_[i] = e == expert ? kExcluded : keys_[i]; });
      if (choice == lane_id()) chosen[0] = expert;
      if (choice == lane_id() + 32) chosen[1] = expert;
    }
    const auto score_of_choice = [&](int i) {
      return lane_id() + 32 * i < p_.top_k ? scores_[chosen[i]] : 0;
    };
    const float sum = warp_sum(score_of_choice(0) + score_of_choice(1));
#pragma unroll 1
    for (int choice = lane_id(); choice < p_.top_k; choice += 32) {
      const uint32_t expert = choice < 32 ? chosen[0] : chosen[1];
      const float score = scores_[expert];
      ids[choice] = expert;
      weights[choice] = (p_.renormalize && sum > 0 ? score / sum : score) * factor;
    }
  }

  const Route& p_;
  float* scores_;
  uint32_t* shared_keys_;  // Then whether each group is kept.
  uint32_t* group_keys_;
  uint32_t keys_[kEach];
};

// Calls `body` with the smallest `kEach` that holds the experts, as an integral constant.
template <class Body>
cudaError_t with_router_size(const Route& p, Body body) {
  if (p.experts <= 32 * 4) return body(std::integral_constant<int, 4>{});
  if (p.experts <= 32 * 8) return body(std::integral_constant<int, 8>{});
  if (p.experts <= 32 * 16) return body(std::integral_constant<int, 16>{});
  if (p.experts <= 32 * 64) return body(std::integral_constant<int, 64>{});
  return cudaErrorInvalidValue;
}
