// A scan token by token, in F32. It decodes, with the convolution and the gated norm in the same
// launch, and it takes the prompts that `scan_chunks.cu` cannot.
//
// A block holds one head's state of one sequence in registers, or 128 columns of it. A column evolves
// by itself, and its rows are dealt to eight lanes of one warp. So the recurrence needs no barrier.
#include <algorithm>

#include "common/half_mma.cuh"
#include "common/launch.cuh"
#include "recurrent/conv.cuh"
#include "recurrent/head.cuh"

namespace {

// A block stages the inputs of `kBatch` tokens at a time.
constexpr int kMostWarps = 8, kBatch = 8;

// A lane has `kEach` neighbouring columns. Narrower keys are padded with zeros.
template <int kColsOfLane, int kKeyChannels>
struct Shared {
  static constexpr int kEach = kColsOfLane, kKeyWidth = kKeyChannels;
  static constexpr int kCols = kMostWarps * 4 * kEach, kInputs = 2 * kKeyWidth + kCols;

  alignas(16) float inputs[kBatch][kInputs];  // q, k and v.
  alignas(16) float outs[kBatch][kCols];
  // The decay less 1 keeps its digits near 1.
  float shrinks[kBatch], strengths[kBatch];
  int saves[kBatch];

  static DEVICE int own_col() { return (threadIdx.x / 32 * 4 + lane_id() % 4) * kEach; }
};

DEVICE float sum_over_rows(float value) {
#pragma unroll
  for (int lanes = 4; lanes < 32; lanes *= 2) value += __shfl_xor_sync(kWholeWarp, value, lanes);
  return value;
}

// A lane's share of the state.
template <class Shared>
class Columns {
 public:
  DEVICE Columns(const Scan& p, const float* state, int col) : p_(p), col_(col) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (float& value : values_[i]) value = 0;
      if (holds(i)) load_vector<kEach>(values_[i], state + offset(i));
    }
  }

  DEVICE void save(float* state) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (holds(i)) store_vector<kEach>(state + offset(i), values_[i]);
    }
  }

  DEVICE void advance(Shared& shared, int token, float skip) {
    const float *q = shared.inputs[token], *k = q + Shared::kKeyWidth;
    float by_q[kEach] = {}, by_k[kEach] = {}, qq = 0, kk = 0, qk = 0, qs[4], ks[4];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (i % 4 == 0) load_vector<4>(qs, q + row(i)), load_vector<4>(ks, k + row(i));
      const float q = qs[i % 4], k = ks[i % 4];
      qq = fmaf(q, q, qq), kk = fmaf(k, k, kk), qk = fmaf(q, k, qk);
#pragma unroll
      for (int c = 0; c < kEach; ++c) {
        by_q[c] = fmaf(q, values_[i][c], by_q[c]), by_k[c] = fmaf(k, values_[i][c], by_k[c]);
      }
    }
    const float q_scale = query_scale(p_, sum_over_rows(qq)), overlap = sum_over_rows(qk);
    const float k_scale = key_scale(p_, sum_over_rows(kk));
    const float shrink = shared.shrinks[token], decay = 1 + shrink;
    const float recall = is_delta_rule(p_) ? decay * k_scale : 0;
    float v[kEach], u[kEach], outs[kEach];
    load_vector<kEach>(v, k + Shared::kKeyWidth + Shared::own_col());
#pragma unroll
    for (int c = 0; c < kEach; ++c) {
      u[c] = shared.strengths[token] * k_scale * (v[c] - recall * sum_over_rows(by_k[c]));
      outs[c] = q_scale * (decay * sum_over_rows(by_q[c]) + overlap * u[c]) + skip * v[c];
    }
    if (lane_id() < 4) store_vector<kEach>(shared.outs[token] + Shared::own_col(), outs);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (i % 4 == 0) load_vector<4>(ks, k + row(i));
#pragma unroll
      for (int c = 0; c < kEach; ++c) {
        values_[i][c] = fmaf(ks[i % 4], u[c], fmaf(shrink, values_[i][c], values_[i][c]));
      }
    }
  }

 private:
  static constexpr int kEach = Shared::kEach, kRows = Shared::kKeyWidth / 8;

  // In runs of four, so that a warp reads a line of a key at a time.
  static DEVICE int row(int i) { return i / 4 * 32 + lane_id() / 4 * 4 + i % 4; }
  DEVICE bool holds(int i) const { return row(i) < p_.key_width && col_ < p_.value_width; }
  DEVICE int offset(int i) const { return row(i) * p_.value_width + col_; }

  const Scan& p_;
  int col_;
  float values_[kRows][kEach];
};

// Where the block's input `index` lies in a row, or -1 if it is padding.
template <class Shared>
DEVICE int channel_of(const Scan& p, const ScanHead& head, int first_col, int index) {
  const int col = first_col + index - 2 * Shared::kKeyWidth, key = index % Shared::kKeyWidth;
  if (col >= first_col) return col < p.value_width ? head.v_col() + col : -1;
  return key >= p.key_width ? -1 : key + (index == key ? head.q_col() : head.k_col());
}

