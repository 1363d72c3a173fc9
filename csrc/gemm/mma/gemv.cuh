// GEMV: a @ weight.T for M up to 32, which is bound by reading the weight. A block takes 16 rows of the weight,
// dequantizes them in registers and uses them as the A operand of mma. Its warps split K. A dot product does not depend
// on the order along K, so each lane simply loads a contiguous vector of both operands.
#pragma once

#include <algorithm>

#include "binding/launch_mma.cuh"
#include "core/cp_async.cuh"
#include "core/integer.h"
#include "core/mma.cuh"
#include "gemm/arguments.h"

namespace ck::gemm {

constexpr int kMaxGemvM = 32, kTileN = 16, kFragmentWords = 4;
constexpr int kMinWarps = 4;
template <int kFragsM>
constexpr int kMaxWarps = kFragsM == 1 ? 16 : 12;
// Hopper's bandwidth needs so many warps that each must do with 64 registers.
template <int kFragsM>
constexpr int kMinBlocksPerSm = kFragsM == 1 && CK_CUDA_ARCH == 900 ? 2 : 1;
// About what a large GPU holds at once. With a small N, each block gets more warps.
constexpr int kTargetWarps = 3072;

using Fragment = Pack<uint32_t, kFragmentWords>;

// Weight describes a format:
//   Element, Acc: the types of the mma;  kAccShift: the bits by which the accumulator is too large
//   kFragments: how many fragments one load dequantizes to;  prepare(): called once by the whole block
//   load(row, vec) gives a Packed, all zeros by default; dequantize(packed, fragment) and has_nan(packed) read it
template <class Weight>
struct GemvParams {
  const uint8_t* a;
  int64_t a_stride;
  int vecs;  // in a row
  Weight weight;
  Epilogue epilogue;
};

// A warp's accumulator, for an M of kFragsM times 8.
template <class Weight, int kFragsM>
struct WarpGemv {
  typename Weight::Acc acc[kFragsM][4] = {};
  uint32_t nan_rows = 0;  // a bit for each row of the weight

  CK_DEVICE explicit WarpGemv(const GemvParams<Weight>& params) {
    const int lane_row = threadIdx.x % kWarpSize / 4, vecs_per_pass = blockDim.x / kWarpSize * 4;
    const int top = blockIdx.x * kTileN + lane_row, last = params.epilogue.n - 1;
    const auto load = [&](int first) {
      const int vec = first + threadIdx.x % 4;
      if (vec >= params.vecs) return PackedPair{};
      return PackedPair{params.weight.load(min(top, last), vec), params.weight.load(min(top + 8, last), vec)};
    };
    // Double buffering: the loads of one step are in flight while the other is multiplied.
    int first = threadIdx.x / kWarpSize * 4;
    PackedPair even = load(first), odd = load(first + vecs_per_pass);
    params.weight.prepare();
#pragma unroll 1
    for (; first < params.vecs; first += 2 * vecs_per_pass) {
      add(params, even, first + threadIdx.x % 4);
      even = load(first + 2 * vecs_per_pass);
      if (first + vecs_per_pass >= params.vecs) break;
      add(params, odd, first + vecs_per_pass + threadIdx.x % 4);
      odd = load(first + 3 * vecs_per_pass);
    }
  }

 private:
  struct PackedPair {
    typename Weight::Packed upper, lower;
  };

