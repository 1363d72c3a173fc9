#include "binding/call.h"
#include "elementwise/stochastic.cuh"

namespace ck::elementwise {
namespace {

void stochastic_rounding_fp8(Call& call) {
  const Tensor x = call.tensor("x").floats().packed();
  const Tensor noise = call.tensor("rng").dtype_is(DType::kUInt8).shaped_like(x).packed();
  const Tensor out = call.tensor("out").dtype_in({DType::kFloat8E4M3, DType::kFloat8E5M2}).shaped_like(x).packed();
  with_float_type(x.dtype, [&](auto element) {
    with_fp8_type(out.dtype,
                  [&](auto code) { call.run(RoundStochastically<decltype(element), decltype(code)>(x, noise, out)); });
  });
}

const Binding kBinding("stochastic_rounding_fp8", stochastic_rounding_fp8);

}  // namespace
}  // namespace ck::elementwise
