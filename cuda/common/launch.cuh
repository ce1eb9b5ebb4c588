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

// The shared memory that sm_86, sm_89 and sm_120 allow a block. The other chips allow more.
constexpr int kPortableSharedBytes = 99 * 1024;

// Refuses what the chip of `queue.limits` would, also when a larger one stands in for it.
inline cudaError_t check_launch(const LaunchShape& shape, const Queue& queue) {
  const ChipLimits& limits = queue.limits;
  if (shape.shared_bytes > limits.shared_bytes) return cudaErrorLaunchOutOfResources;
  if (shape.cluster > limits.cluster_blocks) return cudaErrorInvalidClusterSize;
  if (queue.dependent && !limits.has_pdl) return cudaErrorNotSupported;
  const auto is_within = [](unsigned count, unsigned most) { return count >= 1 && count <= most; };
  const bool is_valid = is_within(shape.threads, 1024) && is_within(shape.blocks.x, INT32_MAX) &&
                        is_within(shape.blocks.y, 65535) && is_within(shape.blocks.z, 65535) &&
                        shape.blocks.x % shape.cluster == 0;
  return is_valid ? cudaSuccess : cudaErrorInvalidConfiguration;
}

// Lets `kKernel` use all of an SM's shared memory, once for each device. That fails on every chip
// if the kernel also has static shared memory, so `check_launch` need not count that: such a kernel
// has 48 KiB in all.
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
  if (status != cudaSuccess) return status;
  // An SM that set aside only what this kernel needs would have no room for the next one.
  status = cudaFuncSetAttribute(kKernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                cudaSharedmemCarveoutMaxShared);
  if (status == cudaSuccess) allowed.fetch_or(bit);
  return status;
}

// With `queue.dependent` the kernel must call `pdl_wait` before it touches memory that
// the previous one may use.
template <auto kKernel, class... Args>
cudaError_t launch(const LaunchShape& shape, const Queue& queue, const Args&... args) {
  if (cudaError_t status = check_launch(shape, queue); status || queue.checks_only) return status;
  if (shape.shared_bytes > 48 * 1024) {
    if (cudaError_t status = allow_large_shared_memory<kKernel>(queue.device)) return status;
  }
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
