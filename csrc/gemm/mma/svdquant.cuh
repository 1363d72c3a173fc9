// SVDQuant's W4A4 GEMM, for sm_80 and later. A K step is one group of 64: its int32 result is scaled and accumulated in
// float32. The low-rank term follows in TF32, which holds a 16-bit weight exactly and has the range of float32.
#pragma once

#include "core/rounding.cuh"
#include "gemm/mma/mainloop.cuh"

namespace ck::gemm {

// Element (row, column), in a plain matrix or in tiles of 128 rows.
struct StridedMatrix {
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
  StridedMatrix a_scales, weight_scales;  // a column is a group; vectors of 8 rows are contiguous and aligned
  StridedMatrix low_rank, up;             // float32 and T
  int rank;
  Epilogue epilogue;
};

template <class Element, class T, class Tile>
class SvdquantMma {
 public:
  static constexpr int kScalesInStep = Tile::kM + Tile::kN;
  static constexpr int kExtraStageBytes = Tile::kKSteps * kScalesInStep * sizeof(T);
  static constexpr bool kPrefetchesEpilogue = CK_CUDA_ARCH < 1000, kInterleavesColumns = false;

  struct Step : Fragments<Tile> {
    uint32_t a_scales[Tile::kFragsM][2], weight_scales[Tile::kFragsN];

    CK_DEVICE void load(uint32_t stage, int step) {
      Fragments<Tile>::load(stage, step);
      const auto* const scales =
          static_cast<const uint16_t*>(__cvta_shared_to_generic(stage + Tile::kOperandBytes)) + step * kScalesInStep;
      const int lane = threadIdx.x % kWarpSize;
      const TileCoord warp = Tile::warp_coord();
#pragma unroll
      for (int i = 0; i < 2 * Tile::kFragsM; ++i) a_scales[i / 2][i % 2] = scales[warp.row + 8 * i + lane / 4];
#pragma unroll
      for (int j = 0; j < Tile::kFragsN; ++j) {
        weight_scales[j] = *reinterpret_cast<const uint32_t*>(scales + Tile::kM + warp.column + 8 * j + lane % 4 * 2);
      }
    }
  };

  float acc[Tile::kFragsM][Tile::kFragsN][4] = {};

  CK_DEVICE SvdquantMma(const SvdquantParams<Tile>& params, TileCoord tile) : params_(params) {
    const int step = threadIdx.x / kChunksInStep, index = threadIdx.x % kChunksInStep * kVectorWidth<T>;
    const bool of_a = index < Tile::kM;
    const int row = of_a ? tile.row + index : tile.column + index - Tile::kM;
    source_ = of_a ? params.a_scales.template at<T>(row, step) : params.weight_scales.template at<T>(row, step);
    stage_stride_ = Tile::kKSteps * (of_a ? params.a_scales.column_stride : params.weight_scales.column_stride);
    const bool valid = row < (of_a ? params.operands.a.rows : params.operands.weight.rows);
    groups_left_ = valid ? params.operands.k_bytes / kKStepBytes - step : 0;
  }

  CK_DEVICE void issue(uint32_t extra) {
    static_assert(Tile::kKSteps * kChunksInStep <= Tile::kThreads);
    if constexpr (kHasCpAsync) {
      if (threadIdx.x < Tile::kKSteps * kChunksInStep) {
        cp_async(extra + threadIdx.x * kChunkBytes, source_, groups_left_ > 0);
      }
    }
    source_ += stage_stride_, groups_left_ -= Tile::kKSteps;
  }

  CK_DEVICE void mma(const Step& step) {
#pragma unroll
    for (int j = 0; j < Tile::kFragsN; ++j) {
      const float2 pair = Format<T>::to_floats(step.weight_scales[j]);
      const float scales[] = {pair.x, pair.y}, offsets[] = {-kRoundingMagic * pair.x, -kRoundingMagic * pair.y};
#pragma unroll
      for (int i = 0; i < Tile::kFragsM; ++i) {
        // Added to the magic number's bits, an integer is a float already. The offset takes that off again, exactly.
        const int32_t magic = __float_as_int(kRoundingMagic);
        int32_t group[4] = {magic, magic, magic, magic};
        step.mma(Element{}, group, i, j);
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          const float scaled = fmaf(__int_as_float(group[k]), scales[k % 2], offsets[k % 2]);
          acc[i][j][k] = fmaf(scaled, Format<T>::to_floats(step.a_scales[i][k / 2]).x, acc[i][j][k]);
        }
      }
    }
  }

  CK_DEVICE void finalize(TileCoord tile) {
#pragma unroll
    for (int i = 0; i < Tile::kFragsM * Tile::kFragsN * 4; ++i) {
      acc[i / 4 / Tile::kFragsN][i / 4 % Tile::kFragsN][i % 4] *= 1.0f / (1 << kInt4AccShift);
    }
    const int lane = threadIdx.x % kWarpSize;
    const TileCoord warp = Tile::warp_coord();
    const int row = tile.row + warp.row + lane / 4, column = tile.column + warp.column + lane / 4;
#pragma unroll 1
    for (int first = 0; first < params_.rank; first += 8) add_low_rank(row, column, first + lane % 4);
  }

 private:
  static constexpr int kChunksInStep = kScalesInStep / kVectorWidth<T>;

  template <class Value>
  CK_DEVICE uint32_t load_tf32(const StridedMatrix& matrix, int row, int rows, int r) const {
    const bool valid = row < rows && r < params_.rank;
    const float value = valid ? load_floats<1>(matrix.at<Value>(row, r))[0] : 0.0f;
    // The instruction drops the low 13 bits, so half of their range rounds.
    return __float_as_uint(value) + (std::is_same_v<Value, float> && fabsf(value) < 0x1p127f ? 0x1000 : 0);
  }

  CK_DEVICE void add_low_rank(int row, int column, int r) {
    uint32_t a[Tile::kFragsM][4], b[Tile::kFragsN][2];
#pragma unroll
    for (int i = 0; i < 4 * Tile::kFragsM; ++i) {
      const int own_row = row + i / 4 * 16 + i % 2 * 8;
      a[i / 4][i % 4] = load_tf32<float>(params_.low_rank, own_row, params_.operands.a.rows, r + i / 2 % 2 * 4);
    }
#pragma unroll
    for (int j = 0; j < 2 * Tile::kFragsN; ++j) {
      b[j / 2][j % 2] = load_tf32<T>(params_.up, column + j / 2 * 8, params_.operands.weight.rows, r + j % 2 * 4);
    }
#pragma unroll
    for (int index = 0; index < Tile::kFragsM * Tile::kFragsN; ++index) {
      const int i = index / Tile::kFragsN, j = index % Tile::kFragsN;
      ck::mma(TensorFloat32{}, acc[i][j], a[i], b[j][0], b[j][1]);
    }
  }

  const SvdquantParams<Tile>& params_;
  const T* source_;
  int64_t stage_stride_;
  int groups_left_;
};

template <class Element, class T, class Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kMinBlocksPerSm)
    svdquant_kernel(const SvdquantParams<Tile> params) {
  if constexpr (!kHasCpAsync) __trap();
  const TileCoord tile = params.operands.scheduler[blockIdx.x];
  SvdquantMma<Element, T, Tile> warp_mma(params, tile);
  gemm_tile(params.operands, params.epilogue, tile, warp_mma);
}

}  // namespace ck::gemm
