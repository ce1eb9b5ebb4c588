// The `mma.sync` GEMM on FP8 tokens and FP8 weights, for sm_89 and sm_120.
#include "gemm/gemm_mma.cuh"

namespace {

// A format whose codes go to the tensor cores as they are. A fragment holds 32 columns.
template <class Format>
struct Undecoded : Format {
  static constexpr float kSumScale = 1;

  static DEVICE void decode(const TileView& tile, int, int, Fragments& a) {
    const int slot = 16 * warp_in_panel() + lane_id() % 16;
#pragma unroll
    for (int k = 0; k < 4; ++k)
      ldmatrix_x4(a[k], tile.codes + swizzled(slot, 2 * k + lane_id() / 16));
  }
};

template <class Format>
cudaError_t launch_a8(const Gemm& p, const Queue& queue) {
  return p.schedule.tile_width == 256 ? launch_mma<Undecoded<Format>, 128, 256, 1>(p, queue)
                                      : launch_mma<Undecoded<Format>, 128, 128, 1>(p, queue);
}

}  // namespace

extern "C" cudaError_t fp8_gemm_mma_a8(const Gemm* p, const Queue* queue) {
  if (p->weights.format == TileFormat::Fp8Block) return launch_a8<Fp8Block>(*p, *queue);
  return p->weights.format == TileFormat::Fp8 ? launch_a8<Fp8>(*p, *queue) : cudaErrorInvalidValue;
}
