// The epilogue as a kernel of its own, for the int32 result of torch's matmul and the partial sums of split-K.
#include "core/divide.cuh"
#include "gemm/arguments.h"

namespace ck::gemm {
namespace {

constexpr int kThreads = 128, kWidth = 4;
// Split-K has small results, whose time is the latency of their loads, so it takes more threads.
template <bool kSplit>
constexpr int kRowsPerThread = kSplit ? 2 : 8;

struct Params {
  const int32_t* acc;
  int64_t acc_stride;
  int splits;
  FastDivmod blocks_per_row;
  Epilogue epilogue;
};

// A thread keeps N columns for several rows, so that it reads their scales and biases once.
template <int N, bool kSplit>
__global__ void __launch_bounds__(kThreads) epilogue_kernel(const Params params) {
  constexpr int kRows = kRowsPerThread<kSplit>;
  const Epilogue& epilogue = params.epilogue;
  uint32_t band = blockIdx.x;
  const int column = (params.blocks_per_row.divmod(band) * kThreads + threadIdx.x) * N;
  if (column >= epilogue.n) return;
  const int first = band * kRows, count = epilogue.m - first;
  Pack<int32_t, N> acc[kRows] = {};
  float row_scales[kRows] = {};
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (i >= count) continue;
    acc[i] = Pack<int32_t, N>::load(params.acc + (first + i) * params.acc_stride + column);
    row_scales[i] = epilogue.row_scale(first + i);
  }
  const auto load = [&](const ColumnVector& values, float fallback) {
    return make_floats<N>([&](int j) { return values.at(column + j, fallback); });
  };
  const Floats<N> weight_scale = load(epilogue.weight_scale, 1.0f), bias = load(epilogue.bias, 0.0f);
  const Floats<N> residual_scale = load(epilogue.residual_scale, 1.0f);
#pragma unroll 4
  for (int split = 1; kSplit && split < params.splits; ++split) {
    const int32_t* const partial = params.acc + (int64_t{split} * epilogue.m + first) * params.acc_stride + column;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      // Rows past the edge read the last one again, so that no branch keeps the loads apart.
      const auto terms = Pack<int32_t, N>::load(partial + min(i, count - 1) * params.acc_stride);
#pragma unroll
      for (int j = 0; j < N; ++j) acc[i].words[j] += terms.words[j];
    }
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (i >= count) continue;
    if (epilogue.stores_acc()) {
      acc[i].store(epilogue.out.at<int32_t>(first + i, column));
      continue;
    }
    auto y = make_floats<N>([&](int j) {
      return Epilogue::scaled(static_cast<int32_t>(acc[i].words[j]), row_scales[i], weight_scale[j], bias[j]);
    });
    if (epilogue.has_residual()) {
      const Floats<N> residual = epilogue.residual.load<N>(first + i, column);
      y = make_floats<N>([&](int j) { return fmaf(residual_scale[j], y[j], residual[j]); });
    }
    epilogue.out.store(first + i, column, y);
  }
}

struct Launch {
  View acc;
  Epilogue epilogue;
  int splits = 1;

  bool vector() const { return epilogue.vec_size >= kWidth && acc.rows_aligned(kWidth); }

  Plan plan() const {
    if (vector()) return {"simt", "vector"};
    return {"simt", "scalar", "vector", "rows are not made of whole, aligned vectors"};
  }

  void operator()(Stream stream) const {
    if (acc.numel() > 0) splits > 1 ? start<true>(stream) : start<false>(stream);
  }

  template <bool kSplit>
  void start(Stream stream) const {
    const int64_t blocks_per_row = ceil_div(epilogue.n, kThreads * (vector() ? kWidth : 1));
    launch(vector() ? epilogue_kernel<kWidth, kSplit> : epilogue_kernel<1, kSplit>,
           blocks_per_row * ceil_div(epilogue.m, kRowsPerThread<kSplit>), kThreads, stream,
           Params{static_cast<const int32_t*>(acc.data), acc.stride(1), splits, FastDivmod(blocks_per_row), epilogue});
  }
};

void gemm_epilogue(Call& call) {
  const Tensor given = call.tensor("acc").dtype_is(DType::kInt32);
  const Tensor acc = given.require(given.rank == 2, "rank must be 2").as_matrix();
  call.run(Launch{acc, read_epilogue(call, acc.rows(), acc.columns(), false)});
}

const Binding kBinding("gemm_epilogue", gemm_epilogue);

}  // namespace

void launch_epilogue(const View& acc, int splits, const Epilogue& epilogue, Stream stream) {
  Launch{acc, epilogue, splits}(stream);
}

}  // namespace ck::gemm
