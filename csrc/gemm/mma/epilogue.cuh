// The epilogue on accumulator fragments of mma.sync or wgmma: see core/mma.cuh.
#pragma once

#include "core/cp_async.cuh"
#include "core/integer.h"
#include "core/quads.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/tile_scheduler.cuh"

namespace ck::gemm {

// Which row of the weight a column of the accumulator takes. Of each 32 columns, a lane has 4 pairs that lie 8 apart.
// Interleaved, those are 8 adjacent columns of the result, which it stores as one vector without any shuffle.
struct ColumnOrder {
  static constexpr int kPeriod = 32;
  bool is_interleaved;

  CK_DEVICE constexpr int operator()(int column) const {
    return is_interleaved ? (column & ~30) | (column >> 2 & 6) | (column << 2 & 24) : column;
  }
};

// A tile's scales and biases, in the order of the accumulator.
template <int kM, int kN>
struct EpilogueSmem {
  float4 scales_and_biases[kN / 2];  // scale, bias, scale, bias
  float2 residual_scales[kN / 2];
  float row_scales[kM];
};

// One thread's part of them. It is loaded before the mainloop and first used after it, which hides the latency.
template <int kM, int kN, int kThreads>
class EpilogueLoader {
 public:
  CK_DEVICE EpilogueLoader(const Epilogue& epilogue, ColumnOrder order, TileCoord tile, int thread) {
    static_assert(kM <= kThreads && kThreads % ColumnOrder::kPeriod == 0);
#pragma unroll
    for (int i = 0; i < kColumnsPerThread; ++i) {
      const int column = min(tile.column + i * kThreads + order(thread), epilogue.n - 1);
      scales_[i] = epilogue.weight_scale.load_bits(column);
      biases_[i] = epilogue.bias.load_bits(column);
      residual_scales_[i] = epilogue.residual_scale.load_bits(column);
    }
    row_scale_ = epilogue.row_scale(min(tile.row + thread, epilogue.m - 1));
    if (epilogue.has_residual()) prefetch_residual(epilogue, tile, thread);
  }

  CK_DEVICE void store_to_smem(const Epilogue& epilogue, EpilogueSmem<kM, kN>& epilogue_smem, int thread) const {
#pragma unroll
    for (int i = 0; i < kColumnsPerThread; ++i) {
      const int column = i * kThreads + thread;
      if (column >= kN) break;
      reinterpret_cast<float2*>(epilogue_smem.scales_and_biases)[column] =
          make_float2(epilogue.weight_scale.from_bits(scales_[i], 1.0f), epilogue.bias.from_bits(biases_[i], 0.0f));
      reinterpret_cast<float*>(epilogue_smem.residual_scales)[column] =
          epilogue.residual_scale.from_bits(residual_scales_[i], 1.0f);
    }
    if (thread < kM) epilogue_smem.row_scales[thread] = row_scale_;
  }

 private:
  static constexpr int kColumnsPerThread = ceil_div(kN, kThreads);
  static constexpr int kLineColumns = 64, kLinesInRow = ceil_div(kN, kLineColumns);

  static CK_DEVICE void prefetch_residual(const Epilogue& epilogue, TileCoord tile, int thread) {
    if (epilogue.residual.values.dtype == DType::kFloat32) return;
    for (int line = thread; line < kM * kLinesInRow; line += kThreads) {
      const int row = tile.row + line / kLinesInRow, column = tile.column + line % kLinesInRow * kLineColumns;
      if (row >= epilogue.m || column >= epilogue.n) continue;
      prefetch_l2(epilogue.residual.at<uint16_t>(row, column));
    }
  }

  uint32_t scales_[kColumnsPerThread], biases_[kColumnsPerThread], residual_scales_[kColumnsPerThread];
  float row_scale_;
};

// A warp's kFragsM x kFragsN fragments of 16 x 8, taken in strips of 16 x 32. With kIsScaled, they have
// been through `scale`.
template <class Acc, int kFragsM, int kFragsN, class Smem, bool kIsScaled = false>
class WarpEpilogue {
 public:
  using Accumulators = Acc[kFragsM][kFragsN][4];

  // `within` is the warp's offset in the tile.
  CK_DEVICE WarpEpilogue(const Epilogue& epilogue, const Smem& epilogue_smem, ColumnOrder order, TileCoord tile,
                         TileCoord within)
      : epilogue_(epilogue), epilogue_smem_(epilogue_smem), order_(order), tile_(tile), warp_(within) {}

