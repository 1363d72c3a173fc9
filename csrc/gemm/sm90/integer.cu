#include "gemm/sm90/launch.cuh"

namespace ck::gemm::sm90 {
namespace {

void hopper_gemm(Call& call) {
  const Tensor a = as_operand(call.tensor("a").dtype_is(DType::kInt8));
  require_exact_sums(a, a.columns());
  multiply<int8_t, Tile<128, 256>, Tile<128, 128>, Tile<128, 64>, Tile<64, 128>, Tile<64, 64>, Tile<64, 32>>(call, a);
}

const Binding kBinding("hopper_gemm", hopper_gemm);

}  // namespace
}  // namespace ck::gemm::sm90
