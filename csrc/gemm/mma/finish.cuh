// The epilogue on sums that lie in registers as matrix instructions leave them: see core/mma.cuh.
#pragma once

#include "core/async_copy.cuh"
#include "core/integer.h"
#include "core/quads.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/tile_order.cuh"

namespace ck::gemm {

// What the sums of a tile are multiplied by and added to, in shared memory.
template <int kRows, int kColumns>
struct Factors {
  float4 scales_and_biases[kColumns / 2];  // scale, bias, scale, bias
  float2 residual_scales[kColumns / 2];
  float row_scales[kRows];
};

// One thread's share of them. It is loaded before the main loop and first used after it, so nothing waits.
template <int kRows, int kColumns, int kThreads>
class PendingFactors {
 public:
  CK_DEVICE PendingFactors(const Epilogue& epilogue, Corner tile, int thread) {
    static_assert(kRows <= kThreads);
#pragma unroll
    for (int i = 0; i < kShare; ++i) {
      const int column = min(tile.column + i * kThreads + thread, epilogue.columns - 1);
      scales_[i] = epilogue.weight_scale.load_bits(column);
      biases_[i] = epilogue.bias.load_bits(column);
      residual_scales_[i] = epilogue.residual_scale.load_bits(column);
    }
    row_scale_ = epilogue.row_scale(min(tile.row + thread, epilogue.rows - 1));
    if (epilogue.has_residual()) prefetch_residual(epilogue, tile, thread);
  }

  CK_DEVICE void publish(const Epilogue& epilogue, Factors<kRows, kColumns>& factors, int thread) const {
#pragma unroll
    for (int i = 0; i < kShare; ++i) {
      const int column = i * kThreads + thread;
      if (column >= kColumns) break;
      reinterpret_cast<float2*>(factors.scales_and_biases)[column] =
          make_float2(epilogue.weight_scale.from_bits(scales_[i], 1.0f), epilogue.bias.from_bits(biases_[i], 0.0f));
      reinterpret_cast<float*>(factors.residual_scales)[column] =
          epilogue.residual_scale.from_bits(residual_scales_[i], 1.0f);
    }
    if (thread < kRows) factors.row_scales[thread] = row_scale_;
  }

 private:
  static constexpr int kShare = ceil_div(kColumns, kThreads);
  static constexpr int kLineColumns = 64, kLinesInRow = ceil_div(kColumns, kLineColumns);

  static CK_DEVICE void prefetch_residual(const Epilogue& epilogue, Corner tile, int thread) {
    if (epilogue.residual.values.dtype == DType::kFloat32) return;
    for (int line = thread; line < kRows * kLinesInRow; line += kThreads) {
      const int row = tile.row + line / kLinesInRow, column = tile.column + line % kLinesInRow * kLineColumns;
      if (row >= epilogue.rows || column >= epilogue.columns) continue;
      prefetch_line(epilogue.residual.at<uint16_t>(row, column));
    }
  }

  uint32_t scales_[kShare], biases_[kShare], residual_scales_[kShare];
  float row_scale_;
};

// A warp's kDown x kAcross tiles of 16 x 8 sums, taken in strips of 16 x 32.
template <class Sum, int kDown, int kAcross, class TileFactors>
class WarpResult {
 public:
  using Sums = Sum[kDown][kAcross][4];

  // `within` is the warp's place in the tile.
  CK_DEVICE WarpResult(const Epilogue& epilogue, const TileFactors& factors, Corner tile, Corner within)
      : epilogue_(epilogue), factors_(factors), tile_(tile), within_(within) {}

  CK_DEVICE void finish(const Sums& sums) const {
    const DType dtype = epilogue_.out.values.dtype;
    const bool vector = epilogue_.run == 8 && (!epilogue_.has_residual() || epilogue_.residual.values.dtype == dtype);
    if (vector && dtype == DType::kBFloat16) {
      epilogue_.has_residual() ? in_vectors<BFloat16, true>(sums) : in_vectors<BFloat16, false>(sums);
    } else if (vector && dtype == DType::kFloat16) {
      epilogue_.has_residual() ? in_vectors<Float16, true>(sums) : in_vectors<Float16, false>(sums);
    } else {
      in_pairs(sums);
    }
  }

 private:
  static constexpr int kStripsAcross = kAcross / 4, kStrips = kDown * kStripsAcross;
  static constexpr int kBatch = kStrips < 4 ? kStrips : 4;
  static_assert(kAcross % 4 == 0 && kStrips % kBatch == 0);

  static CK_DEVICE int in_quad() { return threadIdx.x % 4; }
  // Both within the tile.
  CK_DEVICE int row_of(int strip, int half) const {
    return within_.row + strip / kStripsAcross * 16 + half * 8 + threadIdx.x % kWarp / 4;
  }
  CK_DEVICE int first_column(int strip) const { return within_.column + strip % kStripsAcross * 32; }

  CK_DEVICE float2 scaled(Sum first, Sum second, int row, int column) const {
    const float4 terms = factors_.scales_and_biases[column / 2];
    const float row_scale = factors_.row_scales[row];
    return {Epilogue::scaled(first, row_scale, terms.x, terms.y),
            Epilogue::scaled(second, row_scale, terms.z, terms.w)};
  }

  CK_DEVICE float2 with_residual(float2 y, float2 residual, int column) const {
    const float2 scales = factors_.residual_scales[column / 2];
    return {fmaf(scales.x, y.x, residual.x), fmaf(scales.y, y.y, residual.y)};
  }

