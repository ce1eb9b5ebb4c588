// Adds a launch to a graph in place of running it: see `src/cuda/graph.rs`.
#include "common/launch.cuh"

#if CUDART_VERSION < 13000
#define cudaGraphAddDependencies cudaGraphAddDependencies_v2
#endif

cudaError_t add_kernel_node(const void* kernel, const LaunchShape& shape, const Queue& queue,
                            void** args) {
  GraphBuilder& builder = *queue.graph_builder;
  const cudaKernelNodeParams params{const_cast<void*>(kernel), shape.blocks, shape.threads,
                                    unsigned(shape.shared_bytes), args};
  cudaGraphNode_t node;
  if (cudaError_t status = cudaGraphAddKernelNode(&node, builder.graph, nullptr, 0, &params)) {
    return status;
  }
  if (shape.cluster > 1) {
    cudaLaunchAttributeValue value{};
    value.clusterDim = {shape.cluster, 1, 1};
    const auto attribute = cudaLaunchAttributeClusterDimension;
    if (cudaError_t status = cudaGraphKernelNodeSetAttribute(node, attribute, &value))
      return status;
  }
  const cudaGraphNode_t previous = builder.last_node;
  builder.last_node = node;
  cudaGraphEdgeData edge{};
  if (queue.dependent) {
    edge.from_port = cudaGraphKernelNodePortProgrammatic;
    edge.type = cudaGraphDependencyTypeProgrammatic;
  }
  return previous ? cudaGraphAddDependencies(builder.graph, &previous, &node, &edge, 1)
                  : cudaSuccess;
}
