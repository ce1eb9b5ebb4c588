// The RMS norm by itself.
#include "step/norm.cuh"

namespace {

template <class T>
__global__ void __launch_bounds__(kMostNormThreads) rms_norm(const __grid_constant__ Norm p) {
  NormValues values;
  norm_row<T>(p, values);
}

}  // namespace

extern "C" cudaError_t fp8_rms_norm(const Norm* p, const Queue* queue) {
  return with_any_float_type(p->dtype, [&](auto tag) {
    return launch<rms_norm<decltype(tag)>>(norm_shape(*p), *queue, *p);
  });
}
