// GEMV of floats by an AWQ weight, dequantized in registers to the bits that quant/int4_groups/dequantize.cuh gives. A
// block takes a few rows of the weight, and its threads split K.
#include "core/reduce.cuh"
#include "gemm/arguments.h"
#include "quant/int4_groups/dequantize.cuh"

namespace ck::gemm::simt {
namespace {

using int4_groups::kWidth;

constexpr int kMaxM = 8, kN = 4, kWarps = 4, kThreads = kWarps * kWarpSize;

template <class T>
struct Params {
  const T *a, *scales, *zeros;
  const uint32_t* codes;
  int64_t a_stride, codes_stride;
  int words;  // in a row of the weight
  FastDivmod words_per_group;
  Epilogue epilogue;
};

template <class T>
CK_DEVICE Floats<kWidth> dequantize(uint32_t word, float scale, float zero) {
  const auto levels = int4_groups::unpack_levels(word, 8.0f);
  const float bound = 16.0f * fabsf(scale) + fabsf(zero);
  const auto products =
      round_in_range<T>(make_floats<kWidth>([&](int i) { return unfused_mul(levels[i], scale); }), bound);
  return round_to<T>(saturate<T>(make_floats<kWidth>([&](int i) { return products[i] + zero; }), bound));
}

// Adds the products of one word of each row. Rows past the end read the last one.
template <class T, int kM>
CK_DEVICE void accumulate(const Params<T>& params, int word, float (&acc)[kM][kN]) {
  const int n = params.epilogue.n;
  uint32_t group = word, codes[kN];
  params.words_per_group.divmod(group);
  Pack<T, 1> scales[kN], zeros[kN];
#pragma unroll
  for (int j = 0; j < kN; ++j) {
    const int row = min(static_cast<int>(blockIdx.x) * kN + j, n - 1);
    codes[j] = params.codes[row * params.codes_stride + word];
    scales[j] = Pack<T, 1>::load(params.scales + int64_t{group} * n + row);
    zeros[j] = Pack<T, 1>::load(params.zeros + int64_t{group} * n + row);
  }
  Floats<kWidth> weights[kN];
#pragma unroll
  for (int j = 0; j < kN; ++j) weights[j] = dequantize<T>(codes[j], scales[j].to_floats()[0], zeros[j].to_floats()[0]);
#pragma unroll
  for (int i_m = 0; i_m < kM; ++i_m) {
    const auto x = load_floats<kWidth>(params.a + min(i_m, params.epilogue.m - 1) * params.a_stride + word * kWidth);
#pragma unroll
    for (int i = 0; i < kWidth * kN; ++i) acc[i_m][i % kN] = fmaf(x[i / kN], weights[i % kN][i / kN], acc[i_m][i % kN]);
  }
}

template <class T, int kM>
__global__ void __launch_bounds__(kThreads, 1) awq_gemv_kernel(const Params<T> params) {
  __shared__ float partials[kWarps][kM * kN];
  float acc[kM][kN] = {};
#pragma unroll 1
  for (int word = threadIdx.x; word < params.words; word += kThreads) accumulate(params, word, acc);
#pragma unroll
  for (int i = 0; i < kM * kN; ++i) {
    const float sum = warp_reduce(acc[i / kN][i % kN], kWarpSize, Sum{});
    if (threadIdx.x % kWarpSize == 0) partials[threadIdx.x / kWarpSize][i] = sum;
  }
  __syncthreads();
  const int row = threadIdx.x / kN, column = blockIdx.x * kN + threadIdx.x % kN;
  if (row >= params.epilogue.m || column >= params.epilogue.n) return;
  float sum = 0.0f;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) sum += partials[warp][threadIdx.x];
  params.epilogue.store_one(row, column, sum, false);
}

template <class T>
struct Launch {
  Params<T> params;

  Plan plan() const { return {"simt", "awq_gemv_simt"}; }

  void operator()(Stream stream) const {
    launch(params.epilogue.m <= 2 ? awq_gemv_kernel<T, 2> : awq_gemv_kernel<T, kMaxM>, ceil_div(params.epilogue.n, kN),
           kThreads, stream, params);
  }
};

void awq_gemv_simt(Call& call) {
  const Tensor a = as_operand(call.tensor("a").floats());
  a.require(a.rows() <= kMaxM, "must have at most 8 rows");
  const Tensor given = call.tensor("weight").dtype_is(DType::kInt8), weight = as_operand(given);
  const int64_t k = a.columns(), n = given.shape_is({weight.rows(), k / 2}).rows();
  const int64_t group_size = call.integer("group_size", kWidth, k);
  if (group_size % kWidth || k % group_size)
    throw WrongValue("group_size: must be a multiple of 8 that divides the columns");
  const Tensor scales = call.tensor("scales").dtype_is(a.dtype).shape_is({k / group_size, n}).contiguous();
  const Tensor zeros = call.tensor("zeros").dtype_is(a.dtype).shaped_like(scales).contiguous();
  const Epilogue epilogue = read_epilogue(call, a.rows(), n, false);
  dispatch_float_type(a.dtype, [&](auto element) {
    using T = decltype(element);
    call.run(
        Launch<T>{{a.as<T>(), scales.as<T>(), zeros.as<T>(), weight.as<uint32_t>(), a.strides[0], weight.strides[0] / 4,
                   static_cast<int>(k / kWidth), FastDivmod(group_size / kWidth), epilogue}});
  });
}

const Binding kBinding("awq_gemv_simt", awq_gemv_simt);

}  // namespace
}  // namespace ck::gemm::simt
