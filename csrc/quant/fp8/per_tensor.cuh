// FP8 with one scale per tensor. The scale is read on the device, so nothing waits for it.
#pragma once

#include "core/divide.cuh"
#include "quant/fp8/elementwise.cuh"

namespace ck::fp8 {

// F(clamp(x / scale)).
template <class T, class F>
struct QuantizeFp8 {
  using In = T;
  using Out = F;

  const float* scale;
  float* scale_copy;  // may be null

  struct Map {
    float scale;
    FloatDivisor divisor;

    template <int N>
    CK_DEVICE Floats<N> operator()(const Floats<N>& x) const {
      if (scale >= 0x1p-60f && scale <= 0x1p60f) {
        return make_floats<N>([&](int i) {
          // Far beyond the format's range the estimate saturates just as well, and infinity would spoil the correction.
          const float estimate = divisor.estimate(x[i]);
          return fabsf(estimate) < 0x1p20f ? divisor.divide(x[i]) : estimate;
        });
      }
      // The scale of an all-zero tensor is zero, and its zeros stay zeros.
      const float nonzero = scale == 0.0f ? 0x1p-149f : scale;
      return make_floats<N>([&](int i) { return x[i] / nonzero; });
    }
  };

  CK_DEVICE Map prepare() const {
    const float value = *scale;
    if (scale_copy && blockIdx.x == 0 && threadIdx.x == 0) *scale_copy = value;
    return {value, FloatDivisor(value)};
  }
};

// T(x * scale). A product of finite factors saturates.
template <class F, class T>
struct DequantizeFp8 {
  using In = F;
  using Out = T;

  AnyFloats scale;

  struct Map {
    float scale;

    template <int N>
    CK_DEVICE Floats<N> operator()(const Floats<N>& x) const {
      constexpr float kLimit = Format<T>::kMax;
      if (fabsf(scale) * Format<F>::kMax <= kLimit) return make_floats<N>([&](int i) { return x[i] * scale; });
      return make_floats<N>([&](int i) {
        const bool finite = fabsf(x[i]) <= FLT_MAX && fabsf(scale) <= FLT_MAX;
        return finite ? fminf(fmaxf(x[i] * scale, -kLimit), kLimit) : x[i] * scale;
      });
    }
  };

  CK_DEVICE Map prepare() const { return {scale.at(0)}; }
};

}  // namespace ck::fp8
