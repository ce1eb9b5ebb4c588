// Instructions that every supported chip has, from sm_80 on.
#pragma once

#include <cstdint>

#define DEVICE __device__ __forceinline__

constexpr unsigned kWholeWarp = 0xffffffff;

DEVICE int lane_id() { return threadIdx.x % 32; }

DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// The value, hidden from the compiler, which would otherwise work it out anew at every use.
DEVICE uint32_t in_register(uint32_t value) { return __shfl_sync(kWholeWarp, value, lane_id()); }

DEVICE const uint8_t* in_register(const uint8_t* pointer) {
  return reinterpret_cast<const uint8_t*>(
      __shfl_sync(kWholeWarp, reinterpret_cast<uintptr_t>(pointer), lane_id()));
}

// Opaque, or the compiler would keep two registers for every row of a tile.
DEVICE const uint8_t* row_address(const uint8_t* first, uint32_t row, uint32_t row_bytes) {
  const uint8_t* address;
  asm volatile("mad.wide.u32 %0, %1, %2, %3;"
               : "=l"(address)
               : "r"(row), "r"(row_bytes), "l"(first));
  return address;
}

// Without clusters, each block is one.
DEVICE unsigned cluster_id() {
#if __CUDA_ARCH__ >= 900
  return __clusterIdx().x;
#else
  return blockIdx.x;
#endif
}

DEVICE unsigned cluster_count() {
#if __CUDA_ARCH__ >= 900
  return __clusterGridDimInClusters().x;
#else
  return gridDim.x;
#endif
}

// Programmatic dependent launch. Older chips run kernels strictly in turn, so these do nothing.
DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// The usual start of a kernel. In this order the next kernel may read, before its own wait, all
// that this one may read. If it reads only weights then, `early` lets it start as soon as there is
// room.
DEVICE void pdl_wait_and_launch_dependents(bool early = false) {
  if (early) pdl_launch_dependents();
  pdl_wait();
  pdl_launch_dependents();
}

DEVICE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEVICE float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEVICE float warp_sum(float value) {
#pragma unroll
  for (int lanes = 16; lanes > 0; lanes /= 2) value += __shfl_xor_sync(kWholeWarp, value, lanes);
  return value;
}

// One instruction each: subnormal numbers count as zero.
DEVICE float exp2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float rcp_approx(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Unlike `__byte_perm`, a selector with its top bit set gives the byte's sign eight times.
DEVICE uint32_t permute_bytes(uint32_t word, uint32_t selectors, uint32_t next_word = 0) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(word), "r"(next_word), "r"(selectors));
  return result;
}

// One instruction, where `&` and `|` with two constants compile to two.
DEVICE uint32_t select_bits(uint32_t mask, uint32_t where_set, uint32_t elsewhere) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xca;" : "=r"(result) : "r"(mask), "r"(where_set), "r"(elsewhere));
  return result;
}

// Four matrices of 8 rows by 16 bytes; lane l gives the address of row l % 8 of matrix l / 8.
DEVICE void ldmatrix_x4(uint32_t (&words)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row))
               : "memory");
}

// Reads 16 bytes, or reads nothing and writes zeros.
DEVICE void cp_async_16(void* shared, const void* global, bool real = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(global), "r"(real ? 16 : 0)
               : "memory");
}

// Tells L2 what to drop first. Weights that are read once should not push out activations and code.
DEVICE uint64_t l2_policy(bool is_read_once) {
  uint64_t first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  return is_read_once ? first : normal;
}

DEVICE void cp_async_4(void* shared, const void* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(shared)), "l"(global)
               : "memory");
}

DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kStillPending>
DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillPending) : "memory");
}

// Older chips have no such instruction, and do without.
DEVICE void bulk_prefetch_l2(const void* global, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes) : "memory");
#endif
}

DEVICE void prefetch_l1(const void* global) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(global));
}

DEVICE void prefetch_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// sums[16 x 8] += a[16 x 8] * b[8 x 8]^T. It ignores the low 13 bits of each factor.
DEVICE void mma_tf32(float* sums, const float (&a)[4], float b0, float b1) {
  const auto bits = [](float value) { return __float_as_uint(value); };
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(bits(a[0])), "r"(bits(a[1])), "r"(bits(a[2])), "r"(bits(a[3])), "r"(bits(b0)),
        "r"(bits(b1)));
}

// sums[16 x 8] += a[16 x 16] * b[8 x 16]^T
DEVICE void mma_bf16(float* sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// sums[16 x 8] += a[16 x 32] * b[8 x 32]^T, on the chips of `Chip::has_fp8_mma`.
DEVICE void mma_e4m3(float* sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ == 890 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ >= 1200
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
  __trap();
#endif
}

// The tensor cores' 128-byte swizzle: the offset of a 16-byte chunk among rows of 128 bytes.
DEVICE int swizzled(int row, int chunk) { return row * 128 + (chunk ^ (row & 7)) * 16; }
