// NVFP4: E2M1 codes, an e4m3 scale for each 16 columns, and a float32 scale for the tensor.
// The codes and scales equal those of ops/quant/nvfp4.py bit for bit.
#pragma once

#include "quant/block_scaled/kernels.cuh"
#include "quant/fp8/per_tensor.cuh"

namespace ck {

struct Float4E2M1;

template <>
struct Format<Float4E2M1> {
  static constexpr float kMax = 6.0f;

  // The magnitude's code, from half the magnitude. It rises in three straight pieces, and counted in float32's
  // smallest subnormals each sum is rounded to an integer, ties to even, which is also its bit pattern.
  static CK_DEVICE uint32_t from_half_magnitude(float half) {
    constexpr float kUnit = 0x1p-149f;
    const float to_two = __saturatef(half) * (4 * kUnit);
    const float to_four = fmaf(__saturatef(half - 1.0f), 2 * kUnit, to_two);
    return __float_as_uint(fmaf(__saturatef(half - 2.0f), kUnit, to_four));
  }

  // Of the top four bits. Placed in a float32, the fields read as the value over 2^126.
  static CK_DEVICE float top_to_float(uint32_t bits) {
    return __uint_as_float(static_cast<uint32_t>(static_cast<int32_t>(bits) >> 6) & 0x81c00000u) * 0x1p126f;
  }
};

namespace block_scaled {

struct Nvfp4 {
  static constexpr int kBlockSize = 16;
  static constexpr int kPerByte = 2;
  static constexpr int kQuantizeWidth = 16;

  const float* tensor_scale;
  bool hi_first;

  struct Quantizer {
    using E2M1 = Format<Float4E2M1>;

    float tensor_scale;
    bool hi_first;

    // Between the stored order, and the one with the first element in the lowest bits.
    CK_DEVICE uint32_t reorder(uint32_t word) const {
      return hi_first ? (word << 4 & 0xf0f0f0f0u) | (word >> 4 & 0x0f0f0f0fu) : word;
    }

    static CK_DEVICE uint32_t code_of(float half, Nearest, int) { return E2M1::from_half_magnitude(half); }

    static CK_DEVICE uint32_t code_of(float half, const StochasticRun& run, int index) {
      const float position = fminf(fminf(4.0f * half, 2.0f * half + 2.0f), fminf(half + 4.0f, 7.0f));
      return static_cast<uint32_t>(run.round(position, index));
    }

    template <int N, class Rounding>
    CK_DEVICE Quantized<N / 2> quantize(Floats<N> x, float amax, const Rounding& rounding) const {
      const float sixth = amax / E2M1::kMax;
      const float wanted = sixth == 0.0f ? 0.0f : sixth / tensor_scale;
      Quantized<N / 2> result = {{}, amax <= FLT_MAX ? Format<Float8E4M3>::from_floats(wanted, 0.0f) : 0x7fu};
      float scale_product = tensor_scale * Format<Float8E4M3>::to_floats(result.scale).x;
      if (!(scale_product > 0.0f)) return result;

      if (scale_product < 0x1p-60f || fmaxf(scale_product, amax) > 0x1p60f) {
        // Into the range where FloatDivisor is exact. What is clamped saturates anyway.
        const float shift = scale_product < 0x1p-60f ? 0x1p90f : scale_product > 0x1p60f ? 0x1p-90f : 1.0f;
        x = make_floats<N>([&](int i) { return copysignf(fminf(fabsf(x[i]) * shift, 0x1p63f), x[i]); });
        scale_product *= shift;
      }
      const FloatDivisor twice_scale(2.0f * scale_product);
#pragma unroll
      for (int first = 0; first < N; first += 8) {
        uint32_t word = 0;
#pragma unroll
        for (int i = first + 7; i >= first; --i) {
          const uint32_t code = code_of(twice_scale.divide(fabsf(x[i])), rounding, i);
          word = __funnelshift_l(__float_as_uint(x[i]), word, 1) * 8 + code;
        }
        result.codes.words[first / 8] = reorder(word);
      }
      return result;
    }

    template <class T, int N>
    CK_DEVICE Floats<N> dequantize(const Pack<uint8_t, N / 2>& codes, uint32_t scale) const {
      using fp8::DequantizeFp8;
      const Floats<1> relative = {Format<Float8E4M3>::to_floats(scale).x};
      const float scale_product = DequantizeFp8<Float8E4M3, float>::Map{tensor_scale}(relative)[0];
      const uint32_t word = reorder(codes.words[0]);
      const auto values = make_floats<N>([&](int i) { return E2M1::top_to_float(word << (28 - 4 * i)); });
      return typename DequantizeFp8<Float4E2M1, T>::Map{scale_product}(values);
    }
  };

  CK_DEVICE Quantizer prepare() const { return {*tensor_scale, hi_first}; }
};

}  // namespace block_scaled
}  // namespace ck
