#include "gemm/sm90/gemm.cuh"

#include "gemm/arguments.h"

namespace ck::gemm::sm90 {
namespace {

template <class Element, class Tile>
struct Launch {
  View a, weight;
  uint32_t num_sms;
  Epilogue epilogue;

  Plan plan() const { return {"sm90", std::is_same_v<Element, int8_t> ? "int8_gemm_sm90" : "float_gemm_sm90"}; }

  void operator()(Stream stream) const {
    const auto kernel = gemm_kernel<Element, Tile>;
    // The launch does this too, but the tensor maps need the context that it gives to a new thread.
    set_max_dynamic_smem(kernel, Tile::kSmemBytes);
    const ColumnOrder order{weight.rows() % ColumnOrder::kPeriod == 0};
    const Params<Tile> params{make_tensor_map(a, Tile::kM),
                              (order.is_interleaved ? make_interleaving_tensor_map : make_tensor_map)(weight, Tile::kN),
                              {a.rows(), weight.rows()},
                              static_cast<int>(row_bytes(a)),
                              order,
                              epilogue};
    launch(kernel, std::min(params.scheduler.count(), num_sms), Tile::kThreads, stream, params, Tile::kSmemBytes);
  }
};

void gemm_sm90(Call& call) {
  const Tensor a = as_operand(call.tensor("a").dtype_in({DType::kInt8, DType::kFloat16, DType::kBFloat16}));
  const bool is_integer = a.dtype == DType::kInt8;
  if (is_integer) require_no_overflow(a, a.columns());
  const Tensor given = call.tensor("weight").dtype_is(a.dtype), weight = as_operand(given);
  given.shape_is({weight.rows(), a.columns()});
  const auto num_sms = static_cast<uint32_t>(call.integer("num_sms", 1, 1 << 16));
  dispatch_tile<Tile<128, 256>, Tile<128, 128>, Tile<64, 128>, Tile<64, 64>>(call, [&](auto tile) {
    const Epilogue epilogue = read_epilogue(call, a.rows(), weight.rows(), is_integer);
    const auto start = [&](auto element) {
      call.run(Launch<decltype(element), decltype(tile)>{a, weight, num_sms, epilogue});
    };
    is_integer ? start(int8_t{}) : a.dtype == DType::kFloat16 ? start(Float16{}) : start(BFloat16{});
  });
}

const Binding kBinding("gemm_sm90", gemm_sm90);

}  // namespace
}  // namespace ck::gemm::sm90
