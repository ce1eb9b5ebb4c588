// The short convolution by itself. A thread takes a few channels of eight tokens.
//
// Only the thread with a sequence's first tokens reads its state, and that thread also saves the
// new one. So the two may be the same.
#include "common/half_mma.cuh"
#include "common/launch.cuh"
#include "recurrent/conv.cuh"

namespace {

constexpr int kThreads = 128, kTokens = 8;
using Tiles = SpanTiles<kTokens>;

template <class T, int kEach, int kTaps>
__global__ void __launch_bounds__(kThreads) short_conv(const __grid_constant__ Conv p) {
  static_assert(kTaps - 1 <= kTokens);
  pdl_launch_dependents();
  const int sequence = Tiles::sequence_of(p.spans, blockIdx.x);
  const Span span(p.spans, sequence);
  const int first = (blockIdx.x - Tiles::first(p.spans, sequence)) * kTokens;
  const int channel = (blockIdx.y * kThreads + threadIdx.x) * kEach;
  pdl_wait();
  if (span.tokens <= p.most_skipped || first >= span.tokens || channel >= p.channels) return;

  // All loads come first, or each would wait for the store before it.
  float values[kTokens][kEach];
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    const int row = span.first_row + min(first + i, span.tokens - 1);
    load_vector<kEach>(values[i], row_of<T>(p.x, row) + channel);
  }
  ConvWindow<T, kEach, kTaps> window(p, span, channel, first);
  T* out = static_cast<T*>(p.out) + (span.first_row + first) * p.channels + channel;
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    if (first + i >= span.tokens) break;
    window.advance(values[i]);
    store_vector<kEach>(out + i * p.channels, values[i]);
    if (const int state = span.tokens <= kTokens ? span.save(p.spans, i) : 0) window.save(state);
  }
  if (first == 0 && span.tokens > kTokens) {
    const ConvWindow<T, kEach, kTaps> last(p, span, channel, span.tokens);
    last.save(span.save(p.spans, span.tokens - 1));
  }
}

template <class T, int kEach, int kTaps>
cudaError_t launch_conv(const Conv& p, const Queue& queue) {
  const dim3 blocks(Tiles::count(p.spans), ceil_div<int>(p.channels, kThreads * kEach));
  return launch<short_conv<T, kEach, kTaps>>({blocks, kThreads}, queue, p);
}

}  // namespace

extern "C" cudaError_t fp8_short_conv(const Conv* p, const Queue* queue) {
  return with_any_float_type(p->dtype, [&](auto tag) {
    using T = decltype(tag);
    if (p->taps == 8) return launch_conv<T, 1, 8>(*p, *queue);
    return is_aligned<T>(p->x, 4) && p->channels % 4 == 0 ? launch_conv<T, 4, 4>(*p, *queue)
                                                          : launch_conv<T, 1, 4>(*p, *queue);
  });
}
