// MXFP8: e4m3 data, and a power of two for each 32 columns. The results equal those of ops/quant/mxfp8.py bit for bit.
#pragma once

#include "quant/block_scaled/kernels.cuh"
#include "quant/fp8/per_tensor.cuh"

namespace ck::block_scaled {

struct Mxfp8 {
  static constexpr int kBlockSize = 32;
  static constexpr int kPerByte = 1;
  static constexpr int kQuantizeWidth = 8;

  template <int N, class Rounding>
  CK_DEVICE Quantized<N> quantize(const Floats<N>& x, float amax, const Rounding& rounding) const {
    if (amax == 0.0f) return {};
    // 448 is 1.75 * 2^8, and the addend carries into the exponent just where the significand is above 1.75.
    const uint32_t exponent = max((__float_as_uint(amax) + 0x1fffffu) >> 23, 9u) - 8;
    const bool finite = amax <= FLT_MAX;
    const float reciprocal = finite ? __uint_as_float((254 - exponent) << 23) : 0.0f;
    const auto values = make_floats<N>([&](int i) { return rounded(x[i] * reciprocal, rounding, i); });
    const auto data = Pack<Float8E4M3, N>::from_floats(values);
    return {same_bits<uint8_t>(data), finite ? exponent : 255u};
  }

  template <class T, int N>
  CK_DEVICE Floats<N> dequantize(const Pack<uint8_t, N>& codes, uint32_t scale) const {
    using Scale = typename fp8::DequantizeFp8<Float8E4M3, T>::Map;
    return Scale{__uint_as_float(scale << 23)}(same_bits<Float8E4M3>(codes).to_floats());
  }

  CK_DEVICE Mxfp8 prepare() const { return {}; }

 private:
  // The conversion itself rounds to nearest.
  static CK_DEVICE float rounded(float value, Nearest, int) { return value; }

  static CK_DEVICE float rounded(float value, const StochasticRun& run, int index) {
    // The spacing of e4m3 is an eighth of the power of two below, and at least 2^-9.
    const uint32_t step = max(__float_as_uint(value) >> 23 & 0xffu, 127u - 6) - 3;
    const float steps = run.round(fabsf(value) * __uint_as_float((254 - step) << 23), index);
    return copysignf(steps * __uint_as_float(step << 23), value);
  }

  template <class To, class From, int N>
  static CK_DEVICE Pack<To, N> same_bits(const Pack<From, N>& source) {
    Pack<To, N> target;
#pragma unroll
    for (int i = 0; i < Pack<To, N>::kWords; ++i) target.words[i] = source.words[i];
    return target;
  }
};

}  // namespace ck::block_scaled
