// Products of a warpgroup: 64 rows by kColumns over 32 bytes of depth, from shared memory and asynchronous. Each warp
// gets 16 rows of the sums, laid out as in core/mma.cuh.
#pragma once

#include <type_traits>

#include "core/dtype.h"
#include "platform/device.cuh"

namespace ck::sm90 {

constexpr int kWarpgroup = 128;

template <class Element>
using SumOf = std::conditional_t<std::is_same_v<Element, int8_t>, int32_t, float>;

// Rows of 128 swizzled bytes, in a tile that starts at a multiple of 1024. `address` may lie within the first row.
CK_DEVICE uint64_t describe_swizzled(uint32_t address) {
  constexpr uint64_t kSwizzle128 = 1, kEightRows = 1024 / 16, kUnused = 1;
  return kSwizzle128 << 62 | kEightRows << 32 | kUnused << 16 | (address & 0x3ffffu) / 16;
}

// Tiles of 8 rows by 16 bytes, which follow each other along the rows. The next 8 rows are `band_bytes` on.
CK_DEVICE uint64_t describe_tiles(uint32_t address, uint64_t band_bytes) {
  constexpr uint64_t kNextTile = 128 / 16;
  return band_bytes / 16 << 32 | kNextTile << 16 | (address & 0x3ffffu) / 16;
}

CK_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
CK_DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
CK_DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler does not know that the sums arrive later. This keeps their uses below the wait, and a left operand
// in its registers until then.
template <class Sum, int kTiles>
CK_DEVICE void hold(Sum (&sums)[kTiles][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) {
    if constexpr (std::is_same_v<Sum, float>) {
      asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
    } else {
      asm volatile("" : "+r"(sums[i / 4][i % 4])::"memory");
    }
  }
}

// The three inputs are listed as the first outputs, so that every width numbers its sums alike.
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
#define CK_SUMS_8(kind, i) kind(sums[i][0]), kind(sums[i][1]), kind(sums[i][2]), kind(sums[i][3])
#define CK_SUMS_32(kind, i) CK_SUMS_8(kind, i), CK_SUMS_8(kind, i + 1), CK_SUMS_8(kind, i + 2), CK_SUMS_8(kind, i + 3)
#define CK_SUMS_64(kind, i) CK_SUMS_32(kind, i), CK_SUMS_32(kind, i + 4)
#define CK_SUMS_128(kind, i) CK_SUMS_64(kind, i), CK_SUMS_64(kind, i + 8)
#define CK_SUMS_256(kind, i) CK_SUMS_128(kind, i), CK_SUMS_128(kind, i + 16)

#define CK_WGMMA(Element, columns, depth_and_types, kind, options)                                                     \
  CK_DEVICE void start_product(Element, SumOf<Element>(&sums)[columns / 8][4], uint64_t a, uint64_t b,                 \
                               uint32_t adds) {                                                                        \
    asm volatile(                                                                                                      \
        "{ .reg .pred adds; setp.ne.b32 adds, %2, 0;\n"                                                                \
        "wgmma.mma_async.sync.aligned.m64n" #columns depth_and_types " {" CK_NAMES_##columns "}, %0, %1, adds" options \
                                                                                             "; }"                     \
        : "+l"(a), "+l"(b), "+r"(adds), CK_SUMS_##columns(kind, 0));                                                   \
  }
#define CK_WGMMA_ALL_TYPES(columns)                                   \
  CK_WGMMA(int8_t, columns, "k32.s32.s8.s8", "+r", "")                \
  CK_WGMMA(Float16, columns, "k16.f32.f16.f16", "+f", ", 1, 1, 0, 0") \
  CK_WGMMA(BFloat16, columns, "k16.f32.bf16.bf16", "+f", ", 1, 1, 0, 0")

// start_product(element, sums, a, b, adds) overwrites the sums unless `adds`.
CK_WGMMA_ALL_TYPES(64)
CK_WGMMA_ALL_TYPES(128)
CK_WGMMA_ALL_TYPES(256)

#define CK_INTEGER_WGMMA(columns, types) \
  "wgmma.mma_async.sync.aligned.m64n" #columns "k32.s32." types " {" CK_NAMES_##columns "}, "
#define CK_ATTENTION_WGMMAS(columns, a_names)                                                                  \
  CK_DEVICE void first_product(int8_t, int32_t (&sums)[columns / 8][4], uint64_t a, uint64_t b) {              \
    [[maybe_unused]] uint32_t unused;                                                                          \
    asm volatile(CK_INTEGER_WGMMA(columns, "s8.s8") "%0, %1, 0;"                                               \
                 : "+l"(a), "+l"(b), "=r"(unused), CK_SUMS_##columns("=r", 0));                                \
  }                                                                                                            \
  CK_DEVICE void first_product(uint8_t, int32_t (&sums)[columns / 8][4], const uint32_t (&a)[4], uint64_t b) { \
    [[maybe_unused]] uint32_t unused[2];                                                                       \
    asm volatile(CK_INTEGER_WGMMA(columns, "u8.u8") a_names ", %0, 0;"                                         \
                 : "+l"(b), "=r"(unused[0]), "=r"(unused[1]), CK_SUMS_##columns("=r", 0)                       \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                                                \
  }                                                                                                            \
  CK_DEVICE void start_product(uint8_t, int32_t (&sums)[columns / 8][4], const uint32_t (&a)[4], uint64_t b,   \
                               uint32_t adds) {                                                                \
    [[maybe_unused]] uint32_t unused;                                                                          \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %1, 0;\n" CK_INTEGER_WGMMA(columns, "u8.u8") a_names    \
                 ", %0, adds; }"                                                                               \
                 : "+l"(b), "+r"(adds), "=r"(unused), CK_SUMS_##columns("+r", 0)                               \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                                                \
  }

// first_product overwrites the sums, whose registers are free until then. Products of uint8 take their left operand
// from registers, as in core/mma.cuh.
CK_ATTENTION_WGMMAS(64, "{%35, %36, %37, %38}")
CK_ATTENTION_WGMMAS(128, "{%67, %68, %69, %70}")

}  // namespace ck::sm90
