// The row-wise steps between two GEMMs in one pass. A row is either normalized and modulated, or activated and gated,
// and is then stored as floats, as FP8, or rotated and quantized to INT8. All arithmetic is float32.
#pragma once

#include "core/exponential.cuh"
#include "core/rounding.cuh"
#include "core/scheduling.cuh"
#include "quant/int8/quantize.cuh"

namespace ck::fused {

using namespace ck::int8;

// In the order of NORMS and ACTIVATIONS in ops/rowwise/fused.py.
enum class Norm : int { kNone, kLayer, kRms };
enum class Activation : int { kNone, kGeluTanh, kSilu, kGelu };

struct RowIndex {
  uint32_t batch, token;
};

// (batch, tokens, columns) with contiguous columns. An axis that broadcasts has a stride of 0.
struct Operand {
  void* data = nullptr;
  int64_t batch_stride = 0, token_stride = 0;

  template <class T>
  CK_DEVICE T* row(RowIndex index) const {
    return static_cast<T*>(data) + index.batch * batch_stride + index.token * token_stride;
  }
};

struct Params {
  uint32_t rows;
  int columns, prefix_columns;
  FastDivmod tokens;
  Operand out, x, prefix, multiplier, weight, bias, scale, shift;
  Norm norm;
  Activation activation;
  float eps, scale_offset;
  const float* fp8_scale;
  float* row_scales;
  int group_size;
  bool vector = true;  // for Launch: every access is
};

// Threads past the last row take part in shuffles and barriers, with no columns.
struct Row {
  uint32_t number;
  RowIndex index;
  int columns;

  CK_DEVICE Row(uint32_t rows, int width, const FastDivmod& tokens) : number(blockIdx.x * blockDim.y + threadIdx.y) {
    columns = number < rows ? width : 0;
    index.batch = number < rows ? number : 0;
    index.token = tokens.divmod(index.batch);
  }
};

// x[i] = combine(x[i], source[i]), for a thread's vectors within the row.
template <class T, class Combine>
CK_DEVICE void combine(Values& x, const T* first, int remaining, Combine combined) {
  const Fragment<T> others = Fragment<T>::load(first, remaining, true);
  x = make_floats<kValues>([&](int i) { return combined(x[i], others.packs[i / kVec].to_floats()[i % kVec]); });
}

// Over a whole row, which the block holds in registers. Past its end, x is zero and stays so.
CK_DEVICE void normalize_row(Values& x, Norm norm, float eps, int columns, int remaining, RowReducer& reducer) {
  const float share = 1.0f / columns;
  if (norm == Norm::kLayer) {
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < kValues; ++i) sum += x[i];
    const float mean = reducer(sum, Sum{}) * share;
    x = make_floats<kValues>([&](int i) { return x[i] - (i / kVec * kVecStride < remaining ? mean : 0.0f); });
  }
  float squares = 0.0f;
#pragma unroll
  for (int i = 0; i < kValues; ++i) squares = fmaf(x[i], x[i], squares);
  const float factor = rsqrtf(reducer(squares, Sum{}) * share + eps);
  x = make_floats<kValues>([&](int i) { return x[i] * factor; });
}

// (norm(x) * weight + bias) * (scale_offset + scale) + shift
template <class T>
struct Modulated {
  using Element = T;

  static CK_DEVICE Values load(const Params& params, const Row& row, int column, RowReducer& reducer) {
    const int remaining = row.columns - column;
    const auto at = [&](const Operand& operand) { return operand.row<const T>(row.index) + column; };
    const auto add = [](float a, float b) { return a + b; };
    Values x = Fragment<T>::load(at(params.x), remaining, true).to_floats();
    if (params.norm != Norm::kNone) normalize_row(x, params.norm, params.eps, params.columns, remaining, reducer);
    if (params.weight.data) combine(x, at(params.weight), remaining, [](float a, float b) { return a * b; });
    if (params.bias.data) combine(x, at(params.bias), remaining, add);
    if (params.scale.data) {
      combine(x, at(params.scale), remaining, [&](float a, float b) { return a * (params.scale_offset + b); });
    }
    if (params.shift.data) combine(x, at(params.shift), remaining, add);
    return x;
  }
};

CK_DEVICE Vec activate(const Vec& x, Activation activation) {
  if (activation == Activation::kGeluTanh) return make_floats<kVec>([&](int i) { return gelu_tanh(x[i]); });
  if (activation == Activation::kSilu) return make_floats<kVec>([&](int i) { return silu(x[i]); });
  if (activation == Activation::kGelu) return make_floats<kVec>([&](int i) { return gelu(x[i]); });
  return x;
}

// cat(prefix, activation(x) * multiplier)
template <class T>
struct Activated {
  using Element = T;

