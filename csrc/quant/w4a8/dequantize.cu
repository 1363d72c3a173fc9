#include "quant/w4a8/dequantize.cuh"

#include "quant/w4a8/arguments.h"

namespace ck::w4a8 {
namespace {

struct DequantizeLaunch {
  PackedWeight weight;
  int rotation_size;
  View out;
  float* out_scales = nullptr;

  Plan plan() const { return {"simt", out.dtype == DType::kInt8 ? "w4a8_to_int8" : "w4a8_to_floats"}; }

  void operator()(Stream stream) const {
    if (out.numel() == 0) return;
    const FastDivmod vecs_per_group(ceil_div(weight.group_size, kVec));
    const uint32_t scale_blocks = out_scales ? ceil_div(weight.rows, kRowsPerScaleBlock) : 0;
    const DequantizeParams params{
        weight, FastDivmod(weight.vecs), vecs_per_group, rotation_size, out.data, out_scales, scale_blocks};
    const auto start = [&](auto element) {
      using Out = decltype(element);
      void (*const by_bits[])(DequantizeParams) = {dequantize_kernel<3, 1, Out>, dequantize_kernel<4, 1, Out>,
                                                   dequantize_kernel<5, 1, Out>, dequantize_kernel<6, 1, Out>};
      void (*kernel)(DequantizeParams) = by_bits[weight.bits - 3];
      if (weight.group_size < kVec) kernel = dequantize_kernel<4, 4, Out>;
      const int64_t threads = ceil_div(weight.rows, kRowsPerThread) * weight.vecs;
      launch(kernel, scale_blocks + ceil_div(threads, kDequantizeThreads), kDequantizeThreads, stream, params);
    };
    out.dtype == DType::kInt8 ? start(int8_t{}) : dispatch_float_type(out.dtype, start);
  }
};

Tensor read_out(Call& call) {
  const Tensor out = call.tensor("out").has_rows().contiguous().aligned(kVectorBytes);
  return out.require(out.numel() / kVec <= INT32_MAX, "must have fewer than 2^35 elements");
}

void dequantize_w4a8(Call& call) {
  const Tensor out = read_out(call).floats();
  const PackedWeight weight = read_packed_weight(call, out);
  call.run(DequantizeLaunch{weight, read_rotation(call, out), out});
}

void unpack_w4a8(Call& call) {
  const Tensor out = read_out(call).dtype_is(DType::kInt8);
  const Tensor scales = call.tensor("scales").dtype_is(DType::kFloat32).shape_is({out.rows()}).contiguous();
  call.run(DequantizeLaunch{read_packed_weight(call, out), 1, out, scales.as<float>()});
}

const Binding kDequantize("dequantize_w4a8", dequantize_w4a8);
const Binding kUnpack("unpack_w4a8", unpack_w4a8);

}  // namespace
}  // namespace ck::w4a8
