// The epilogue as a kernel of its own, for the int32 sums of torch's products.
#include "core/divide.cuh"
#include "gemm/arguments.h"

namespace ck::gemm {
namespace {

constexpr int kThreads = 128, kWidth = 4, kRowsPerThread = 8;

struct Params {
  const int32_t* sums;
  int64_t sums_stride;
  IndexDivisor blocks_per_row;
  Epilogue epilogue;
};

// A thread keeps N columns for several rows, so that it reads their scales and biases once.
template <int N>
__global__ void __launch_bounds__(kThreads) scale_sums_kernel(const Params params) {
  const Epilogue& epilogue = params.epilogue;
  uint32_t band = blockIdx.x;
  const int column = (params.blocks_per_row.split(band) * kThreads + threadIdx.x) * N;
  if (column >= epilogue.columns) return;
  const int first = band * kRowsPerThread, count = epilogue.rows - first;
  Pack<int32_t, N> sums[kRowsPerThread] = {};
  float row_scales[kRowsPerThread] = {};
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    if (i >= count) continue;
    sums[i] = Pack<int32_t, N>::load(params.sums + (first + i) * params.sums_stride + column);
    row_scales[i] = epilogue.row_scale(first + i);
  }
  const auto load = [&](const PerColumn& values, float absent) {
    return make_floats<N>([&](int j) { return values.at(column + j, absent); });
  };
  const Floats<N> weight_scale = load(epilogue.weight_scale, 1.0f), bias = load(epilogue.bias, 0.0f);
  const Floats<N> residual_scale = load(epilogue.residual_scale, 1.0f);
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    if (i >= count) continue;
    auto y = make_floats<N>([&](int j) {
      return Epilogue::scaled(static_cast<int32_t>(sums[i].words[j]), row_scales[i], weight_scale[j], bias[j]);
    });
    if (epilogue.has_residual()) {
      const Floats<N> residual = epilogue.residual.load<N>(first + i, column);
      y = make_floats<N>([&](int j) { return fmaf(residual_scale[j], y[j], residual[j]); });
    }
    epilogue.out.store(first + i, column, y);
  }
}

struct Launch {
  View sums;
  Epilogue epilogue;

  bool vector() const { return epilogue.run >= kWidth && sums.rows_aligned(kWidth); }

  Plan plan() const {
    if (vector()) return {"simt", "vector"};
    return {"simt", "scalar", "vector", "rows are not made of whole, aligned vectors"};
  }

  void operator()(Stream stream) const {
    if (sums.numel() == 0) return;
    const int64_t blocks_per_row = ceil_div(epilogue.columns, kThreads * (vector() ? kWidth : 1));
    launch(vector() ? scale_sums_kernel<kWidth> : scale_sums_kernel<1>,
           blocks_per_row * ceil_div(epilogue.rows, kRowsPerThread), kThreads, stream,
           Params{static_cast<const int32_t*>(sums.data), sums.stride(1), IndexDivisor(blocks_per_row), epilogue});
  }
};

void scale_sums(Call& call) {
  const Tensor given = call.tensor("sums").dtype_is(DType::kInt32);
  const Tensor sums = given.require(given.rank == 2, "rank must be 2").as_matrix();
  call.run(Launch{sums, read_epilogue(call, sums.rows(), sums.columns(), false)});
}

const Binding kBinding("scale_sums", scale_sums);

}  // namespace
}  // namespace ck::gemm
