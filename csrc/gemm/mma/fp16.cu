#include "gemm/mma/fp16.cuh"

namespace ck::gemm {
namespace {

void fp16_gemm(Call& call) {
  const Tensor a = as_operand(call.tensor("a").dtype_is(DType::kFloat16));
  const Tensor given = call.tensor("weight").dtype_is(DType::kFloat16), weight = as_operand(given);
  given.shape_is({weight.rows(), a.columns()});
  run_fp16(call, "fp16_gemm_mma", Operand::plain(a), weight);
}

const Binding kBinding("fp16_gemm_mma", fp16_gemm);

}  // namespace
}  // namespace ck::gemm
