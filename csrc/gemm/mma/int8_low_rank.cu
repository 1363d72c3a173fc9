#include "gemm/mma/integer.cuh"
#include "gemm/mma/low_rank.cuh"

namespace ck::gemm {
namespace {

void int8_low_rank_gemm_mma(Call& call) {
  View a, weight;
  std::tie(a, weight) = read_integer_operands<int8_t>(call);
  dispatch_tile<LargestTile, LargeTile, MediumTile, SmallTile>(call, [&](auto tile) {
    const LowRankEpilogue epilogue = LowRankEpilogue::read(call, a.rows(), weight.rows());
    call.run(IntegerLaunch<int8_t, decltype(tile), LowRankEpilogue>{a, weight, epilogue, "int8_low_rank_gemm_mma"});
  });
}

const Binding kBinding("int8_low_rank_gemm_mma", int8_low_rank_gemm_mma);

}  // namespace
}  // namespace ck::gemm
