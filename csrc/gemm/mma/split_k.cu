// Split-K, for results with fewer tiles than the GPU has room for. Each block sums a part of K into a workspace, and
// the epilogue adds the parts. Sums of int32 are exact, so the result has the bits of the plain GEMM.
#include "core/scheduling.cuh"
#include "gemm/mma/integer.cuh"

namespace ck::gemm {
namespace {

constexpr int kMaxSplits = 64, kLineBytes = 128, kPartialVec = 4;

template <class Tile>
struct Params {
  Operands<Tile> operands;
  int split_bytes;
  int32_t* partials;
  int64_t stride;
};

CK_DEVICE Operand from_byte(const Operand& whole, int first) {
  return {whole.data + first, whole.rows, whole.tile_stride, whole.row_stride, whole.step_stride};
}

template <class Tile>
CK_DEVICE void store_partials(const Params<Tile>& params, const int32_t (&sums)[Tile::kFragsM][Tile::kFragsN][4]) {
  const Operands<Tile>& whole = params.operands;
  const uint32_t block = opaque(blockIdx.x), split = block / whole.scheduler.count();
  const TileCoord tile = whole.scheduler[block % whole.scheduler.count()], warp = Tile::warp_coord();
  constexpr ColumnOrder kOrder{IntegerMma<int8_t, Tile>::kInterleavesColumns};
  const int lane = threadIdx.x % kWarpSize, first_column = tile.column + warp.column + kOrder(lane % 4 * 2);
#pragma unroll
  for (int i = 0; i < 2 * Tile::kFragsM; ++i) {
    const int row = tile.row + warp.row + 8 * i + lane / 4;
    int32_t* const target = params.partials + (int64_t{split} * whole.a.rows + row) * params.stride + first_column;
#pragma unroll
    for (int j = 0; j < Tile::kFragsN; ++j) {
      const int32_t (&acc)[4] = sums[i / 2][j];
      if (row < whole.a.rows && first_column + kOrder(8 * j) < params.stride)
        *reinterpret_cast<int2*>(target + kOrder(8 * j)) = {acc[i % 2 * 2], acc[i % 2 * 2 + 1]};
    }
  }
}

template <class Element, class Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kMinBlocksPerSm) split_k_kernel(const Params<Tile> params) {
  extern __shared__ __align__(128) uint8_t smem[];
  const Operands<Tile>& whole = params.operands;
  const int first = blockIdx.x / whole.scheduler.count() * params.split_bytes;
  const TileCoord tile = whole.scheduler[blockIdx.x % whole.scheduler.count()];
  const Operands<Tile> part{from_byte(whole.a, first), from_byte(whole.weight, first),
                            min(params.split_bytes, whole.k_bytes - first), whole.scheduler};
  IntegerMma<Element, Tile> warp_mma;
  mainloop(part, tile, smem_address(smem), warp_mma);
  warp_mma.finalize(tile);
  store_partials(params, warp_mma.acc);
}

template <class Element, class Tile>
struct Launch {
  View a, weight, partials;
  int splits;
  Epilogue epilogue;

  Plan plan() const { return kIntegerPlan<Element>; }

  void operator()(Stream stream) const {
    const Operands<Tile> operands = plain_operands<Tile>(a, weight);
    const auto split_bytes = static_cast<int>(round_up(ceil_div(operands.k_bytes, splits), kLineBytes));
    const auto used = static_cast<int>(ceil_div(operands.k_bytes, split_bytes));
    launch_tiles<Tile, IntegerMma<Element, Tile>>(
        split_k_kernel<Element, Tile>, int64_t{operands.scheduler.count()} * used, stream,
        {operands, split_bytes, static_cast<int32_t*>(partials.data), partials.columns()});
    launch_epilogue(partials, used, epilogue, stream);
  }
};

template <class Element, class... Tiles>
void split_k(Call& call) {
  View a, weight;
  std::tie(a, weight) = read_integer_operands<Element>(call);
  dispatch_tile<Tiles...>(call, [&](auto tile) {
    const auto splits = static_cast<int>(call.integer("splits", 1, kMaxSplits));
    const Tensor partials = call.tensor("partials").dtype_is(DType::kInt32);
    partials.shape_is({splits * a.rows(), round_up(weight.rows(), kPartialVec)}).contiguous().aligned(kVectorBytes);
    call.run(Launch<Element, decltype(tile)>{a, weight, partials, splits,
                                             read_epilogue(call, a.rows(), weight.rows(), true)});
  });
}

const Binding kInt8("int8_split_k_mma", split_k<int8_t, LargeTile, MediumTile, SmallTile>);
const Binding kInt4("int4_split_k_mma", split_k<Int4, MediumTile, SmallTile>);

}  // namespace
}  // namespace ck::gemm
