// weight + scale * (up @ down), or with the elementwise product of two such matmuls, in one pass over the weight.
#include "binding/call.h"
#include "core/cp_async.cuh"
#include "core/divide.cuh"
#include "core/integer.h"
#include "core/mma.cuh"
#include "core/pack.cuh"
#include "core/quads.cuh"

namespace ck::merge {
namespace {

// Two by two warps. The tile is small so that three blocks share a multiprocessor and hide each other's loads.
constexpr int kThreads = 128, kBlocksPerSm = 3;
constexpr int kTileRows = 64, kTileColumns = 128, kRankStep = 64;
constexpr int kWarpRows = kTileRows / 2, kWarpColumns = kTileColumns / 2;
constexpr int kRowTiles = kWarpRows / 16, kColumnTiles = kWarpColumns / 8;
constexpr int kVec = 8;

// Contiguous 16-bit floats. The rows of `up` are filled with zeros to whole vectors.
struct Factors {
  const uint16_t *up, *down;
  int rank, up_columns;
};

struct Params {
  const void* weight;
  void* out;
  int rows, columns;
  FastDivmod tiles_per_row;
  Factors first, second;
  bool has_second;
  float scale;
};

// The spare vector spreads the rows that ldmatrix reads over all banks.
template <int kRows, int kColumns>
struct SharedTile {
  alignas(kVectorBytes) uint16_t values[kRows][kColumns + kVec];

  CK_DEVICE uint32_t address(int row, int column) const { return smem_address(&values[row][column]); }

  // From (top, left) of a matrix, with zeros beyond its edges.
  CK_DEVICE void load(const uint16_t* matrix, int rows, int columns, int top, int left) {
    constexpr int kLanes = kColumns / kVec;
    const int column = threadIdx.x % kLanes * kVec;
#pragma unroll
    for (int first = 0; first < kRows; first += kThreads / kLanes) {
      const int row = first + threadIdx.x / kLanes;
      const bool valid = row < rows - top && column < columns - left;
      cp_async(address(row, column), valid ? matrix + int64_t{top + row} * columns + left + column : matrix, valid);
    }
  }
};

struct Shared {
  SharedTile<kTileRows, kRankStep> up;
  SharedTile<kRankStep, kTileColumns> down;
};

struct Coord {
  int top, left;              // of the block, in the matrix
  int warp_row, warp_column;  // of the warp, in the block

  // A lane ends up with one vector in each 8 rows and 32 columns of its warp's tile.
  CK_DEVICE int row(int i) const { return warp_row + 8 * i + threadIdx.x % 32 / 4; }
  CK_DEVICE int column(int j) const { return warp_column + (4 * j + threadIdx.x % 4) * kVec; }
};

template <class T>
using Product = Pack<T, kVec>[2 * kRowTiles][kColumnTiles / 4];

// Rounded to T, as torch's matmul would be.
template <class T>
CK_DEVICE void multiply(Product<T>& product, const Params& params, const Factors& factors, const Coord& coord,
                        Shared& shared) {
  const int lane_row = threadIdx.x % 16, lane_column = threadIdx.x % 32 / 16 * kVec;
  float acc[kRowTiles][kColumnTiles][4] = {};
  for (int first = 0; first < factors.rank; first += kRankStep) {
    __syncthreads();
    shared.up.load(factors.up, params.rows, factors.up_columns, coord.top, first);
    shared.down.load(factors.down, factors.rank, params.columns, first, coord.left);
    cp_async_commit();
    cp_async_wait<0>();
    __syncthreads();
    for (int k = 0; k < kRankStep && first + k < factors.rank; k += 16) {
      uint32_t a[kRowTiles][4];
#pragma unroll
      for (int i = 0; i < kRowTiles; ++i) {
        ldmatrix_x4(a[i], shared.up.address(coord.warp_row + 16 * i + lane_row, k + lane_column));
      }
#pragma unroll
      for (int j = 0; j < kColumnTiles; j += 2) {
        uint32_t b[4];
        ldmatrix_x4_trans(b, shared.down.address(k + lane_row, coord.warp_column + 8 * j + lane_column));
#pragma unroll
        for (int i = 0; i < kRowTiles; ++i)
          mma(T{}, acc[i][j], a[i], b[0], b[1]), mma(T{}, acc[i][j + 1], a[i], b[2], b[3]);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * kRowTiles; ++i) {
#pragma unroll
    for (int j = 0; j < kColumnTiles / 4; ++j) {
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const auto& sums = acc[i / 2][4 * j + word];
        product[i][j].words[word] = Format<T>::from_floats(sums[i % 2 * 2], sums[i % 2 * 2 + 1]);
      }
      quad_transpose(product[i][j].words);
    }
  }
}

// W is the weight's type and T that of the factors.
template <class W, class T>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm) merge_kernel(const Params params) {
  __shared__ Shared shared;
  uint32_t tile_row = blockIdx.x;
  const int tile_column = params.tiles_per_row.divmod(tile_row), warp = threadIdx.x / 32;
  const Coord coord = {static_cast<int>(tile_row) * kTileRows, tile_column * kTileColumns, warp / 2 * kWarpRows,
                       warp % 2 * kWarpColumns};
  const auto for_each_vector = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i) {
#pragma unroll
      for (int j = 0; j < kColumnTiles / 4; ++j) {
        const int row = coord.row(i), column = coord.column(j);
        if (row < params.rows - coord.top && column < params.columns - coord.left) {
          visit(i, j, int64_t{coord.top + row} * params.columns + coord.left + column);
        }
      }
    }
  };
  const W* const weight = static_cast<const W*>(params.weight);
  for_each_vector([&](int, int, int64_t offset) { prefetch_l2(weight + offset); });

