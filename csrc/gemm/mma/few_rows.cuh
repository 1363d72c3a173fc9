// a @ weight.T for up to 32 rows of a, where the time goes into reading the weight. A block takes 16 rows of the
// weight, decodes them in registers and uses them as the left operand of the matrix instruction. Its warps share out
// the depth. A sum does not depend on the order of its terms, so each lane simply reads a run of both operands.
#pragma once

#include "core/integer.h"
#include "core/mma.cuh"
#include "gemm/arguments.h"

namespace ck::gemm {

constexpr int kFewRows = 32, kFewWarps = 8, kWeightRows = 16, kRunsInFlight = 4;

// Weight describes a format:
//   Element, Sum: of the instruction;  kWords: the size of a decoded run;  kGainBits: how much too large the sums are
//   prepare(): called once by the whole block
//   load(row, run) gives a Raw, which is all zeros by default, and decode(raw, words) says if the run holds NaN
template <class Weight>
struct FewRowsParams {
  const uint8_t* a;
  int64_t a_stride;
  int runs;  // in a row
  Weight weight;
  Epilogue epilogue;
};

template <class Weight, int kTiles>
__global__ void __launch_bounds__(kFewWarps* kWarp, 2) few_rows_kernel(const FewRowsParams<Weight> params) {
  using Sum = typename Weight::Sum;
  constexpr int kWords = Weight::kWords, kRunsAtOnce = kFewWarps * 4;
  const int warp = threadIdx.x / kWarp, in_tile = threadIdx.x % kWarp / 4, in_quad = threadIdx.x % 4;
  const int top = blockIdx.x * kWeightRows, last = params.epilogue.columns - 1;
  const int weight_rows[] = {min(top + in_tile, last), min(top + in_tile + 8, last)};
  __shared__ Sum partials[kFewWarps][kTiles * 8][kWeightRows + 4];
  __shared__ uint32_t spoiled_rows[kFewWarps];

  Sum sums[kTiles][4] = {};
  uint32_t spoiled = 0;
  params.weight.prepare();
  for (int first = warp * 4; first < params.runs; first += kRunsInFlight * kRunsAtOnce) {
    typename Weight::Raw raw[kRunsInFlight][2] = {};
#pragma unroll
    for (int i = 0; i < 2 * kRunsInFlight; ++i) {
      const int run = first + i / 2 * kRunsAtOnce + in_quad;
      if (run < params.runs) raw[i / 2][i % 2] = params.weight.load(weight_rows[i % 2], run);
    }
#pragma unroll
    for (int i = 0; i < kRunsInFlight; ++i) {
      if (i > 0 && first + i * kRunsAtOnce >= params.runs) break;
      const int run = first + i * kRunsAtOnce + in_quad;
      const auto load_a = [&](int tile) {
        const int row = tile * 8 + in_tile;
        const auto* const source = reinterpret_cast<const uint32_t*>(params.a + row * params.a_stride) + run * kWords;
        const bool exists = row < params.epilogue.rows && run < params.runs;
        return exists ? Pack<uint32_t, kWords>::load(source) : Pack<uint32_t, kWords>{};
      };
      const auto first_tile = load_a(0);
      uint32_t upper[kWords], lower[kWords];
      spoiled |= params.weight.decode(raw[i][0], upper) << in_tile;
      spoiled |= params.weight.decode(raw[i][1], lower) << (in_tile + 8);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const auto a = tile == 0 ? first_tile : load_a(tile);
#pragma unroll
        for (int k = 0; k < kWords; k += 2) {
          const uint32_t weights[] = {upper[k], lower[k], upper[k + 1], lower[k + 1]};
          multiply_add(typename Weight::Element{}, sums[tile], weights, a.words[k], a.words[k + 1]);
        }
      }
    }
  }

#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) {
    partials[warp][i / 4 * 8 + 2 * in_quad + i % 2][in_tile + i / 2 % 2 * 8] = sums[i / 4][i % 4];
  }
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) spoiled |= __shfl_xor_sync(0xffffffffu, spoiled, distance);
  if (threadIdx.x % kWarp == 0) spoiled_rows[warp] = spoiled;
  __syncthreads();
  for (int index = threadIdx.x; index < params.epilogue.rows * kWeightRows; index += kFewWarps * kWarp) {
    const int row = index / kWeightRows, column = index % kWeightRows;
    Sum sum = 0;
#pragma unroll
    for (int part = 0; part < kFewWarps; ++part) sum += partials[part][row][column], spoiled |= spoiled_rows[part];
    if constexpr (Weight::kGainBits > 0) sum >>= Weight::kGainBits;
    if (top + column <= last) params.epilogue.finish_one(row, top + column, sum, spoiled >> column & 1);
  }
}

template <class Weight>
struct FewRowsLaunch {
  View a;
  Weight weight;
  Epilogue epilogue;

  Plan plan() const { return {"mma", Weight::kName}; }

  void operator()(Stream stream) const {
    const auto runs = static_cast<int>(row_bytes(a) / (4 * Weight::kWords));
    launch(a.rows() <= 8 ? few_rows_kernel<Weight, 1> : few_rows_kernel<Weight, kFewRows / 8>,
           ceil_div(epilogue.columns, kWeightRows), kFewWarps * kWarp, stream,
           {static_cast<const uint8_t*>(a.data), stride_bytes(a), runs, weight, epilogue});
  }
};

inline Tensor as_few_rows(const Tensor& a) {
  return as_operand(a.require(a.rows() <= kFewRows, "must have at most 32 rows"));
}

// Reads the epilogue.
template <class Weight>
void multiply_few_rows(Call& call, const Tensor& a, const Weight& weight, int64_t weight_rows) {
  constexpr bool kIsInteger = std::is_integral_v<typename Weight::Sum>;
  a.require(row_bytes(a) % (4 * Weight::kWords) == 0, "the columns must be a multiple of 32");
  if (kIsInteger) require_exact_sums(a, a.columns());
  call.run(FewRowsLaunch<Weight>{a, weight, read_epilogue(call, a.rows(), weight_rows, kIsInteger)});
}

// Rows of bytes, in runs of 16.
struct ByteRows {
  const uint8_t* data;
  int64_t stride;

  explicit ByteRows(const View& matrix) : data(static_cast<const uint8_t*>(matrix.data)), stride(matrix.strides[0]) {}

  // Each byte is read once, so it should not push the other operand out of the cache.
  CK_DEVICE Pack<uint32_t, 4> load(int row, int run) const {
    const uint4 words = __ldcg(reinterpret_cast<const uint4*>(data + row * stride) + run);
    return {{words.x, words.y, words.z, words.w}};
  }
};

}  // namespace ck::gemm
