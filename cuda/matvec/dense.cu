// A linear layer on one token, perhaps with the norm before it.
#include "matvec/norm.cuh"
#include "matvec/strips.cuh"

namespace {

template <class Format, Kind kKind>
__global__ void __maxnreg__(kMatvecRegisters<kKind>)
    matvec(const __grid_constant__ DenseMatvec args, int stages) {
  claim_registers<kKind>();
  const Matvec& p = args.matvec;
  const int first = blockIdx.x * p.strips, strips = min(p.strips, strips_of(p.weights) - first);
  const RowPair pair(p, strips, first + lane_id());
  StripProducts<Format> products(p, stages, strips, first + lane_id());
  uint8_t* row = MatvecRing<Format>::rows(stages);
  if (kKind == Kind::WithPrologue && args.norm.x) {
    const NormPrologue norm(args.norm);
    pdl_wait();
    norm.run(row, p.weights.k_tiles * kTileK);
  } else {
    pdl_wait();
    copy_rows(p, 1, row);
  }
  products.multiply(0);
  if (RowPair::own_strip() >= strips) return;
  RowPair::store(p, 0, first + RowPair::own_strip(), pair.scaled<Format>(products.own_sums()));
}

template <class Format, Kind kKind>
cudaError_t launch_dense(const DenseMatvec& args, const Queue& queue) {
  const Matvec& p = args.matvec;
  const unsigned blocks = ceil_div(strips_of(p.weights), p.strips);
  return launch_matvec<matvec<Format, kKind>, kKind, Format>(args, blocks, p.strips, 1, queue);
}

}  // namespace

extern "C" cudaError_t fp8_matvec(const DenseMatvec* args, const Queue* queue) {
  if (args->norm.cols > (args->is_plain ? 0 : kFusedNormCols)) return cudaErrorInvalidValue;
  return with_one_term_format(args->matvec.weights.format, [&](auto format) {
    using Format = decltype(format);
    return args->is_plain ? launch_dense<Format, Kind::Plain>(*args, *queue)
                          : launch_dense<Format, Kind::WithPrologue>(*args, *queue);
  });
}
