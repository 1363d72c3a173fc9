#include "binding/call.h"
#include "quant/block_scaled/mxfp8.cuh"
#include "quant/block_scaled/nvfp4.cuh"

namespace ck::block_scaled {
namespace {

Tensor matrix(Call& call, const char* name) {
  const Tensor tensor = call.tensor(name);
  return tensor.require(tensor.rank == 2, "rank must be 2").has_rows();
}

template <class QuantFormat>
Tensor code_matrix(Call& call, const char* name, DType dtype) {
  const Tensor codes = matrix(call, name).dtype_is(dtype);
  codes.require(codes.columns() * QuantFormat::kPerByte % QuantFormat::kBlockSize == 0,
                "the width must be whole blocks");
  // A thread has at least one byte of four rows, and is numbered in 31 bits.
  const int64_t rows = round_up(codes.rows(), kTileRows);
  return codes.require(rows <= INT32_MAX && rows / kQuarters * round_up(codes.columns(), 128) <= INT32_MAX,
                       "must have fewer than 2^33 bytes when padded");
}

template <class QuantFormat>
Tensor block_scales(Call& call, const Tensor& codes) {
  return call.tensor("block_scales")
      .dtype_in({DType::kUInt8, DType::kFloat8E4M3})
      .numel_is(scale_count(codes.rows(), codes.columns() * QuantFormat::kPerByte / QuantFormat::kBlockSize))
      .contiguous();
}

const float* tensor_scale(Call& call) {
  return call.tensor("per_tensor_scale").dtype_is(DType::kFloat32).numel_is(1).as<float>();
}

// The arguments that `read_format` reads are the format's own.
template <class QuantFormat, class ReadFormat>
void quantize(Call& call, DType code_dtype, ReadFormat read_format) {
  const Tensor x = matrix(call, "x").floats();
  const Tensor codes = code_matrix<QuantFormat>(call, "codes", code_dtype).contiguous().aligned(kVectorBytes);
  codes.require(codes.rows() >= x.rows() && codes.columns() * QuantFormat::kPerByte >= x.columns(), "must cover x");
  const Tensor scales = block_scales<QuantFormat>(call, codes).aligned(kVectorBytes);
  const QuantFormat format = read_format(call);
  const bool stochastic = call.flag("stochastic");
  const auto key = static_cast<uint32_t>(call.integer("noise_key", 0, UINT32_MAX));
  dispatch_float_type(x.dtype, [&](auto element) {
    using T = decltype(element);
    if (stochastic) return call.run(Quantize<QuantFormat, T, Stochastic>(x, codes, scales, format, {key}));
    call.run(Quantize<QuantFormat, T, Nearest>(x, codes, scales, format, {}));
  });
}

template <class QuantFormat, class ReadFormat>
void dequantize(Call& call, DType code_dtype, ReadFormat read_format) {
  const Tensor codes = code_matrix<QuantFormat>(call, "qx", code_dtype);
  const Tensor scales = block_scales<QuantFormat>(call, codes);
  const Tensor out = call.tensor("out").floats().shape_is({codes.rows(), codes.columns() * QuantFormat::kPerByte});
  out.contiguous().aligned(kVectorBytes);
  const QuantFormat format = read_format(call);
  dispatch_float_type(out.dtype, [&](auto element) {
    call.run(Dequantize<QuantFormat, decltype(element)>(codes, scales, out, format));
  });
}

Nvfp4 read_nvfp4(Call& call) {
  const float* const scale = tensor_scale(call);
  return {scale, call.flag("hi_first")};
}

Mxfp8 read_mxfp8(Call&) { return {}; }

const Binding kBindings[] = {
    {"quantize_nvfp4", [](Call& call) { quantize<Nvfp4>(call, DType::kUInt8, read_nvfp4); }},
    {"dequantize_nvfp4", [](Call& call) { dequantize<Nvfp4>(call, DType::kUInt8, read_nvfp4); }},
    {"quantize_mxfp8", [](Call& call) { quantize<Mxfp8>(call, DType::kFloat8E4M3, read_mxfp8); }},
    {"dequantize_mxfp8", [](Call& call) { dequantize<Mxfp8>(call, DType::kFloat8E4M3, read_mxfp8); }}};

}  // namespace
}  // namespace ck::block_scaled
