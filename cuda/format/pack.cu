// Writes weights into tiles, once, at load. The tiles start as zeros.
#include <type_traits>

#include "format/tiles.cuh"

namespace {

constexpr int kWarps = 8;

// A warp packs a row.
template <class Format>
__global__ void __launch_bounds__(32 * kWarps) pack_rows(const __grid_constant__ Pack p) {
  const int64_t source_row = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  if (source_row >= p.matrices * p.source.rows) return;
  const SourceRow source(p.source, source_row);
  const int group = p.first_group + source_row / p.source.rows;
  const int row = p.first_row + source_row % p.source.rows * p.row_stride;

  bool has_nan = false;
  for (int col = lane_id() * kPackCols; col < p.source.cols; col += 32 * kPackCols) {
    const int64_t tile = tile_index(p.weights, group, row / kPanelRows, col / kTileK);
    Piece piece{{},
                source,
                p.source,
                p.weights.codes + tile * Format::kCodeBytes,
                p.weights.scales + tile * Format::kScaleBytes,
                slot_of(row),
                col,
                p.weights.has_extreme_scales};
    for (int i = 0; i < 2; ++i) {
      source.load(col + i * kChunk, piece.values[i]);
      for (float value : piece.values[i]) has_nan |= isnan(value);
    }
    Format::pack(piece);
  }
  const int blocks = p.source.scales ? ceil_div(p.source.cols, p.source.block_cols) : 0;
  for (int block = lane_id(); block < blocks; block += 32) {
    has_nan |= isnan(source.scale(block));
    if constexpr (std::is_same_v<Format, Fp8Fine>) {
      Fp8Fine::scales_of(p.weights, group, row)[block] = source.scale(block);
    }
  }
  // The decoders know no NaN, so the row's scale carries it.
  has_nan = __any_sync(kWholeWarp, has_nan);
  if (lane_id() == 0) {
    p.weights.row_scales[int64_t{group} * p.weights.panels * kPanelRows + row] =
        has_nan ? not_a_number() : Format::row_scale(source);
  }
}

__global__ void nothing() {}

}  // namespace

extern "C" cudaError_t fp8_pack(const Pack* p, const Queue* queue) {
  Queue without_pdl = *queue;
  without_pdl.dependent = false;
  const unsigned blocks = ceil_div<int64_t>(p->matrices * p->source.rows, kWarps);
  const cudaError_t status = with_format(p->weights.format, [&](auto format) {
    return launch<pack_rows<decltype(format)>>({blocks, 32 * kWarps}, without_pdl, *p);
  });
  // A GEMM reads weights without waiting for the kernel before it, so that must not be this one.
  return status != cudaSuccess ? status : launch<nothing>({1, 1}, without_pdl);
}
