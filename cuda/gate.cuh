// The activation of an expert: the twin of `src/format/gate.rs`.
#pragma once

#include "abi.h"
#include "ptx.cuh"

// x * sigmoid(x * (linear + cubic * x^2)), which is SiLU or tanh GELU, with approximate
// instructions: good to a few units in the last place.
struct SigmoidGate {
  static constexpr float kMinusLog2E = -1.44269504089f, kGelu = 1.5957691216f * kMinusLog2E;
  float linear, cubic;  // Times `kMinusLog2E`.

  DEVICE explicit SigmoidGate(GateKind kind)
      : linear(kind == GateKind::Silu ? kMinusLog2E : kGelu),
        cubic(kind == GateKind::Silu ? 0 : kGelu * 0.044715f) {}

  DEVICE float operator()(float x) const {
    return x * quick_reciprocal(1 + quick_exp2(x * fmaf(cubic * x, x, linear)));
  }
};

struct ErfGate {
  DEVICE float operator()(float x) const { return 0.5f * x * (1 + erff(x * 0.70710678119f)); }
};

// Calls `body` with one of the three gates that a product's epilogue applies.
template <class Body>
DEVICE void with_fused_gate(GateKind kind, Body body) {
  if (kind == GateKind::GeluErf) {
    body(ErfGate{});
  } else {
    body(SigmoidGate{kind});
  }
}

// Any gate. NaN stays NaN.
static __device__ __noinline__ float apply_gate(Gate gate, float x) {
  const auto clamp = [](float v, float low, float high) {
    return v < low ? low : v > high ? high : v;
  };
  const float relu = x < 0 ? 0 : x, hard_sigmoid = clamp((x + 3) / 6, 0, 1);
  switch (gate.kind) {
    case GateKind::Silu:
      return x * (1 / (1 + expf(-x)));
    case GateKind::GeluErf:
      return ErfGate{}(x);
    case GateKind::GeluTanh:
      return SigmoidGate{gate.kind}(x);
    case GateKind::Relu:
      return relu;
    case GateKind::Relu2:
      return relu * relu;
    case GateKind::Relu6:
      return clamp(x, 0, 6);
    case GateKind::Sigmoid:
      return 1 / (1 + expf(-x));
    case GateKind::HardSigmoid:
      return hard_sigmoid;
    case GateKind::HardSwish:
      return x * hard_sigmoid;
    case GateKind::Mish:
      return x * tanhf(log1pf(expf(x)));
    case GateKind::Elu:
      return x < 0 ? gate.parameter * expm1f(x) : x;
    case GateKind::LeakyRelu:
      return x < 0 ? gate.parameter * x : x;
    default:
      return x;
  }
}
