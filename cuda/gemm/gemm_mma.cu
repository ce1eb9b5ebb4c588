// The `mma.sync` GEMM on BF16 tokens: weights of any format are decoded in registers.
#include "gemm/gemm_mma.cuh"

extern "C" cudaError_t fp8_gemm_mma(const Gemm* p, const Queue* queue) {
  return with_format(p->weights.format, [&](auto format) {
    using Format = decltype(format);
    // Two panels of F32 weights would not fit, and the other formats of two terms are as rare.
    constexpr int kWidth = Format::kTerms == 1 ? 128 : 64;
    if (tile_is(*p, 16, kWidth)) return launch_mma<Format, 16, kWidth, 2>(*p, *queue);
    if (tile_is(*p, 64, kWidth)) return launch_mma<Format, 64, kWidth, 2>(*p, *queue);
    if constexpr (Format::kTerms == 1) {
      if (tile_is(*p, 128, 128)) return launch_mma<Format, 128, 128, 2>(*p, *queue);
      if constexpr (Format::kCodeBytes <= E4M3::kBytes) {
        if (tile_is(*p, 128, 256)) return launch_mma<Format, 128, 256, 2>(*p, *queue);
      }
    }
    return cudaErrorInvalidValue;
  });
}