  // After a transposition a lane has 8 neighbouring columns.
  template <class T, class Access>
  CK_DEVICE void at_vector(const FloatRows& matrix, int strip, int half, Access access) const {
    const int row = tile_.row + row_of(strip, half), column = tile_.column + first_column(strip) + 8 * in_quad();
    T* const address = matrix.at<T>(row, column);
    if (row < epilogue_.rows && column < epilogue_.columns) access(address);
  }

  template <class T, bool kResidual>
  CK_DEVICE void in_vectors(const Sums& sums) const {
    using Vector = Pack<T, 8>;
#pragma unroll
    for (int batch = 0; batch < kStrips; batch += kBatch) {
      // The result may lie on the residual, so a compiler would not move these loads above the stores.
      Vector residuals[kBatch][2] = {};
#pragma unroll
      for (int i = 0; i < 2 * kBatch * kResidual; ++i) {
        at_vector<T>(epilogue_.residual, batch + i / 2, i % 2,
                     [&](T* at) { residuals[i / 2][i % 2] = Vector::load(at); });
      }
#pragma unroll
      for (int strip = batch; strip < batch + kBatch; ++strip) {
        Vector results[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          uint32_t (&residual)[4] = residuals[strip - batch][half].words;
          if constexpr (kResidual) transpose_in_quads(residual);
#pragma unroll
          for (int j = 0; j < 4; ++j) {
            const Sum(&own)[4] = sums[strip / kStripsAcross][strip % kStripsAcross * 4 + j];
            const int column = first_column(strip) + 8 * j + 2 * in_quad();
            float2 y = scaled(own[2 * half], own[2 * half + 1], row_of(strip, half), column);
            if constexpr (kResidual) y = with_residual(y, Format<T>::decode(residual[j]), column);
            results[half].words[j] = Format<T>::encode(y.x, y.y);
          }
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          transpose_in_quads(results[half].words);
          at_vector<T>(epilogue_.out, strip, half, [&](T* at) { results[half].store(at); });
        }
      }
    }
  }

  // Any dtypes and alignment. The loop stays rolled to keep the code small, so each turn picks out its sums.
  CK_DEVICE void in_pairs(const Sums& sums) const {
#pragma unroll 1
    for (int strip = 0; strip < kStrips; ++strip) {
      Sum own[4][4] = {};
#pragma unroll
      for (int i = 0; i < kStrips * 16; ++i) {
        if (i / 16 == strip) own[i / 4 % 4][i % 4] = sums[i / 4 / kAcross][i / 4 % kAcross][i % 4];
      }
      float2 residuals[8] = {};
      if (epilogue_.has_residual()) {
        for_each_pair(strip, [&](int i, int row, int column) { residuals[i] = load_residual(row, column); });
      }
      for_each_pair(strip, [&](int i, int row, int column) {
        store_pair(own[i / 2][i % 2 * 2], own[i / 2][i % 2 * 2 + 1], residuals[i], row, column);
      });
    }
  }

  template <class Body>
  CK_DEVICE void for_each_pair(int strip, Body body) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int row = tile_.row + row_of(strip, i % 2);
      const int column = tile_.column + first_column(strip) + i / 2 * 8 + 2 * in_quad();
      if (row < epilogue_.rows && column < epilogue_.columns) body(i, row, column);
    }
  }

  CK_DEVICE float2 load_residual(int row, int column) const {
    const FloatRows& residual = epilogue_.residual;
    return {residual.load<1>(row, column)[0], residual.load<1>(row, min(column + 1, epilogue_.columns - 1))[0]};
  }

  CK_DEVICE void store_pair(Sum first, Sum second, float2 residual, int row, int column) const {
    const int within = column - tile_.column;
    float2 y = scaled(first, second, row - tile_.row, within);
    if (epilogue_.has_residual()) y = with_residual(y, residual, within);
    if constexpr (std::is_integral_v<Sum>) {
      if (epilogue_.keeps_sums()) y = {__int_as_float(first), __int_as_float(second)};
    }
    const DType dtype = epilogue_.out.values.dtype;
    if (dtype == DType::kBFloat16 || dtype == DType::kFloat16) {
      const uint32_t bits =
          dtype == DType::kFloat16 ? Format<Float16>::encode(y.x, y.y) : Format<BFloat16>::encode(y.x, y.y);
      store_both<uint16_t>(bits, bits, bits >> 16, row, column);
    } else {
      store_both<float>(y, y.x, y.y, row, column);
    }
  }

  template <class Element, class Both>
  CK_DEVICE void store_both(Both both, Element first, Element second, int row, int column) const {
    Element* const target = epilogue_.out.at<Element>(row, column);
    if (epilogue_.run > 1) {
      *reinterpret_cast<Both*>(target) = both;
    } else {
      target[0] = first;
      if (column + 1 < epilogue_.columns) target[1] = second;
    }
  }

  const Epilogue& epilogue_;
  const TileFactors& factors_;
  const Corner tile_, within_;
};

template <class Sum, int kDown, int kAcross, class TileFactors>
CK_DEVICE void finish_warp(const Epilogue& epilogue, const TileFactors& factors, Corner tile, Corner within,
                           const Sum (&sums)[kDown][kAcross][4]) {
  WarpResult<Sum, kDown, kAcross, TileFactors>(epilogue, factors, tile, within).finish(sums);
}

}  // namespace ck::gemm
