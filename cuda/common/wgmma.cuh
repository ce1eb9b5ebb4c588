// Hopper's asynchronous tensor-core products, issued by a warpgroup of 128 threads.
//
// The sums of a 64 x N product: with g = lane / 4 and t = lane % 4, warp w holds in sums[4 j + i]
// row 16 w + g + 8 (i / 2) and column 8 j + 2 t + i % 2.
#pragma once

#include "common/ptx.cuh"

// Describes rows of 128 swizzled bytes in shared memory. All of a warp must name the same rows.
class SmemDescriptor {
 public:
  // The shuffle lets the compiler keep this, and all that is added to it, in uniform registers.
  DEVICE explicit SmemDescriptor(const void* rows)
      : start_(__shfl_sync(kWholeWarp, (shared_address(rows) & 0x3ffff) / 16, 0)) {}

  // The descriptor of what lies `bytes` further on.
  DEVICE uint64_t at(int bytes) const {
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62, kEightRows = uint64_t{1024 / 16} << 32;
    return kSwizzle128 | kEightRows | uint32_t(start_ + bytes / 16);
  }

 private:
  uint32_t start_;
};

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kStillPending>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillPending) : "memory");
}

// Keeps the compiler from moving a use of the sums across the wait that makes them valid.
template <int kCount>
DEVICE void fence_operands(float (&sums)[kCount]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

// Keeps the making of fragments from sinking between the products that read them.
template <int kCount>
DEVICE void fence_operands(uint32_t (&fragments)[kCount][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) asm volatile("" : "+r"(fragments[i / 4][i % 4])::"memory");
}

// clang-format off
#define NAMES_4 "%0, %1, %2, %3"
#define NAMES_8 NAMES_4 ", %4, %5, %6, %7"
#define NAMES_16 NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_32 NAMES_16 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_40 NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_48 NAMES_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_56 NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define NAMES_64 NAMES_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_80 NAMES_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define NAMES_96 NAMES_80 \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_128 NAMES_96 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_8(i) SUMS_4(i), SUMS_4(i + 4)
#define SUMS_16(i) SUMS_8(i), SUMS_8(i + 8)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define SUMS_40(i) SUMS_32(i), SUMS_8(i + 32)
#define SUMS_48(i) SUMS_32(i), SUMS_16(i + 32)
#define SUMS_56(i) SUMS_48(i), SUMS_8(i + 48)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 32)
#define SUMS_80(i) SUMS_64(i), SUMS_16(i + 64)
#define SUMS_96(i) SUMS_64(i), SUMS_32(i + 64)
#define SUMS_128(i) SUMS_64(i), SUMS_64(i + 64)

#define WGMMA(SHAPE_AND_TYPES, SUMS, OPERANDS, ADD, MODIFIERS, ...)                     \
  asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, " ADD ", 0;\n"                     \
               "wgmma.mma_async.sync.aligned." SHAPE_AND_TYPES " {" NAMES_##SUMS "}, "  \
               OPERANDS ", add, " MODIFIERS ";\n}"                                      \
               : SUMS_##SUMS(0) : __VA_ARGS__, "r"(int{add}))
#define WGMMA_BF16(N, SUMS, OPERANDS, ADD)                             \
  WGMMA("m64n" #N "k16.f32.bf16.bf16", SUMS, OPERANDS, ADD, "1, 1, 0", \
        "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define WGMMA_E4M3(N, SUMS, OPERANDS, ADD) \
  WGMMA("m64n" #N "k32.f32.e4m3.e4m3", SUMS, OPERANDS, ADD, "1, 1", "l"(a), "l"(b))

// sums[64 x kN] (+)= a[64 x 16] * b[kN x 16]^T, with `a` in registers.
template <int kN>
DEVICE void wgmma_bf16(float* sums, const uint32_t (&a)[4], uint64_t b, bool add) {
  static_assert(kN == 8 || kN == 16 || kN == 32 || (kN >= 64 && kN <= 128 && kN % 16 == 0));
  if constexpr (kN == 8) WGMMA_BF16(8, 4, "{%4, %5, %6, %7}, %8", "%9");
  if constexpr (kN == 16) WGMMA_BF16(16, 8, "{%8, %9, %10, %11}, %12", "%13");
  if constexpr (kN == 32) WGMMA_BF16(32, 16, "{%16, %17, %18, %19}, %20", "%21");
  if constexpr (kN == 64) WGMMA_BF16(64, 32, "{%32, %33, %34, %35}, %36", "%37");
  if constexpr (kN == 80) WGMMA_BF16(80, 40, "{%40, %41, %42, %43}, %44", "%45");
  if constexpr (kN == 96) WGMMA_BF16(96, 48, "{%48, %49, %50, %51}, %52", "%53");
  if constexpr (kN == 112) WGMMA_BF16(112, 56, "{%56, %57, %58, %59}, %60", "%61");
  if constexpr (kN == 128) WGMMA_BF16(128, 64, "{%64, %65, %66, %67}, %68", "%69");
}

// sums[64 x kN] (+)= a[64 x 32] * b[kN x 32]^T. The adder keeps about 14 bits.
template <int kN>
DEVICE void wgmma_e4m3(float* sums, uint64_t a, uint64_t b, bool add) {
  static_assert(kN == 16 || kN == 32 || kN == 64 || kN == 128 || kN == 160 || kN == 192 || kN == 256);
  if constexpr (kN == 16) WGMMA_E4M3(16, 8, "%8, %9", "%10");
  if constexpr (kN == 32) WGMMA_E4M3(32, 16, "%16, %17", "%18");
  if constexpr (kN == 64) WGMMA_E4M3(64, 32, "%32, %33", "%34");
  if constexpr (kN == 128) WGMMA_E4M3(128, 64, "%64, %65", "%66");
  if constexpr (kN == 160) WGMMA_E4M3(160, 80, "%80, %81", "%82");
  if constexpr (kN == 192) WGMMA_E4M3(192, 96, "%96, %97", "%98");
  if constexpr (kN == 256) WGMMA_E4M3(256, 128, "%128, %129", "%130");
}
// clang-format on
