// SVDQuant's product, for sm_80 and later. A step is one group of 64 nibbles: its exact sums are scaled and added up
// in float32. The low-rank term follows in TF32, which holds a 16-bit weight exactly and has the range of float32.
#pragma once

#include "core/rounding.cuh"
#include "gemm/mma/main_loop.cuh"

namespace ck::gemm {

// Element (row, column), in a plain matrix or in tiles of 128 rows.
struct Strided {
  const void* data;
  int64_t tile_stride, row_stride, column_stride;

  template <class T>
  CK_DEVICE const T* at(int row, int column) const {
    return static_cast<const T*>(data) + row / kPackedTileRows * tile_stride + row % kPackedTileRows * row_stride +
           column * column_stride;
  }
};

template <class Tile>
struct SvdquantParams {
  Operands<Tile> operands;
  Strided a_scales, weight_scales;  // a column is a group; runs of 8 rows are contiguous and aligned
  Strided low_rank, up;             // float32 and T
  int rank;
  Epilogue epilogue;
};

template <class Element, class T, class Tile>
class SvdquantProduct {
 public:
  static constexpr int kScalesInStep = Tile::kRows + Tile::kColumns;
  static constexpr int kExtraBytes = Tile::kSteps * kScalesInStep * sizeof(T);
  static constexpr bool kSparesRegisters = CK_CUDA_ARCH < 1200;

  struct Step : Fragments<Tile> {
    uint32_t a_scales[Tile::kDown][2], weight_scales[Tile::kAcross];

    CK_DEVICE void load(uint32_t stage, int step) {
      Fragments<Tile>::load(stage, step);
      const auto* const scales =
          static_cast<const uint16_t*>(__cvta_shared_to_generic(stage + Tile::kOperandBytes)) + step * kScalesInStep;
      const int lane = threadIdx.x % kWarp;
      const Corner warp = Tile::warp_corner();
#pragma unroll
      for (int i = 0; i < 2 * Tile::kDown; ++i) a_scales[i / 2][i % 2] = scales[warp.row + 8 * i + lane / 4];
#pragma unroll
      for (int j = 0; j < Tile::kAcross; ++j) {
        weight_scales[j] =
            *reinterpret_cast<const uint32_t*>(scales + Tile::kRows + warp.column + 8 * j + lane % 4 * 2);
      }
    }
  };

  float sums[Tile::kDown][Tile::kAcross][4] = {};

  CK_DEVICE SvdquantProduct(const SvdquantParams<Tile>& params, Corner tile) : params_(params) {
    const int step = threadIdx.x / kChunksInStep, index = threadIdx.x % kChunksInStep * kVectorWidth<T>;
    const bool of_a = index < Tile::kRows;
    const int row = of_a ? tile.row + index : tile.column + index - Tile::kRows;
    source_ = of_a ? params.a_scales.template at<T>(row, step) : params.weight_scales.template at<T>(row, step);
    stage_stride_ = Tile::kSteps * (of_a ? params.a_scales.column_stride : params.weight_scales.column_stride);
    const bool exists = row < (of_a ? params.operands.a.rows : params.operands.weight.rows);
    groups_left_ = exists ? params.operands.depth_bytes / kStepBytes - step : 0;
  }

  CK_DEVICE void start(uint32_t extra) {
    static_assert(Tile::kSteps * kChunksInStep <= Tile::kThreads);
    if constexpr (kHasAsyncCopy) {
      if (threadIdx.x < Tile::kSteps * kChunksInStep) {
        copy_async(extra + threadIdx.x * kChunkBytes, source_, groups_left_ > 0);
      }
    }
    source_ += stage_stride_, groups_left_ -= Tile::kSteps;
  }

  CK_DEVICE void multiply_add(const Step& step) {
#pragma unroll
    for (int j = 0; j < Tile::kAcross; ++j) {
      const float2 pair = Format<T>::decode(step.weight_scales[j]);
      const float scales[] = {pair.x, pair.y}, offsets[] = {-kIntegerRounder * pair.x, -kIntegerRounder * pair.y};
#pragma unroll
      for (int i = 0; i < Tile::kDown; ++i) {
        // Added to the rounder's bits, an integer is a float already. The offset takes the rounder off again, exactly.
        const int32_t start = __float_as_int(kIntegerRounder);
        int32_t group[4] = {start, start, start, start};
        step.multiply_add(Element{}, group, i, j);
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          const float scaled = fmaf(__int_as_float(group[k]), scales[k % 2], offsets[k % 2]);
          sums[i][j][k] = fmaf(scaled, Format<T>::decode(step.a_scales[i][k / 2]).x, sums[i][j][k]);
        }
      }
    }
  }

  CK_DEVICE void complete(Corner tile) {
#pragma unroll
    for (int i = 0; i < Tile::kDown * Tile::kAcross * 4; ++i) {
      sums[i / 4 / Tile::kAcross][i / 4 % Tile::kAcross][i % 4] *= 1.0f / (1 << kInt4GainBits);
    }
    const int lane = threadIdx.x % kWarp;
    const Corner warp = Tile::warp_corner();
    const int row = tile.row + warp.row + lane / 4, column = tile.column + warp.column + lane / 4;
#pragma unroll 1
    for (int first = 0; first < params_.rank; first += 8) add_low_rank(row, column, first + lane % 4);
  }

 private:
  static constexpr int kChunksInStep = kScalesInStep / kVectorWidth<T>;

  template <class Stored>
  CK_DEVICE uint32_t load_tf32(const Strided& matrix, int row, int rows, int term) const {
    const bool exists = row < rows && term < params_.rank;
    const float value = exists ? load_floats<1>(matrix.at<Stored>(row, term))[0] : 0.0f;
    // The instruction drops the low 13 bits, so half of their range rounds.
    return __float_as_uint(value) + (std::is_same_v<Stored, float> && fabsf(value) < 0x1p127f ? 0x1000 : 0);
  }

  CK_DEVICE void add_low_rank(int row, int column, int term) {
    uint32_t a[Tile::kDown][4], b[Tile::kAcross][2];
#pragma unroll
    for (int i = 0; i < 4 * Tile::kDown; ++i) {
      const int own_row = row + i / 4 * 16 + i % 2 * 8;
      a[i / 4][i % 4] = load_tf32<float>(params_.low_rank, own_row, params_.operands.a.rows, term + i / 2 % 2 * 4);
    }
#pragma unroll
    for (int j = 0; j < 2 * Tile::kAcross; ++j) {
      b[j / 2][j % 2] = load_tf32<T>(params_.up, column + j / 2 * 8, params_.operands.weight.rows, term + j % 2 * 4);
    }
#pragma unroll
    for (int index = 0; index < Tile::kDown * Tile::kAcross; ++index) {
      const int i = index / Tile::kAcross, j = index % Tile::kAcross;
      ck::multiply_add(TensorFloat32{}, sums[i][j], a[i], b[j][0], b[j][1]);
    }
  }

  const SvdquantParams<Tile>& params_;
  const T* source_;
  int64_t stage_stride_;
  int groups_left_;
};

template <class Element, class T, class Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocks) svdquant_kernel(const SvdquantParams<Tile> params) {
  if constexpr (!kHasAsyncCopy) __trap();
  const Corner tile = params.operands.order[blockIdx.x];
  SvdquantProduct<Element, T, Tile> product(params, tile);
  multiply_tile(params.operands, params.epilogue, tile, product);
}

}  // namespace ck::gemm
