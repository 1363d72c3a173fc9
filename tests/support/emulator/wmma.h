// The WMMA builtins of RDNA3 and RDNA4, for 32 lanes.
//
// A lane has row or column lane % 16 of each operand. On RDNA3 it has all of K, and the accumulator of every second
// row; on RDNA4, half of K, and that of 8 adjacent rows. Both operands order K alike, so no sum shows that order.
#pragma once

#include "hip/hip_runtime.h"

// `element(words, operand, index)` reads one of the kOwn values in a lane's fragment of operand 0 or 1.
template <int kGeneration, int kOwn, class Fragment, class Acc, class Element>
Acc emulated_wmma(Fragment a, Fragment b, Acc acc, Element element) {
  Offer operands[2][32];
  for (int operand = 0; operand < 2; ++operand) {
    Offer own = {};
    memcpy(own.data(), operand ? &b : &a, sizeof(Fragment));
    std::copy_n(exchange(own), 32, operands[operand]);
  }
  const int half = own_lane() / 16, column = own_lane() % 16;
  for (int i = 0; i < 8; ++i) {
    const int row = (kGeneration == 11) != swaps_wmma_rows ? 2 * i + half : 8 * half + i;
    for (int k = 0; k < (kGeneration == 11 ? kOwn : 2 * kOwn); ++k) {
      const int first = 16 * (kGeneration == 11 ? half : k / kOwn);
      acc[i] += element(operands[0][first + row], 0, k % kOwn) * element(operands[1][first + column], 1, k % kOwn);
    }
  }
  // RDNA3 may read either half's copy, so they must agree.
  const int other = own_lane() ^ 16;
  if (kGeneration == 11 &&
      (operands[0][other] != operands[0][own_lane()] || operands[1][other] != operands[1][own_lane()]))
    return Acc{} - 1;
  return acc;
}

template <int kGeneration, int kBits, int kK, class Fragment, class Acc>
Acc integer_wmma(bool a_is_signed, Fragment a, bool b_is_signed, Fragment b, Acc acc, bool) {
  constexpr int kOwn = kGeneration == 11 ? kK : kK / 2;
  static_assert(8 * sizeof(Fragment) == kOwn * kBits);
  return emulated_wmma<kGeneration, kOwn>(a, b, acc, [&](const Offer& words, int operand, int index) -> int {
    const uint32_t on_top = words[index * kBits / 32] << (32 - kBits - index * kBits % 32);
    return (operand ? b_is_signed : a_is_signed) ? static_cast<int32_t>(on_top) >> (32 - kBits)
                                                 : on_top >> (32 - kBits);
  });
}

template <int kGeneration, bool kIsBFloat16, class Fragment, class Acc>
Acc float_wmma(Fragment a, Fragment b, Acc acc) {
  constexpr int kOwn = kGeneration == 11 ? 16 : 8;
  static_assert(sizeof(Fragment) == 2 * kOwn);
  return emulated_wmma<kGeneration, kOwn>(a, b, acc, [](const Offer& words, int, int index) {
    const uint16_t bits = words[index / 2] >> index % 2 * 16;
    return kIsBFloat16 ? __uint_as_float(bits << 16) : static_cast<float>(__builtin_bit_cast(_Float16, bits));
  });
}

#define __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32 integer_wmma<11, 8, 16>
#define __builtin_amdgcn_wmma_i32_16x16x16_iu4_w32 integer_wmma<11, 4, 16>
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32 float_wmma<11, false>
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32 float_wmma<11, true>
#define __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12 integer_wmma<12, 8, 16>
#define __builtin_amdgcn_wmma_i32_16x16x32_iu4_w32_gfx12 integer_wmma<12, 4, 32>
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12 float_wmma<12, false>
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12 float_wmma<12, true>
