#include "gemm/mma/integer.cuh"

namespace ck::gemm {
namespace {

const Binding kBinding("int8_gemm", multiply_integers<int8_t, Tile<256, 128, 4, 2, 128, 2>, LargestTile, LargeTile,
                                                      MediumTile, SmallTile, SmallestTile>);

}  // namespace
}  // namespace ck::gemm
