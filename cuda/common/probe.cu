// Asks what this build can do on the current device.
#include "common/hopper.cuh"
#include "common/launch.cuh"

namespace {

// The launch bound can be read without a launch, and tells which pass the device's code came from.
#ifdef HOPPER_PASS
__global__ void __launch_bounds__(64) probe() {}
#else
__global__ void __launch_bounds__(32) probe() {}
#endif

}  // namespace

extern "C" cudaError_t fp8_compiled_for(int* capability, int* has_wgmma) {
  cudaFuncAttributes attributes{};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, probe);
  *capability = attributes.ptxVersion;
  *has_wgmma = attributes.maxThreadsPerBlock == 64;
  return status;
}

// How many clusters of `size` blocks run at once when each block takes `shared_bytes`.
extern "C" cudaError_t fp8_cluster_capacity(int device, int size, int shared_bytes, int* clusters) {
  if (cudaError_t status = allow_large_shared_memory<probe>(device)) return status;
  cudaLaunchAttribute attribute;
  attribute.id = cudaLaunchAttributeClusterDimension;
  attribute.val.clusterDim = {unsigned(size), 1, 1};
  const cudaLaunchConfig_t config{unsigned(size), 32, size_t(shared_bytes), nullptr, &attribute, 1};
  return cudaOccupancyMaxActiveClusters(clusters, probe, &config);
}
