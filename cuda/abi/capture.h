// Generated from src/cuda/abi by scripts/generate-abi. Do not edit.

#pragma once

#include <cuda.h>
#include <cuda_runtime.h>
#include <cstdint>

// The last nodes of a capture, which a layer's allocations do not wait for.
struct CaptureTail {
  CUgraphNode kernel;
  CUgraphNode last_free;
};

extern "C" {

extern cudaError_t fp8_clear_capture_dependencies(CUstream stream, CaptureTail *tail);

extern cudaError_t fp8_add_capture_dependency(CUstream stream, CUgraphNode node);

}  // extern "C"
