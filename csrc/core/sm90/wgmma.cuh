// wgmma: a warpgroup's asynchronous matmul of M = 64 by N over 32 bytes of K. Each warp gets 16 rows of the
// accumulator, laid out as in core/mma.cuh.
#pragma once

#include <type_traits>

#include "core/dtype.h"
#include "platform/device.cuh"

namespace ck::sm90 {

constexpr int kWarpgroupSize = 128;

template <class Element>
using AccOf = std::conditional_t<std::is_same_v<Element, int8_t>, int32_t, float>;

// The shared-memory descriptor of K-major rows with the 128-byte swizzle, in a tile aligned to 1024 bytes. `address`
// may lie within the first row.
CK_DEVICE uint64_t smem_desc_swizzle128(uint32_t address) {
  constexpr uint64_t kSwizzle128 = 1, kStrideByteOffset = 1024 / 16, kLeadingByteOffset = 1;
  return kSwizzle128 << 62 | kStrideByteOffset << 32 | kLeadingByteOffset << 16 | (address & 0x3ffffu) / 16;
}

// That of core matrices (8 rows by 16 bytes) that are contiguous along K. The next 8 rows are `stride_byte_offset` on.
CK_DEVICE uint64_t smem_desc_no_swizzle(uint32_t address, uint64_t stride_byte_offset) {
  constexpr uint64_t kLeadingByteOffset = 128 / 16;
  return stride_byte_offset / 16 << 32 | kLeadingByteOffset << 16 | (address & 0x3ffffu) / 16;
}

CK_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
CK_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
CK_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler does not know that wgmma is asynchronous. This keeps uses of the accumulator below wgmma_wait, and an A
// fragment in its registers until then.
template <class Acc, int kTiles>
CK_DEVICE void fence_operand(Acc (&acc)[kTiles][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) {
    if constexpr (std::is_same_v<Acc, float>) {
      asm volatile("" : "+f"(acc[i / 4][i % 4])::"memory");
    } else {
      asm volatile("" : "+r"(acc[i / 4][i % 4])::"memory");
    }
  }
}

// The three inputs are listed as the first outputs, so that every N numbers its accumulator registers alike.
#define CK_NAMES_32 "%3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18"
#define CK_NAMES_64 CK_NAMES_32 ", %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34"
#define CK_NAMES_128                                                                 \
  CK_NAMES_64                                                                        \
  ", %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50" \
  ", %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66"
#define CK_NAMES_256                                                                                \
  CK_NAMES_128                                                                                      \
  ", %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82"                \
  ", %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98"                \
  ", %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114" \
  ", %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127, %128, %129, %130"
#define CK_ACC_8(kind, i) kind(acc[i][0]), kind(acc[i][1]), kind(acc[i][2]), kind(acc[i][3])
#define CK_ACC_32(kind, i) CK_ACC_8(kind, i), CK_ACC_8(kind, i + 1), CK_ACC_8(kind, i + 2), CK_ACC_8(kind, i + 3)
#define CK_ACC_64(kind, i) CK_ACC_32(kind, i), CK_ACC_32(kind, i + 4)
#define CK_ACC_128(kind, i) CK_ACC_64(kind, i), CK_ACC_64(kind, i + 8)
#define CK_ACC_256(kind, i) CK_ACC_128(kind, i), CK_ACC_128(kind, i + 16)

#define CK_WGMMA(Element, n, k_and_types, kind, options)                                                       \
  CK_DEVICE void wgmma(Element, AccOf<Element>(&acc)[n / 8][4], uint64_t a, uint64_t b, uint32_t accumulate) { \
    asm volatile(                                                                                              \
        "{ .reg .pred adds; setp.ne.b32 adds, %2, 0;\n"                                                        \
        "wgmma.mma_async.sync.aligned.m64n" #n k_and_types " {" CK_NAMES_##n "}, %0, %1, adds" options "; }"   \
        : "+l"(a), "+l"(b), "+r"(accumulate), CK_ACC_##n(kind, 0));                                            \
  }
#define CK_WGMMA_ALL_TYPES(n)                                   \
  CK_WGMMA(int8_t, n, "k32.s32.s8.s8", "+r", "")                \
  CK_WGMMA(Float16, n, "k16.f32.f16.f16", "+f", ", 1, 1, 0, 0") \
  CK_WGMMA(BFloat16, n, "k16.f32.bf16.bf16", "+f", ", 1, 1, 0, 0")

// wgmma(element, acc, a, b, accumulate) overwrites `acc` unless `accumulate`.
CK_WGMMA_ALL_TYPES(64)
CK_WGMMA_ALL_TYPES(128)
CK_WGMMA_ALL_TYPES(256)

#define CK_INTEGER_WGMMA(n, types) "wgmma.mma_async.sync.aligned.m64n" #n "k32.s32." types " {" CK_NAMES_##n "}, "
#define CK_ATTENTION_WGMMAS(n, a_names)                                                                               \
  CK_DEVICE void wgmma_e5m2_e4m3(int32_t (&acc)[n / 8][4], uint64_t a, uint64_t b) {                                  \
    [[maybe_unused]] uint32_t unused;                                                                                 \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e5m2.e4m3 {" CK_NAMES_##n "}, %0, %1, 0, 1, 1;"      \
                 : "+l"(a), "+l"(b), "=r"(unused), CK_ACC_##n("=r", 0));                                              \
  }                                                                                                                   \
  CK_DEVICE void wgmma_overwrite(uint8_t, int32_t (&acc)[n / 8][4], const uint32_t (&a)[4], uint64_t b) {             \
    [[maybe_unused]] uint32_t unused[2];                                                                              \
    asm volatile(CK_INTEGER_WGMMA(n, "u8.u8") a_names ", %0, 0;"                                                      \
                 : "+l"(b), "=r"(unused[0]), "=r"(unused[1]), CK_ACC_##n("=r", 0)                                     \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                                                       \
  }                                                                                                                   \
  CK_DEVICE void wgmma(uint8_t, int32_t (&acc)[n / 8][4], const uint32_t (&a)[4], uint64_t b, uint32_t accumulate) {  \
    [[maybe_unused]] uint32_t unused;                                                                                 \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %1, 0;\n" CK_INTEGER_WGMMA(n, "u8.u8") a_names ", %0, adds; }" \
                 : "+l"(b), "+r"(accumulate), "=r"(unused), CK_ACC_##n("+r", 0)                                       \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                                                       \
  }

// wgmma_overwrite and wgmma_e5m2_e4m3 do not read `acc`, whose registers are free until then. The latter leaves the
// bits of floats. With uint8, A comes from registers, laid out as in core/mma.cuh.
CK_ATTENTION_WGMMAS(64, "{%35, %36, %37, %38}")
CK_ATTENTION_WGMMAS(128, "{%67, %68, %69, %70}")

}  // namespace ck::sm90
