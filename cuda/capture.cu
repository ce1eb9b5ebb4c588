// Reads and edits what the next node of a stream's capture will depend on.
#include <algorithm>

#include "abi.h"

#if CUDART_VERSION < 13000
#define cudaStreamGetCaptureInfo cudaStreamGetCaptureInfo_v3
#define cudaStreamUpdateCaptureDependencies cudaStreamUpdateCaptureDependencies_v2
#define cudaGraphNodeGetDependencies cudaGraphNodeGetDependencies_v2
#endif

namespace {

struct Nodes {
  static constexpr size_t kMost = 4;
  cudaGraphNode_t values[kMost];
  size_t count = 0;

  // Counts more nodes than it holds if there are too many.
  cudaError_t set_to_those_before(cudaGraphNode_t node) {
    cudaGraphEdgeData edges[kMost];
    const cudaError_t status = cudaGraphNodeGetDependencies(node, nullptr, nullptr, &count);
    if (status != cudaSuccess || count == 0 || count > kMost) return status;
    return cudaGraphNodeGetDependencies(node, values, edges, &count);
  }
};

cudaGraphNodeType type_of(cudaGraphNode_t node) {
  cudaGraphNodeType type;
  return cudaGraphNodeGetType(node, &type) == cudaSuccess ? type : cudaGraphNodeTypeEmpty;
}

bool is_memory(cudaGraphNode_t node) {
  return type_of(node) == cudaGraphNodeTypeMemAlloc || type_of(node) == cudaGraphNodeTypeMemFree;
}

}  // namespace

// If the capture ends in one kernel and then frees, steps back to the memory nodes before it.
extern "C" cudaError_t fp8_leave_capture_path(cudaStream_t stream, Detour* detour) {
  *detour = {};
  cudaStreamCaptureStatus capture;
  const cudaGraphNode_t* last = nullptr;
  const cudaGraphEdgeData* edges = nullptr;
  Nodes nodes;
  if (cudaError_t status = cudaStreamGetCaptureInfo(stream, &capture, nullptr, nullptr, &last,
                                                    &edges, &nodes.count)) {
    return status;
  }
  if (capture != cudaStreamCaptureStatusActive || nodes.count > Nodes::kMost) return cudaSuccess;
  std::copy_n(last, nodes.count, nodes.values);

  Detour found{};
  while (nodes.count == 1 && type_of(nodes.values[0]) == cudaGraphNodeTypeMemFree) {
    if (!found.last_free) found.last_free = nodes.values[0];
    if (cudaError_t status = nodes.set_to_those_before(nodes.values[0])) return status;
  }
  if (nodes.count > Nodes::kMost) return cudaSuccess;
  cudaGraphNode_t* end = nodes.values + nodes.count;
  cudaGraphNode_t* other = std::partition(nodes.values, end, is_memory);
  if (end - other != 1 || type_of(*other) != cudaGraphNodeTypeKernel) return cudaSuccess;
  found.kernel = *other;

  // The allocations must follow earlier frees, or they could not reuse that memory.
  if (other == nodes.values) {
    if (cudaError_t status = nodes.set_to_those_before(found.kernel)) return status;
    if (nodes.count > Nodes::kMost) return cudaSuccess;
    other = nodes.values + nodes.count;
  }
  const cudaError_t status = cudaStreamUpdateCaptureDependencies(
      stream, nodes.values, nullptr, other - nodes.values, cudaStreamSetCaptureDependencies);
  if (status == cudaSuccess) *detour = found;
  return status;
}

extern "C" cudaError_t fp8_depend_on(cudaStream_t stream, cudaGraphNode_t node) {
  return cudaStreamUpdateCaptureDependencies(stream, &node, nullptr, 1,
                                             cudaStreamAddCaptureDependencies);
}
