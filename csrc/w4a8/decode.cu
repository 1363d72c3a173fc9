#include "w4a8/decode.cuh"

#include "w4a8/arguments.h"

namespace ck::w4a8 {
namespace {

struct DecodeLaunch {
  Stored weight;
  int rotation;
  View out;

  Plan plan() const { return {"simt", out.dtype == DType::kInt8 ? "w4a8_to_int8" : "w4a8_to_floats"}; }

  void operator()(Stream stream) const {
    if (out.numel() == 0) return;
    const IndexDivisor runs_per_group(ceil_div(weight.group_size, kRun));
    const DecodeParams params{weight, IndexDivisor(weight.runs), runs_per_group, rotation, out.data};
    const auto start = [&](auto element) {
      using Out = decltype(element);
      void (*const by_bits[])(DecodeParams) = {decode_kernel<3, 1, Out>, decode_kernel<4, 1, Out>,
                                               decode_kernel<5, 1, Out>, decode_kernel<6, 1, Out>};
      void (*kernel)(DecodeParams) = by_bits[weight.bits - 3];
      if (weight.group_size < kRun) kernel = decode_kernel<4, 4, Out>;
      const int64_t threads = ceil_div(weight.rows, kRowsPerThread) * weight.runs;
      launch(kernel, ceil_div(threads, kDecodeThreads), kDecodeThreads, stream, params);
    };
    out.dtype == DType::kInt8 ? start(int8_t{}) : with_float_type(out.dtype, start);
  }
};

Tensor read_out(Call& call) {
  const Tensor out = call.tensor("out").has_rows().packed().aligned(kVectorBytes);
  return out.require(out.numel() / kRun <= INT32_MAX, "must have fewer than 2^35 elements");
}

void dequantize_w4a8(Call& call) {
  const Tensor out = read_out(call).floats();
  const Stored weight = read_stored(call, out);
  call.run(DecodeLaunch{weight, read_rotation(call, out), out});
}

// Writes NaN over the s_channel of each row that has it in s_rel.
void widen_w4a8(Call& call) {
  const Tensor out = read_out(call).dtype_is(DType::kInt8);
  call.run(DecodeLaunch{read_stored(call, out), 1, out});
}

const Binding kDequantize("dequantize_w4a8", dequantize_w4a8);
const Binding kWiden("widen_w4a8", widen_w4a8);

}  // namespace
}  // namespace ck::w4a8