  CK_DEVICE void apply(const Accumulators& acc) const {
    const DType dtype = epilogue_.out.values.dtype;
    const bool vector =
        epilogue_.vec_size == 8 && (!epilogue_.has_residual() || epilogue_.residual.values.dtype == dtype);
    if (vector && dtype == DType::kBFloat16) {
      store_as<BFloat16>(acc);
    } else if (vector && dtype == DType::kFloat16) {
      store_as<Float16>(acc);
    } else {
      store_general(acc);
    }
  }

  // For a result and a residual of T, with rows of whole vectors.
  template <class T>
  CK_DEVICE void store_as(const Accumulators& acc) const {
    if (order_.is_interleaved) {
      epilogue_.has_residual() ? store_vectorized<T, true, true>(acc) : store_vectorized<T, false, true>(acc);
    } else {
      epilogue_.has_residual() ? store_vectorized<T, true, false>(acc) : store_vectorized<T, false, false>(acc);
    }
  }

  // Applies the scales and the bias.
  CK_DEVICE void scale(const Accumulators& acc, float (&sums)[kFragsM][kFragsN][4]) const {
#pragma unroll
    for (int pair = 0; pair < 2 * kFragsM * kFragsN; ++pair) {
      const int j = pair / (2 * kFragsM), i = pair / 2 % kFragsM, half = pair % 2;
      const float2 y = scaled(acc[i][j][2 * half], acc[i][j][2 * half + 1], row_of(i * kStripsN, half),
                              first_column(0) + 8 * j + 2 * quad_lane());
      sums[i][j][2 * half] = y.x, sums[i][j][2 * half + 1] = y.y;
    }
  }

 private:
  static constexpr int kStripsN = kFragsN / 4, kStrips = kFragsM * kStripsN;
  static constexpr int kBatch = kStrips < 4 ? kStrips : 4;
  static_assert(kFragsN % 4 == 0 && kStrips % kBatch == 0);

  static CK_DEVICE int quad_lane() { return threadIdx.x % 4; }
  // Both within the tile.
  CK_DEVICE int row_of(int strip, int half) const {
    return warp_.row + strip / kStripsN * 16 + half * 8 + threadIdx.x % kWarpSize / 4;
  }
  CK_DEVICE int first_column(int strip) const { return warp_.column + strip % kStripsN * 32; }

  CK_DEVICE float2 scaled(Acc first, Acc second, int row, int column) const {
    if constexpr (kIsScaled) {
      return {first, second};
    } else {
      const float4 scale_bias = epilogue_smem_.scales_and_biases[column / 2];
      const float row_scale = epilogue_smem_.row_scales[row];
      return {Epilogue::scaled(first, row_scale, scale_bias.x, scale_bias.y),
              Epilogue::scaled(second, row_scale, scale_bias.z, scale_bias.w)};
    }
  }

  CK_DEVICE float2 with_residual(float2 y, float2 residual, int column) const {
    const float2 scales = epilogue_smem_.residual_scales[column / 2];
    return {fmaf(scales.x, y.x, residual.x), fmaf(scales.y, y.y, residual.y)};
  }

  // A lane's vectors of 8 adjacent columns, which it has if they are interleaved, or else after a transposition.
  template <class T>
  class LaneVectors {
   public:
    CK_DEVICE LaneVectors(const Epilogue& epilogue, const FloatMatrix& matrix, int row, int column)
        : rows_left_(epilogue.m - row), columns_left_(epilogue.n - column) {
#pragma unroll
      for (int i = 0; i < 2 * kFragsM; ++i) rows_[i] = matrix.at<T>(row + 8 * i, column);
    }

    template <class Access>
    CK_DEVICE void at(int strip, int half, Access access) const {
      const int i = strip / kStripsN * 2 + half, column = strip % kStripsN * 32;
      if (8 * i < rows_left_ && column < columns_left_) access(rows_[i] + column);
    }

   private:
    T* rows_[2 * kFragsM];
    int rows_left_, columns_left_;
  };

