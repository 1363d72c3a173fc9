// Warp-wide matrix products, for sources of the tier `mma`. Each adds a 16 x 8 tile over 32 bytes of depth.
//
// With g = lane / 4 and t = lane % 4, a lane holds:
//   a[0], a[1]: bytes 4t to 4t + 3 of rows g and g + 8;  a[2], a[3]: bytes 16 + 4t on, of the same rows
//   b[0], b[1]: the same two runs of column g
//   sums[0], sums[1]: columns 2t and 2t + 1 of row g;  sums[2], sums[3]: of row g + 8
#pragma once

#include "core/dtype.h"
#include "platform/device.cuh"

namespace ck {

// What a block may use on the least of the cards that run this code.
constexpr int kTuringSharedBytes = 64 * 1024;
constexpr int kRtxSharedBytes = 99 * 1024;

struct Int4 {};
struct UInt4ByInt4 {};
struct TensorFloat32 {};

// Four tiles of 8 rows by 16 bytes. Lane 8i + r gives the shared address of row r of tile i, and gets bytes 4t to
// 4t + 3 of row g of each tile.
CK_DEVICE void load_tiles(uint32_t (&tiles)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(tiles[0]), "=r"(tiles[1]), "=r"(tiles[2]), "=r"(tiles[3])
               : "r"(address)
               : "memory");
}

// The same for 16-bit elements, each tile transposed: a lane gets rows 2t and 2t + 1 of column g.
CK_DEVICE void load_tiles_transposed(uint32_t (&tiles)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(tiles[0]), "=r"(tiles[1]), "=r"(tiles[2]), "=r"(tiles[3])
               : "r"(address)
               : "memory");
}

#define CK_MMA(shape_and_types, kind)                                                                        \
  asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : kind(sums[0]), kind(sums[1]), kind(sums[2]), kind(sums[3])                                           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// Turing's integer tiles are 8 x 8 over 16 bytes.
#define CK_MMA_IN_QUARTERS(shape_and_types)                                    \
  _Pragma("unroll") for (int i = 0; i < 4; ++i) {                              \
    asm("mma.sync.aligned." shape_and_types " {%0, %1}, {%2}, {%3}, {%0, %1};" \
        : "+r"(sums[i % 2 * 2]), "+r"(sums[i % 2 * 2 + 1])                     \
        : "r"(a[i]), "r"(i < 2 ? b0 : b1));                                    \
  }

CK_DEVICE void multiply_add(int8_t, int32_t (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if CK_CUDA_ARCH >= 800
  CK_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
#else
  CK_MMA_IN_QUARTERS("m8n8k16.row.col.s32.s8.s8.s32")
#endif
}

CK_DEVICE void multiply_add(uint8_t, int32_t (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if CK_CUDA_ARCH >= 800
  CK_MMA("m16n8k32.row.col.s32.u8.u8.s32", "+r");
#else
  CK_MMA_IN_QUARTERS("m8n8k16.row.col.s32.u8.u8.s32")
#endif
}

// From sm_90 on there are no 4-bit units, so each nibble becomes the upper half of a byte. That makes the sums 2 to
// this power too large.
constexpr int kInt4GainBits = CK_CUDA_ARCH >= 900 ? 8 : 0;

CK_DEVICE uint32_t even_nibbles_raised(uint32_t word) { return word << 4 & 0xf0f0f0f0u; }
CK_DEVICE uint32_t odd_nibbles_raised(uint32_t word) { return word & 0xf0f0f0f0u; }

#define CK_MMA_ON_BYTES(shape_and_types)                                                      \
  const auto on_bytes = [&](auto raised) {                                                    \
    [&](const uint32_t (&a)[4], uint32_t b0, uint32_t b1) { CK_MMA(shape_and_types, "+r"); }( \
        {raised(a[0]), raised(a[1]), raised(a[2]), raised(a[3])}, raised(b0), raised(b1));    \
  };                                                                                          \
  on_bytes([](uint32_t word) { return even_nibbles_raised(word); });                          \
  on_bytes([](uint32_t word) { return odd_nibbles_raised(word); });

CK_DEVICE void multiply_add(Int4, int32_t (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if CK_CUDA_ARCH >= 900
  CK_MMA_ON_BYTES("m16n8k32.row.col.s32.s8.s8.s32")
#elif CK_CUDA_ARCH >= 800
  CK_MMA("m16n8k64.row.col.s32.s4.s4.s32", "+r");
#else
  CK_MMA_IN_QUARTERS("m8n8k32.row.col.s32.s4.s4.s32")
#endif
}

CK_DEVICE void multiply_add(UInt4ByInt4, int32_t (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if CK_CUDA_ARCH >= 900
  CK_MMA_ON_BYTES("m16n8k32.row.col.s32.u8.s8.s32")
#elif CK_CUDA_ARCH >= 800
  CK_MMA("m16n8k64.row.col.s32.u4.s4.s32", "+r");
#else
  CK_MMA_IN_QUARTERS("m8n8k32.row.col.s32.u4.s4.s32")
#endif
}

CK_DEVICE void multiply_add(Float16, float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if CK_CUDA_ARCH >= 800
  CK_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
#else
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(i ? b1 : b0));
  }
#endif
}

// Turing has neither of these two: the host must decline unless the compiled architecture is 80 or later.
CK_DEVICE void multiply_add(BFloat16, float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if CK_CUDA_ARCH >= 800
  CK_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
#else
  __trap();
#endif
}

CK_DEVICE void multiply_add(TensorFloat32, float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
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
