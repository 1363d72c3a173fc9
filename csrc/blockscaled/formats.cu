#include "binding/call.h"
#include "blockscaled/mxfp8.cuh"
#include "blockscaled/nvfp4.cuh"

namespace ck::blockscaled {
namespace {

Tensor matrix(Call& call, const char* name) {
  const Tensor tensor = call.tensor(name);
  return tensor.require(tensor.rank == 2, "rank must be 2").has_rows();
}

template <class Codec>
Tensor code_matrix(Call& call, const char* name, DType dtype) {
  const Tensor codes = matrix(call, name).dtype_is(dtype);
  codes.require(codes.columns() * Codec::kPerByte % Codec::kRun == 0, "the width must be whole runs");
  // A thread has at least one byte of four rows, and is numbered in 31 bits.
  const int64_t rows = round_up(codes.rows(), kTileRows);
  return codes.require(rows <= INT32_MAX && rows / kQuarters * round_up(codes.columns(), 128) <= INT32_MAX,
                       "must have fewer than 2^33 bytes when padded");
}

template <class Codec>
Tensor block_scales(Call& call, const Tensor& codes) {
  return call.tensor("block_scales")
      .dtype_in({DType::kUInt8, DType::kFloat8E4M3})
      .numel_is(scale_count(codes.rows(), codes.columns() * Codec::kPerByte / Codec::kRun))
      .packed();
}

const float* tensor_scale(Call& call) {
  return call.tensor("per_tensor_scale").dtype_is(DType::kFloat32).numel_is(1).as<float>();
}

// The rest of the arguments, which `read_codec` reads, are the format's own.
template <class Codec, class ReadCodec>
void quantize(Call& call, DType code_dtype, ReadCodec read_codec) {
  const Tensor x = matrix(call, "x").floats();
  const Tensor codes = code_matrix<Codec>(call, "codes", code_dtype).packed().aligned(kVectorBytes);
  codes.require(codes.rows() >= x.rows() && codes.columns() * Codec::kPerByte >= x.columns(), "must cover x");
  const Tensor scales = block_scales<Codec>(call, codes).aligned(kVectorBytes);
  const Codec codec = read_codec(call);
  with_float_type(x.dtype,
                  [&](auto element) { call.run(Quantize<Codec, decltype(element)>(x, codes, scales, codec)); });
}

template <class Codec, class ReadCodec>
void dequantize(Call& call, DType code_dtype, ReadCodec read_codec) {
  const Tensor codes = code_matrix<Codec>(call, "qx", code_dtype);
  const Tensor scales = block_scales<Codec>(call, codes);
  const Tensor out = call.tensor("out").floats().shape_is({codes.rows(), codes.columns() * Codec::kPerByte});
  out.packed().aligned(kVectorBytes);
  const Codec codec = read_codec(call);
  with_float_type(out.dtype,
                  [&](auto element) { call.run(Dequantize<Codec, decltype(element)>(codes, scales, out, codec)); });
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
}  // namespace ck::blockscaled
