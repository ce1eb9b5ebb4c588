// A few channels of the short convolution, slid along a sequence in one thread's registers.
#pragma once

#include "recurrent/span.cuh"
#include "step/gate.cuh"

template <class T, int kEach, int kTaps>
class ConvWindow {
 public:
  using Values = float[kEach];

  // Holds the inputs before `token`, which is counted within the span.
  DEVICE ConvWindow(const Conv& p, const Span& span, int channel, int token)
      : p_(p), channel_(channel) {
    load_vector<kEach>(bias_, p.bias + channel);
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      load_vector<kEach>(weights_[tap], p.weight + tap * p.channels + channel);
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (token + i < kHeld) {
        load_vector<kEach>(held_[i], in_state(p, span.before, token + i) + channel);
      } else {
        load_vector<kEach>(held_[i], row_of<T>(p.x, span.first_row + token + i - kHeld) + channel);
      }
    }
  }

  // Asks L1 for all that the window of a span's first token loads.
  static DEVICE void prefetch(const Conv& p, const Span& span, int channel) {
    prefetch_l1(p.bias + channel);
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) prefetch_l1(p.weight + tap * p.channels + channel);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) prefetch_l1(in_state(p, span.before, i) + channel);
  }

  // Replaces the next token's inputs by its outputs.
  DEVICE void advance(Values& values) {
#pragma unroll
    for (int c = 0; c < kEach; ++c) {
      float sum = bias_[c];
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        sum = fmaf(weights_[i][c], held_[i][c], sum);
        held_[i][c] = i + 1 < kHeld ? held_[(i + 1) % kHeld][c] : values[c];
      }
      sum = fmaf(weights_[kHeld][c], values[c], sum);
      values[c] = sum * sigmoid(sum);
    }
  }

  DEVICE void save(int state) const {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) store_vector<kEach>(in_state(p_, state, i) + channel_, held_[i]);
  }

 private:
  static constexpr int kHeld = kTaps - 1;

  static DEVICE float* in_state(const Conv& p, int state, int input) {
    return p.pool + (int64_t{state} * kHeld + input) * p.channels;
  }

  const Conv& p_;
  int channel_;
  Values weights_[kTaps], bias_, held_[kHeld];
};
