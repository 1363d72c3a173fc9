// The softmax arithmetic that does not depend on the fragment layout. Scores are in base 2.
#pragma once

#include <cfloat>

#include "attention/layout.cuh"
#include "core/exponential.cuh"
#include "core/rounding.cuh"

namespace ck::attention {

constexpr float kLog2Of255 = 7.99435344f;  // the largest probability of a step becomes 255
// Lazy rescaling: the accumulator is rescaled only when a step's max exceeds the running max by this much.
constexpr float kRescaleThreshold = 16.0f;

// A lane's fragment of the scores of 16 queries by 64 keys.
using Scores = float[8][4];

CK_DEVICE float negative_infinity() { return __uint_as_float(0xff800000u); }

// A finite bias must not overflow to -inf: a row of the dtype's minimum weighs all keys alike, and does not mask them.
CK_DEVICE float with_bias(float score, float bias) {
#if defined(CK_HIP)
  const float sum = fmaf(bias, kLog2E, score);
  return sum < -FLT_MAX && bias >= -FLT_MAX ? -FLT_MAX : sum;
#else
  return __fmaf_rz(bias, kLog2E, score);  // rounding toward zero overflows to -FLT_MAX
#endif
}

// One channel of PV, from the accumulator over V's codes and the row sum.
CK_DEVICE float dequantize_acc(float code_acc, float row_sum, float negated_min, float range_max) {
  return fmaf(code_acc, (range_max + negated_min) * (1.0f / 255.0f), -negated_min * row_sum);
}

// Normalizes a row and merges it with its tail. Its probabilities add up to row_sum * unit * 2^row_max.
struct OutputScales {
  float acc_scale, sum_scale, tail_scale, lse;

  static CK_DEVICE OutputScales of(float row_max, float row_sum, float unit, float2 tail) {
    const float joint_max = fmaxf(row_max, tail.x);
    const float own_scale = fast_exp2(row_max - joint_max) * unit, other_scale = fast_exp2(tail.x - joint_max);
    const float denominator = fmaf(row_sum, own_scale, tail.y * other_scale),
                inverse = denominator == 0.0f ? 0.0f : __fdividef(1.0f, denominator);
    return {own_scale * inverse, row_sum * (own_scale * inverse), other_scale * inverse,
            (joint_max + log2f(denominator)) * (1 / kLog2E)};
  }
};

// V's codes reach a little beyond its range, and so perhaps beyond that of float16.
template <class T, int N>
CK_DEVICE Pack<T, N> pack_results(const Floats<N>& results) {
  return Pack<T, N>::from_floats(std::is_same_v<T, Float16> ? saturate<T>(results, FLT_MAX) : results);
}

}  // namespace ck::attention