  Product<T> first, second = {};
  multiply<T>(first, params, params.first, coord, shared);
  if (params.has_second) multiply<T>(second, params, params.second, coord, shared);

  Product<W> weights = {};
  for_each_vector([&](int i, int j, int64_t offset) { weights[i][j] = Pack<W, kVec>::load(weight + offset); });
  for_each_vector([&](int i, int j, int64_t offset) {
    const Floats<kVec> base = weights[i][j].to_floats(), a = first[i][j].to_floats(), b = second[i][j].to_floats();
    const auto merged =
        make_floats<kVec>([&](int n) { return fmaf(params.scale, params.has_second ? a[n] * b[n] : a[n], base[n]); });
    store_floats(static_cast<W*>(params.out) + offset, merged);
  });
}

struct Launch {
  const Params& params;
  DType weight_dtype, factor_dtype;

  Plan plan() const { return {"mma", "merge_low_rank_mma"}; }

  void operator()(Stream stream) const {
    dispatch_float_type(weight_dtype, [&](auto element) {
      using W = decltype(element);
      const auto kernel = factor_dtype == DType::kFloat16 ? merge_kernel<W, Float16> : merge_kernel<W, BFloat16>;
      launch(kernel, ceil_div(params.rows, kTileRows) * params.tiles_per_row.divisor, dim3(kThreads), stream, params);
    });
  }
};

Tensor matrix(const Tensor& tensor) {
  tensor.require(tensor.rank == 2 && tensor.numel() > 0, "must be a matrix that is not empty").has_rows();
  return tensor.require(tensor.columns() % kVec == 0, "the width must be a multiple of 8")
      .contiguous()
      .aligned(kVectorBytes);
}

Factors read_factors(const Tensor& weight, const Tensor& up, const Tensor& down) {
  matrix(down).dtype_is(up.dtype).columns_are(weight.columns());
  down.require(down.rows() <= 1 << 30, "must have at most 2^30 rows");
  matrix(up).shape_is({weight.rows(), round_up(down.rows(), kVec)});
  return {up.as<uint16_t>(), down.as<uint16_t>(), static_cast<int>(down.rows()), static_cast<int>(up.columns())};
}

void merge_low_rank_mma(Call& call) {
  const Tensor weight = matrix(call.tensor("weight").floats());
  Params params = {};
  params.weight = weight.data;
  params.rows = static_cast<int>(weight.rows()), params.columns = static_cast<int>(weight.columns());
  params.tiles_per_row = FastDivmod(ceil_div(weight.columns(), kTileColumns));
  const Tensor up = call.tensor("up").dtype_in({DType::kFloat16, DType::kBFloat16});
  params.first = read_factors(weight, up, call.tensor("down"));
  params.has_second = !call.skip_none();
  if (params.has_second) {
    const Tensor second_up = call.tensor("second_up").dtype_is(up.dtype);
    params.second = read_factors(weight, second_up, call.tensor("second_down"));
  } else if (!call.skip_none()) {
    call.tensor("second_down").require(false, "requires second_up");
  }
  params.scale = call.finite("scale");
  params.out = matrix(call.tensor("out").dtype_is(weight.dtype).shaped_like(weight)).data;
  call.run(Launch{params, weight.dtype, up.dtype});
}

const Binding kBinding("merge_low_rank_mma", merge_low_rank_mma);

}  // namespace
}  // namespace ck::merge
