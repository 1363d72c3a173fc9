#include "gemm/sm90/launch.cuh"

namespace ck::gemm::sm90 {
namespace {

void gemm_sm90(Call& call) {
  const Tensor a = as_operand(call.tensor("a").dtype_in({DType::kInt8, DType::kFloat16, DType::kBFloat16}));
  const Tensor weight = read_weight(call, a);
  const bool is_integer = a.dtype == DType::kInt8;
  dispatch_launch(call, [&](uint32_t num_sms, auto tile) {
    const Epilogue epilogue = read_epilogue(call, a.rows(), weight.rows(), is_integer);
    const auto start = [&](auto element) {
      const char* const name = is_integer ? "int8_gemm_sm90" : "float_gemm_sm90";
      call.run(Launch<decltype(element), decltype(tile)>{name, a, weight, num_sms, epilogue});
    };
    is_integer ? start(int8_t{}) : a.dtype == DType::kFloat16 ? start(Float16{}) : start(BFloat16{});
  });
}

const Binding kBinding("gemm_sm90", gemm_sm90);

}  // namespace
}  // namespace ck::gemm::sm90
