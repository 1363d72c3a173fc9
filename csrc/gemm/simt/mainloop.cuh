// The mainloop of a @ weight.T on core/simt/int8_tile.cuh, for the cards without mma.sync. The weight is the A operand,
// which gives each lane 8 adjacent columns of the output.
#pragma once

#include "core/scheduling.cuh"
#include "core/simt/int8_tile.cuh"
#include "gemm/arguments.h"
#include "gemm/tile_scheduler.cuh"

namespace ck::gemm::simt {

// A warp takes kFragsM by kFragsN tiles of 16 x 16.
template <int kFragsM_, int kFragsN_, int kWarpsM_, int kWarpsN, int kKBytes_>
struct Tile {
  static constexpr int kFragsM = kFragsM_, kFragsN = kFragsN_, kWarpsM = kWarpsM_, kKBytes = kKBytes_;
  static constexpr int kM = kFragsM * kWarpsM * kTileSize, kN = kFragsN * kWarpsN * kTileSize;
  static constexpr int kThreads = kWarpsM * kWarpsN * kWarpSize;
  // The padding avoids bank conflicts.
  using Row = uint8_t[kKBytes + kTileSize];

  // In the tile: the lane's first row, and the warp's first column.
  static CK_DEVICE int lane_row() { return threadIdx.x / kWarpSize % kWarpsM * kFragsM * kTileSize + tile_column(); }
  static CK_DEVICE int warp_column() { return threadIdx.x / kWarpSize / kWarpsM * kFragsN * kTileSize; }
};

using LargeTile = Tile<4, 2, 2, 4, 64>;

// Row-major bytes.
struct Rows {
  const uint8_t* data;
  int64_t stride;
  int rows;

  static Rows of(const View& matrix) {
    return {static_cast<const uint8_t*>(matrix.data), matrix.strides[0], static_cast<int>(matrix.rows())};
  }
  CK_DEVICE const uint8_t* at(int row, int byte) const { return data + row * stride + byte; }
};

template <class Tile, class Weight = Rows>
struct Operands {
  Rows a;
  Weight weight;
  int k_bytes;
  TileScheduler<Tile::kM, Tile::kN> scheduler;
};

// A thread's part of an operand's next K tile, which waits in registers while this one is multiplied.
template <class Tile, int kRows>
class RegisterStage {
 public:
  // What is out of bounds becomes zero.
  template <class Operand>
  CK_DEVICE void load(const Operand& operand, int first_row, int first_byte, int k_bytes) {
#pragma unroll
    for (int i = 0; i < kVecs; ++i) {
      const bool valid = first_row + row(i) < operand.rows && first_byte + byte() < k_bytes;
      vecs_[i] = valid ? Vec::load(operand.at(first_row + row(i), first_byte + byte())) : Vec{};
    }
  }

  CK_DEVICE void store(typename Tile::Row* rows) const {
#pragma unroll
    for (int i = 0; i < kVecs; ++i) vecs_[i].store(&rows[row(i)][byte()]);
  }

 private:
  using Vec = Pack<uint8_t, kTileSize>;
  static constexpr int kVecsInRow = Tile::kKBytes / kTileSize, kRowsPerPass = Tile::kThreads / kVecsInRow;
  static constexpr int kVecs = kRows / kRowsPerPass;

  static CK_DEVICE int row(int i) { return i * kRowsPerPass + threadIdx.x / kVecsInRow; }
  static CK_DEVICE int byte() { return threadIdx.x % kVecsInRow * kTileSize; }

  Vec vecs_[kVecs];
};

// A K tile of both operands, in shared memory.
template <class Tile>
struct SharedTile {
  __align__(16) typename Tile::Row a[Tile::kM], weight[Tile::kN];

  CK_DEVICE TileFragment a_fragment(int i_m, int byte) const {
    return TileFragment::load(&a[Tile::lane_row() + i_m * kTileSize][byte]);
  }
  CK_DEVICE TileOperandA weight_fragment(int i_n, int byte) const {
    return TileOperandA([&](int row) { return &weight[Tile::warp_column() + i_n * kTileSize + row][byte]; });
  }
};

// For an output of any alignment and dtype. Rolled by shifting the accumulator along.
template <class Acc>
CK_DEVICE void store_scalars(const Epilogue& epilogue, int row, int first, Acc (&acc)[kTileAcc]) {
#pragma unroll 1
  for (int column = first; column < min(first + kTileAcc, epilogue.n); ++column) {
    epilogue.store_one(row, column, acc[0], false);
#pragma unroll
    for (int i = 1; i < kTileAcc; ++i) acc[i - 1] = acc[i];
  }
}

// The rows are 16 apart.
template <class Acc, int kFragsM>
CK_DEVICE void store_columns(const Epilogue& epilogue, int first_row, int column, Acc (&acc)[kFragsM][kTileAcc]) {
  if (column >= epilogue.n) return;
  const auto load = [&](const ColumnVector& values, float fallback) {
    return make_floats<kTileAcc>([&](int i) { return values.at(min(column + i, epilogue.n - 1), fallback); });
  };
  const auto weight_scale = load(epilogue.weight_scale, 1.0f), bias = load(epilogue.bias, 0.0f);
  const auto residual_scale = load(epilogue.residual_scale, 1.0f);
#pragma unroll
  for (int i_m = 0; i_m < kFragsM; ++i_m) {
    const int row = first_row + i_m * kTileSize;
    if (row >= epilogue.m) continue;
    if (epilogue.vec_size < kTileAcc || epilogue.stores_acc()) {
      store_scalars(epilogue, row, column, acc[i_m]);
      continue;
    }
    const float row_scale = epilogue.row_scale(row);
    auto y = make_floats<kTileAcc>(
        [&](int i) { return Epilogue::scaled(acc[i_m][i], row_scale, weight_scale[i], bias[i]); });
    if (epilogue.has_residual()) {
      const auto residual = epilogue.residual.load<kTileAcc>(row, column);
      y = make_floats<kTileAcc>([&](int i) { return fmaf(residual_scale[i], y[i], residual[i]); });
    }
    epilogue.out.store(row, column, y);
  }
}

// `mma` has the accumulator. For each K tile it gets `load(first_byte)` while the one before is multiplied, `store()`
// between two barriers, and `multiply(shared)`. `finalize()` comes last.
template <class Tile, class Weight, class Mma>
CK_DEVICE void gemm_tile(const Operands<Tile, Weight>& operands, const Epilogue& epilogue, TileCoord tile, Mma& mma) {
  __shared__ SharedTile<Tile> shared;
  RegisterStage<Tile, Tile::kM> next_a;
  RegisterStage<Tile, Tile::kN> next_weight;
  const auto prefetch = [&](int byte) {
    next_a.load(operands.a, tile.row, byte, operands.k_bytes);
    next_weight.load(operands.weight, tile.column, byte, operands.k_bytes);
    mma.load(byte);
  };
  prefetch(0);
#pragma unroll 1
  for (int k_offset = 0; k_offset < operands.k_bytes; k_offset += Tile::kKBytes) {
    __syncthreads();
    next_a.store(shared.a), next_weight.store(shared.weight), mma.store();
    __syncthreads();
    prefetch(k_offset + Tile::kKBytes);
    mma.multiply(shared);
  }
  mma.finalize();
#pragma unroll
  for (int i_n = 0; i_n < Tile::kFragsN; ++i_n) {
    store_columns(epilogue, tile.row + Tile::lane_row(),
                  tile.column + Tile::warp_column() + i_n * kTileSize + tile_row(), mma.acc[i_n]);
  }
}

}  // namespace ck::gemm::simt
