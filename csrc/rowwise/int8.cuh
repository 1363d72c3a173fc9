// INT8 quantization with one scale per row. The codes equal those of ops/int8.py bit for bit.
#pragma once

#include "core/random.cuh"
#include "rowwise/skeleton.cuh"

namespace ck::rowwise {

template <bool kStochastic>
struct QuantizeInt8 {
  enum { kX, kTensors };
  static constexpr bool kScalarOnly = false;

  int8_t* codes;
  float* scales;
  uint32_t noise_key;

  template <class Row>
  CK_DEVICE void operator()(Row& row, const Span (&)[kTensors]) const {
    using T = typename Row::Element;
    constexpr int kWidth = Row::kWidth;
    const float peak = row.reduce(MaxMagnitude{}, [](float x) { return magnitude(x); });
    const float scale = MaxMagnitude{}(peak / 127.0f, 1e-30f);
    if (row.is_first_thread()) scales[row.number] = scale;

    // Stored checkpoints were made by dividing in T. A scale too small for T to hold stays in float32.
    const bool divide_in_t = !kStochastic && scale >= Format<T>::kMinNormal;
    const FloatDivisor step(divide_in_t ? round_to<T>(Floats<1>{scale})[0] : scale);
    const RowNoise noise(noise_key, row.number);
    int8_t* const target = codes + int64_t{row.number} * row.columns;
    row.for_each_chunk([&](typename Row::Chunk chunk) {
      const auto x = row.input(chunk);
      auto steps = make_floats<kWidth>([&](int i) {
        // No quotient of two bfloat16 lies close enough to a rounding boundary to need the correction.
        return std::is_same_v<T, BFloat16> && !kStochastic ? step.estimate(x[i]) : step.divide(x[i]);
      });
      if constexpr (kStochastic) {
        steps = make_floats<kWidth>([&](int i) {
          const float below = floorf(steps[i]);
          return noise.at(chunk.column + i) < steps[i] - below ? below + 1.0f : below;
        });
      } else {
        steps = round_to<T>(steps);
      }
      // No step is below -128. A row with NaN or infinity says so in its scale, and its codes are zero.
      const auto pack =
          Pack<int8_t, kWidth>::encode(make_floats<kWidth>([&](int i) { return fminf(steps[i], 127.0f); }));
      (scale <= FLT_MAX ? pack : Pack<int8_t, kWidth>{}).store(target + chunk.column);
    });
  }
};

}  // namespace ck::rowwise
