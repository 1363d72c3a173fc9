// Rounding to small integers, and to 16-bit floats without overflow. ops/rounding.py has the latter in PyTorch.
#pragma once

#include "core/pack.cuh"

namespace ck {

// Adding this to a small number rounds it to an integer and leaves that in the low bits, at several times the rate of
// the rounding and conversion instructions.
constexpr float kIntegerRounder = 0x1.8p23f;

// NaN gives `least`.
CK_DEVICE float nearest_within(float value, float least, float most) {
  return (fminf(fmaxf(value, least), most) + kIntegerRounder) - kIntegerRounder;
}

// The low 22 bits are those of the integer, in two's complement.
CK_DEVICE uint32_t integer_bits(float whole) { return __float_as_uint(whole + kIntegerRounder); }

// A product that is rounded on its own, where a compiler would fuse it with the next sum.
CK_DEVICE float unfused_product(float a, float b) { return fmaf(a, b, 0.0f); }

// One test for a whole run keeps the rare cases below off the usual path.
template <class T, int N>
CK_DEVICE bool any_beyond(const Floats<N>& values) {
  if constexpr (std::is_same_v<T, float>) return false;
  float peak = 0.0f;
#pragma unroll
  for (int i = 0; i < N; ++i) peak = fmaxf(peak, fabsf(values[i]));
  return peak > Format<T>::kMax;
}

// For an intermediate result: what T cannot hold stays as it is.
template <class T, int N>
CK_DEVICE Floats<N> round_in_range(const Floats<N>& values) {
  const Floats<N> rounded = round_to<T>(values);
  if (!any_beyond<T>(values)) return rounded;
  return make_floats<N>([&](int i) { return fabsf(values[i]) > Format<T>::kMax ? values[i] : rounded[i]; });
}

// For a final result: finite values are brought into the range of T.
template <class T, int N>
CK_DEVICE Floats<N> saturate(const Floats<N>& values) {
  if (!any_beyond<T>(values)) return values;
  return make_floats<N>([&](int i) {
    const float size = fabsf(values[i]);
    return size > Format<T>::kMax && size <= FLT_MAX ? copysignf(Format<T>::kMax, values[i]) : values[i];
  });
}

}  // namespace ck
