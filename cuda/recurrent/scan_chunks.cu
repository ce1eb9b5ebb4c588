// A scan of BF16 prompts on the tensor cores. `chunk.cuh` has the products.
//
// They are all transposed here. So a warp keeps 16 columns of a head's state in F32 as the rows of
// its sums, and each result is the A operand of the next product without leaving the registers.
// Four warps walk one sequence. Each chunk waits for the one before, so four others do their copying.
#include <cstddef>

#include "common/launch.cuh"
#include "recurrent/prepare_chunks.cuh"

namespace {

constexpr int kGroupThreads = 128, kThreads = 2 * kGroupThreads, kCols = 64;
using PerToken = float[kChunkTokens / 2];

struct Stage {
  KeyTile q, k;
  Chunk chunk;
};
static_assert(2 * sizeof(Stage) <= kPortableSharedBytes);

// Past it the next chunk has arrived, and the stage of the one before is free. Unlike
// `__syncthreads`, it lets warps meet from different places.
DEVICE void change_stages() { asm volatile("barrier.sync 1;" ::: "memory"); }

// A warp's 16 value channels. Row r of its products is channel 4 (r % 8 / 2) + 2 (r / 8) + r % 2.
// In that order a transposed fragment gives a lane four neighbouring channels of one token.
class Channels {
 public:
  DEVICE Channels(const Scan& p, const ScanHead& head, const Span& span)
      : p_(p), first_(blockIdx.z * kCols + threadIdx.x % kGroupThreads / 32 * 16) {
    const int token = lane_id() / 4, col = first_ + lane_id() % 4 * 4;
    tokens_ = col < p.value_width ? span.tokens - token : 0;
    values_ = row_of<bf16>(p.input.x, span.first_row + token) + head.v_col() + col;
    outs_ = head.out<bf16>(span.first_row + token) + col;
  }

  // Where element `i` of the sums lies in a state, or -1.
  DEVICE int in_state(int i) const {
    const int r = sum_row(i), col = first_ + r % 8 / 2 * 4 + r / 8 * 2 + r % 2;
    return sum_col(i) < p_.key_width && col < p_.value_width ? sum_col(i) * p_.value_width + col : -1;
  }

  // Starts to load the values of the chunk from token `first` on.
  DEVICE void fetch(int first) {
#pragma unroll
    for (int j = 0; j < kChunkTokens / 8; ++j) {
      const int token = first + 8 * j;
      const uint2* four = four_at(values_, token, p_.input.x.stride);
      fetched_[j] = token < tokens_ ? __ldcg(four) : uint2{};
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
      const int token = first + 8 * j;
      const uint2 four{transpose_8x8(encode_bf16(outs[4 * j], outs[4 * j + 1])),
                       transpose_8x8(encode_bf16(outs[4 * j + 2], outs[4 * j + 3]))};
      uint2* to = four_at(outs_, token, p_.value_heads * p_.value_width);
      if (token < tokens_) __stcg(to, four);
    }
  }

 private:
  static DEVICE uint2* four_at(const bf16* first, int row, uint32_t stride) {
    return (uint2*)row_address(reinterpret_cast<const uint8_t*>(first), row, stride * sizeof(bf16));
  }

