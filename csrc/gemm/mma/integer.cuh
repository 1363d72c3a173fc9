// Exact products of INT8 matrices, or of matrices of signed nibbles.
#pragma once

#include "gemm/arguments.h"
#include "gemm/mma/main_loop.cuh"

namespace ck::gemm {

template <class Element, class Tile>
struct IntegerProduct {
  static constexpr int kExtraBytes = 0;
  static constexpr bool kSparesRegisters = true;
  using Step = Fragments<Tile>;

  int32_t sums[Tile::kDown][Tile::kAcross][4] = {};

  CK_DEVICE void start(uint32_t) const {}

  CK_DEVICE void multiply_add(const Step& step) {
#pragma unroll
    for (int i = 0; i < Tile::kDown; ++i) {
#pragma unroll
      for (int turn = 0; turn < Tile::kAcross; ++turn) {
        // Back and forth, so that each product shares an operand with the one before.
        const int j = i % 2 ? Tile::kAcross - 1 - turn : turn;
        step.multiply_add(Element{}, sums[i][j], i, j);
      }
    }
  }

  CK_DEVICE void complete(Corner) {
    if constexpr (std::is_same_v<Element, Int4>) {
#pragma unroll
      for (int i = 0; i < Tile::kDown * Tile::kAcross * 4; ++i) {
        sums[i / 4 / Tile::kAcross][i / 4 % Tile::kAcross][i % 4] >>= kInt4GainBits;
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
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocks) integer_kernel(const IntegerParams<Tile> params) {
  IntegerProduct<Element, Tile> product;
  multiply_tile(params.operands, params.epilogue, params.operands.order[blockIdx.x], product);
}

template <class Element, class Tile>
struct IntegerLaunch {
  View a, weight;
  Epilogue epilogue;

  Plan plan() const { return {"mma", std::is_same_v<Element, Int4> ? "int4_gemm" : "int8_gemm"}; }

  void operator()(Stream stream) const {
    const Operands<Tile> operands{
        Operand::plain(a), Operand::plain(weight), static_cast<int>(a.columns()), {a.rows(), weight.rows()}};
    launch(integer_kernel<Element, Tile>, operands.order.count(), Tile::kThreads, stream, {operands, epilogue},
           kSharedBytes<Tile, IntegerProduct<Element, Tile>>);
  }
};

// Reads a, weight, the tile and the epilogue.
template <class Element, class... Tiles>
void multiply_integers(Call& call) {
  const Tensor a = as_operand(call.tensor("a").dtype_is(DType::kInt8));
  require_exact_sums(a, a.columns() * (std::is_same_v<Element, Int4> ? 2 : 1));
  const Tensor given = call.tensor("weight").dtype_is(DType::kInt8), weight = as_operand(given);
  given.shape_is({weight.rows(), a.columns()});
  with_tile<Tiles...>(call, [&](auto tile) {
    call.run(IntegerLaunch<Element, decltype(tile)>{a, weight, read_epilogue(call, a.rows(), weight.rows(), true)});
  });
}

using LargeTile = Tile<128, 128, 2, 2, 64, 3, 2>;
using MediumTile = Tile<64, 128, 2, 4, 128, 4>;  // too large for Turing
using SmallTile = Tile<64, 64, 2, 2, 128, 4, 2>;
using SmallestTile = Tile<32, 32, 2, 1, 128, 6, 2>;

template <class... Tiles>
constexpr bool kFitOnTuring = ((kSharedBytes<Tiles, IntegerProduct<int8_t, Tiles>> <= kTuringSharedBytes) && ...);
static_assert(kFitOnTuring<LargeTile, SmallTile, SmallestTile>);

}  // namespace ck::gemm
