// Exchanges among the 4 lanes that share a row, as they do in NVIDIA's matrix instructions.
#pragma once

#include "platform/lanes.cuh"

namespace ck {

// Word j of lane i changes places with word i of lane j, within each 4 lanes.
CK_DEVICE void transpose_in_quads(uint32_t (&words)[4]) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool upper = threadIdx.x & distance;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & distance) continue;
      uint32_t &first = words[low], &second = words[low + distance];
      const uint32_t traded = shuffle_word(upper ? first : second, distance);
      first = upper ? traded : first, second = upper ? second : traded;
    }
  }
}

CK_DEVICE float max_in_quad(float x) {
  x = fmaxf(x, shuffle_xor(x, 1));
  return fmaxf(x, shuffle_xor(x, 2));
}

CK_DEVICE float sum_in_quad(float x) {
  x += shuffle_xor(x, 1);
  return x + shuffle_xor(x, 2);
}

}  // namespace ck
