// Exact products of INT8 matrices on core/byte_tile.cuh, for the cards without mma.sync. The weight is the left
// operand, which gives each lane runs of 8 neighbouring results.
#include "core/byte_tile.cuh"
#include "gemm/arguments.h"
#include "gemm/tile_order.cuh"

namespace ck::gemm {
namespace {

// A warp takes kDown by kAcross byte tiles.
template <int kDown_, int kAcross_, int kWarpsDown_, int kWarpsAcross, int kDepth_>
struct Tile {
  static constexpr int kDown = kDown_, kAcross = kAcross_, kWarpsDown = kWarpsDown_, kDepth = kDepth_;
  static constexpr int kRows = kDown * kWarpsDown * kTileSize, kColumns = kAcross * kWarpsAcross * kTileSize;
  static constexpr int kThreads = kWarpsDown * kWarpsAcross * kWarp;
  // The padding spreads the rows over the banks.
  using Row = uint8_t[kDepth + kTileSize];
};

using LargeTile = Tile<4, 2, 2, 4, 64>;
using SmallTile = Tile<1, 1, 1, 4, 256>;
constexpr int kMostRowsOfSmallTiles = 64;

struct Operand {
  const uint8_t* data;
  int64_t stride;
  int rows;
};

template <class Tile>
struct Params {
  Operand a, weight;
  int depth;
  TileOrder<Tile::kRows, Tile::kColumns> order;
  Epilogue epilogue;
};

// A thread's share of an operand's next step, which waits in registers while this one is multiplied.
template <class Tile, int kRows>
class Pending {
 public:
  // What lies past the matrix becomes zero.
  CK_DEVICE void load(const Operand& operand, int first_row, int first_byte, int depth) {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      const bool exists = first_row + row(i) < operand.rows && first_byte + byte() < depth;
      runs_[i] = exists ? Run::load(operand.data + (first_row + row(i)) * operand.stride + first_byte + byte()) : Run{};
    }
  }

  CK_DEVICE void store(typename Tile::Row* rows) const {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) runs_[i].store(&rows[row(i)][byte()]);
  }

 private:
  using Run = Pack<uint8_t, kTileSize>;
  static constexpr int kRunsInRow = Tile::kDepth / kTileSize, kRowsAtOnce = Tile::kThreads / kRunsInRow;
  static constexpr int kRuns = kRows / kRowsAtOnce;

  static CK_DEVICE int row(int i) { return i * kRowsAtOnce + threadIdx.x / kRunsInRow; }
  static CK_DEVICE int byte() { return threadIdx.x % kRunsInRow * kTileSize; }

  Run runs_[kRuns];
};

// For results of any alignment and dtype. Rolled by moving the sums along.
CK_DEVICE void finish_singly(const Epilogue& epilogue, int row, int first, int32_t (&sums)[kTileSums]) {
#pragma unroll 1
  for (int column = first; column < min(first + kTileSums, epilogue.columns); ++column) {
    epilogue.finish_one(row, column, sums[0], false);
#pragma unroll
    for (int i = 1; i < kTileSums; ++i) sums[i - 1] = sums[i];
  }
}

// The rows are a byte tile apart.
template <int kDown>
CK_DEVICE void finish(const Epilogue& epilogue, int first_row, int column, int32_t (&sums)[kDown][kTileSums]) {
  if (column >= epilogue.columns) return;
  const auto load = [&](const PerColumn& values, float absent) {
    return make_floats<kTileSums>([&](int i) { return values.at(min(column + i, epilogue.columns - 1), absent); });
  };
  const auto weight_scale = load(epilogue.weight_scale, 1.0f), bias = load(epilogue.bias, 0.0f);
  const auto residual_scale = load(epilogue.residual_scale, 1.0f);
#pragma unroll
  for (int down = 0; down < kDown; ++down) {
    const int row = first_row + down * kTileSize;
    if (row >= epilogue.rows) continue;
    if (epilogue.run < kTileSums || epilogue.keeps_sums()) {
      finish_singly(epilogue, row, column, sums[down]);
      continue;
    }
    const float row_scale = epilogue.row_scale(row);
    auto y = make_floats<kTileSums>(
        [&](int i) { return Epilogue::scaled(sums[down][i], row_scale, weight_scale[i], bias[i]); });
    if (epilogue.has_residual()) {
      const auto residual = epilogue.residual.load<kTileSums>(row, column);
      y = make_floats<kTileSums>([&](int i) { return fmaf(residual_scale[i], y[i], residual[i]); });
    }
    epilogue.out.store(row, column, y);
  }
}

