// Reads and edits what the next node of a stream's capture will depend on.
#include <algorithm>

#include "abi/capture.h"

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

// The free that this thread's last side allocation went around.
thread_local struct {
  unsigned long long capture;
  cudaGraphNode_t node;
} skipped_free;

// Fills `ends` if the nodes are a kernel, a free, or the pair of them that the last side allocation
// left. In any other pair, as where streams join, the free may follow work that the kernel does
// not.
bool sort_ends(const cudaGraphNode_t* nodes, size_t count, unsigned long long capture,
               CaptureTail& ends) {
  ends = {};
  for (size_t i = 0; i < count && i < 2; ++i) {
    if (is(nodes[i], cudaGraphNodeTypeKernel)) ends.kernel = nodes[i];
    if (is(nodes[i], cudaGraphNodeTypeMemFree)) ends.last_free = nodes[i];
  }
  if (count == 1) return ends.kernel || ends.last_free;
  return count == 2 && ends.kernel && ends.last_free && skipped_free.capture == capture &&
         skipped_free.node == ends.last_free;
}

}  // namespace

// If the capture ends in one kernel and some frees, makes its next node depend on nothing.
extern "C" cudaError_t fp8_clear_capture_dependencies(CUstream stream, CaptureTail* tail) {
  cudaStreamCaptureStatus state;
  unsigned long long capture = 0;
  const cudaGraphNode_t* last = nullptr;
  const cudaGraphEdgeData* last_edges = nullptr;
  size_t count = 0;
  cudaError_t status =
      cudaStreamGetCaptureInfo(stream, &state, &capture, nullptr, &last, &last_edges, &count);
  CaptureTail ends;
  if (status || state != cudaStreamCaptureStatusActive || !sort_ends(last, count, capture, ends)) {
    return status;
  }
  const cudaGraphNode_t last_free = ends.last_free;
  while (!ends.kernel) {
    cudaGraphNode_t before[3];
    cudaGraphEdgeData edges[3];
    status = cudaGraphNodeGetDependencies(ends.last_free, before, edges, &(count = 3));
    if (status || !sort_ends(before, count, capture, ends)) return status;
  }
  status = cudaStreamUpdateCaptureDependencies(stream, nullptr, nullptr, 0,
                                               cudaStreamSetCaptureDependencies);
  if (status) return status;
  *tail = {ends.kernel, last_free};
  skipped_free = {capture, last_free};
  return cudaSuccess;
}

extern "C" cudaError_t fp8_add_capture_dependency(CUstream stream, CUgraphNode node) {
  return cudaStreamUpdateCaptureDependencies(stream, &node, nullptr, 1,
                                             cudaStreamAddCaptureDependencies);
}
