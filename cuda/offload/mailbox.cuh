// The GPU's side of a request to the CPU.
#pragma once

#include "abi/offload.h"
#include "common/ptx.cuh"

static_assert(sizeof Mailbox::jobs == kMailboxJobs * sizeof(CpuJob));

// Takes the tiles for which `is_for_cpu(expert)` holds out of the list, and posts them. The block
// calls it, and has a thread for each tile. Returns the length of the list.
template <class IsForCpu>
DEVICE int post_jobs(const PlaceExperts& p, int tiles, IsForCpu is_for_cpu) {
  __shared__ int jobs, kept;
  const CpuExperts& cpu = p.cpu;
  const Tile tile = threadIdx.x < tiles ? p.tiles[threadIdx.x] : Tile{};
  if (threadIdx.x == 0) jobs = kept = 0;
  if (threadIdx.x < kMailboxJobs) cpu.job_rows[threadIdx.x] = -1;
  const bool is_job = threadIdx.x < tiles && is_for_cpu(tile.group);
  if (!__syncthreads_or(is_job)) return tiles;

  if (is_job) {
    const int job = atomicAdd(&jobs, 1), row = tile.first_row;
    cpu.mailbox->jobs[job] = {tile.group, cpu.source_row[row],
                              cpu.row_weights ? cpu.row_weights[row] : 1};
    cpu.job_rows[job] = row;
  } else if (threadIdx.x < tiles) {
    p.tiles[atomicAdd(&kept, 1)] = tile;
  }
  for (int i = threadIdx.x; i < cpu.token_count * cpu.row_bytes / 16; i += blockDim.x) {
    reinterpret_cast<uint4*>(cpu.tokens)[i] = reinterpret_cast<const uint4*>(cpu.x)[i];
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    cpu.mailbox->layer = cpu.layer, cpu.mailbox->job_count = jobs;
    const uint32_t request = ++p.counters->request;
    __threadfence_system();
    *static_cast<volatile uint32_t*>(&cpu.mailbox->asked) = request;
    p.counters->cpu_jobs += jobs, *p.tile_count = kept;
  }
  return kept;
}
