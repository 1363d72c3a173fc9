// a @ weight.T for up to 32 rows of a, where the time goes into reading the weight. A block takes 16 rows of the
// weight, decodes them in registers and uses them as the left operand of the matrix instruction. Its warps share out
// the depth. A sum does not depend on the order of its terms, so each lane simply reads a run of both operands.
#pragma once

#include <algorithm>

#include "core/async_copy.cuh"
#include "core/integer.h"
#include "core/mma.cuh"
#include "gemm/arguments.h"

namespace ck::gemm {

constexpr int kFewRows = 32, kWeightRows = 16, kPieceWords = 4;
constexpr int kLeastWarps = 4;
template <int kTiles>
constexpr int kMostWarps = kTiles == 1 ? 16 : 12;
// Hopper's bandwidth needs so many warps that each must do with 64 registers.
template <int kTiles>
constexpr int kLeastBlocks = kTiles == 1 && CK_CUDA_ARCH == 900 ? 2 : 1;
// About what a large GPU holds at once. A weight with few rows gets more warps for each.
constexpr int kWantedWarps = 3072;

using Piece = Pack<uint32_t, kPieceWords>;

// Weight describes a format:
//   Element, Sum: of the instruction;  kPieces: the size of a decoded run;  kGainBits: how much too large the sums are
//   prepare(): called once by the whole block
//   load(row, run) gives a Raw, which is all zeros by default; decode(raw, piece) and has_nan(raw) read it
template <class Weight>
struct FewRowsParams {
  const uint8_t* a;
  int64_t a_stride;
  int runs;  // in a row
  Weight weight;
  Epilogue epilogue;
};

// The sums of a warp, for kTiles times 8 rows of a.
template <class Weight, int kTiles>
struct FewSums {
  typename Weight::Sum sums[kTiles][4] = {};
  uint32_t spoiled = 0;  // a bit for each row of the weight

  CK_DEVICE explicit FewSums(const FewRowsParams<Weight>& params) {
    const int in_tile = threadIdx.x % kWarp / 4, runs_at_once = blockDim.x / kWarp * 4;
    const int top = blockIdx.x * kWeightRows + in_tile, last = params.epilogue.columns - 1;
    const auto load = [&](int first) {
      const int run = first + threadIdx.x % 4;
      if (run >= params.runs) return Runs{};
      return Runs{params.weight.load(min(top, last), run), params.weight.load(min(top + 8, last), run)};
    };
    // Two steps take turns, so that the loads of one are in flight while the other is multiplied.
    int first = threadIdx.x / kWarp * 4;
    Runs even = load(first), odd = load(first + runs_at_once);
    params.weight.prepare();
#pragma unroll 1
    for (; first < params.runs; first += 2 * runs_at_once) {
      add(params, even, first + threadIdx.x % 4);
      even = load(first + 2 * runs_at_once);
      if (first + runs_at_once >= params.runs) break;
      add(params, odd, first + runs_at_once + threadIdx.x % 4);
      odd = load(first + 3 * runs_at_once);
    }
  }

 private:
  struct Runs {
    typename Weight::Raw upper, lower;
  };

  CK_DEVICE void add(const FewRowsParams<Weight>& params, const Runs& raw, int run) {
    const int in_tile = threadIdx.x % kWarp / 4;
    spoiled |= params.weight.has_nan(raw.upper) << in_tile | params.weight.has_nan(raw.lower) << (in_tile + 8);
#pragma unroll
    for (int piece = 0; piece < Weight::kPieces; ++piece) {
      Piece a[kTiles] = {};
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const int row = tile * 8 + in_tile;
        const auto* const words = reinterpret_cast<const uint32_t*>(params.a + row * params.a_stride);
        if (row < params.epilogue.rows && run < params.runs) {
          a[tile] = Piece::load(words + (run * Weight::kPieces + piece) * kPieceWords);
        }
      }
      const Piece upper = params.weight.decode(raw.upper, piece), lower = params.weight.decode(raw.lower, piece);
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        const int tile = i % kTiles, k = i / kTiles * 2;
        const uint32_t weights[] = {upper.words[k], lower.words[k], upper.words[k + 1], lower.words[k + 1]};
        multiply_add(typename Weight::Element{}, sums[tile], weights, a[tile].words[k], a[tile].words[k + 1]);
      }
    }
  }
};

// What a warp hands over in shared memory. The padding spreads the rows over the banks.
template <class Sum, int kTiles>
struct Handover {
  Sum sums[kTiles * 8][kWeightRows + 4];
  uint32_t spoiled;
};

