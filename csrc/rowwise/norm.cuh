// Normalization fused with modulation or with a gated residual.
#pragma once

#include "rowwise/normalize.cuh"
#include "rowwise/skeleton.cuh"

namespace ck::rowwise {

struct AdaLn {
  enum { kX, kScale, kShift, kOut, kTensors };
  static constexpr bool kScalarOnly = false;

  float eps;
  bool subtract_mean;

  template <class Row>
  CK_DEVICE void operator()(Row& row, const Span (&spans)[kTensors]) const {
    const Normalizer normalize = fit_normalizer(row, subtract_mean, eps);
    row.for_each_chunk([&](typename Row::Chunk chunk) {
      const auto x = row.input(chunk), scale = row.load(spans[kScale], chunk), shift = row.load(spans[kShift], chunk);
      row.store(spans[kOut], chunk,
                make_floats<Row::kWidth>([&](int i) { return fmaf(normalize(x[i]), 1.0f + scale[i], shift[i]); }));
    });
  }
};

struct RmsGatedResidual {
  enum { kActivation, kWeight, kResidual, kGate, kOut, kTensors };
  static constexpr bool kScalarOnly = false;

  float eps;

  template <class Row>
  CK_DEVICE void operator()(Row& row, const Span (&spans)[kTensors]) const {
    const auto residuals = row.prefetch(spans[kResidual]);
    const Normalizer normalize = fit_normalizer(row, false, eps);
    row.for_each_chunk([&](typename Row::Chunk chunk) {
      const auto x = row.input(chunk), weight = row.load(spans[kWeight], chunk);
      const auto gate = row.load(spans[kGate], chunk), residual = row.load(residuals, chunk);
      row.store(spans[kOut], chunk, make_floats<Row::kWidth>([&](int i) {
                  return fmaf(normalize(x[i]) * weight[i], gate[i], residual[i]);
                }));
    });
  }
};

}  // namespace ck::rowwise
