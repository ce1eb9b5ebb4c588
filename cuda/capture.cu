// Reads and edits what the next node of a stream's capture will depend on.
#include <algorithm>

#include "abi.h"

#if CUDART_VERSION < 13000
#define cudaStreamGetCaptureInfo cudaStreamGetCaptureInfo_v3
#define cudaStreamUpdateCaptureDependencies cudaStreamUpdateCaptureDependencies_v2
#define cudaGraphNodeGetDependencies cudaGraphNodeGetDependencies_v2
#endif

namespace {

bool is(cudaGraphNode_t node, cudaGraphNodeType wanted) {
  cudaGraphNodeType type;
  return cudaGraphNodeGetType(node, &type) == cudaSuccess && type == wanted;
}

// Fills `ends` if the nodes are at most one kernel and one free.
bool sort_ends(const cudaGraphNode_t* nodes, size_t count, Detour& ends) {
  ends = {};
  for (size_t i = 0; i < count && i < 2; ++i) {
    if (is(nodes[i], cudaGraphNodeTypeKernel)) ends.kernel = nodes[i];
    if (is(nodes[i], cudaGraphNodeTypeMemFree)) ends.last_free = nodes[i];
  }
  return count > 0 && count == size_t(bool(ends.kernel) + bool(ends.last_free));
}

}  // namespace

// If the capture ends in one kernel and some frees, makes its next node depend on nothing.
extern "C" cudaError_t fp8_leave_capture_path(cudaStream_t stream, Detour* detour) {
  cudaStreamCaptureStatus capture;
  const cudaGraphNode_t* last = nullptr;
  const cudaGraphEdgeData* last_edges = nullptr;
  size_t count = 0;
  cudaError_t status =
      cudaStreamGetCaptureInfo(stream, &capture, nullptr, nullptr, &last, &last_edges, &count);
  Detour ends;
  if (status || capture != cudaStreamCaptureStatusActive || !sort_ends(last, count, ends)) {
    return status;
  }
  const cudaGraphNode_t last_free = ends.last_free;
  while (!ends.kernel) {
    cudaGraphNode_t before[3];
    cudaGraphEdgeData edges[3];
    status = cudaGraphNodeGetDependencies(ends.last_free, before, edges, &(count = 3));
    if (status || !sort_ends(before, count, ends)) return status;
  }
  status = cudaStreamUpdateCaptureDependencies(stream, nullptr, nullptr, 0,
                                               cudaStreamSetCaptureDependencies);
  if (status == cudaSuccess) *detour = {ends.kernel, last_free};
  return status;
}

extern "C" cudaError_t fp8_depend_on(cudaStream_t stream, cudaGraphNode_t node) {
  return cudaStreamUpdateCaptureDependencies(stream, &node, nullptr, 1,
                                             cudaStreamAddCaptureDependencies);
}
