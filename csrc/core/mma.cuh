// ldmatrix and mma.sync, for sources of the tier `mma`. Each mma is M = 16 by N = 8, over 32 bytes of K.
//
// With g = lane / 4 and t = lane % 4, a lane's fragments are:
//   a[0], a[1]: bytes 4t to 4t + 3 of rows g and g + 8;  a[2], a[3]: bytes 16 + 4t on, of the same rows
//   b0, b1: the same two ranges of column g
//   acc[0], acc[1]: columns 2t and 2t + 1 of row g;  acc[2], acc[3]: of row g + 8
#pragma once

#include "core/dtype.h"
#include "platform/device.cuh"

namespace ck {

// The shared memory that a block may use on the smallest cards that run this code.
constexpr int kTuringSmemBytes = 64 * 1024;
constexpr int kRtxSmemBytes = 99 * 1024;

struct Int4 {};
struct UInt4ByInt4 {};
struct TensorFloat32 {};

// Four matrices of 8 rows by 16 bytes. Lane 8i + r gives the shared address of row r of matrix i, and gets bytes 4t to
// 4t + 3 of row g of each.
CK_DEVICE void ldmatrix_x4(uint32_t (&fragments)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
               : "r"(address)
               : "memory");
}

// The same for 16-bit elements, each matrix transposed: a lane gets rows 2t and 2t + 1 of column g.
CK_DEVICE void ldmatrix_x4_trans(uint32_t (&fragments)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
               : "r"(address)
               : "memory");
}

#define CK_MMA(shape_and_types, kind)                                                                        \
  asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : kind(acc[0]), kind(acc[1]), kind(acc[2]), kind(acc[3])                                               \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// Turing's integer mma is 8 x 8 over 16 bytes.
#define CK_MMA_IN_QUARTERS(shape_and_types)                                    \
  _Pragma("unroll") for (int i = 0; i < 4; ++i) {                              \
    asm("mma.sync.aligned." shape_and_types " {%0, %1}, {%2}, {%3}, {%0, %1};" \
        : "+r"(acc[i % 2 * 2]), "+r"(acc[i % 2 * 2 + 1])                       \
        : "r"(a[i]), "r"(i < 2 ? b0 : b1));                                    \
  }

CK_DEVICE void mma(int8_t, int32_t (&acc)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if CK_CUDA_ARCH >= 800
  CK_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
#else
  CK_MMA_IN_QUARTERS("m8n8k16.row.col.s32.s8.s8.s32")
#endif
}

CK_DEVICE void mma(uint8_t, int32_t (&acc)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if CK_CUDA_ARCH >= 800
  CK_MMA("m16n8k32.row.col.s32.u8.u8.s32", "+r");
#else
  CK_MMA_IN_QUARTERS("m8n8k16.row.col.s32.u8.u8.s32")
#endif
}

// From sm_90 on there are no INT4 tensor cores, so each nibble becomes the upper half of a byte. That shifts the
// accumulator left by this many bits.
constexpr int kInt4AccShift = CK_CUDA_ARCH >= 900 ? 8 : 0;

CK_DEVICE uint32_t even_nibbles_to_high(uint32_t word) { return word << 4 & 0xf0f0f0f0u; }
CK_DEVICE uint32_t odd_nibbles_to_high(uint32_t word) { return word & 0xf0f0f0f0u; }

#define CK_MMA_ON_BYTES(shape_and_types)                                                         \
  const auto on_bytes = [&](auto to_high) {                                                      \
    [&](const uint32_t (&a)[4], uint32_t b0, uint32_t b1) { CK_MMA(shape_and_types, "+r"); }(    \
        {to_high(a[0]), to_high(a[1]), to_high(a[2]), to_high(a[3])}, to_high(b0), to_high(b1)); \
  };                                                                                             \
  on_bytes([](uint32_t word) { return even_nibbles_to_high(word); });                            \
  on_bytes([](uint32_t word) { return odd_nibbles_to_high(word); });

CK_DEVICE void mma(Int4, int32_t (&acc)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if CK_CUDA_ARCH >= 900
  CK_MMA_ON_BYTES("m16n8k32.row.col.s32.s8.s8.s32")
#elif CK_CUDA_ARCH >= 800
  CK_MMA("m16n8k64.row.col.s32.s4.s4.s32", "+r");
#else
  CK_MMA_IN_QUARTERS("m8n8k32.row.col.s32.s4.s4.s32")
#endif
}

CK_DEVICE void mma(UInt4ByInt4, int32_t (&acc)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if CK_CUDA_ARCH >= 900
  CK_MMA_ON_BYTES("m16n8k32.row.col.s32.u8.s8.s32")
#elif CK_CUDA_ARCH >= 800
  CK_MMA("m16n8k64.row.col.s32.u4.s4.s32", "+r");
#else
  CK_MMA_IN_QUARTERS("m8n8k32.row.col.s32.u4.s4.s32")
#endif
}

CK_DEVICE void mma(Float16, float (&acc)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if CK_CUDA_ARCH >= 800
  CK_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
#else
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
        : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(i ? b1 : b0));
  }
#endif
}

// With float16 sums, which GeForce cards run at twice the rate. acc[0] has both columns of row g, and acc[1] of g + 8.
CK_DEVICE void mma(Float16, uint32_t (&acc)[2], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if CK_CUDA_ARCH >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%0, %1};"
      : "+r"(acc[0]), "+r"(acc[1])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    asm("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3}, {%4}, {%0, %1};"
        : "+r"(acc[0]), "+r"(acc[1])
        : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(i ? b1 : b0));
  }
#endif
}

// Turing has neither of these two: the host must decline unless the compiled architecture is 80 or later.
CK_DEVICE void mma(BFloat16, float (&acc)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if CK_CUDA_ARCH >= 800
  CK_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
#else
  __trap();
#endif
}

CK_DEVICE void mma(TensorFloat32, float (&acc)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if CK_CUDA_ARCH >= 800
  CK_MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
#else
  __trap();
#endif
}

#undef CK_MMA
#undef CK_MMA_ON_BYTES
#undef CK_MMA_IN_QUARTERS

}  // namespace ck
