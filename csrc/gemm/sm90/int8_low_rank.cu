#include "gemm/mma/low_rank.cuh"
#include "gemm/sm90/launch.cuh"

namespace ck::gemm::sm90 {
namespace {

void int8_low_rank_gemm_sm90(Call& call) {
  const Tensor a = as_operand(call.tensor("a").dtype_is(DType::kInt8)), weight = read_weight(call, a);
  weight.require(is_interleaved(weight), "must have a multiple of 32 rows");
  dispatch_launch(call, [&](uint32_t num_sms, auto tile) {
    const LowRankEpilogue epilogue = LowRankEpilogue::read(call, a.rows(), weight.rows());
    call.run(Launch<int8_t, decltype(tile), LowRankEpilogue>{"int8_low_rank_gemm_sm90", a, weight, num_sms, epilogue});
  });
}

const Binding kBinding("int8_low_rank_gemm_sm90", int8_low_rank_gemm_sm90);

}  // namespace
}  // namespace ck::gemm::sm90
