// SVDQuant's W4A4 GEMM without mma.sync. The int32 result of each group of 64 is scaled and accumulated in float32, and
// the low-rank term follows in float32.
#include "core/rounding.cuh"
#include "gemm/simt/mainloop.cuh"

namespace ck::gemm::simt {
namespace {

using Tile = LargeTile;
constexpr int kGroupBytes = 32, kGroups = Tile::kKBytes / kGroupBytes, kPackedRows = 128, kRanksPerPass = 8;

// The weight's nibbles: row-major, or in tiles of 128 rows by one group. Strides in bytes.
struct Weight {
  const uint8_t* data;
  int64_t tile_stride, row_stride, group_stride;
  int rows;

  CK_DEVICE const uint8_t* at(uint32_t row, uint32_t byte) const {
    return data + row / kPackedRows * tile_stride + row % kPackedRows * row_stride + byte / kGroupBytes * group_stride +
           byte % kGroupBytes;
  }
};

// The scales or the low-rank factor of an operand: some floats for each of its rows.
struct Factors {
  AnyFloats values;
  int64_t tile_stride, row_stride, column_stride;
};

// The factors of one row.
struct RowFactors {
  AnyFloats values;
  int64_t first, stride;
  int count;

  CK_DEVICE uint32_t load_bits(int column) const {
    return column < count ? values.load_bits(first + column * stride) : 0;
  }
};

struct Params {
  Operands<Tile, Weight> operands;
  Factors a_scales, weight_scales, low_rank, up;
  int rank;
  Epilogue epilogue;
};

// In shared memory: a factor for each of the tile's rows, and then for each of its columns. A thread fetches one.
struct TileFactors {
  __align__(16) float values[Tile::kM + Tile::kN];
  static_assert(Tile::kM + Tile::kN == Tile::kThreads);

  CK_DEVICE float of_row(int i_m) const { return values[Tile::lane_row() + i_m * kTileSize]; }
  CK_DEVICE Floats<kTileAcc> of_columns(int i_n) const {
    return load_floats<kTileAcc>(&values[Tile::kM + Tile::warp_column() + i_n * kTileSize + tile_row()]);
  }
};

template <class Element>
class SvdquantMma {
 public:
  float acc[Tile::kFragsN][Tile::kFragsM][kTileAcc] = {};

  CK_DEVICE SvdquantMma(const Params& params, TileCoord tile, TileFactors* factors)
      : params_(params),
        tile_(tile),
        factors_(factors),
        scales_(own(params.a_scales, params.weight_scales, params.operands.k_bytes / kGroupBytes)) {}

  CK_DEVICE void load(int first_byte) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group)
      next_scales_[group] = scales_.load_bits(first_byte / kGroupBytes + group);
  }

  CK_DEVICE void store() const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group)
      factors_[group].values[threadIdx.x] = scales_.values.from_bits(next_scales_[group]);
  }

  CK_DEVICE void multiply(const SharedTile<Tile>& shared) {
#pragma unroll 1
    for (int group = 0; group < kGroups; ++group) {
#pragma unroll
      for (int i_n = 0; i_n < Tile::kFragsN; ++i_n) add_group(shared, group, i_n);
    }
  }

  CK_DEVICE void finalize() {
    const RowFactors low_rank = own(params_.low_rank, params_.up, params_.rank);
#pragma unroll 1
    for (int first = 0; first < params_.rank; first += kRanksPerPass) {
      __syncthreads();
#pragma unroll
      for (int r = 0; r < kRanksPerPass; ++r)
        factors_[r].values[threadIdx.x] = low_rank.values.from_bits(low_rank.load_bits(first + r));
      __syncthreads();
#pragma unroll 1
      for (int r = 0; r < kRanksPerPass; ++r) add_outer_product(factors_[r]);
    }
  }

 private:
  // Those of the row or column that this thread fetches. By value, so that the choice is among registers.
  CK_DEVICE RowFactors own(Factors of_a, Factors of_weight, int count) const {
    const auto of = [&](const Factors& factors, int row, int rows) {
      return RowFactors{factors.values,
                        row / kPackedRows * factors.tile_stride + row % kPackedRows * factors.row_stride,
                        factors.column_stride, row < rows ? count : 0};
    };
    const int index = threadIdx.x;
    if (index < Tile::kM) return of(of_a, tile_.row + index, params_.operands.a.rows);
    return of(of_weight, tile_.column + index - Tile::kM, params_.operands.weight.rows);
  }

  CK_DEVICE void add_group(const SharedTile<Tile>& shared, int group, int i_n) {
    // Added to the magic number's bits, an integer is a float already. The FMA below takes that off again, exactly.
    int32_t sums[Tile::kFragsM][kTileAcc];
#pragma unroll
    for (int i = 0; i < Tile::kFragsM * kTileAcc; ++i)
      sums[i / kTileAcc][i % kTileAcc] = __float_as_uint(kRoundingMagic);
    // Dot products have registers for only one step's fragments.
    constexpr int kSteps = kGroupBytes / kTileSize, kUnroll = CK_WMMA ? kSteps : 1;
#pragma unroll kUnroll
    for (int step = 0; step < kSteps; ++step) {
      const int byte = group * kGroupBytes + step * kTileSize;
      const TileOperandA weight = shared.weight_fragment(i_n, byte);
#pragma unroll
      for (int i_m = 0; i_m < Tile::kFragsM; ++i_m) weight.mma(Element{}, sums[i_m], shared.a_fragment(i_m, byte));
    }
    const Floats<kTileAcc> scales = factors_[group].of_columns(i_n);
#pragma unroll
    for (int i_m = 0; i_m < Tile::kFragsM; ++i_m) {
      const float a_scale = factors_[group].of_row(i_m);
#pragma unroll
      for (int i = 0; i < kTileAcc; ++i) {
        const float scaled = fmaf(__uint_as_float(sums[i_m][i]), scales[i], -kRoundingMagic * scales[i]);
        acc[i_n][i_m][i] = fmaf(scaled, a_scale, acc[i_n][i_m][i]);
      }
    }
    limit_hoisting();
  }

  CK_DEVICE void add_outer_product(const TileFactors& factors) {
#pragma unroll
    for (int index = 0; index < Tile::kFragsN * Tile::kFragsM; ++index) {
      const int i_n = index / Tile::kFragsM, i_m = index % Tile::kFragsM;
      const Floats<kTileAcc> up = factors.of_columns(i_n);
#pragma unroll
      for (int i = 0; i < kTileAcc; ++i) acc[i_n][i_m][i] = fmaf(factors.of_row(i_m), up[i], acc[i_n][i_m][i]);
    }
  }

  const Params& params_;
  const TileCoord tile_;
  TileFactors* const factors_;
  const RowFactors scales_;
  uint32_t next_scales_[kGroups];
};

