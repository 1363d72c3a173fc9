// The epilogue with a low-rank term, as of a LoRA:
// residual + residual_scale * (acc * (row_scale * weight_scale) + bias + input @ up.T), rounded once.
#pragma once

#include "core/mma.cuh"
#include "core/scheduling.cuh"
#include "gemm/arguments.h"
#include "gemm/mma/epilogue.cuh"

namespace ck::gemm {

// The factors and a residual have the result's dtype, and all have rows of whole vectors. The columns are interleaved.
struct LowRankEpilogue : Epilogue {
  const uint4 *input, *up;  // (m, rank) and (n, rank)
  int vectors;              // in a row of either

  // Reads low_rank_input, low_rank_up and the epilogue.
  static LowRankEpilogue read(Call& call, int64_t m, int64_t n) {
    const Tensor input = call.tensor("low_rank_input").dtype_in({DType::kFloat16, DType::kBFloat16}).contiguous();
    as_operand(input).shape_is({m, input.columns()});
    const Tensor up = as_operand(call.tensor("low_rank_up").dtype_is(input.dtype).contiguous());
    up.shape_is({n, input.columns()});
    const Epilogue plain = read_epilogue(call, m, n, false);
    if (plain.vec_size != 8 || plain.out.values.dtype != input.dtype ||
        (plain.residual.values.data && plain.residual.values.dtype != input.dtype)) {
      throw WrongValue("out, residual: must have the factors' dtype, and rows of whole, aligned vectors of 16 bytes");
    }
    return {plain, input.as<uint4>(), up.as<uint4>(), static_cast<int>(row_bytes(input) / kVectorBytes)};
  }
};

// A quad reads 32 of the rank straight from global memory, a vector for each lane:
// the order along the rank does not matter, as long as both factors have the same.
template <class T, int kFragsM, int kFragsN, class Smem>
CK_DEVICE void low_rank_epilogue(const LowRankEpilogue& epilogue, const Smem& epilogue_smem, TileCoord tile,
                                 TileCoord within, int32_t (&acc)[kFragsM][kFragsN][4]) {
  constexpr ColumnOrder kOrder{true};
  // As many vectors of `up` as there are registers for.
  constexpr int kAhead = kFragsM > 1 ? 4 : 8;
  const int lane = opaque(threadIdx.x) % kWarpSize;
  uint4 input[kFragsM][2], up[kAhead];
  int vector = lane % 4;
  const auto load = [&](const uint4* factor, int row, int rows) {
    return vector < epilogue.vectors ? __ldg(factor + int64_t{min(row, rows - 1)} * epilogue.vectors + vector)
                                     : uint4{};
  };
  const auto load_up = [&](int j) {
    up[j % kAhead] = load(epilogue.up, tile.column + within.column + kOrder(lane / 4) + kOrder(8 * j), epilogue.n);
  };
  const auto begin_step = [&] {
#pragma unroll
    for (int i = 0; i < 2 * kFragsM; ++i)
      input[i / 2][i % 2] = load(epilogue.input, tile.row + within.row + 8 * i + lane / 4, epilogue.m);
#pragma unroll
    for (int j = 0; j < kAhead; ++j) load_up(j);
  };

  begin_step();
  float sums[kFragsM][kFragsN][4];
  WarpEpilogue<int32_t, kFragsM, kFragsN, Smem>(epilogue, epilogue_smem, kOrder, tile, within).scale(acc, sums);
#pragma unroll 1
  while (true) {
#pragma unroll
    for (int j = 0; j < kFragsN; ++j) {
      const uint4 b = up[j % kAhead];
#pragma unroll
      for (int i = 0; i < kFragsM; ++i) {
        const uint4 top = input[i][0], bottom = input[i][1];
        mma(T{}, sums[i][j], {top.x, bottom.x, top.y, bottom.y}, b.x, b.y);
        mma(T{}, sums[i][j], {top.z, bottom.z, top.w, bottom.w}, b.z, b.w);
      }
      if (j + kAhead < kFragsN) load_up(j + kAhead);
    }
    if (vector += 4; (vector & ~3) >= epilogue.vectors) break;
    begin_step();
  }
  limit_hoisting();
  WarpEpilogue<float, kFragsM, kFragsN, Smem, true>(epilogue, epilogue_smem, kOrder, tile, within)
      .template store_as<T>(sums);
  // Hopper's next wgmma counts as reading `acc`, which must not need registers beside the sums.
#pragma unroll
  for (int i = 0; i < 4 * kFragsM * kFragsN; ++i)
    acc[i / 4 / kFragsN][i / 4 % kFragsN][i % 4] = __float_as_int(sums[i / 4 / kFragsN][i / 4 % kFragsN][i % 4]);
}

template <int kFragsM, int kFragsN, class Smem>
CK_DEVICE void warp_epilogue(const LowRankEpilogue& epilogue, const Smem& epilogue_smem, ColumnOrder, TileCoord tile,
                             TileCoord within, int32_t (&acc)[kFragsM][kFragsN][4]) {
  if (epilogue.out.values.dtype == DType::kFloat16) {
    low_rank_epilogue<Float16>(epilogue, epilogue_smem, tile, within, acc);
  } else {
    low_rank_epilogue<BFloat16>(epilogue, epilogue_smem, tile, within, acc);
  }
}

}  // namespace ck::gemm