template <class Weight, int kTiles>
__global__ void __launch_bounds__(kMostWarps<kTiles>* kWarp, kLeastBlocks<kTiles>)
    few_rows_kernel(const FewRowsParams<Weight> params) {
  using Sum = typename Weight::Sum;
  extern __shared__ __align__(128) uint8_t shared[];
  auto* const handovers = reinterpret_cast<Handover<Sum, kTiles>*>(shared);
  const Epilogue& epilogue = params.epilogue;
  const int within = threadIdx.x % kWeightRows, column = blockIdx.x * kWeightRows + within;
  if (threadIdx.x < kWeightRows && column < epilogue.columns) {
    const auto prefetch = [&](const PerColumn& vector) {
      if (vector.values.data) prefetch_line(vector.address(column));
    };
    prefetch(epilogue.weight_scale), prefetch(epilogue.bias), prefetch(epilogue.residual_scale);
  }

  FewSums<Weight, kTiles> own(params);
  auto& handover = handovers[threadIdx.x / kWarp];
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) {
    handover.sums[i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2][threadIdx.x % kWarp / 4 + i / 2 % 2 * 8] =
        own.sums[i / 4][i % 4];
  }
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2)
    own.spoiled |= __shfl_xor_sync(0xffffffffu, own.spoiled, distance);
  if (threadIdx.x % kWarp == 0) handover.spoiled = own.spoiled;
  __syncthreads();

  for (int row = threadIdx.x / kWeightRows; row < epilogue.rows; row += blockDim.x / kWeightRows) {
    Sum sum = 0;
    uint32_t spoiled = 0;
    for (int warp = 0; warp < blockDim.x / kWarp; ++warp) {
      sum += handovers[warp].sums[row][within], spoiled |= handovers[warp].spoiled;
    }
    if constexpr (Weight::kGainBits > 0) sum >>= Weight::kGainBits;
    if (column < epilogue.columns) epilogue.finish_one(row, column, sum, spoiled >> within & 1);
  }
}

template <class Weight>
struct FewRowsLaunch {
  View a;
  Weight weight;
  Epilogue epilogue;

  Plan plan() const { return {"mma", Weight::kName}; }

  void operator()(Stream stream) const { a.rows() <= 8 ? start<1>(stream) : start<kFewRows / 8>(stream); }

  template <int kTiles>
  void start(Stream stream) const {
    const auto runs = static_cast<int>(row_bytes(a) / (sizeof(Piece) * Weight::kPieces));
    const int64_t blocks = ceil_div(epilogue.columns, kWeightRows);
    const int64_t wanted = kWantedWarps / blocks / kLeastWarps * kLeastWarps;
    const auto warps = static_cast<int>(std::clamp<int64_t>(wanted, kLeastWarps, kMostWarps<kTiles>));
    launch(few_rows_kernel<Weight, kTiles>, blocks, warps * kWarp, stream,
           {static_cast<const uint8_t*>(a.data), stride_bytes(a), runs, weight, epilogue},
           warps * sizeof(Handover<typename Weight::Sum, kTiles>));
  }
};

inline Tensor as_few_rows(const Tensor& a) {
  return as_operand(a.require(a.rows() <= kFewRows, "must have at most 32 rows"));
}

// Reads the epilogue.
template <class Weight>
void multiply_few_rows(Call& call, const Tensor& a, const Weight& weight, int64_t weight_rows) {
  constexpr bool kIsInteger = std::is_integral_v<typename Weight::Sum>;
  a.require(row_bytes(a) % (sizeof(Piece) * Weight::kPieces) == 0, "the columns must be a multiple of 32");
  if (kIsInteger) require_exact_sums(a, a.columns());
  call.run(FewRowsLaunch<Weight>{a, weight, read_epilogue(call, a.rows(), weight_rows, kIsInteger)});
}

// Rows of bytes, in runs of 16.
struct ByteRows {
  const uint8_t* data;
  int64_t stride;

  static ByteRows of(const View& matrix) { return {static_cast<const uint8_t*>(matrix.data), matrix.strides[0]}; }

  // Each byte is read once, so it should push nothing out of the caches.
  CK_DEVICE Piece load(int row, int run) const {
    const uint4 words = __ldcs(reinterpret_cast<const uint4*>(data + row * stride) + run);
    return {{words.x, words.y, words.z, words.w}};
  }
};

}  // namespace ck::gemm
