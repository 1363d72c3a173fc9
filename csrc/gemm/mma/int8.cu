#include "gemm/mma/integer.cuh"

namespace ck::gemm {
namespace {

const Binding kBinding("int8_gemm_mma",
                       integer_gemm<int8_t, LargestTile, LargeTile, MediumTile, SmallTile, SmallestTile>);

}  // namespace
}  // namespace ck::gemm