// A block asks memory for nothing while it computes, so it fetches a later sequence's state to L2.
DEVICE void prefetch_later_state(const Scan& p, const ScanHead& head) {
  constexpr int kBytesAhead = 4 << 20;
  const int bytes = p.key_width * p.value_width * sizeof(float);
  const int later = blockIdx.y + ceil_div(kBytesAhead / p.value_heads, bytes);
  if (later < gridDim.y) bulk_prefetch_l2(head.state(__ldg(p.input.spans.before + later)), bytes);
}

template <class T, class Shared>
__global__ void __launch_bounds__(32 * kMostWarps, 2) scan_tokens(const __grid_constant__ Scan p) {
  constexpr int kEach = Shared::kEach, kInputs = Shared::kInputs;
  using Window = ConvWindow<T, kEach, kFusedTaps>;
  __shared__ Shared shared;
  pdl_launch_dependents();
  const Conv& input = p.input;
  const Span span(input.spans, blockIdx.y);
  if (span.tokens > p.most_serial_tokens) return pdl_wait();
  const ScanHead head(p, blockIdx.x);
  const int first_col = blockIdx.z * Shared::kCols;
  // Of the blocks that share a key, one saves its convolution's state.
  const bool saves_keys = blockIdx.x % (p.value_heads / p.key_heads) == 0 && first_col == 0;
  Columns<Shared> columns(p, head.state(span.before), first_col + Shared::own_col());
  if (kEach == 4 && threadIdx.x == blockDim.x / 2 && first_col == 0) prefetch_later_state(p, head);
  if (input.weight && threadIdx.x * kEach < kInputs) {
    const int channel = channel_of<Shared>(p, head, first_col, threadIdx.x * kEach);
    if (channel >= 0) Window::prefetch(input, span, channel);
  }
  if (p.norm.weight && threadIdx.x * kEach < p.value_width) {
    prefetch_l1(p.norm.weight + threadIdx.x * kEach);
  }
  pdl_wait();

#pragma unroll 1
  for (int first = 0; first < span.tokens; first += kBatch) {
    const int count = min(kBatch, span.tokens - first), first_row = span.first_row + first;
    // The last warp has no inputs to stage for a single token.
    if (const int token = blockDim.x - 1 - threadIdx.x; token < count) {
      if (p.norm.weight) prefetch_l1(row_of<T>(p.norm.gate, first_row + token) + blockIdx.x * p.value_width);
      shared.saves[token] = span.save(input.spans, first + token);
      const TokenGates gates = head.gates<T>(first_row + token);
      shared.shrinks[token] = expm1f(gates.log_decay), shared.strengths[token] = gates.strength;
    }
#pragma unroll 1
    for (int at = threadIdx.x * kEach; at < count * kInputs; at += blockDim.x * kEach) {
      const int token = at / kInputs, index = at % kInputs;
      const int channel = channel_of<Shared>(p, head, first_col, index);
      const T* x = row_of<T>(input.x, first_row + token) + channel;
      float values[kEach] = {};
      if (channel >= 0 && input.weight) {
        const int state = span.save(input.spans, first + token);
        Window window(input, span, channel, first + token);
        load_vector<kEach>(values, x);
        window.advance(values);
        if (state && (saves_keys || index >= 2 * Shared::kKeyWidth)) window.save(state);
      } else if (channel >= 0) {
        load_vector<kEach>(values, x);
      }
      store_vector<kEach>(shared.inputs[token] + index, values);
    }
    __syncthreads();
#pragma unroll 1
    for (int token = 0; token < count; ++token) {
      columns.advance(shared, token, head.skip());
      if (const int state = shared.saves[token]) columns.save(head.state(state));
    }
    __syncthreads();
#pragma unroll 1
    for (int token = threadIdx.x / 32; token < count; token += blockDim.x / 32) {
      const float* outs = shared.outs[token];
      if (p.norm.weight) {
        normalize_and_gate<T, kEach>(p.norm, first_row + token, blockIdx.x, outs);
      } else if (const int col = lane_id() * kEach; first_col + col < p.value_width) {
        store_vector<kEach>(head.out<T>(first_row + token) + first_col + col, outs + col);
      }
    }
  }
}

template <class T, class Shared>
cudaError_t launch_scan(const Scan& p, const Queue& queue) {
  const dim3 blocks(p.value_heads, p.input.spans.count, ceil_div(p.value_width, Shared::kCols));
  const unsigned warps = std::min(ceil_div(p.value_width, 4 * Shared::kEach), kMostWarps);
  return launch<scan_tokens<T, Shared>>({blocks, 32 * warps}, queue, p);
}

}  // namespace

extern "C" cudaError_t fp8_scan_tokens(const Scan* p, const Queue* queue) {
  using Fast = Shared<4, kScanWidth>;
  static_assert(Fast::kCols == kScanWidth);
  return with_any_float_type(p->input.dtype, [&](auto tag) {
    using T = decltype(tag);
    return p->is_vectorized ? launch_scan<T, Fast>(*p, *queue)
                            : launch_scan<T, Shared<1, 256>>(*p, *queue);
  });
}