  static CK_DEVICE Values load(const Params& params, const Row& row, int column, RowReducer&) {
    const int own = column - params.prefix_columns, remaining = row.columns - column;
    const T *const prefix = params.prefix.row<const T>(row.index) + column, *const x = params.x.row<const T>(row.index);
    const auto given = Fragment<T>::make([&](int vec) {
      const int step = vec * kVecStride;
      return step < remaining ? Pack<T, kVec>::load(own + step < 0 ? prefix + step : x + own + step) : Pack<T, kVec>{};
    });
    Fragment<T> multipliers = {};
    if (params.multiplier.data) {
      const T* const first = params.multiplier.row<const T>(row.index);
      multipliers = Fragment<T>::make([&](int vec) {
        const int step = vec * kVecStride;
        return step < remaining && own + step >= 0 ? Pack<T, kVec>::load(first + own + step) : Pack<T, kVec>{};
      });
    }
    Values result;
#pragma unroll
    for (int vec = 0; vec < kVecs; ++vec) {
      Vec values = given.packs[vec].to_floats();
      if (own + vec * kVecStride >= 0) {
        values = activate(values, params.activation);
        if (params.multiplier.data) {
          values = make_floats<kVec>([&](int i) { return values[i] * multipliers.packs[vec].to_floats()[i]; });
        }
      }
#pragma unroll
      for (int i = 0; i < kVec; ++i) result[vec * kVec + i] = values[i];
    }
    return result;
  }
};

template <class Out>
CK_DEVICE void store_row(const Operand& out, const Row& row, int column, const Values& x, float factor) {
  const auto packs = Fragment<Out>::make([&](int vec) {
    return Pack<Out, kVec>::from_floats(make_floats<kVec>([&](int i) { return x[vec * kVec + i] * factor; }));
  });
  packs.store(out.row<Out>(row.index) + column, row.columns - column, true);
}

// A thread reads all of its columns before it writes them, so `out` may be any of the operands.
template <class Source>
__global__ void __launch_bounds__(kMaxRowThreads) store_kernel(const Params params) {
  const Row row(params.rows, params.columns, params.tokens);
  RowReducer reducer;
#pragma unroll 1
  for (int span = 0; span < params.columns; span += kSpan) {
    // Addresses computed ahead of the loop would spill on Blackwell.
    const int column = opaque(span + first_column(threadIdx.x));
    const Values x = Source::load(params, row, column, reducer);
    if (params.fp8_scale) {
      store_row<Float8E4M3>(params.out, row, column, x, 1.0f / fmaxf(*params.fp8_scale, FLT_MIN));
    } else {
      store_row<typename Source::Element>(params.out, row, column, x, 1.0f);
    }
  }
}

// As quantize_rotated_rows, but no stored checkpoint pins these codes, so they are rounded once and from float32.
template <class Source, bool kFastPath>
__global__ void __launch_bounds__(kMaxRowThreads) quantize_kernel(const Params params) {
  const Row row(params.rows, params.columns, params.tokens);
  const int group_size = kFastPath ? kFastPathGroup : params.group_size;
  const int last = kFastPath ? 0 : (params.columns - 1) / kSpan;
  RowReducer reducer;
  float amax = 0.0f, to_code = 0.0f;
#pragma unroll 1
  for (int iter = 0; iter <= 2 * last; ++iter) {
    const int column = (iter <= last ? iter : 2 * last - iter) * kSpan + first_column(threadIdx.x);
    Values x = Source::load(params, row, column, reducer);
    hadamard_unscaled<kValues, kVec>(x, group_size);
    if (iter <= last) amax = AbsMax{}(amax, amax_of(x));
    if (iter == last) {
      const float factor = hadamard_scale(group_size);
      const float scale = scale_from_amax(reducer(amax, AbsMax{}) * factor, 127.0f);
      to_code = factor / scale;
      if (row.columns && threadIdx.x == 0) params.row_scales[row.number] = scale;
    }
    if (iter < last) continue;
    const auto codes = Fragment<int8_t>::make([&](int vec) {
      const auto code = [&](int i) { return __float_as_uint(fmaf(x[vec * kVec + i], to_code, kRoundingMagic)); };
      const Pack<int8_t, kVec> pack = {
          {low_bytes(code(0), code(1), code(2), code(3)), low_bytes(code(4), code(5), code(6), code(7))}};
      // A row with NaN or infinity says so in its scale, and its codes are zero.
      return to_code > 0.0f ? pack : Pack<int8_t, kVec>{};
    });
    codes.store(params.out.row<int8_t>(row.index) + column, row.columns - column, true);
  }
}

}  // namespace ck::fused
