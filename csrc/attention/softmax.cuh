// The online softmax of a warp's 16 rows, in the tiers `mma` and `sm90`. Scores and sums lie as in core/mma.cuh.
//
// Weights become uint8 relative to the largest of their own block, so that a row's peak costs no other block its
// precision. Their products with v are then integers from 0 to 2^24, and such an integer's bits, read as a float, are
// exactly 2^-149 times its value. So one multiply-add converts, scales and sums it.
#pragma once

#include "attention/weighing.cuh"
#include "core/quads.cuh"
#include "core/scheduling.cuh"

namespace ck::attention {

// Rounds and saturates numbers that are not negative.
CK_DEVICE uint32_t to_bytes(float a, float b, float c, float d) {
#if CK_CUDA_ARCH >= 860
  // These cards do each conversion and packing of two in one instruction.
  uint32_t word;
  asm("{ .reg .s32 a, b, c, d; .reg .b32 high;\n"
      "cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2; cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4;\n"
      "cvt.pack.sat.u8.s32.b32 high, d, c, 0; cvt.pack.sat.u8.s32.b32 %0, b, a, high; }"
      : "=r"(word)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return word;
#else
  const auto byte = [](float x) { return integer_bits(fminf(x, 255.0f)); };
  return low_bytes(byte(a), byte(b), byte(c), byte(d));
#endif
}

// A warp's weights for a block of keys.
struct Weights {
  uint32_t words[2][4];  // the left operands of the products with v
  float factors[2];      // of each row
  // Known to be zero only once all words are. What adds this to an address cannot start earlier, and hold registers.
  uint32_t zero;
};

// A step's weights as exponents, shifted so that each row's largest in each block makes a full byte. They are worked
// out only when asked for, so that the work fills the waits for the powers.
template <int kBlocks>
class Exponents {
 public:
  int32_t scores[8 * kBlocks][4];
  float peaks[kBlocks][2];  // before the shift

  // The usual step, in which every key counts. `scales` has that of each block, for the lane's two rows.
  CK_DEVICE void scale(const float (&scales)[kBlocks][2]) {
#pragma unroll
    for (int index = 0; index < 2 * kBlocks; ++index) {
      const int block = index / 2, half = index % 2;
      int32_t top = max(scores[8 * block][2 * half], scores[8 * block][2 * half + 1]);
#pragma unroll
      for (int j = 8 * block + 1; j < 8 * block + 8; ++j)
        top = __vimax3_s32(top, scores[j][2 * half], scores[j][2 * half + 1]);
      const float own_peak = __fmul_rn(static_cast<float>(top), scales[block][half]);
      const float peak = peaks[block][half] = max_in_quad(own_peak), slope = scales[block][half] * 0x1p23f;
      // Less a score, these are the bits of 1 + (top - score) / 2^23. Subtracting before scaling keeps the largest
      // weight from vanishing however large the scores are.
      lines_[block][half] = {top + __float_as_uint(1.0f), slope, slope + ((own_peak - peak) + kFullByte)};
    }
  }

  // For any other step. Minus infinity removes a key.
  CK_DEVICE void set(int block, const Scores& exponents) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float peak = -FLT_MAX;
#pragma unroll
      for (int i = 0; i < 16; ++i) peak = fmaxf(peak, exponents[i / 2][2 * half + i % 2]);
      peak = peaks[block][half] = max_in_quad(peak);
      lines_[block][half] = {0, -1.0f, kFullByte};
#pragma unroll
      for (int i = 0; i < 16; ++i)
        scores[8 * block + i / 2][2 * half + i % 2] = 0u - __float_as_uint(exponents[i / 2][2 * half + i % 2] - peak);
    }
  }

  CK_DEVICE float at(int tile, int i) const {
    const Line& line = lines_[tile / 8][i / 2];
    return fmaf(__uint_as_float(line.bits - scores[tile][i]), -line.slope, line.offset);
  }

 private:
  struct Line {
    uint32_t bits;
    float slope, offset;
  };

  Line lines_[kBlocks][2];
};

template <int kDim>
class Softmax {
 public:
  float sums[kDim / 8][4] = {};

  // Makes room for a step's weights.
  template <int kBlocks>
  CK_DEVICE void admit(const Exponents<kBlocks>& exponents) {
    const auto peak = [&](int half) { return fmaxf(exponents.peaks[0][half], exponents.peaks[kBlocks - 1][half]); };
    if (!any_lane(peak(0) - references_[0] > kHeadroom || peak(1) - references_[1] > kHeadroom)) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float raised = fmaxf(references_[half], peak(half)), shrink = power_of_two(references_[half] - raised);
      references_[half] = raised, totals_[half] *= shrink;
#pragma unroll
      for (int i = 0; i < kDim / 4; ++i) sums[i / 2][2 * half + i % 2] *= shrink;
    }
  }

  template <int kBlocks>
  CK_DEVICE Weights weigh(const Exponents<kBlocks>& exponents, int block) {
    Weights weights;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      weights.factors[half] = power_of_two((exponents.peaks[block][half] - references_[half]) + kLift);
    uint32_t totals[2] = {};
#pragma unroll
    for (int index = 0; index < 8; ++index) {
      const int tile = 8 * block + index / 2 * 2, half = index % 2;
      const auto weight = [&](int i) { return power_of_two(exponents.at(tile + i / 2, 2 * half + i % 2)); };
      const uint32_t word = weights.words[index / 4][index % 4] = to_bytes(weight(0), weight(1), weight(2), weight(3));
      // The rounded weights, so that whatever all values share comes through exactly.
      totals[half] = __dp4a(word, 0x01010101u, totals[half]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half)
      totals_[half] = fmaf(__uint_as_float(totals[half]), weights.factors[half], totals_[half]);
    weights.zero = (totals[0] + totals[1]) >> 31;
    return weights;
  }

  // A byte cannot hold NaN, so a scale that is not finite spoils the row's total instead.
  CK_DEVICE void note_scale(int half, float scale) { totals_[half] = fmaf(scale, 0.0f, totals_[half]); }

  // A block's products for 8 channels.
  CK_DEVICE void add(int tile, const int32_t (&products)[4], const Weights& weights) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      sums[tile][i] = fmaf(__int_as_float(products[i]), weights.factors[i / 2], sums[tile][i]);
  }

  // A row's weights add up to this times 2^reference. `sums` are in the same units, times the codes of v.
  CK_DEVICE float total(int half) const { return sum_in_quad(totals_[half]); }
  CK_DEVICE float reference(int half) const { return references_[half]; }
  static constexpr float kUnit = 0x1p49f / 255.0f;

 private:
  // Lifts the products out of the subnormal range. kUnit undoes it.
  static constexpr float kLift = 100.0f;

  float references_[2] = {-FLT_MAX, -FLT_MAX}, totals_[2] = {};
};

}  // namespace ck::attention
