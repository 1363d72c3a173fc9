#include "binding/call.h"
#include "quant/fp8/per_tensor.cuh"

namespace ck::fp8 {
namespace {

void quantize_fp8(Call& call) {
  const Tensor x = call.tensor("x").floats().contiguous();
  const Tensor scale = call.tensor("scale").dtype_is(DType::kFloat32).numel_is(1);
  const Tensor out = call.tensor("out").dtype_in({DType::kFloat8E4M3, DType::kFloat8E5M2}).shaped_like(x).contiguous();
  float* scale_copy = nullptr;
  if (!call.skip_none()) {
    const Tensor copy = call.tensor("scale_copy").dtype_is(DType::kFloat32).numel_is(1);
    scale_copy = copy.require(x.numel() > 0, "is not written for an empty x").as<float>();
  }
  dispatch_float_type(x.dtype, [&](auto element) {
    dispatch_fp8_type(out.dtype, [&](auto code) {
      call.run(Launch<QuantizeFp8<decltype(element), decltype(code)>>(x, out, {scale.as<float>(), scale_copy}));
    });
  });
}

void dequantize_fp8(Call& call) {
  const Tensor x = call.tensor("x").dtype_in({DType::kFloat8E4M3, DType::kFloat8E5M2}).contiguous();
  const Tensor scale = call.tensor("scale").floats().numel_is(1);
  const Tensor out = call.tensor("out").floats().shaped_like(x).contiguous();
  dispatch_fp8_type(x.dtype, [&](auto code) {
    dispatch_float_type(out.dtype, [&](auto element) {
      call.run(Launch<DequantizeFp8<decltype(code), decltype(element)>>(x, out, {{scale.data, scale.dtype}}));
    });
  });
}

const Binding kBindings[] = {{"quantize_fp8", quantize_fp8}, {"dequantize_fp8", dequantize_fp8}};

}  // namespace
}  // namespace ck::fp8