  CK_DEVICE void add(const GemvParams<Weight>& params, const PackedPair& packed, int vec) {
    const int lane_row = threadIdx.x % kWarpSize / 4;
    nan_rows |= params.weight.has_nan(packed.upper) << lane_row | params.weight.has_nan(packed.lower) << (lane_row + 8);
#pragma unroll
    for (int fragment = 0; fragment < Weight::kFragments; ++fragment) {
      Fragment a[kFragsM] = {};
#pragma unroll
      for (int tile = 0; tile < kFragsM; ++tile) {
        const int row = tile * 8 + lane_row;
        const auto* const words = reinterpret_cast<const uint32_t*>(params.a + row * params.a_stride);
        if (row < params.epilogue.m && vec < params.vecs) {
          a[tile] = Fragment::load(words + (vec * Weight::kFragments + fragment) * kFragmentWords);
        }
      }
      const Fragment upper = params.weight.dequantize(packed.upper, fragment),
                     lower = params.weight.dequantize(packed.lower, fragment);
#pragma unroll
      for (int i = 0; i < 2 * kFragsM; ++i) {
        const int tile = i % kFragsM, k = i / kFragsM * 2;
        const uint32_t weights[] = {upper.words[k], lower.words[k], upper.words[k + 1], lower.words[k + 1]};
        mma(typename Weight::Element{}, acc[tile], weights, a[tile].words[k], a[tile].words[k + 1]);
      }
    }
  }
};

// A warp's partial result in shared memory. The padding avoids bank conflicts.
template <class Acc, int kFragsM>
struct WarpPartial {
  Acc acc[kFragsM * 8][kTileN + 4];
  uint32_t nan_rows;
};

template <class Weight, int kFragsM>
__global__ void __launch_bounds__(kMaxWarps<kFragsM>* kWarpSize, kMinBlocksPerSm<kFragsM>)
    gemv_kernel(const GemvParams<Weight> params) {
  using Acc = typename Weight::Acc;
  extern __shared__ __align__(128) uint8_t smem[];
  auto* const partials = reinterpret_cast<WarpPartial<Acc, kFragsM>*>(smem);
  const Epilogue& epilogue = params.epilogue;
  const int n_in_tile = threadIdx.x % kTileN, column = blockIdx.x * kTileN + n_in_tile;
  if (threadIdx.x < kTileN && column < epilogue.n) {
    const auto prefetch = [&](const ColumnVector& vector) {
      if (vector.values.data) prefetch_l2(vector.address(column));
    };
    prefetch(epilogue.weight_scale), prefetch(epilogue.bias), prefetch(epilogue.residual_scale);
  }

  WarpGemv<Weight, kFragsM> warp_gemv(params);
  auto& partial = partials[threadIdx.x / kWarpSize];
#pragma unroll
  for (int i = 0; i < 4 * kFragsM; ++i) {
    partial.acc[i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2][threadIdx.x % kWarpSize / 4 + i / 2 % 2 * 8] =
        warp_gemv.acc[i / 4][i % 4];
  }
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2)
    warp_gemv.nan_rows |= __shfl_xor_sync(0xffffffffu, warp_gemv.nan_rows, distance);
  if (threadIdx.x % kWarpSize == 0) partial.nan_rows = warp_gemv.nan_rows;
  __syncthreads();

  for (int row = threadIdx.x / kTileN; row < epilogue.m; row += blockDim.x / kTileN) {
    Acc sum = 0;
    uint32_t nan_rows = 0;
    for (int warp = 0; warp < blockDim.x / kWarpSize; ++warp) {
      sum += partials[warp].acc[row][n_in_tile], nan_rows |= partials[warp].nan_rows;
    }
    if constexpr (Weight::kAccShift > 0) sum >>= Weight::kAccShift;
    if (column < epilogue.n) epilogue.store_one(row, column, sum, nan_rows >> n_in_tile & 1);
  }
}

template <class Weight>
struct GemvLaunch {
  View a;
  Weight weight;
  Epilogue epilogue;

  Plan plan() const { return {"mma", Weight::kName}; }

  void operator()(Stream stream) const { a.rows() <= 8 ? start<1>(stream) : start<kMaxGemvM / 8>(stream); }

  template <int kFragsM>
  void start(Stream stream) const {
    const auto vecs = static_cast<int>(row_bytes(a) / (sizeof(Fragment) * Weight::kFragments));
    const int64_t blocks = ceil_div(epilogue.n, kTileN);
    const int64_t wanted = kTargetWarps / blocks / kMinWarps * kMinWarps;
    const auto warps = static_cast<int>(std::clamp<int64_t>(wanted, kMinWarps, kMaxWarps<kFragsM>));
    launch_mma(gemv_kernel<Weight, kFragsM>, blocks, warps * kWarpSize, stream,
               {static_cast<const uint8_t*>(a.data), stride_bytes(a), vecs, weight, epilogue},
               warps * int{sizeof(WarpPartial<typename Weight::Acc, kFragsM>)});
  }
};

inline Tensor as_gemv_operand(const Tensor& a) {
  return as_operand(a.require(a.rows() <= kMaxGemvM, "must have at most 32 rows"));
}

// Reads the epilogue.
template <class Weight>
void run_gemv(Call& call, const Tensor& a, const Weight& weight, int64_t n) {
  constexpr bool kIsInteger = std::is_integral_v<typename Weight::Acc>;
  a.require(row_bytes(a) % (sizeof(Fragment) * Weight::kFragments) == 0, "the columns must be a multiple of 32");
  if (kIsInteger) require_no_overflow(a, a.columns());
  call.run(GemvLaunch<Weight>{a, weight, read_epilogue(call, a.rows(), n, kIsInteger)});
}

// Rows of bytes, in vectors of 16.
struct ByteRows {
  const uint8_t* data;
  int64_t stride;

  static ByteRows of(const View& matrix) { return {static_cast<const uint8_t*>(matrix.data), matrix.strides[0]}; }

  // Each byte is read once, so it should evict nothing from the caches.
  CK_DEVICE Fragment load(int row, int vec) const {
    const uint4 words = __ldcs(reinterpret_cast<const uint4*>(data + row * stride) + vec);
    return {{words.x, words.y, words.z, words.w}};
  }
};

}  // namespace ck::gemm
