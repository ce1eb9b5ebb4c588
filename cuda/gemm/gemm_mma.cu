// The `mma.sync` GEMM on BF16 tokens: weights of any format are decoded in registers.
#include "gemm/gemm_mma.cuh"

extern "C" cudaError_t fp8_gemm_mma(const Gemm* p, const Queue* queue) {
  return with_format(p->weights.format, [&](auto format) {
    using Format = decltype(format);
    const auto tile_is = [&](int tokens, int panels) {
      return p->schedule.tile_tokens == tokens && p->schedule.tile_width == panels * kPanelRows;
    };
    // Two panels of F32 weights would not fit, and the other formats of two terms are as rare.
    constexpr int kPanels = Format::kTerms == 1 ? 2 : 1;
    if (tile_is(16, kPanels)) return launch_mma<Format, 16, kPanels, 2>(*p, *queue);
    if (tile_is(64, kPanels)) return launch_mma<Format, 64, kPanels, 2>(*p, *queue);
    if constexpr (Format::kTerms == 1) {
      if (tile_is(128, 2)) return launch_mma<Format, 128, 2, 2>(*p, *queue);
      if constexpr (Format::kCodeBytes <= E4M3::kBytes) {
        if (tile_is(128, 4)) return launch_mma<Format, 128, 4, 2>(*p, *queue);
      }
    }
    return cudaErrorInvalidValue;
  });
}
