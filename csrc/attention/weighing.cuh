// The arithmetic of attention's weights that does not depend on how a warp holds them. All exponents are powers of 2.
#pragma once

#include <cfloat>

#include "attention/layout.cuh"
#include "core/exponential.cuh"
#include "core/rounding.cuh"

namespace ck::attention {

constexpr float kFullByte = 7.99435344f;  // log2(255)
// Sums are rescaled only when a peak has outgrown their reference by this much.
constexpr float kHeadroom = 16.0f;

// A lane's share of 16 queries by 64 keys.
using Scores = float[8][4];

CK_DEVICE float minus_infinity() { return __uint_as_float(0xff800000u); }

// The weighted sum of a channel's values, from that of its codes and the sum of the weights.
CK_DEVICE float decode_values(float code_sum, float total, float below, float above) {
  return fmaf(code_sum, (above + below) * (1.0f / 255.0f), -below * total);
}

// What a row's sums and its tail's are multiplied by. Its weights add up to `total` times `unit` times 2^reference.
struct Shares {
  float own, total, tail;

  static CK_DEVICE Shares of(float reference, float total, float unit, float2 tail) {
    const float top = fmaxf(reference, tail.x);
    const float own = power_of_two(reference - top) * unit, other = power_of_two(tail.x - top);
    const float whole = fmaf(total, own, tail.y * other), inverse = whole == 0.0f ? 0.0f : __fdividef(1.0f, whole);
    return {own * inverse, total * (own * inverse), other * inverse};
  }
};

// The codes of v reach a little beyond its range, and so perhaps beyond that of float16.
template <class T, int N>
CK_DEVICE void store_results(T* target, const Floats<N>& results) {
  store_floats(target, std::is_same_v<T, Float16> ? saturate<T>(results, FLT_MAX) : results);
}

}  // namespace ck::attention
