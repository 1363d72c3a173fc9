#include "gemm/mma/svdquant.cuh"

#include "gemm/arguments.h"

namespace ck::gemm {
namespace {

constexpr int kScaleVec = 8;

struct Arguments {
  Operand a, weight;
  int k_bytes;
  StridedMatrix a_scales, weight_scales, low_rank, up;
  int rank;
};

struct SvdquantTile : Tile<128, 64, 2, 2, 64, 3, 2> {
  static constexpr bool kPrefetchesWeight = CK_CUDA_ARCH < 1000;  // or it would spill
};

template <class Element, class T>
struct Launch {
  using Tile = SvdquantTile;

  Arguments given;
  Epilogue epilogue;

  Plan plan() const { return {"mma", "svdquant_gemm_mma"}; }

  void operator()(Stream stream) const {
    const Operands<Tile> operands{given.a, given.weight, given.k_bytes,
                                  schedule_tiles<Tile>(given.a.rows, given.weight.rows, given.k_bytes)};
    launch_tiles<Tile, SvdquantMma<Element, T, Tile>>(
        svdquant_kernel<Element, T, Tile>, operands.scheduler.count(), stream,
        {operands, given.a_scales, given.weight_scales, given.low_rank, given.up, given.rank, epilogue});
  }
};

Operand read_weight(Call& call, int64_t groups) {
  const Tensor weight = call.tensor("weight").dtype_is(DType::kInt8);
  if (weight.rank != 4) return Operand::plain(as_operand(weight.shape_is({weight.rows(), groups * kKStepBytes})));
  const int64_t tiles = weight.shape[0], step_bytes = kPackedTileRows * kKStepBytes;
  weight.shape_is({tiles, groups, 32, 128}).contiguous().aligned(kVectorBytes);
  weight.require(tiles > 0 && tiles * kPackedTileRows <= kMaxExtent, "must have from 1 to 2^31 - 4097 rows");
  return {weight.as<uint8_t>(), static_cast<int>(tiles * kPackedTileRows), static_cast<uint32_t>(groups * step_bytes),
          kKStepBytes, step_bytes};
}

StridedMatrix tile_packed(const Tensor& matrix, int64_t rows, int64_t columns) {
  matrix.require(rows % kPackedTileRows == 0, "tiles have 128 rows");
  matrix.shape_is({rows / kPackedTileRows, columns, kPackedTileRows}).contiguous();
  return {matrix.data, columns * kPackedTileRows, 1, kPackedTileRows};
}

// [groups, rows], with the rows padded to a multiple of 8; or tile-packed.
StridedMatrix describe_scales(const Tensor& scales, int64_t rows, int64_t groups) {
  if (scales.aligned(kVectorBytes).rank == 3) return tile_packed(scales, rows, groups);
  const int64_t padded = round_up(rows, kScaleVec);
  return {scales.shape_is({groups, padded}).contiguous().data, kPackedTileRows, 1, padded};
}

StridedMatrix describe_factor(const Tensor& factor, int64_t rows, int64_t rank) {
  if (factor.rank == 3) return tile_packed(factor, rows, rank);
  factor.shape_is({rows, rank});
  return {factor.data, kPackedTileRows * factor.stride(1), factor.stride(1), factor.stride(0)};
}

void svdquant_gemm_mma(Call& call) {
  const Tensor a = as_operand(call.tensor("a").dtype_in({DType::kInt8, DType::kUInt8}));
  const int64_t groups = a.require(a.columns() % kKStepBytes == 0, "rows must be whole groups").columns() / kKStepBytes;
  Arguments given{Operand::plain(a), read_weight(call, groups), static_cast<int>(a.columns())};
  const Tensor a_scales = call.tensor("a_scales").dtype_in({DType::kFloat16, DType::kBFloat16});
  given.a_scales = describe_scales(a_scales, a.rows(), groups);
  given.weight_scales =
      describe_scales(call.tensor("weight_scales").dtype_is(a_scales.dtype), given.weight.rows, groups);
  const Tensor low_rank = call.tensor("low_rank").dtype_is(DType::kFloat32).has_rows();
  low_rank.require(low_rank.rank == 2 && low_rank.columns() <= kMaxExtent, "must be a matrix");
  given.rank = static_cast<int>(low_rank.columns());
  given.low_rank = describe_factor(low_rank, a.rows(), given.rank);
  given.up = describe_factor(call.tensor("up").dtype_is(a_scales.dtype), given.weight.rows, given.rank);
  const bool is_unsigned = call.flag("unsigned");
  const Epilogue epilogue = read_epilogue(call, a.rows(), given.weight.rows, false);
  const auto start = [&](auto element) {
    using Element = decltype(element);
    if (a_scales.dtype == DType::kFloat16) return call.run(Launch<Element, Float16>{given, epilogue});
    call.run(Launch<Element, BFloat16>{given, epilogue});
  };
  is_unsigned ? start(UInt4ByInt4{}) : start(Int4{});
}

const Binding kBinding("svdquant_gemm_mma", svdquant_gemm_mma);

}  // namespace
}  // namespace ck::gemm
