// A MoE layer on one token, in two launches. Each block of the first routes for itself, so there is
// no plan. A block of the second has the same rows of all of the token's experts, and adds them up.
#include "matvec/strips.cuh"
#include "moe/route.cuh"
#include "moe/shared_gate.cuh"

namespace {

__host__ DEVICE int most_slots(const ExpertMatvec& p) { return p.route.top_k + p.shared_experts; }

// Run by one warp, before the ring is in use: the router borrows its memory.
DEVICE void choose_experts(const Route& p, Slots& slots) {
  uint32_t* scratch = reinterpret_cast<uint32_t*>(&MatvecShared::get() + 1);
  if (!p.logits) {
    if (lane_id() >= p.top_k) return;
    slots.experts[lane_id()] = __ldcg(p.ids + lane_id());
    slots.weights[lane_id()] = __ldcg(p.weights + lane_id());
  } else if (p.experts <= 32 * 4) {
    TokenRouter<4>(p, scratch).route(0, slots.experts, slots.weights);
  } else if (p.experts <= 32 * 8) {
    TokenRouter<8>(p, scratch).route(0, slots.experts, slots.weights);
  } else {
    TokenRouter<kMatvecExperts / 32>(p, scratch).route(0, slots.experts, slots.weights);
  }
}

// Run by one warp. `Slots::count` is that of the experts held here.
DEVICE void find_slots(const ExpertMatvec& p, Slots& slots) {
  choose_experts(p.route, slots);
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

// Run by one warp.
DEVICE void copy_slots(const Slots* from, Slots* to) {
  const volatile Slots& slots = *from;
  to->experts[lane_id()] = slots.experts[lane_id()];
  to->weights[lane_id()] = slots.weights[lane_id()];
  if (lane_id() == 0) to->count = slots.count;
}

// The strips of all of the token's experts are dealt in equal runs to all blocks but the last. That
// one stores the slots and ends, and only then can the next kernel start.
template <class Format>
__global__ void __maxnreg__(kMatvecRegisters<Kind::WithPrologue>)
    experts_up(const __grid_constant__ ExpertMatvec args, int stages) {
  const Matvec& p = args.matvec;
  const int of_expert = strips_of(p.weights);
  Slots& slots = MatvecShared::get().slots;
  if (args.route.bias && 8 * threadIdx.x < args.route.experts) {
    prefetch_l1(args.route.bias + 8 * threadIdx.x);
  }
  if (threadIdx.x < 32) {
    // While it would only wait, a rehearsal on whatever the logits hold fetches the routing's code.
#pragma unroll 1
    for (int is_real = !p.half_sm_bytes; is_real <= 1; ++is_real) {
      if (is_real) pdl_wait();
      find_slots(args, slots);
      __syncwarp();
    }
  } else {
    pdl_wait();
    copy_rows<kMatvecThreads - 32>(p, 1, MatvecRing<Format>::rows(stages));
  }
  __syncthreads();
  const unsigned blocks = gridDim.x - 1;
  if (blockIdx.x == blocks) {
    if (threadIdx.x < 32) copy_slots(&slots, args.slots);
    return __threadfence();
  }
  const int all = slots.count * of_expert, share = ceil_div<unsigned>(all, blocks);
  const int first = blockIdx.x * share, strips = min(share, all - first);
  if (strips <= 0) return;
  const unsigned index = first + min(lane_id(), strips - 1);
  const int slot = index / of_expert, strip = index - slot * of_expert;
  const uint32_t own = strip_index(p.weights, slots.experts[slot], strip);
  StripProducts<Format> products(p, stages, strips, own);
  const RowPair pair(p, strips, own);
  const int pair_slot = __shfl_sync(kWholeWarp, slot, RowPair::own_strip());
  const int pair_strip = __shfl_sync(kWholeWarp, strip, RowPair::own_strip());

  products.multiply(0);
  if (RowPair::own_strip() >= strips) return;
  const float factor = args.weight_on_input ? slots.weights[pair_slot] : 1;
  RowPair::store(p, pair_slot, pair_strip, pair.scaled<Format>(products.own_sums(), factor));
}

// All but the rows between the two products is older than this kernel, and is read before the wait.
template <class Format>
__global__ void __maxnreg__(kMatvecRegisters<Kind::Plain>)
    experts_down(const __grid_constant__ ExpertMatvec args, int stages) {
  claim_registers<Kind::Plain>();
  const Matvec& p = args.matvec;
  const int cols = p.weights.rows;
  MatvecShared& shared = MatvecShared::get();
  const Slots& slots = shared.slots;
  if (threadIdx.x < 32) copy_slots(args.slots, &shared.slots);
  __syncthreads();
  // The block's strip j is strip j / count of its rows, in slot j % count.
  const int first = blockIdx.x * p.strips, of_expert = min(p.strips, strips_of(p.weights) - first);
  const int count = slots.count, strips = of_expert * count, slot = lane_id() % max(count, 1);
  const uint32_t own =
      strip_index(p.weights, slots.experts[slot], first + lane_id() / max(count, 1));
  StripProducts<Format> products(p, stages, strips, own);
  const RowPair pair(p, strips, own);
  const float shared_weight = shared_expert_weight(args.shared_gate, 0, cols, shared.of_warp);
  const int pair_slot = __shfl_sync(kWholeWarp, slot, RowPair::own_strip());
  const float weight = slots.experts[pair_slot] >= args.experts ? shared_weight
                       : args.weight_on_input                   ? 1
                                                                : slots.weights[pair_slot];
  pdl_wait();

  copy_rows(p, count, MatvecRing<Format>::rows(stages));
  products.multiply(slot);
  // The ring is free by now.
  auto* results = reinterpret_cast<float(*)[kStripRows]>(&shared + 1);
  if (RowPair::own_strip() < strips) {
    const float2 both = pair.scaled<Format>(products.own_sums());
    reinterpret_cast<float2*>(results)[threadIdx.x] = {weight * both.x, weight * both.y};
  }
  __syncthreads();
#pragma unroll 1
  for (int at = threadIdx.x; at < of_expert * kStripRows; at += kMatvecThreads) {
    const int col = first * kStripRows + at;
    if (col >= cols) break;
    float sum = 0;
    for (int i = 0; i < count; ++i) sum += results[at / kStripRows * count + i][at % kStripRows];
    if (args.shared_output) {
      sum += shared_weight * load_float(args.shared_output, args.shared_type, col);
    }
    with_float_type(p.out.dtype,
                    [&](auto tag) { static_cast<decltype(tag)*>(p.out.data)[col] = sum; });
  }
}

}  // namespace

extern "C" cudaError_t fp8_experts_up(const ExpertMatvec* args, const Queue* queue) {
  const Matvec& p = args->matvec;
  if (args->route.experts > kMatvecExperts) return cudaErrorInvalidValue;
  return with_one_term_format(p.weights.format, [&](auto format) {
    using Format = decltype(format);
    const unsigned blocks = ceil_div(most_slots(*args) * strips_of(p.weights), p.strips) + 1;
    return launch_matvec<experts_up<Format>, Kind::WithPrologue, Format>(*args, blocks, p.strips, 1,
                                                                         *queue);
  });
}

extern "C" cudaError_t fp8_experts_down(const ExpertMatvec* args, const Queue* queue) {
  const Matvec& p = args->matvec;
  return with_one_term_format(p.weights.format, [&](auto format) {
    using Format = decltype(format);
    const unsigned blocks = ceil_div(strips_of(p.weights), p.strips);
    const int slots = most_slots(*args);
    return launch_matvec<experts_down<Format>, Kind::Plain, Format>(*args, blocks, p.strips * slots,
                                                                    slots, *queue);
  });
}
