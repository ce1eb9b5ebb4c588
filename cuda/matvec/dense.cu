// A linear layer on one or two tokens, perhaps with the norm before it.
#include "matvec/norm.cuh"
#include "matvec/strips.cuh"

namespace {

template <class Format>
__global__ void __launch_bounds__(kMatvecThreads, 2)
    matvec(const __grid_constant__ DenseMatvec args, int stages) {
  const Matvec& p = args.matvec;
  const int first = blockIdx.x * p.strips, strips = min(p.strips, strips_of(p.weights) - first);
  const NormPrologue norm(args.norm);
  const RowPair pair(p, strips, first + lane_id());
  StripProducts<Format> products(p, stages, strips, first + lane_id());
  uint8_t* rows = shared_rows<Format>(stages);
  pdl_wait();

  if (args.norm.x) {
#pragma unroll 1
    for (int row = 0; row < p.tokens; ++row) {
      norm.run(row, rows + row * row_pitch(p), p.weights.k_tiles * kTileK);
    }
  } else {
    copy_rows(p, 0, p.tokens, rows);
  }
  products.multiply(p.tokens, 0);
  if (RowPair::own_strip() >= strips) return;
  const float4 sums = products.own_sums();
#pragma unroll 1
  for (int token = 0; token < p.tokens; ++token) {
    const float2 results = pair.scaled<Format>(token ? sums.y : sums.x, token ? sums.w : sums.z);
    RowPair::store(p, token, first + RowPair::own_strip(), results);
  }
}

}  // namespace

extern "C" cudaError_t fp8_matvec(const DenseMatvec* args, const Queue* queue) {
  const Matvec& p = args->matvec;
  if (p.tokens > kMatvecTokens || args->norm.cols > kMatvecNormCols) return cudaErrorInvalidValue;
  return with_one_term_format(p.weights.format, [&](auto format) {
    using Format = decltype(format);
    const dim3 blocks(ceil_div(strips_of(p.weights), p.strips));
    return launch_matvec<matvec<Format>, Format>(*args, blocks, p.strips, p.tokens, *queue);
  });
}
