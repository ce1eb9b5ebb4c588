// Draws a token from each row of logits. A block takes a chunk of a row, so that one row has many.
// The launches are the same for any options, and a block with no work ends at once.
#include "sample/cut.cuh"

namespace {

// Keeps the largest logit, the sum of the exponentials and the likeliest tokens of a chunk.
DEVICE void summarize_logits(const Row& row, const Share& share) {
  const uint64_t best = block_max(share.best_under(UINT64_MAX));
  const float largest = best ? candidate_value(best) : -FLT_MAX;
  float total = 0;
#pragma unroll
  for (float logit : share.values) total += __expf(logit - largest);
  total = block_sum(total);
  if (threadIdx.x == 0) {
    row.summary(blockIdx.y).largest_logit = largest;
    row.summary(blockIdx.y).total = total;
  }
  const int count = row.likeliest_count();
  for_each_largest(
      count, [&](uint64_t limit) { return share.best_under(limit); },
      [&](int rank, uint64_t found) { row.likeliest()[blockIdx.y * count + rank] = found; });
}

// Turns logits into scores, and stores them. Finite ones stay finite.
DEVICE void penalize(const Row& row, Share& share) {
  // A bit for each token of the chunk: whether it is in the prompt, and whether it came later.
  __shared__ uint32_t seen[kSampleChunk / 32][2];
  static_assert(sizeof seen == kThreads * sizeof(uint32_t));
  seen[threadIdx.x / 2][threadIdx.x % 2] = 0;
  __syncthreads();
  const Draw& draw = row.draw;
  const int len = min(int64_t{draw.context_len}, row.p.table_len - draw.context_start);
#pragma unroll 8
  for (int i = threadIdx.x; i < len; i += kThreads) {
    const uint32_t at = row.p.table[draw.context_start + i] - blockIdx.y * kSampleChunk;
    if (at < kSampleChunk) atomicOr(&seen[at / 32][i >= draw.prompt_len], 1u << at % 32);
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int at = share.token(i) % kSampleChunk;
    const bool in_prompt = seen[at / 32][0] >> at % 32 & 1, later = seen[at / 32][1] >> at % 32 & 1;
    float& score = share.values[i];
    if ((in_prompt || later) && isfinite(score)) {
      // The intrinsic is never fused with the difference, so the bits are those of the CPU.
      score =
          score < 0 ? __fmul_rn(score, draw.repetition_penalty) : score / draw.repetition_penalty;
      if (later) score -= draw.presence_penalty;
      score = fminf(fmaxf(score, -FLT_MAX), FLT_MAX);
    }
    if (share.token(i) < row.p.cols) row.penalized()[share.token(i)] = score;
  }
}

__global__ void __launch_bounds__(kThreads) score_tokens(const __grid_constant__ Sample p) {
  pdl_wait_and_launch_dependents();
  const Row row{p};
  Share share(row.logits(), p.cols);
  clear_histogram(row, 0);
  if (row.draw.has_logprobs) summarize_logits(row, share);
  if (row.draw.context_len) penalize(row, share);
  const uint64_t best = block_max(share.best_under(UINT64_MAX));
  if (threadIdx.x == 0) row.summary(blockIdx.y).best_score = best;
}

// This kernel and the next two read the table before they wait, since the first has waited for it.
__global__ void __launch_bounds__(kThreads) narrow_cut(const __grid_constant__ Sample p, int pass) {
  const Row row{p};
  pdl_wait_and_launch_dependents();
  if (pass < passes(row)) fill_histogram(row, pass);
}

__global__ void __launch_bounds__(kThreads) race_chunks(const __grid_constant__ Sample p) {
  const Row row{p};
  pdl_wait_and_launch_dependents();
  if (row.is_greedy()) return;
  const Share share(row.scores(), p.cols);
  const Cut cut = cut_after(row, passes(row));
  if (blockIdx.y == 0 && threadIdx.x == 0) cut_of(row, passes(row)) = cut;
  if (isnan(cut.largest)) return;
  uint64_t winner = 0, tied_winner = 0;
  uint32_t ties = 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const uint32_t score = ordered_bits(share.values[i]);
    if (score < cut.low) continue;
    const uint64_t own = row.run(share.token(i), share.values[i], cut.largest);
    if (score == cut.low) {
      tied_winner = max(tied_winner, own), ++ties;
    } else {
      winner = max(winner, own);
    }
  }
  winner = block_max(winner), ties = block_scan(ties).total;
  if (ties) tied_winner = block_max(tied_winner);
  if (threadIdx.x == 0) {
    ChunkSummary& summary = row.summary(blockIdx.y);
    summary.winner = winner, summary.tied_winner = tied_winner, summary.ties = ties;
  }
}