  template <class T, bool kResidual, bool kIsInterleaved>
  CK_DEVICE void store_vectorized(const Accumulators& acc) const {
    const int first_row = tile_.row + row_of(0, 0), own_column = tile_.column + first_column(0) + 8 * quad_lane();
    const LaneVectors<T> given(epilogue_, epilogue_.residual, first_row, own_column),
        out(epilogue_, epilogue_.out, first_row, own_column);
    using Vector = Pack<T, 8>;
#pragma unroll
    for (int batch = 0; batch < kStrips; batch += kBatch) {
      // The output may alias the residual, so the compiler would not hoist these loads above the stores.
      Vector residuals[kBatch][2] = {};
#pragma unroll
      for (int i = 0; i < 2 * kBatch * kResidual; ++i) {
        given.at(batch + i / 2, i % 2, [&](T* at) { residuals[i / 2][i % 2] = Vector::load(at); });
      }
#pragma unroll
      for (int strip = batch; strip < batch + kBatch; ++strip) {
        Vector results[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          uint32_t (&residual)[4] = residuals[strip - batch][half].words;
          if constexpr (kResidual && !kIsInterleaved) quad_transpose(residual);
#pragma unroll
          for (int j = 0; j < 4; ++j) {
            const Acc(&fragment)[4] = acc[strip / kStripsN][strip % kStripsN * 4 + j];
            const int column = first_column(strip) + 8 * j + 2 * quad_lane();
            float2 y = scaled(fragment[2 * half], fragment[2 * half + 1], row_of(strip, half), column);
            if constexpr (kResidual) y = with_residual(y, Format<T>::to_floats(residual[j]), column);
            results[half].words[j] = Format<T>::from_floats(y.x, y.y);
          }
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          if constexpr (!kIsInterleaved) quad_transpose(results[half].words);
          out.at(strip, half, [&](T* at) { results[half].store(at); });
        }
      }
    }
  }

  // Any dtypes and alignment. The loop stays rolled to keep the code small, so each iteration selects its fragments.
  CK_DEVICE void store_general(const Accumulators& acc) const {
#pragma unroll 1
    for (int strip = 0; strip < kStrips; ++strip) {
      Acc fragment[4][4] = {};
#pragma unroll
      for (int i = 0; i < kStrips * 16; ++i) {
        if (i / 16 == strip) fragment[i / 4 % 4][i % 4] = acc[i / 4 / kFragsN][i / 4 % kFragsN][i % 4];
      }
      float2 residuals[8] = {};
      if (epilogue_.has_residual()) {
        for_each_pair(strip, [&](int i, int row, int column) { residuals[i] = load_residual(row, column); });
      }
      for_each_pair(strip, [&](int i, int row, int column) {
        store_pair(fragment[i / 2][i % 2 * 2], fragment[i / 2][i % 2 * 2 + 1], residuals[i], row, column);
      });
    }
  }

  template <class Body>
  CK_DEVICE void for_each_pair(int strip, Body body) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int row = tile_.row + row_of(strip, i % 2);
      const int column = tile_.column + first_column(strip) + order_(i / 2 * 8 + 2 * quad_lane());
      if (row < epilogue_.m && column < epilogue_.n) body(i, row, column);
    }
  }

  CK_DEVICE float2 load_residual(int row, int column) const {
    const FloatMatrix& residual = epilogue_.residual;
    return {residual.load<1>(row, column)[0], residual.load<1>(row, min(column + 1, epilogue_.n - 1))[0]};
  }

  CK_DEVICE void store_pair(Acc first, Acc second, float2 residual, int row, int column) const {
    const int within = order_(column - tile_.column);
    float2 y = scaled(first, second, row - tile_.row, within);
    if (epilogue_.has_residual()) y = with_residual(y, residual, within);
    if constexpr (std::is_integral_v<Acc>) {
      if (epilogue_.stores_acc()) y = {__int_as_float(first), __int_as_float(second)};
    }
    const DType dtype = epilogue_.out.values.dtype;
    if (dtype == DType::kBFloat16 || dtype == DType::kFloat16) {
      const uint32_t bits =
          dtype == DType::kFloat16 ? Format<Float16>::from_floats(y.x, y.y) : Format<BFloat16>::from_floats(y.x, y.y);
      store_both<uint16_t>(bits, bits, bits >> 16, row, column);
    } else {
      store_both<float>(y, y.x, y.y, row, column);
    }
  }

  template <class Element, class Both>
  CK_DEVICE void store_both(Both both, Element first, Element second, int row, int column) const {
    Element* const target = epilogue_.out.at<Element>(row, column);
    if (epilogue_.vec_size > 1) {
      *reinterpret_cast<Both*>(target) = both;
    } else {
      target[0] = first;
      if (column + 1 < epilogue_.n) target[1] = second;
    }
  }

  const Epilogue& epilogue_;
  const Smem& epilogue_smem_;
  const ColumnOrder order_;
  const TileCoord tile_, warp_;
};

template <class Acc, int kFragsM, int kFragsN, class Smem>
CK_DEVICE void warp_epilogue(const Epilogue& epilogue, const Smem& epilogue_smem, ColumnOrder order, TileCoord tile,
                             TileCoord within, const Acc (&acc)[kFragsM][kFragsN][4]) {
  WarpEpilogue<Acc, kFragsM, kFragsN, Smem>(epilogue, epilogue_smem, order, tile, within).apply(acc);
}

}  // namespace ck::gemm
