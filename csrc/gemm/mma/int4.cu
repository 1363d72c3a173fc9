#include "gemm/mma/integer.cuh"

namespace ck::gemm {
namespace {

const Binding kBinding("int4_gemm_mma", integer_gemm<Int4, LargestTile, LargeTile, SmallTile>);

}  // namespace
}  // namespace ck::gemm
