// The forms of wgmma that 16-bit attention adds to those of core/sm90/wgmma.cuh.
#pragma once

#include "core/sm90/wgmma.cuh"

namespace ck::sm90 {

// The descriptor of an MN-major operand with the 128-byte swizzle: a row of 128 bytes for each k, and the next 128
// bytes of N `panel_bytes` on.
CK_DEVICE uint64_t smem_desc_mn_major(uint32_t address, uint64_t panel_bytes) {
  constexpr uint64_t kLeadingByteOffset = uint64_t{0x3fff} << 16;
  return (smem_desc_swizzle128(address) & ~kLeadingByteOffset) | panel_bytes / 16 << 16;
}

#define CK_NAMES_96 CK_NAMES_64 ", %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50"
#define CK_ACC_96(kind, i) CK_ACC_64(kind, i), CK_ACC_32(kind, i + 8)

CK_WGMMA(Float16, 32, "k16.f32.f16.f16", "+f", ", 1, 1, 0, 0")
CK_WGMMA(Float16, 96, "k16.f32.f16.f16", "+f", ", 1, 1, 0, 0")
CK_WGMMA(BFloat16, 32, "k16.f32.bf16.bf16", "+f", ", 1, 1, 0, 0")
CK_WGMMA(BFloat16, 96, "k16.f32.bf16.bf16", "+f", ", 1, 1, 0, 0")

#define CK_FLOAT_WGMMA(n, type) "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" CK_NAMES_##n "}, "
#define CK_FLOAT_ATTENTION_WGMMAS(Element, type, n, a_names)                                           \
  CK_DEVICE void wgmma_overwrite(Element, float (&acc)[n / 8][4], uint64_t a, uint64_t b) {            \
    [[maybe_unused]] uint32_t unused;                                                                  \
    asm volatile(CK_FLOAT_WGMMA(n, type) "%0, %1, 0, 1, 1, 0, 0;"                                      \
                 : "+l"(a), "+l"(b), "=r"(unused), CK_ACC_##n("=f", 0));                               \
  }                                                                                                    \
  CK_DEVICE void wgmma_mn_major(Element, float (&acc)[n / 8][4], const uint32_t (&a)[4], uint64_t b) { \
    [[maybe_unused]] uint32_t unused[2];                                                               \
    asm volatile(CK_FLOAT_WGMMA(n, type) a_names ", %0, 1, 1, 1, 1;"                                   \
                 : "+l"(b), "=r"(unused[0]), "=r"(unused[1]), CK_ACC_##n("+f", 0)                      \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                                        \
  }
#define CK_BOTH_FLOAT_TYPES(n, a_names)                 \
  CK_FLOAT_ATTENTION_WGMMAS(Float16, "f16", n, a_names) \
  CK_FLOAT_ATTENTION_WGMMAS(BFloat16, "bf16", n, a_names)

// wgmma_overwrite does not read `acc`. wgmma_mn_major adds to it, with A from registers and an MN-major B.
CK_BOTH_FLOAT_TYPES(32, "{%19, %20, %21, %22}")
CK_BOTH_FLOAT_TYPES(64, "{%35, %36, %37, %38}")
CK_BOTH_FLOAT_TYPES(96, "{%51, %52, %53, %54}")
CK_BOTH_FLOAT_TYPES(128, "{%67, %68, %69, %70}")

}  // namespace ck::sm90
