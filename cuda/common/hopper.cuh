// Hopper's clusters and copy engine (TMA).
#pragma once

#include <cuda.h>

#include "common/barrier.cuh"

// The body of a Hopper kernel exists in the sm_90a pass only.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define HOPPER_PASS 1
#endif

DEVICE int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Orders no writes: whatever blocks tell each other goes through a `Barrier`.
DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

// Also waits until this thread's signals to other blocks have landed, so that those may exit.
DEVICE void cluster_sync_before_exit() {
  asm volatile("barrier.cluster.arrive.release;\nbarrier.cluster.wait.acquire;" ::: "memory");
}

template <int kThreads>
DEVICE void sync_first_threads() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

// True in one lane. Unlike a test of the lane's number, this keeps uniform registers in play.
DEVICE bool elect_one() {
  int elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.b32 %0, 1, 0, p;\n}"
               : "=r"(elected));
  return elected;
}

// The same place in the shared memory of another block of the cluster.
DEVICE uint32_t peer_address(const void* shared, int rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(shared)), "r"(rank));
  return address;
}

// Both addresses are from `peer_address`. The barrier counts the bytes.
DEVICE void send_to_peer(uint32_t address, const float* four, uint32_t barrier) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(address),
      "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]), "r"(barrier)
      : "memory");
}

// Orders ordinary writes to shared memory before reads by the tensor cores or the copy engine.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <int kRegisters>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// The rest of what a `Barrier` can do here: it spans a cluster, and counts the bytes of copies.
DEVICE void publish_barrier_inits() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

DEVICE void arrive_at(Barrier& barrier, int rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(peer_address(&barrier, rank))
               : "memory");
}

DEVICE void arrive_and_expect(Barrier& barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier.address()),
               "r"(bytes)
               : "memory");
}

DEVICE void bulk_load(void* shared, const void* global, int bytes, Barrier& barrier,
                      uint64_t l2_policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1], %2, [%3], %4;" ::"r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(barrier.address()), "l"(l2_policy)
      : "memory");
}

// One read fills the same place, and signals the same barrier, in both blocks of a pair.
DEVICE void bulk_load_to_pair(void* shared, const void* global, int bytes, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0], [%1], %2, [%3], %4;" ::"r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(barrier.address()), "h"(uint16_t{0b11})
      : "memory");
}

// `CUtensorMap`, whose own alignment hangs on a value of `__cplusplus` that MSVC does not report.
struct alignas(64) TensorMap {
  uint8_t opaque[sizeof(CUtensorMap)];
};

// Describes an array to the copy engine, innermost axis first. `strides` are those of the other
// axes, in bytes, and `box` is what one copy moves. Weights need no map, and tokens and outputs
// move with every call, so none is kept: encoding one is 2% of a launch.
template <int kAxes>
bool make_tensor_map(TensorMap& map, const void* data, CUtensorMapDataType type,
                     const cuuint64_t (&sizes)[kAxes], const cuuint64_t (&strides)[kAxes - 1],
                     const cuuint32_t (&box)[kAxes], CUtensorMapSwizzle swizzle) {
  constexpr cuuint32_t kEveryElement[] = {1, 1, 1};
  return cuTensorMapEncodeTiled(
             reinterpret_cast<CUtensorMap*>(&map), type, kAxes, const_cast<void*>(data), sizes,
             strides, box, kEveryElement, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

DEVICE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

DEVICE void tensor_load(void* shared, const TensorMap& map, int col, int row, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(shared)),
      "l"(&map), "r"(col), "r"(row), "r"(barrier.address())
      : "memory");
}

DEVICE void bulk_store(void* global, const void* shared, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(global),
               "r"(shared_address(shared)), "r"(bytes)
               : "memory");
}

DEVICE void tensor_store(const TensorMap& map, int x, int y, int z, const void* shared) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
      "r"(x), "r"(y), "r"(z), "r"(shared_address(shared))
      : "memory");
}

DEVICE void commit_bulk_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// After this the shared memory of this thread's `bulk_store` calls may be written again.
DEVICE void await_bulk_reads() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

DEVICE void await_bulk_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }
