// What happens between an MLP's two GEMMs: the twin of `src/format/activation.rs`.
#pragma once

#include "abi/common.h"
#include "common/ptx.cuh"

// x * sigmoid(x * (linear + cubic * x^2)), which is Swish or tanh GELU, with approximate
// instructions: good to a few units in the last place.
struct SigmoidProduct {
  static constexpr float kMinusLog2E = -1.44269504089f, kGelu = 1.5957691216f * kMinusLog2E;
  float linear, cubic;  // Times `kMinusLog2E`.

  DEVICE explicit SigmoidProduct(const Activation& activation)
      : linear(activation.function == Function::Swish ? activation.parameter * kMinusLog2E : kGelu),
        cubic(activation.function == Function::Swish ? 0 : kGelu * 0.044715f) {}

  DEVICE float operator()(float x) const {
    return x * rcp_approx(1 + exp2_approx(x * fmaf(cubic * x, x, linear)));
  }
};

struct GeluErf {
  DEVICE float operator()(float x) const { return 0.5f * x * (1 + erff(x * 0.70710678119f)); }
};

struct Relu {
  bool squared;

  DEVICE float operator()(float x) const {
    x = max_or_nan(x, 0);
    return squared ? x * x : x;
  }
};

// Past 20 it is x in F32, and the exponential would soon overflow.
DEVICE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

DEVICE float clamp_or_nan(float x, float low, float high) {
  return min_or_nan(max_or_nan(x, low), high);
}

DEVICE float clamp_magnitude_or_nan(float x, float limit) {
#if __CUDA_ARCH__ >= 860
  asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
#else
  return clamp_or_nan(x, -limit, limit);
#endif
}

DEVICE void clamp_and_offset(const Activation& activation, float& gate, float& up) {
  gate = min_or_nan(gate, activation.limit);
  up = clamp_magnitude_or_nan(up, activation.limit) + activation.up_offset;
}

// The activation in a GEMM's epilogue, for the functions that `is_fused` in `src/cuda/ffi.rs`
// lists. `for_each_pair(body)` calls `body(even, odd)` with the sums of neighbouring weight rows.
// With a gate these are a gate and its up, and the result replaces `even`.
//
// Each choice is made once, outside the loops, so an activation pays only for what it uses.
template <class ForEachPair>
DEVICE void activate_pairs(const Activation& activation, ForEachPair for_each_pair) {
  if (activation.limit < INFINITY || activation.up_offset != 0) {
    for_each_pair([&](float& gate, float& up) { clamp_and_offset(activation, gate, up); });
  }
  const auto apply = [&](auto function) {
    for_each_pair([&](float& even, float&) { even = function(even); });
  };
  const Relu relu{activation.function == Function::Relu2};
  if (!activation.gated && (relu.squared || activation.function == Function::Relu)) {
    return for_each_pair([&](float& even, float& odd) { even = relu(even), odd = relu(odd); });
  }
  // Other functions seldom lack a gate. Their odd rows take a second pass through the same code.
#pragma unroll 1
  for (int pass = 0; pass < 2; ++pass) {
    if (activation.function == Function::Swish || activation.function == Function::GeluTanh) {
      apply(SigmoidProduct(activation));
    } else if (activation.function == Function::GeluErf) {
      apply(GeluErf{});
    } else {
      apply(relu);
    }
    if (activation.gated) return for_each_pair([](float& gate, float& up) { gate *= up; });
    for_each_pair([](float& even, float& odd) {
      const float done = even;
      even = odd, odd = done;
    });
  }
}

// Any function. NaN stays NaN.
static __device__ __noinline__ float apply_function(Activation activation, float x) {
  const float parameter = activation.parameter, hard_sigmoid = clamp_or_nan((x + 3) / 6, 0, 1);
  switch (activation.function) {
    case Function::None:
      break;
    case Function::Swish:
      return x * (1 / (1 + expf(-parameter * x)));
    case Function::GeluErf:
      return GeluErf{}(x);
    case Function::GeluTanh:
      return SigmoidProduct(activation)(x);
    case Function::Relu:
      return Relu{false}(x);
    case Function::Relu2:
      return Relu{true}(x);
    case Function::Relu6:
      return clamp_or_nan(x, 0, 6);
    case Function::Sigmoid:
      return 1 / (1 + expf(-x));
    case Function::HardSigmoid:
      return hard_sigmoid;
    case Function::HardSwish:
      return x * hard_sigmoid;
    case Function::Mish:
      return x * tanhf(softplus(x));
    case Function::Elu:
      return x < 0 ? parameter * expm1f(x) : x;
    case Function::LeakyRelu:
      return x < 0 ? parameter * x : x;
  }
  return x;
}
