#include "binding/call.h"
#include "elementwise/fp8.cuh"

namespace ck::elementwise {
namespace {

void quantize_fp8(Call& call) {
  const Tensor x = call.tensor("x").floats().packed();
  const Tensor scale = call.tensor("scale").dtype_is(DType::kFloat32).numel_is(1);
  const Tensor out = call.tensor("out").dtype_in({DType::kFloat8E4M3, DType::kFloat8E5M2}).shaped_like(x).packed();
  with_float_type(x.dtype, [&](auto element) {
    with_fp8_type(out.dtype, [&](auto code) {
      call.run(Launch<QuantizeFp8<decltype(element), decltype(code)>>(x, out, {scale.as<float>()}));
    });
  });
}

void dequantize_fp8(Call& call) {
  const Tensor x = call.tensor("x").dtype_in({DType::kFloat8E4M3, DType::kFloat8E5M2}).packed();
  const Tensor scale = call.tensor("scale").floats().numel_is(1);
  const Tensor out = call.tensor("out").floats().shaped_like(x).packed();
  with_fp8_type(x.dtype, [&](auto code) {
    with_float_type(out.dtype, [&](auto element) {
      call.run(Launch<DequantizeFp8<decltype(code), decltype(element)>>(x, out, {{scale.data, scale.dtype}}));
    });
  });
}

const Binding kBindings[] = {{"quantize_fp8", quantize_fp8}, {"dequantize_fp8", dequantize_fp8}};

}  // namespace
}  // namespace ck::elementwise
