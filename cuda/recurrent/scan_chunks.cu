// A scan of BF16 prompts on the tensor cores. `chunk.cuh` has the products.
//
// They are all transposed here. So a warp keeps 16 columns of a head's state in F32 as the rows of
// its sums, and each result is the A operand of the next product without leaving the registers. A
// block of four warps walks one sequence, and copies a chunk while it multiplies the one before.
#include <cstddef>

#include "common/launch.cuh"
#include "recurrent/prepare_chunks.cuh"

namespace {

constexpr int kWarps = 4, kThreads = 32 * kWarps, kCols = 16 * kWarps;
using PerToken = float[kChunkTokens / 2];

struct Stage {
  KeyTile q, k;
  Chunk chunk;
};
static_assert(2 * sizeof(Stage) <= kPortableSharedBytes);

// A warp's 16 value channels. Row r of its products is channel 4 (r % 8 / 2) + 2 (r / 8) + r % 2.
// In that order a transposed fragment gives a lane four neighbouring channels of one token.
class Channels {
 public:
  DEVICE Channels(const Scan& p, const ScanHead& head, const Span& span)
      : p_(p), head_(head), span_(span), first_(blockIdx.z * kCols + threadIdx.x / 32 * 16) {}

  // Where element `i` of the sums lies in a state, or -1.
  DEVICE int in_state(int i) const {
    const int r = sum_row(i), col = first_ + r % 8 / 2 * 4 + r / 8 * 2 + r % 2;
    return sum_col(i) < p_.key_width && col < p_.value_width ? sum_col(i) * p_.value_width + col : -1;
  }

  // Starts to load the values of the chunk from token `first` on.
  DEVICE void fetch(int first) {
#pragma unroll
    for (int j = 0; j < kChunkTokens / 8; ++j) {
      const int token = first + 8 * j + lane_id() / 4;
      const bf16* v = row_of<bf16>(p_.input.x, span_.first_row + token) + head_.v_col() + own();
      fetched_[j] = holds(token) ? *reinterpret_cast<const uint2*>(v) : uint2{};
    }
  }

  DEVICE void take(PerToken& values) const {
#pragma unroll
    for (int i = 0; i < kChunkTokens / 4; ++i) {
      const float2 pair = decode_bf16(transpose_8x8(i % 2 ? fetched_[i / 2].y : fetched_[i / 2].x));
      values[2 * i] = pair.x, values[2 * i + 1] = pair.y;
    }
  }

  DEVICE void store(int first, const PerToken& outs) const {
#pragma unroll
    for (int j = 0; j < kChunkTokens / 8; ++j) {
      const int token = first + 8 * j + lane_id() / 4;
      const uint2 four{transpose_8x8(encode_bf16(outs[4 * j], outs[4 * j + 1])),
                       transpose_8x8(encode_bf16(outs[4 * j + 2], outs[4 * j + 3]))};
      bf16* out = head_.out<bf16>(span_.first_row + token) + own();
      if (holds(token)) *reinterpret_cast<uint2*>(out) = four;
    }
  }

 private:
  DEVICE int own() const { return first_ + lane_id() % 4 * 4; }
  DEVICE bool holds(int token) const { return token < span_.tokens && own() < p_.value_width; }

  const Scan& p_;
  const ScanHead& head_;
  const Span& span_;
  int first_;
  uint2 fetched_[kChunkTokens / 8];
};

DEVICE void scale_tokens(PerToken& values, const float* factors) {
#pragma unroll
  for (int i = 0; i < kChunkTokens / 2; ++i) values[i] *= factors[sum_col(i)];
}

template <bool kIsDelta>
__global__ void __launch_bounds__(kThreads) scan_chunks(const __grid_constant__ Scan p) {
  extern __shared__ __align__(128) uint8_t memory[];
  auto* stages = reinterpret_cast<Stage*>(memory);
  const Span span(p.input.spans, blockIdx.y);
  if (span.tokens <= p.most_serial_tokens) return pdl_wait();
  const ScanHead head(p, blockIdx.x);
  Channels channels(p, head, span);
  float state[kScanWidth / 2];
#pragma unroll
  for (int i = 0; i < kScanWidth / 2; ++i) {
    state[i] = channels.in_state(i) < 0 ? 0 : head.state(span.before)[channels.in_state(i)];
  }
  const int first_chunk = Chunks::first(p.input.spans, blockIdx.y);
  const auto load = [&](int index) {
    constexpr int kBytes = kIsDelta ? sizeof(Chunk) : offsetof(Chunk, solve);
    Stage& stage = stages[index % 2];
    const Chunk& chunk = Chunk::of(p, first_chunk + index, blockIdx.x);
    load_chunk<kThreads>(p, head, span, index * kChunkTokens, stage.q, stage.k);
    for (int at = threadIdx.x; at < kBytes / 16; at += kThreads) {
      cp_async_16(reinterpret_cast<uint4*>(&stage.chunk) + at,
                  reinterpret_cast<const uint4*>(&chunk) + at);
    }
    cp_async_commit();
  };
  pdl_wait_and_launch_dependents();
  load(0);
  channels.fetch(0);

#pragma unroll 1
  for (int index = 0, first = 0; first < span.tokens; ++index, first += kChunkTokens) {
    const auto& [q, k, chunk] = stages[index % 2];
    cp_async_wait<0>();
    __syncthreads();
    if (first + kChunkTokens < span.tokens) load(index + 1);

    uint32_t state_fragments[kScanWidth / 16][4];
    to_fragments<bf16>(state, state_fragments);
    PerToken u, missing = {}, outs = {};
    if constexpr (kIsDelta) k.score(missing, state_fragments, 0);
    channels.take(u);
    if constexpr (kIsDelta) {
      scale_tokens(missing, chunk.recall);
#pragma unroll
      for (int i = 0; i < kChunkTokens / 2; ++i) missing[i] = u[i] - missing[i], u[i] = 0;
      chunk.solve.multiply(u, missing);
    }
    q.score(outs, state_fragments, 0);
    channels.fetch(first + kChunkTokens);
    scale_tokens(outs, chunk.read);
    chunk.mix.multiply(outs, u);
    channels.store(first, outs);

    uint32_t written[kChunkTokens / 16][4];
    scale_tokens(u, chunk.write);
    to_fragments<bf16>(u, written);
#pragma unroll
    for (float& value : state) value *= chunk.decay[0];
    k.mix(state, written, 0);
  }
  float* after = head.state(span.save(p.input.spans, span.tokens - 1));
#pragma unroll
  for (int i = 0; i < kScanWidth / 2; ++i) {
    if (channels.in_state(i) >= 0) after[channels.in_state(i)] = state[i];
  }
}

}  // namespace

extern "C" cudaError_t fp8_scan_chunks(const Scan* p, const Queue* queue) {
  const Spans& spans = p->input.spans;
  const LaunchShape all_chunks{dim3(Chunks::count(spans), p->key_heads), kPrepareThreads,
                               sizeof(PrepareShared)};
  if (cudaError_t status = launch<prepare_chunks>(all_chunks, *queue, *p)) return status;
  const LaunchShape shape{dim3(p->value_heads, spans.count, ceil_div(p->value_width, kCols)),
                          kThreads, 2 * sizeof(Stage)};
  return p->betas.data ? launch<scan_chunks<true>>(shape, *queue, *p)
                       : launch<scan_chunks<false>>(shape, *queue, *p);
}
