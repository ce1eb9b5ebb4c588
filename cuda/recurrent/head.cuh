// One value head of a scan. For each token, its state `S [key_width, value_width]` goes through
//
//   S = decay * S
//   u = strength * (v - k S)     Mamba-2 subtracts nothing
//   S = S + outer(k, u)
//   out = q S + skip * v
//
// The delta rule scales `q` and `k` first. Kernels keep them as they are stored, and fold the scales
// into the other factors.
#pragma once

#include "common/activation.cuh"
#include "recurrent/span.cuh"
#include "step/gate.cuh"

struct TokenGates {
  float log_decay, strength;
};

class ScanHead {
 public:
  DEVICE ScanHead(const Scan& p, int head)
      : p_(p),
        head_(head),
        key_col_(head / (p.value_heads / p.key_heads) * p.key_width),
        rate_(__ldg(p.constants + 3 * head)),
        step_bias_(__ldg(p.constants + 3 * head + 1)),
        skip_(__ldg(p.constants + 3 * head + 2)) {}

  DEVICE int q_col() const { return p_.q_col + key_col_; }
  DEVICE int k_col() const { return p_.k_col + key_col_; }
  DEVICE int v_col() const { return p_.v_col + head_ * p_.value_width; }
  DEVICE float skip() const { return skip_; }

  DEVICE float* state(int index) const {
    return p_.pool + (int64_t{index} * p_.value_heads + head_) * p_.key_width * p_.value_width;
  }

  template <class T>
  DEVICE T* out(int64_t row) const {
    return static_cast<T*>(p_.out) + (row * p_.value_heads + head_) * p_.value_width;
  }

  template <class T>
  DEVICE TokenGates gates(int row) const {
    const float x = float(row_of<T>(p_.steps, row)[head_]) + step_bias_;
    const float beta = row_of<T>(p_.betas.data ? p_.betas : p_.steps, row)[head_];
    const float step = clamp_or_nan(softplus(x), p_.least_step, p_.most_step);
    return {-rate_ * step, p_.betas.data ? sigmoid(beta) : step};
  }

 private:
  const Scan& p_;
  int head_, key_col_;
  float rate_, step_bias_, skip_;
};

DEVICE bool is_delta_rule(const Scan& p) { return p.betas.data; }

// The factors of a key and of a query, from their sums of squares.
DEVICE float key_scale(const Scan& p, float squares) {
  return is_delta_rule(p) ? rsqrtf(squares + p.l2_norm_eps) : 1;
}

DEVICE float query_scale(const Scan& p, float squares) {
  return is_delta_rule(p) ? rsqrtf((squares + p.l2_norm_eps) * p.key_width) : 1;
}
