// Brings the CPU's results into the rows that the GPU's experts have left. A block takes one job.
#include "abi/offload.h"
#include "common/launch.cuh"
#include "common/ptx.cuh"

namespace {

constexpr int kThreads = 256;
// Far longer than any job, so that only a host that has stopped counts as failed.
constexpr uint64_t kPatienceNanoseconds = 10'000'000'000;

DEVICE uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Whether the answer is good.
DEVICE bool await_answer(volatile Mailbox& mailbox, uint32_t request) {
  const uint64_t start = nanoseconds();
  while (mailbox.answered != request && !mailbox.has_failed) {
    if (nanoseconds() - start > kPatienceNanoseconds) mailbox.has_failed = 1;
  }
  __threadfence_system();
  return !mailbox.has_failed;
}

__global__ void __launch_bounds__(kThreads) collect(const __grid_constant__ CpuExperts p) {
  pdl_wait_and_launch_dependents();
  const int row = p.job_rows[blockIdx.x], words = p.row_bytes / sizeof(uint4);
  if (row < 0) return;
  const bool is_good =
      __syncthreads_or(threadIdx.x == 0 && await_answer(*p.mailbox, p.counters->request));
  const uint4* from = reinterpret_cast<const uint4*>(p.results) + blockIdx.x * words;
  for (int i = threadIdx.x; i < words; i += kThreads) {
    // Ones are NaN.
    reinterpret_cast<uint4*>(p.rows)[row * words + i] =
        is_good ? __ldcv(from + i) : uint4{~0u, ~0u, ~0u, ~0u};
  }
}

}  // namespace

extern "C" cudaError_t fp8_collect_experts(const CpuExperts* p, const Queue* queue) {
  return launch<collect>({kMailboxJobs, kThreads}, *queue, *p);
}
