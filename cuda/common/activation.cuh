// The activation of an expert: the twin of `src/format/gate.rs`.
#pragma once

#include "abi/common.h"
#include "common/ptx.cuh"

// x * sigmoid(x * (linear + cubic * x^2)), which is SiLU or tanh GELU, with approximate
// instructions: good to a few units in the last place.
struct SigmoidProduct {
  static constexpr float kMinusLog2E = -1.44269504089f, kGelu = 1.5957691216f * kMinusLog2E;
  float linear, cubic;  // Times `kMinusLog2E`.

  DEVICE explicit SigmoidProduct(ActivationKind kind)
      : linear(kind == ActivationKind::Silu ? kMinusLog2E : kGelu),
        cubic(kind == ActivationKind::Silu ? 0 : kGelu * 0.044715f) {}

  DEVICE float operator()(float x) const {
    return x * rcp_approx(1 + exp2_approx(x * fmaf(cubic * x, x, linear)));
  }
};

struct GeluErf {
  DEVICE float operator()(float x) const { return 0.5f * x * (1 + erff(x * 0.70710678119f)); }
};

// Calls `body` with one of the three gates that a product's epilogue applies.
template <class Body>
DEVICE void with_fused_activation(ActivationKind kind, Body body) {
  if (kind == ActivationKind::GeluErf) {
    body(GeluErf{});
  } else {
    body(SigmoidProduct{kind});
  }
}

// Any gate. NaN stays NaN.
static __device__ __noinline__ float activate(Activation activation, float x) {
  const auto clamp = [](float v, float low, float high) {
    return v < low ? low : v > high ? high : v;
  };
  const float relu = x < 0 ? 0 : x, hard_sigmoid = clamp((x + 3) / 6, 0, 1);
  switch (activation.kind) {
    case ActivationKind::Silu:
      return x * (1 / (1 + expf(-x)));
    case ActivationKind::GeluErf:
      return GeluErf{}(x);
    case ActivationKind::GeluTanh:
      return SigmoidProduct{activation.kind}(x);
    case ActivationKind::Relu:
      return relu;
    case ActivationKind::Relu2:
      return relu * relu;
    case ActivationKind::Relu6:
      return clamp(x, 0, 6);
    case ActivationKind::Sigmoid:
      return 1 / (1 + expf(-x));
    case ActivationKind::HardSigmoid:
      return hard_sigmoid;
    case ActivationKind::HardSwish:
      return x * hard_sigmoid;
    case ActivationKind::Mish:
      return x * tanhf(log1pf(expf(x)));
    case ActivationKind::Elu:
      return x < 0 ? activation.parameter * expm1f(x) : x;
    case ActivationKind::LeakyRelu:
      return x < 0 ? activation.parameter * x : x;
    default:
      return x;
  }
}
