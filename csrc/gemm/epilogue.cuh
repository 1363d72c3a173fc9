// From the sums of a product to a layer's result, in float32 and rounded once:
// residual + residual_scale * (sum * (row_scale * weight_scale) + bias). An int32 result gets the sums themselves.
#pragma once

#include "core/pack.cuh"

namespace ck::gemm {

// One value for each column or one for all. Absent if there is no data.
struct PerColumn {
  AnyFloats values = {};
  int64_t step = 0;

  CK_DEVICE const void* address(int column) const {
    return static_cast<const char*>(values.data) + column * step * (values.dtype == DType::kFloat32 ? 4 : 2);
  }
  CK_DEVICE uint32_t load_bits(int column) const { return values.data ? values.load_bits(column * step) : 0; }
  CK_DEVICE float from_bits(uint32_t bits, float absent) const { return values.data ? values.from_bits(bits) : absent; }
  CK_DEVICE float at(int column, float absent) const { return from_bits(load_bits(column), absent); }
};

// Row by row, as far apart as `stride` says.
struct FloatRows {
  AnyFloats values = {};
  int64_t stride = 0;

  template <class T>
  CK_DEVICE T* at(int row, int column) const {
    return static_cast<T*>(values.data) + row * stride + column;
  }
  template <int N>
  CK_DEVICE Floats<N> load(int row, int column) const {
    return values.load<N>(row * stride + column);
  }
  template <int N>
  CK_DEVICE void store(int row, int column, const Floats<N>& run) const {
    values.store(row * stride + column, run);
  }
};

struct Epilogue {
  int rows = 0, columns = 0;
  const float* row_scales = nullptr;
  PerColumn weight_scale, bias, residual_scale;
  FloatRows residual, out;
  int run = 1;  // the rows of both are made of whole, aligned runs of this many columns: 1, 2, 4 or 8

  CK_DEVICE bool has_residual() const { return residual.values.data; }
  CK_DEVICE bool keeps_sums() const { return out.values.dtype == DType::kInt32; }
  CK_DEVICE float row_scale(int row) const { return row_scales ? row_scales[row] : 1.0f; }

  template <class Sum>
  static CK_DEVICE float scaled(Sum sum, float row_scale, float weight_scale, float bias) {
    return fmaf(static_cast<float>(sum), row_scale * weight_scale, bias);
  }

  // For kernels with few results.
  template <class Sum>
  CK_DEVICE void finish_one(int row, int column, Sum sum, bool is_nan) const {
    if (keeps_sums()) {
      *out.at<Sum>(row, column) = sum;
      return;
    }
    float y = scaled(sum, row_scale(row), weight_scale.at(column, 1.0f), bias.at(column, 0.0f));
    if (has_residual()) y = fmaf(residual_scale.at(column, 1.0f), y, residual.load<1>(row, column)[0]);
    out.store(row, column, Floats<1>{is_nan ? __uint_as_float(0x7fc00000u) : y});
  }
};

}  // namespace ck::gemm
