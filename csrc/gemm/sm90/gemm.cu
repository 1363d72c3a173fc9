#include "gemm/sm90/gemm.cuh"

#include "gemm/arguments.h"

namespace ck::gemm::sm90 {
namespace {

template <class Element, class Tile>
struct Launch {
  View a, weight;
  uint32_t multiprocessors;
  Epilogue epilogue;

  Plan plan() const { return {"sm90", std::is_same_v<Element, int8_t> ? "int8_gemm" : "float_gemm"}; }

  void operator()(Stream stream) const {
    const auto kernel = gemm_kernel<Element, Tile>;
    // The launch does this too, but the tensor maps need the context that it gives to a new thread.
    allow_shared_memory(kernel, Tile::kSharedBytes);
    const Params<Tile> params{map_rows(a, Tile::kRows),
                              map_rows(weight, Tile::kColumns),
                              {a.rows(), weight.rows()},
                              static_cast<int>(row_bytes(a)),
                              epilogue};
    launch(kernel, std::min(params.order.count(), multiprocessors), Tile::kThreads, stream, params, Tile::kSharedBytes);
  }
};

void hopper_gemm(Call& call) {
  const Tensor a = as_operand(call.tensor("a").dtype_in({DType::kInt8, DType::kFloat16, DType::kBFloat16}));
  const bool is_integer = a.dtype == DType::kInt8;
  if (is_integer) require_exact_sums(a, a.columns());
  const Tensor given = call.tensor("weight").dtype_is(a.dtype), weight = as_operand(given);
  given.shape_is({weight.rows(), a.columns()});
  const auto multiprocessors = static_cast<uint32_t>(call.integer("multiprocessors", 1, 1 << 16));
  with_tile<Tile<128, 256>, Tile<128, 128>, Tile<64, 128>, Tile<64, 64>>(call, [&](auto tile) {
    const Epilogue epilogue = read_epilogue(call, a.rows(), weight.rows(), is_integer);
    const auto start = [&](auto element) {
      call.run(Launch<decltype(element), decltype(tile)>{a, weight, multiprocessors, epilogue});
    };
    is_integer ? start(int8_t{}) : a.dtype == DType::kFloat16 ? start(Float16{}) : start(BFloat16{});
  });
}

const Binding kBinding("hopper_gemm", hopper_gemm);

}  // namespace
}  // namespace ck::gemm::sm90
