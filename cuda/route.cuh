// Top-k routing of one token by one warp.
#pragma once

#include "numbers.cuh"

// Selection works on keys: unsigned numbers that order as the scores do, above these two.
constexpr uint32_t kExcluded = 0, kNanKey = 1;

DEVICE uint32_t key_of(float score) {
  const uint32_t bits = __float_as_uint(score + 0.f);  // Adding zero merges -0 and +0.
  return isnan(score) ? kNanKey : bits >> 31 ? ~bits : bits | 0x80000000;
}

DEVICE float score_of(uint32_t key) {
  return key <= kNanKey ? -INFINITY : __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key);
}

DEVICE float warp_sum(float value) {
#pragma unroll
  for (int lanes = 16; lanes > 0; lanes /= 2) value += __shfl_xor_sync(kWholeWarp, value, lanes);
  return value;
}

class TokenRouter {
 public:
  static __host__ DEVICE int shared_words(const Route& p) { return 2 * p.experts + p.groups; }

  DEVICE TokenRouter(const Route& p, uint32_t* shared)
      : p_(p),
        scores_(reinterpret_cast<float*>(shared)),
        keys_(shared + p.experts),
        group_keys_(shared + 2 * p.experts) {}

  // Writes the token's weights and ids.
  DEVICE void route(int64_t token, uint32_t* ids) {
    score(token);
    if (p_.kept_groups < p_.groups) exclude_weak_groups();
    choose(token, ids);
    __syncwarp();
  }

 private:
  // Expert e belongs to lane e % 32.
  template <class Body>
  DEVICE void for_own_experts(Body body) const {
#pragma unroll 4
    for (int expert = lane_id(); expert < p_.experts; expert += 32) body(expert);
  }

  DEVICE void score(int64_t token) {
    uint32_t top = kExcluded;
    with_float_type(p_.type, [&](auto tag) {
      const auto* logits = static_cast<const decltype(tag)*>(p_.logits) + token * p_.experts;
      for_own_experts([&](int e) { top = max(top, key_of(scores_[e] = __ldcg(logits + e))); });
    });
    float sum = 0;
    if (!p_.sigmoid) {
      const float largest = score_of(__reduce_max_sync(kWholeWarp, top));
      for_own_experts([&](int e) { sum += scores_[e] = expf(scores_[e] - largest); });
      sum = warp_sum(sum);
    }
    for_own_experts([&](int e) {
      scores_[e] = p_.sigmoid ? 1 / (1 + expf(-scores_[e])) : scores_[e] / sum;
      keys_[e] = key_of(scores_[e] + (p_.bias ? p_.bias[e] : 0));
    });
    __syncwarp();
  }

  DEVICE void exclude_weak_groups() {
    const int size = p_.experts / p_.groups;
    for (int group = lane_id(); group < p_.groups; group += 32) {
      uint32_t best = kExcluded, second = kExcluded;
      for (int i = 0; i < size; ++i) {
        const uint32_t key = keys_[group * size + i];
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
      if (better < p_.kept_groups) continue;
      for (int i = 0; i < size; ++i) keys_[group * size + i] = kExcluded;
    }
    __syncwarp();
  }

  DEVICE void choose(int64_t token, uint32_t* ids) {
    uint32_t chosen[2] = {};  // Lane l keeps choices l and l + 32.
    float sum = 0;
    for (int choice = 0; choice < p_.top_k; ++choice) {
      uint32_t best = kExcluded, best_expert = 0;
      for_own_experts([&](int e) {
        if (keys_[e] > best) best = keys_[e], best_expert = e;
      });
      const bool ties_for_best = best == __reduce_max_sync(kWholeWarp, best);
      const uint32_t expert = __reduce_min_sync(kWholeWarp, ties_for_best ? best_expert : UINT_MAX);
      if (expert % 32 == lane_id()) keys_[expert] = kExcluded;
      if (choice == lane_id()) chosen[0] = expert;
      if (choice == lane_id() + 32) chosen[1] = expert;
      sum += scores_[expert];
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int choice = lane_id() + 32 * i;
      if (choice >= p_.top_k) break;
      const float score = scores_[chosen[i]];
      ids[token * p_.top_k + choice] = chosen[i];
      p_.weights[token * p_.top_k + choice] =
          (p_.renormalize && sum > 0 ? score / sum : score) * p_.scaling_factor;
    }
  }

  const Route& p_;
  float* scores_;
  uint32_t* keys_;
  uint32_t* group_keys_;
};