template <class Tile>
__global__ void __launch_bounds__(Tile::kThreads) int8_kernel(const Params<Tile> params) {
  __shared__ __align__(16) typename Tile::Row a[Tile::kRows], weight[Tile::kColumns];
  const Corner tile = params.order[blockIdx.x];
  const int warp = threadIdx.x / kWarp, own_row = warp % Tile::kWarpsDown * Tile::kDown * kTileSize + tile_column();
  const int warp_column = warp / Tile::kWarpsDown * Tile::kAcross * kTileSize;
  Pending<Tile, Tile::kRows> next_a;
  Pending<Tile, Tile::kColumns> next_weight;
  const auto request = [&](int byte) {
    next_a.load(params.a, tile.row, byte, params.depth);
    next_weight.load(params.weight, tile.column, byte, params.depth);
  };
  int32_t sums[Tile::kAcross][Tile::kDown][kTileSums] = {};
  request(0);
#pragma unroll 1
  for (int done = 0; done < params.depth; done += Tile::kDepth) {
    __syncthreads();
    next_a.store(a), next_weight.store(weight);
    __syncthreads();
    request(done + Tile::kDepth);
#pragma unroll 1
    for (int byte = 0; byte < Tile::kDepth; byte += kTileSize) {
      TileRun columns[Tile::kDown];
#pragma unroll
      for (int down = 0; down < Tile::kDown; ++down)
        columns[down] = TileRun::load(&a[own_row + down * kTileSize][byte]);
#pragma unroll
      for (int across = 0; across < Tile::kAcross; ++across) {
        const TileRows rows([&](int row) { return &weight[warp_column + across * kTileSize + row][byte]; });
#pragma unroll
        for (int down = 0; down < Tile::kDown; ++down) rows.multiply_add(int8_t{}, sums[across][down], columns[down]);
      }
    }
  }
#pragma unroll
  for (int across = 0; across < Tile::kAcross; ++across)
    finish(params.epilogue, tile.row + own_row, tile.column + warp_column + across * kTileSize + tile_row(),
           sums[across]);
}

struct Launch {
  View a, weight;
  Epilogue epilogue;

  Plan plan() const { return {"simt", "int8_gemm"}; }

  void operator()(Stream stream) const {
    a.rows() <= kMostRowsOfSmallTiles ? start<SmallTile>(stream) : start<LargeTile>(stream);
  }

  template <class Tile>
  void start(Stream stream) const {
    const auto operand = [](const View& matrix) {
      return Operand{static_cast<const uint8_t*>(matrix.data), matrix.strides[0], static_cast<int>(matrix.rows())};
    };
    const Params<Tile> params{
        operand(a), operand(weight), static_cast<int>(a.columns()), {a.rows(), weight.rows()}, epilogue};
    launch(int8_kernel<Tile>, params.order.count(), Tile::kThreads, stream, params);
  }
};

void simt_gemm(Call& call) {
  const Tensor a = as_operand(call.tensor("a").dtype_is(DType::kInt8));
  require_exact_sums(a, a.columns());
  const Tensor given = call.tensor("weight").dtype_is(DType::kInt8), weight = as_operand(given);
  given.shape_is({weight.rows(), a.columns()});
  call.run(Launch{a, weight, read_epilogue(call, a.rows(), weight.rows(), true)});
}

const Binding kBinding("simt_gemm", simt_gemm);

}  // namespace
}  // namespace ck::gemm