  const Scan& p_;
  // The others count from this lane's first token.
  int first_, tokens_;
  const bf16 *values_, *outs_;
  uint2 fetched_[kChunkTokens / 8];
};

DEVICE void scale_tokens(PerToken& values, const float* factors) {
#pragma unroll
  for (int i = 0; i < kChunkTokens / 2; ++i) values[i] *= factors[sum_col(i)];
}

// Run by the first four warps.
template <bool kIsDelta>
DEVICE void copy_chunks(const Scan& p, const ScanHead& head, const Span& span, Stage* stages) {
  constexpr int kBytes = kIsDelta ? sizeof(Chunk) : offsetof(Chunk, solve);
  const int first_chunk = Chunks::first(p.input.spans, blockIdx.y);
  const auto bytes_of = [&](int index) {
    return reinterpret_cast<const uint8_t*>(&Chunk::of(p, first_chunk + index, blockIdx.x));
  };
  pdl_wait_and_launch_dependents();
#pragma unroll 1
  for (int index = 0, first = 0; first < span.tokens; ++index, first += kChunkTokens) {
    Stage& stage = stages[index % 2];
    load_chunk<kGroupThreads>(p, head, span, first, stage.q, stage.k);
#pragma unroll
    for (int start = 0; start < kBytes; start += 16 * kGroupThreads) {
      if (const int byte = start + 16 * threadIdx.x; byte < kBytes) {
        cp_async_16(reinterpret_cast<uint8_t*>(&stage.chunk) + byte, bytes_of(index) + byte);
      }
    }
    cp_async_commit();
    // With two stages, a copy has only one chunk's time. That is too little to go to memory.
    if (const int token = first + kChunkTokens + threadIdx.x / 2; token < span.tokens) {
      const bf16* row = row_of<bf16>(p.input.x, span.first_row + token);
      if (const int col = threadIdx.x % 2 * 64; col < p.key_width) {
        prefetch_l2(row + head.q_col() + col), prefetch_l2(row + head.k_col() + col);
      }
      prefetch_l2(row + head.v_col() + blockIdx.z * kCols);
      if (128 * threadIdx.x < kBytes) prefetch_l2(bytes_of(index + 1) + 128 * threadIdx.x);
    }
    cp_async_wait<0>();
    change_stages();
  }
}

// Run by the last four warps.
template <bool kIsDelta>
DEVICE void walk_chunks(const Scan& p, const ScanHead& head, const Span& span, const Stage* stages) {
  Channels channels(p, head, span);
  float state[kScanWidth / 2];
#pragma unroll
  for (int i = 0; i < kScanWidth / 2; ++i) {
    state[i] = channels.in_state(i) < 0 ? 0 : head.state(span.before)[channels.in_state(i)];
  }
  pdl_wait_and_launch_dependents();
  channels.fetch(0);

#pragma unroll 1
  for (int index = 0, first = 0; first < span.tokens; ++index, first += kChunkTokens) {
    const auto& [q, k, chunk] = stages[index % 2];
    uint32_t before[kScanWidth / 16][4];
    to_fragments<bf16>(state, before);
    change_stages();
    PerToken u, missing = {}, outs = {};
    if constexpr (kIsDelta) k.score(missing, before, 0);
    q.score(outs, before, 0);
    channels.take(u);
    channels.fetch(first + kChunkTokens);
    if constexpr (kIsDelta) {
      scale_tokens(missing, chunk.recall);
#pragma unroll
      for (int i = 0; i < kChunkTokens / 2; ++i) missing[i] = u[i] - missing[i], u[i] = 0;
      chunk.solve.multiply(u, missing);
    }
    scale_tokens(outs, chunk.read);
    chunk.mix.multiply(outs, u);

    uint32_t written[kChunkTokens / 16][4];
    scale_tokens(u, chunk.write);
    to_fragments<bf16>(u, written);
#pragma unroll
    for (float& value : state) value *= chunk.decay[0];
    k.mix(state, written, 0);
    channels.store(first, outs);
  }
  float* after = head.state(span.save(p.input.spans, span.tokens - 1));
#pragma unroll
  for (int i = 0; i < kScanWidth / 2; ++i) {
    if (channels.in_state(i) >= 0) after[channels.in_state(i)] = state[i];
  }
}

template <bool kIsDelta>
__global__ void __launch_bounds__(kThreads) scan_chunks(const __grid_constant__ Scan p) {
  extern __shared__ __align__(128) uint8_t memory[];
  auto* stages = reinterpret_cast<Stage*>(memory);
  const Span span(p.input.spans, blockIdx.y);
  if (span.tokens <= p.most_serial_tokens) return pdl_wait();
  const ScanHead head(p, blockIdx.x);
  if (__shfl_sync(kWholeWarp, threadIdx.x, 0) < kGroupThreads) {
    copy_chunks<kIsDelta>(p, head, span, stages);
  } else {
    walk_chunks<kIsDelta>(p, head, span, stages);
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