// This thread's best among the last `kept` tokens of a chunk that tie with the cut.
DEVICE uint64_t race_last_ties(const Row& row, const Cut& cut, int chunk, uint32_t kept) {
  const Share share(row.scores(), row.p.cols, (chunk + 1) * kSampleChunk - 1 - threadIdx.x * kEach,
                    -1);
  uint32_t tied = 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) tied |= uint32_t{ordered_bits(share.values[i]) == cut.low} << i;
  uint64_t best = 0;
  for (uint32_t rank = block_scan(__popc(tied)).before; tied && rank < kept; ++rank) {
    const int token = share.token(__ffs(tied) - 1);
    best = max(best, row.run(token, from_ordered_bits(cut.low), cut.largest));
    tied &= tied - 1;
  }
  return best;
}

// The winner of the chunks' winners. Of the ties with the cut, top-p keeps the highest ids.
DEVICE uint64_t race_winners(const Row& row) {
  __shared__ uint32_t split_chunk, kept_of_split;
  const Cut cut = cut_of(row, passes(row));
  if (isnan(cut.largest)) return 0;
  const uint32_t kept =
      row.draw.top_p ? ceil_div(cut.wanted, row.mass(from_ordered_bits(cut.low), cut.largest))
                     : UINT32_MAX;
  if (threadIdx.x == 0) kept_of_split = 0;
  uint64_t best = 0;
  uint32_t taken = 0;
  for (int last = row.chunks - 1; last >= 0; last -= kThreads) {
    const int chunk = last - int(threadIdx.x);
    const ChunkSummary own = chunk >= 0 ? row.summary(chunk) : ChunkSummary{};
    const auto [before, total] = block_scan(own.ties);
    best = max(best, own.winner);
    if (taken + before + own.ties <= kept) {
      best = max(best, own.tied_winner);
    } else if (taken + before < kept) {
      split_chunk = chunk, kept_of_split = kept - taken - before;
    }
    taken += total;
  }
  __syncthreads();
  if (kept_of_split) best = max(best, race_last_ties(row, cut, split_chunk, kept_of_split));
  return block_max(best);
}

// Writes the chosen token's log-probability, and the likeliest tokens with theirs.
DEVICE void report_logprobs(const Row& row, uint32_t token, Logprob* out) {
  uint64_t best = 0;
  for (int i = threadIdx.x; i < row.chunks; i += kThreads) {
    best = max(best, candidate(row.summary(i).largest_logit, 0));
  }
  const float largest = candidate_value(block_max(best));
  float total = 0;
  for (int i = threadIdx.x; i < row.chunks; i += kThreads) {
    total += row.summary(i).total * expf(row.summary(i).largest_logit - largest);
  }
  const float log_total = logf(block_sum(total));
  if (threadIdx.x == 0) out->logprob = row.logits()[token] - largest - log_total;
  const int count = row.likeliest_count();
  const auto best_under = [&](uint64_t limit) {
    uint64_t best = 0;
    for (int i = threadIdx.x; i < row.chunks * count; i += kThreads) {
      if (row.likeliest()[i] < limit) best = max(best, row.likeliest()[i]);
    }
    return best;
  };
  for_each_largest(count, best_under, [&](int rank, uint64_t found) {
    if (!found) return;
    out[1 + rank] = {candidate_index(found), candidate_value(found) - largest - log_total};
  });
}

// A block takes a row.
__global__ void __launch_bounds__(kThreads) choose_token(const __grid_constant__ Sample p) {
  const Row row{p};
  pdl_wait_and_launch_dependents();
  const uint64_t chosen = row.is_greedy() ? row.best_score() : race_winners(row);
  Logprob* out = p.out + row.index * (1 + kMaxLikeliest);
  if (threadIdx.x <= kMaxLikeliest) {
    out[threadIdx.x] = {candidate_index(threadIdx.x == 0 ? chosen : 0), 0};
  }
  if (chosen && row.draw.has_logprobs) report_logprobs(row, candidate_index(chosen), out);
}

}  // namespace

extern "C" cudaError_t fp8_sample(const Sample* p, const Queue* queue) {
  const LaunchShape shape{dim3(p->rows, ceil_div(p->cols, kSampleChunk)), kThreads};
  if (cudaError_t status = launch<score_tokens>(shape, *queue, *p)) return status;
  for (int pass = 0; pass < kMostPasses; ++pass) {
    if (cudaError_t status = launch<narrow_cut>(shape, *queue, *p, pass)) return status;
  }
  if (cudaError_t status = launch<race_chunks>(shape, *queue, *p)) return status;
  return launch<choose_token>({unsigned(p->rows), kThreads}, *queue, *p);
}
