// A MoE layer on a few tokens, in two launches. A block works for one token, and routes it for
// itself, so there is no plan. In the second product it has the same rows of all of that token's
// experts, so it also adds them up.
#include "matvec/strips.cuh"
#include "moe/route.cuh"
#include "moe/shared_gate.cuh"

namespace {

__host__ DEVICE int most_slots(const ExpertMatvec& p) { return p.route.top_k + p.shared_experts; }

// Run by one warp, before the ring is in use: the router borrows its memory.
DEVICE void choose_experts(const Route& p, int token, Slots& slots) {
  uint32_t* scratch = reinterpret_cast<uint32_t*>(&MatvecShared::get() + 1);
  if (!p.logits) {
    if (lane_id() >= p.top_k) return;
    slots.experts[lane_id()] = __ldcg(p.ids + token * p.top_k + lane_id());
    slots.weights[lane_id()] = __ldcg(p.weights + token * p.top_k + lane_id());
  } else if (p.experts <= 32 * 4) {
    TokenRouter<4>(p, scratch).route(token, slots.experts, slots.weights);
  } else if (p.experts <= 32 * 8) {
    TokenRouter<8>(p, scratch).route(token, slots.experts, slots.weights);
  } else {
    TokenRouter<kMatvecExperts / 32>(p, scratch).route(token, slots.experts, slots.weights);
  }
}

// Run by one warp. `Slots::count` is that of the experts held here.
DEVICE void find_slots(const ExpertMatvec& p, int token, Slots& slots) {
  choose_experts(p.route, token, slots);
  __syncwarp();
  const bool is_routed = lane_id() < p.route.top_k;
  const uint32_t expert =
      is_routed ? slots.experts[lane_id()] - p.first_expert : p.experts + lane_id() - p.route.top_k;
  const float weight = is_routed ? slots.weights[lane_id()] : 1;
  const bool is_held = is_routed ? expert < p.experts : lane_id() < most_slots(p);
  const unsigned held = __ballot_sync(kWholeWarp, is_held);
  const int slot = __popc(held & ((1u << lane_id()) - 1));
  __syncwarp();
  if (is_held) slots.experts[slot] = expert, slots.weights[slot] = weight;
  if (lane_id() == 0) slots.count = __popc(held);
}

// The strips of all of a token's experts are dealt to its blocks in equal runs.
template <class Format>
__global__ void __launch_bounds__(kMatvecThreads, 2)
    experts_up(const __grid_constant__ ExpertMatvec args, int stages) {
  const Matvec& p = args.matvec;
  const int token = blockIdx.y, of_expert = strips_of(p.weights);
  Slots& slots = MatvecShared::get().slots;
  if (args.route.bias && 8 * threadIdx.x < args.route.experts) {
    prefetch_l1(args.route.bias + 8 * threadIdx.x);
  }
  pdl_wait();

  if (threadIdx.x < 32) {
    find_slots(args, token, slots);
  } else {
    copy_rows<kMatvecThreads - 32>(p, token, 1, shared_rows<Format>(stages));
  }
  __syncthreads();
  const int all = slots.count * of_expert, share = ceil_div<unsigned>(all, gridDim.x);
  const int first = blockIdx.x * share, strips = min(share, all - first);
  if (strips <= 0) return;
  const unsigned index = first + min(lane_id(), strips - 1);
  const int slot = index / of_expert, strip = index - slot * of_expert;
  const uint32_t own = strip_index(p.weights, slots.experts[slot], strip);
  StripProducts<Format> products(p, stages, strips, own);
  const RowPair pair(p, strips, own);
  const int pair_slot = __shfl_sync(kWholeWarp, slot, RowPair::own_strip());
  const int pair_strip = __shfl_sync(kWholeWarp, strip, RowPair::own_strip());

  products.multiply(1, 0);
  if (RowPair::own_strip() >= strips) return;
  const float4 sums = products.own_sums();
  const float factor = args.weight_on_input ? slots.weights[pair_slot] : 1;
  RowPair::store(p, token * most_slots(args) + pair_slot, pair_strip,
                 pair.scaled<Format>(sums.x, sums.z, factor));
}

// The logits and the layer's input are older than the first product, so all but the rows between
// the two is read before the wait.
template <class Format>
__global__ void __launch_bounds__(kMatvecThreads, 2)
    experts_down(const __grid_constant__ ExpertMatvec args, int stages) {
  const Matvec& p = args.matvec;
  const int token = blockIdx.y, cols = p.weights.rows;
  MatvecShared& shared = MatvecShared::get();
  const Slots& slots = shared.slots;
  if (threadIdx.x < 32) find_slots(args, token, shared.slots);
  __syncthreads();
  // The block's strip j is strip j / count of its rows, in slot j % count.
  const int first = blockIdx.x * p.strips, of_expert = min(p.strips, strips_of(p.weights) - first);
  const int count = slots.count, strips = of_expert * count, slot = lane_id() % max(count, 1);
  const uint32_t own =
      strip_index(p.weights, slots.experts[slot], first + lane_id() / max(count, 1));
  StripProducts<Format> products(p, stages, strips, own);
  const RowPair pair(p, strips, own);
  const float shared_weight = shared_expert_weight(args.shared_gate, token, cols, shared.of_warp);
  const int pair_slot = __shfl_sync(kWholeWarp, slot, RowPair::own_strip());
  const float weight = slots.experts[pair_slot] >= args.experts ? shared_weight
                       : args.weight_on_input                   ? 1
                                                                : slots.weights[pair_slot];
  pdl_wait();

  copy_rows(p, token * most_slots(args), count, shared_rows<Format>(stages));
  products.multiply(1, slot);
  // The ring is free by now.
  auto* results = reinterpret_cast<float(*)[kStripRows]>(&shared + 1);
  if (RowPair::own_strip() < strips) {
    const float4 sums = products.own_sums();
    const float2 both = pair.scaled<Format>(sums.x, sums.z);
    reinterpret_cast<float2*>(results)[threadIdx.x] = {weight * both.x, weight * both.y};
  }
  __syncthreads();
#pragma unroll 1
  for (int at = threadIdx.x; at < of_expert * kStripRows; at += kMatvecThreads) {
    const int col = first * kStripRows + at;
    if (col >= cols) break;
    float sum = 0;
    for (int i = 0; i < count; ++i) sum += results[at / kStripRows * count + i][at % kStripRows];
    const int64_t index = int64_t{token} * cols + col;
    if (args.shared_output) {
      sum += shared_weight * load_float(args.shared_output, args.shared_type, index);
    }
    with_float_type(p.out.dtype,
                    [&](auto tag) { static_cast<decltype(tag)*>(p.out.data)[index] = sum; });
  }
}

}  // namespace

extern "C" cudaError_t fp8_experts_up(const ExpertMatvec* args, const Queue* queue) {
  const Matvec& p = args->matvec;
  if (args->route.experts > kMatvecExperts) return cudaErrorInvalidValue;
  return with_one_term_format(p.weights.format, [&](auto format) {
    using Format = decltype(format);
    const dim3 blocks(ceil_div(most_slots(*args) * strips_of(p.weights), p.strips), p.tokens);
    return launch_matvec<experts_up<Format>, Format>(*args, blocks, p.strips, 1, *queue);
  });
}

extern "C" cudaError_t fp8_experts_down(const ExpertMatvec* args, const Queue* queue) {
  const Matvec& p = args->matvec;
  return with_one_term_format(p.weights.format, [&](auto format) {
    using Format = decltype(format);
    const dim3 blocks(ceil_div(strips_of(p.weights), p.strips), p.tokens);
    const int slots = most_slots(*args);
    return launch_matvec<experts_down<Format>, Format>(*args, blocks, p.strips * slots, slots,
                                                       *queue);
  });
}
