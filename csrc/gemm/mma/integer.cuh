// INT8 and INT4 GEMM, with an exact int32 accumulator.
#pragma once

#include <tuple>

#include "gemm/arguments.h"
#include "gemm/mma/mainloop.cuh"

namespace ck::gemm {

template <class Element, class Tile>
struct IntegerMma {
  static constexpr int kExtraStageBytes = 0;
  static constexpr bool kPrefetchesEpilogue = true;
  using Step = Fragments<Tile>;

  int32_t acc[Tile::kFragsM][Tile::kFragsN][4] = {};

  CK_DEVICE void issue(uint32_t) const {}

  CK_DEVICE void mma(const Step& step) {
#pragma unroll
    for (int i = 0; i < Tile::kFragsM; ++i) {
#pragma unroll
      for (int iter = 0; iter < Tile::kFragsN; ++iter) {
        // Serpentine order, so that each mma reuses an operand of the one before.
        const int j = i % 2 ? Tile::kFragsN - 1 - iter : iter;
        step.mma(Element{}, acc[i][j], i, j);
      }
    }
  }

  CK_DEVICE void finalize(TileCoord) {
    if constexpr (std::is_same_v<Element, Int4>) {
#pragma unroll
      for (int i = 0; i < Tile::kFragsM * Tile::kFragsN * 4; ++i) {
        acc[i / 4 / Tile::kFragsN][i / 4 % Tile::kFragsN][i % 4] >>= kInt4AccShift;
      }
    }
  }
};

template <class Tile>
struct IntegerParams {
  Operands<Tile> operands;
  Epilogue epilogue;
};

template <class Element, class Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kMinBlocksPerSm)
    integer_kernel(const IntegerParams<Tile> params) {
  IntegerMma<Element, Tile> warp_mma;
  gemm_tile(params.operands, params.epilogue, params.operands.scheduler[blockIdx.x], warp_mma);
}

template <class Element>
constexpr Plan kIntegerPlan = {"mma", std::is_same_v<Element, Int4> ? "int4_gemm_mma" : "int8_gemm_mma"};

template <class Tile>
Operands<Tile> plain_operands(const View& a, const View& weight) {
  return {Operand::plain(a), Operand::plain(weight), static_cast<int>(a.columns()),
          schedule_tiles<Tile>(a.rows(), weight.rows(), a.columns())};
}

template <class Element, class Tile>
struct IntegerLaunch {
  View a, weight;
  Epilogue epilogue;

  Plan plan() const { return kIntegerPlan<Element>; }

  void operator()(Stream stream) const {
    const Operands<Tile> operands = plain_operands<Tile>(a, weight);
    launch_tiles<Tile, IntegerMma<Element, Tile>>(integer_kernel<Element, Tile>, operands.scheduler.count(), stream,
                                                  {operands, epilogue});
  }
};

template <class Element>
std::pair<View, View> read_integer_operands(Call& call) {
  const Tensor a = as_operand(call.tensor("a").dtype_is(DType::kInt8));
  require_no_overflow(a, a.columns() * (std::is_same_v<Element, Int4> ? 2 : 1));
  const Tensor given = call.tensor("weight").dtype_is(DType::kInt8), weight = as_operand(given);
  given.shape_is({weight.rows(), a.columns()});
  return {a, weight};
}

// Reads a, weight, the tile and the epilogue.
template <class Element, class... Tiles>
void integer_gemm(Call& call) {
  View a, weight;
  std::tie(a, weight) = read_integer_operands<Element>(call);
  dispatch_tile<Tiles...>(call, [&](auto tile) {
    call.run(IntegerLaunch<Element, decltype(tile)>{a, weight, read_epilogue(call, a.rows(), weight.rows(), true)});
  });
}

using LargestTile = Tile<128, 256, 2, 4, 64, 4>;
using LargeTile = Tile<128, 128, 2, 2, 64, 3, 2>;
using MediumTile = Tile<64, 128, 2, 4, 128, 4>;
using SmallTile = Tile<64, 64, 2, 2, 128, 3, 2>;
using SmallestTile = Tile<32, 32, 2, 1, 128, 6, 2>;

}  // namespace ck::gemm
