// An mbarrier in shared memory, for which arriving and waiting are two steps.
#pragma once

#include "common/ptx.cuh"

// A phase ends when all of its arrivals are in.
struct Barrier {
  uint64_t state;

  DEVICE uint32_t address() const { return shared_address(&state); }

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Arrives once this thread's `cp_async` calls so far have landed.
  DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
  }

  DEVICE bool has_passed(int parity) {
    int passed;
    asm volatile(
        "{\n.reg .pred p;\nmbarrier.test_wait.parity.shared.b64 p, [%1], %2;\n"
        "selp.b32 %0, 1, 0, p;\n}"
        : "=r"(passed)
        : "r"(address()), "r"(parity)
        : "memory");
    return passed;
  }

  DEVICE void await(int parity) {
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "{\n.reg .pred done;\n"
        "retry: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
        "@!done bra retry;\n}" ::"r"(address()),
        "r"(parity)
        : "memory");
#else
    while (!has_passed(parity)) continue;
#endif
  }
};
