// Counter-based noise for stochastic rounding. ops/noise.py computes the same bits.
#pragma once

#include "platform/device.cuh"

namespace ck {

class RowNoise {
 public:
  CK_DEVICE RowNoise(uint32_t key, uint32_t row) : key_(mix(key + row * kGoldenRatio)) {}

  // Uniform in [0, 1).
  CK_DEVICE float at(uint32_t column) const { return (mix(key_ ^ column * kGoldenRatio) >> 8) * 0x1p-24f; }

 private:
  static constexpr uint32_t kGoldenRatio = 0x9e3779b9u;

  // MurmurHash3's finalizer constants.
  static CK_DEVICE uint32_t mix(uint32_t bits) {
    bits = (bits ^ bits >> 16) * 0x85ebca6bu;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
    return bits ^ bits >> 16;
  }

  uint32_t key_;
};

}  // namespace ck
