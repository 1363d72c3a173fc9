#include "gemm/sm90/launch.cuh"

namespace ck::gemm::sm90 {
namespace {

void hopper_float_gemm(Call& call) {
  const Tensor a = as_operand(call.tensor("a").dtype_in({DType::kFloat16, DType::kBFloat16}));
  const auto start = [&](auto element) {
    multiply<decltype(element), Tile<128, 256>, Tile<128, 128>, Tile<64, 64>>(call, a);
  };
  a.dtype == DType::kFloat16 ? start(Float16{}) : start(BFloat16{});
}

const Binding kBinding("hopper_float_gemm", hopper_float_gemm);

}  // namespace
}  // namespace ck::gemm::sm90
