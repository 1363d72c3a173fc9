// The online softmax of a warp's 16 rows, for both tiers. Scores and sums lie in registers as in core/mma.cuh, and all
// exponents are powers of 2.
//
// Weights become uint8 relative to the largest of their own step, so that a row's peak costs no other step its
// precision. Their products with v are then integers from 0 to 2^24, and such an integer's bits, read as a float, are
// exactly 2^-149 times its value. So one multiply-add converts, scales and sums it.
#pragma once

#include <cfloat>

#include "attention/layout.cuh"
#include "core/quads.cuh"
#include "core/rounding.cuh"

namespace ck::attention {

CK_DEVICE float minus_infinity() { return __uint_as_float(0xff800000u); }

CK_DEVICE float power_of_two(float exponent) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
}

// No load is moved above this. Left alone, the assembler starts so many at once that it spills the sums.
CK_DEVICE void limit_hoisting() { __syncwarp(); }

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

// A warp's weights for kBlocks blocks of keys: the left operands of their products with v.
template <int kBlocks>
using Weights = uint32_t[2 * kBlocks][4];

// A step's weights as exponents, shifted so that the largest of each row makes a full byte.
template <int kBlocks>
struct Exponents {
  float values[8 * kBlocks][4];
  float peaks[2];  // before the shift

  // The usual step, in which every key counts. `scales` has that of each block, for the lane's two rows.
  CK_DEVICE void set(const int32_t (&scores)[8 * kBlocks][4], const float (&scales)[kBlocks][2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int32_t tops[kBlocks];
      float own_peaks[kBlocks];
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        int32_t& top = tops[block];
        top = max(scores[8 * block][2 * half], scores[8 * block][2 * half + 1]);
#pragma unroll
        for (int j = 8 * block + 1; j < 8 * block + 8; ++j)
          top = __vimax3_s32(top, scores[j][2 * half], scores[j][2 * half + 1]);
        own_peaks[block] = __fmul_rn(static_cast<float>(top), scales[block][half]);
      }
      peaks[half] = max_in_quad(fmaxf(own_peaks[0], own_peaks[kBlocks - 1]));
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        // Less a score, these are the bits of 1 + (top - score) / 2^23. Subtracting before scaling keeps the largest
        // weight from vanishing however large the scores are.
        const uint32_t bits = tops[block] + __float_as_uint(1.0f);
        const float slope = scales[block][half] * 0x1p23f;
        const float offset = slope + ((own_peaks[block] - peaks[half]) + kFullByte);
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          const int j = 8 * block + i / 2, k = 2 * half + i % 2;
          values[j][k] = fmaf(__uint_as_float(bits - scores[j][k]), -slope, offset);
        }
      }
    }
  }

  // For any other step, once `values` has its exponents. Minus infinity removes a key.
  CK_DEVICE void shift() {
    peaks[0] = peaks[1] = -FLT_MAX;
#pragma unroll
    for (int i = 0; i < 32 * kBlocks; ++i) peaks[i % 4 / 2] = fmaxf(peaks[i % 4 / 2], values[i / 4][i % 4]);
    peaks[0] = max_in_quad(peaks[0]), peaks[1] = max_in_quad(peaks[1]);
#pragma unroll
    for (int i = 0; i < 32 * kBlocks; ++i) values[i / 4][i % 4] = (values[i / 4][i % 4] - peaks[i % 4 / 2]) + kFullByte;
  }

 private:
  static constexpr float kFullByte = 7.99435344f;  // log2(255)
};

template <int kDim>
class Softmax {
 public:
  float sums[kDim / 8][4] = {};

  template <int kBlocks>
  CK_DEVICE void weigh(const Exponents<kBlocks>& exponents, Weights<kBlocks>& weights) {
    uint32_t totals[2] = {};
#pragma unroll
    for (int index = 0; index < 8 * kBlocks; ++index) {
      const int pair = index / 2, half = index % 2;
      const auto weight = [&](int i) { return power_of_two(exponents.values[2 * pair + i / 2][2 * half + i % 2]); };
      const uint32_t word = weights[pair / 2][index % 4] = to_bytes(weight(0), weight(1), weight(2), weight(3));
      // The rounded weights, so that whatever all values share comes through exactly.
      totals[half] = __dp4a(word, 0x01010101u, totals[half]);
    }
    const float (&peaks)[2] = exponents.peaks;
    // Ahead of the branch, or the compiler finds them only after the products, which then all wait in registers.
    set_factors(peaks);
    if (any_lane(peaks[0] - references_[0] > kHeadroom || peaks[1] - references_[1] > kHeadroom)) {
      rescale(peaks);
      set_factors(peaks);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half)
      totals_[half] = fmaf(__uint_as_float(totals[half]), factors_[half], totals_[half]);
  }

  // A byte cannot hold NaN, so a scale that is not finite spoils the row's total instead.
  CK_DEVICE void note_scale(int half, float scale) { totals_[half] = fmaf(scale, 0.0f, totals_[half]); }

  // The step's products for 8 channels.
  CK_DEVICE void add(int tile, const int32_t (&products)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[tile][i] = fmaf(__int_as_float(products[i]), factors_[i / 2], sums[tile][i]);
  }

  // A row's weights add up to this times 2^reference. `sums` are in the same units, times the codes of v.
  CK_DEVICE float total(int half) const { return sum_in_quad(totals_[half]); }
  CK_DEVICE float reference(int half) const { return references_[half]; }
  static constexpr float kUnit = 0x1p49f / 255.0f;

 private:
  // The sums are rescaled only when a peak has outgrown the reference by this much.
  static constexpr float kHeadroom = 16.0f;
  // Lifts the products out of the subnormal range. kUnit undoes it.
  static constexpr float kLift = 100.0f;

  CK_DEVICE void set_factors(const float (&peaks)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) factors_[half] = power_of_two((peaks[half] - references_[half]) + kLift);
  }

  CK_DEVICE void rescale(const float (&peaks)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float raised = fmaxf(references_[half], peaks[half]), shrink = power_of_two(references_[half] - raised);
      references_[half] = raised, totals_[half] *= shrink;
#pragma unroll
      for (int i = 0; i < kDim / 4; ++i) sums[i / 2][2 * half + i % 2] *= shrink;
    }
  }

  float references_[2] = {-FLT_MAX, -FLT_MAX}, totals_[2] = {}, factors_[2] = {};
};

// The weighted sum of a channel's values, from that of its codes and the sum of the weights.
CK_DEVICE float decode_values(float code_sum, float total, float below, float above) {
  return fmaf(code_sum, (above + below) * (1.0f / 255.0f), -below * total);
}

}  // namespace ck::attention
