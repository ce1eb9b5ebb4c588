// The host side of a launch.
#pragma once

#include <atomic>

#include "abi/common.h"

template <class T>
__host__ __device__ constexpr T ceil_div(T a, T b) {
  return a / b + (a % b != 0);
}

// Enough blocks to fill any chip, for kernels that stride over the rest.
inline unsigned capped_blocks(int64_t wanted) {
  constexpr int64_t kMost = 1 << 20;
  return wanted < 1 ? 1 : wanted < kMost ? wanted : kMost;
}

struct LaunchShape {
  dim3 blocks;
  unsigned threads;
  size_t shared_bytes = 0;
  unsigned cluster = 1;
};

// Lets `kKernel` use all of an SM's shared memory, once for each device.
template <auto kKernel>
cudaError_t allow_large_shared_memory(int device) {
  static std::atomic<uint64_t> allowed{0};
  const uint64_t bit = device < 64 ? uint64_t{1} << device : 0;
  if (allowed.load() & bit) return cudaSuccess;
  int most = 0;
  cudaError_t status =
      cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  if (status != cudaSuccess) return status;
  status = cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most);
  if (status == cudaSuccess) allowed.fetch_or(bit);
  return status;
}

cudaError_t add_kernel_node(const void* kernel, const LaunchShape& shape, const Queue& queue,
                            void** args);

// Converts the arguments to the kernel's parameters, as a launch does.
template <class... Parameters, class... Args>
cudaError_t add_to_graph(void (*kernel)(Parameters...), const LaunchShape& shape,
                         const Queue& queue, const Args&... args) {
  return [&](Parameters... parameters) {
    void* addresses[] = {&parameters..., nullptr};
    return add_kernel_node(reinterpret_cast<const void*>(kernel), shape, queue, addresses);
  }(args...);
}

// With `queue.dependent` the kernel must call `pdl_wait` before it touches memory that
// the previous one may use.
template <auto kKernel, class... Args>
cudaError_t launch(const LaunchShape& shape, const Queue& queue, const Args&... args) {
  if (shape.shared_bytes > 48 * 1024) {
    if (cudaError_t status = allow_large_shared_memory<kKernel>(queue.device)) return status;
  }
  if (queue.graph_builder) return add_to_graph(kKernel, shape, queue, args...);
  cudaLaunchAttribute attributes[2];
  cudaLaunchConfig_t config{shape.blocks, shape.threads, shape.shared_bytes,
                            queue.stream, attributes,    0};
  if (queue.dependent) {
    cudaLaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster > 1) {
    cudaLaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {shape.cluster, 1, 1};
  }
  return cudaLaunchKernelEx(&config, kKernel, args...);
}
