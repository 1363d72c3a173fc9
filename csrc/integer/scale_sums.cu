// From the int32 sums of an INT8 product to a layer's result, in float32 and rounded once:
// residual + residual_scale * (sums * (row_scale * weight_scale) + bias).
#include "integer/arguments.h"

namespace ck::integer {
namespace {

constexpr int kWidth = 4, kRowsPerThread = 8;

// One value for each column or one for all. Absent if there is no data.
struct PerColumn {
  AnyFloats values = {};
  int64_t step = 0;

  template <int N>
  CK_DEVICE Floats<N> load(int column) const {
    return make_floats<N>([&](int i) { return values.data ? values.at((column + i) * step) : 0.0f; });
  }
};

struct Params {
  bool vector;
  int64_t rows;
  int columns;
  IndexDivisor blocks_per_row;
  const int32_t* sums;
  int64_t sums_stride;
  const float* row_scales;
  PerColumn weight_scale, bias, residual_scale;
  AnyFloats residual;
  int64_t residual_stride;
  AnyFloats out;
};

// A thread keeps N columns for several rows, so that it reads their scales and biases once.
template <int N>
__global__ void __launch_bounds__(kThreads) scale_sums_kernel(const Params params) {
  uint32_t band = blockIdx.x;
  const int column = (params.blocks_per_row.split(band) * kThreads + threadIdx.x) * N;
  if (column >= params.columns) return;
  const int64_t first = int64_t{band} * kRowsPerThread;
  Pack<int32_t, N> sums[kRowsPerThread] = {};
  float row_scales[kRowsPerThread] = {};
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    if (first + i >= params.rows) continue;
    sums[i] = Pack<int32_t, N>::load(params.sums + (first + i) * params.sums_stride + column);
    row_scales[i] = params.row_scales[first + i];
  }
  const Floats<N> weight_scale = params.weight_scale.load<N>(column), bias = params.bias.load<N>(column);
  const Floats<N> residual_scale = params.residual_scale.load<N>(column);
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    const int64_t row = first + i;
    if (row >= params.rows) continue;
    auto y = make_floats<N>([&](int j) {
      const auto sum = static_cast<float>(static_cast<int32_t>(sums[i].words[j]));
      return fmaf(sum, row_scales[i] * weight_scale[j], bias[j]);
    });
    if (params.residual.data) {
      const Floats<N> residual = params.residual.load<N>(row * params.residual_stride + column);
      y = make_floats<N>([&](int j) { return fmaf(residual_scale[j], y[j], residual[j]); });
    }
    params.out.store(row * params.columns + column, y);
  }
}

PerColumn read_per_column(Call& call, const char* name, int64_t columns) {
  const Tensor values = call.tensor(name).floats();
  values.require(values.rank == 1, "rank must be 1");
  if (values.numel() != 1) values.numel_is(columns);
  return {{values.data, values.dtype}, values.stride(0)};
}

void scale_sums(Call& call) {
  const Tensor sums = read_matrix(call, "sums").dtype_is(DType::kInt32);
  Params params = {};
  params.rows = sums.rows();
  params.columns = static_cast<int>(sums.columns());
  params.sums = sums.as<int32_t>();
  params.sums_stride = sums.stride(1);
  params.row_scales = call.tensor("row_scales").dtype_is(DType::kFloat32).numel_is(sums.rows()).packed().as<float>();
  params.weight_scale = read_per_column(call, "weight_scale", params.columns);
  if (!call.skip_none()) params.bias = read_per_column(call, "bias", params.columns);
  params.vector = params.columns % kWidth == 0 && sums.rows_aligned(kWidth);
  if (call.skip_none()) {
    if (!call.skip_none()) throw WrongValue("residual_scale: must be None without a residual");
  } else {
    const Tensor residual = read_matrix(call, "residual").floats().shaped_like(sums);
    params.residual = {residual.data, residual.dtype};
    params.residual_stride = residual.stride(1);
    params.residual_scale = read_per_column(call, "residual_scale", params.columns);
    params.vector = params.vector && residual.rows_aligned(kWidth);
  }
  const Tensor out = call.tensor("out").floats().shaped_like(sums).packed();
  params.out = {out.data, out.dtype};
  params.vector = params.vector && out.rows_aligned(kWidth);

  const int64_t blocks_per_row = ceil_div(params.columns, kThreads * (params.vector ? kWidth : 1));
  if (blocks_per_row > 0) params.blocks_per_row = IndexDivisor(blocks_per_row);
  const auto kernel = params.vector ? scale_sums_kernel<kWidth> : scale_sums_kernel<1>;
  call.run(Launch<Params>{kernel, blocks_per_row * ceil_div(params.rows, kRowsPerThread), dim3(kThreads), params});
}

const Binding kBinding("scale_sums", scale_sums);

}  // namespace
}  // namespace ck::integer
