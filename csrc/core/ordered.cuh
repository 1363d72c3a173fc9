// Floats as unsigned integers of the same order, for atomicMax. Zero is below all numbers.
#pragma once

#include "platform/device.cuh"

namespace ck {

CK_DEVICE uint32_t ordered(float value) {
  const uint32_t bits = __float_as_uint(value);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

CK_DEVICE float unordered(uint32_t bits) { return __uint_as_float(bits >> 31 ? bits ^ 1u << 31 : ~bits); }

}  // namespace ck