template <class Element>
__global__ void __launch_bounds__(Tile::kThreads, 1) svdquant_kernel(const Params params) {
  __shared__ TileFactors factors[kRanksPerPass];
  static_assert(kGroups <= kRanksPerPass);
  const TileCoord tile = params.operands.scheduler[blockIdx.x];
  SvdquantMma<Element> mma(params, tile, factors);
  gemm_tile(params.operands, params.epilogue, tile, mma);
}

struct Launch {
  const Params& params;
  bool is_unsigned;

  Plan plan() const { return {"simt", "svdquant_gemm_simt"}; }

  void operator()(Stream stream) const {
    launch(is_unsigned ? svdquant_kernel<Nibbles<false>> : svdquant_kernel<Nibbles<true>>,
           params.operands.scheduler.count(), Tile::kThreads, stream, params);
  }
};

Weight read_weight(Call& call, int64_t groups) {
  const Tensor given = call.tensor("weight").dtype_is(DType::kInt8);
  if (given.rank != 4) {
    const Rows plain = Rows::of(as_operand(given.shape_is({given.rows(), groups * kGroupBytes})));
    return {plain.data, kPackedRows * plain.stride, plain.stride, kGroupBytes, plain.rows};
  }
  given.shape_is({given.shape[0], groups, 32, 128}).contiguous().aligned(kVectorBytes);
  const int64_t rows = given.shape[0] * kPackedRows;
  given.require(rows > 0 && rows <= kMaxExtent, "must have from 1 to 2^31 - 4097 rows");
  return {given.as<uint8_t>(), given.stride(3), kGroupBytes, given.stride(2), static_cast<int>(rows)};
}

// Tile-packed [rows / 128, columns, 128], or a matrix with its rows along `row_axis`, counted from the last.
Factors describe(const Tensor& given, int64_t rows, int64_t columns, int row_axis) {
  const AnyFloats values{given.data, given.dtype};
  if (given.rank == 3) {
    given.shape_is({ceil_div(rows, kPackedRows), columns, kPackedRows});
    return {values, given.stride(2), given.stride(0), given.stride(1)};
  }
  given.require(given.rank == 2 && given.extent(row_axis) >= rows && given.extent(1 - row_axis) == columns,
                "must have a value for each row and each group or rank");
  return {values, kPackedRows * given.stride(row_axis), given.stride(row_axis), given.stride(1 - row_axis)};
}

void svdquant_gemm_simt(Call& call) {
  const Tensor a = as_operand(call.tensor("a").dtype_in({DType::kInt8, DType::kUInt8}));
  const int64_t groups = a.require(a.columns() % kGroupBytes == 0, "rows must be whole groups").columns() / kGroupBytes;
  const Weight weight = read_weight(call, groups);
  const int64_t m = a.rows(), n = weight.rows;
  const Factors a_scales =
      describe(call.tensor("a_scales").dtype_in({DType::kFloat16, DType::kBFloat16}), m, groups, 0);
  const Factors weight_scales = describe(call.tensor("weight_scales").dtype_is(a_scales.values.dtype), n, groups, 0);
  const Tensor low_rank = call.tensor("low_rank").dtype_is(DType::kFloat32).has_rows();
  const int64_t rank =
      low_rank.require(low_rank.rank == 2 && low_rank.columns() <= kMaxExtent, "must be a matrix").columns();
  const Factors down = describe(low_rank, m, rank, 1), up = describe(call.tensor("up").floats(), n, rank, 1);
  const bool is_unsigned = call.flag("unsigned");
  const Params params{{Rows::of(a), weight, static_cast<int>(a.columns()), {m, n}},
                      a_scales,
                      weight_scales,
                      down,
                      up,
                      static_cast<int>(rank),
                      read_epilogue(call, m, n, false)};
  call.run(Launch{params, is_unsigned});
}

const Binding kBinding("svdquant_gemm_simt", svdquant_gemm_simt);

}  // namespace
}  // namespace ck::gemm::simt
