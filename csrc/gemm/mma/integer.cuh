// INT8 and INT4 GEMM, with an exact int32 accumulator.
#pragma once

#include <tuple>

#include "gemm/arguments.h"
#include "gemm/mma/mainloop.cuh"

namespace ck::gemm {

using LargestTile = Tile<128, 256, 2, 4, 64, 4>;
using LargeTile = Tile<128, 128, 2, 2, 64, 3, 2>;
using MediumTile = Tile<64, 128, 2, 4, 128, 4>;
using SmallTile = Tile<64, 64, 2, 2, 128, 3, 2>;
using SmallestTile = Tile<32, 32, 2, 1, 128, 6, 2>;

template <class Element, class Tile>
struct IntegerMma {
  static constexpr int kExtraStageBytes = 0;
  static constexpr bool kPrefetchesEpilogue = true, kInterleavesColumns = true;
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

template <class Tile, class Terms>
struct IntegerParams {
  Operands<Tile> operands;
  Terms epilogue;
};

template <class Element, class Tile, class Terms>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kMinBlocksPerSm)
    integer_kernel(const IntegerParams<Tile, Terms> params) {
  IntegerMma<Element, Tile> warp_mma;
  gemm_tile(params.operands, params.epilogue, params.operands.scheduler[blockIdx.x], warp_mma);
}

// The largest tile takes so long that a last wave with few of them wastes much of the GPU. Those are cut in quarters.
template <class Terms>
struct QuarteredParams {
  Operands<LargestTile> operands;
  Operands<MediumTile> of_quarters;
  uint32_t whole_tiles;
  Terms epilogue;
};

template <class Element, class Terms>
__global__ void __launch_bounds__(LargestTile::kThreads, 1) quartered_kernel(const QuarteredParams<Terms> params) {
  static_assert(MediumTile::kThreads == LargestTile::kThreads && 2 * MediumTile::kM == LargestTile::kM &&
                2 * MediumTile::kN == LargestTile::kN);
  static_assert(kSmemBytes<MediumTile, IntegerMma<Element, MediumTile>> <=
                kSmemBytes<LargestTile, IntegerMma<Element, LargestTile>>);
  if (blockIdx.x < params.whole_tiles) {
    IntegerMma<Element, LargestTile> warp_mma;
    return gemm_tile(params.operands, params.epilogue, params.operands.scheduler[blockIdx.x], warp_mma);
  }
  const int index = blockIdx.x - params.whole_tiles;
  const TileCoord whole = params.operands.scheduler[params.whole_tiles + index / 4];
  const TileCoord quarter{whole.row + index % 2 * MediumTile::kM, whole.column + index / 2 % 2 * MediumTile::kN};
  if (quarter.row >= params.epilogue.m || quarter.column >= params.epilogue.n) return;
  IntegerMma<Element, MediumTile> warp_mma;
  gemm_tile(params.of_quarters, params.epilogue, quarter, warp_mma);
}

template <class Element>
constexpr Plan kIntegerPlan = {"mma", std::is_same_v<Element, Int4> ? "int4_gemm_mma" : "int8_gemm_mma"};

template <class Tile>
Operands<Tile> plain_operands(const View& a, const View& weight) {
  return {Operand::plain(a), Operand::plain(weight), static_cast<int>(a.columns()),
          schedule_tiles<Tile>(a.rows(), weight.rows(), a.columns())};
}

template <class Element, class Tile, class Terms = Epilogue>
struct IntegerLaunch {
  View a, weight;
  Terms epilogue;
  const char* name = kIntegerPlan<Element>.kernel;

  Plan plan() const { return {"mma", name}; }

  void operator()(Stream stream) const {
    const Operands<Tile> operands = plain_operands<Tile>(a, weight);
    const int64_t tiles = operands.scheduler.count();
    if constexpr (std::is_same_v<Tile, LargestTile>) {
      const int64_t sms = current_gpu().multiprocessors, last_wave = tiles % sms;
      const int64_t cut = tiles > sms && 2 * last_wave <= sms ? last_wave : 0;
      launch_tiles<Tile, IntegerMma<Element, Tile>>(
          quartered_kernel<Element, Terms>, tiles + 3 * cut, stream,
          {operands, plain_operands<MediumTile>(a, weight), static_cast<uint32_t>(tiles - cut), epilogue});
    } else {
      launch_tiles<Tile, IntegerMma<Element, Tile>>(integer_kernel<Element, Tile, Terms>, tiles, stream,
                                                    {operands, epilogue});
    }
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

}  // namespace ck::gemm
