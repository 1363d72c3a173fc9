#include "integer/arguments.h"
#include "integer/decode.cuh"

namespace ck::integer {
namespace {

DecodeParams describe(const Tensor& codes, bool nibbles, const Tensor& out, int64_t rows) {
  out.shape_is({rows, codes.columns() * (nibbles ? 2 : 1)}).packed();
  const bool vector =
      out.columns() % kRun == 0 && codes.rows_aligned(nibbles ? kRun / 2 : kRun) && out.rows_aligned(kRun);
  return {TileGrid(out), vector, nibbles, codes.as<int8_t>(), codes.stride(1), out.data};
}

template <class Out>
void start(Call& call, const DecodeParams& params) {
  call.run(Launch<DecodeParams>{decode_kernel<Out>, params.grid.blocks(), dim3(kThreads), params});
}

void decode_rows(Call& call) {
  const Tensor codes = read_matrix(call, "codes").dtype_is(DType::kInt8);
  const bool nibbles = call.flag("nibbles"), tiled = call.flag("tiled");
  if (tiled) {
    const bool whole = codes.rows() % kTiledRows == 0 && codes.columns() % kTiledColumns == 0;
    codes.packed().require(whole && !nibbles, "must be whole tiles of 256 x 64 INT8 codes");
  }
  const Tensor scales = read_scales(call, codes.rows());
  const bool chosen = !call.skip_none();
  const Tensor indices = chosen ? call.tensor("indices").dtype_in({DType::kInt32, DType::kInt64}).packed() : Tensor{};
  if (chosen) codes.require(codes.rows() > 0 || indices.numel() == 0, "has no rows to choose from");
  const int group_size = read_group_size(call, codes.columns() * (nibbles ? 2 : 1));
  const Tensor out = read_matrix(call, "out").floats();

  DecodeParams params = describe(codes, nibbles, out, chosen ? indices.numel() : codes.rows());
  params.group_size = group_size;
  params.tiled = tiled;
  params.scales = scales.as<float>();
  params.scale_per_row = scales.numel() > 1;
  params.indices = indices.data;
  params.wide_indices = indices.dtype == DType::kInt64;
  params.stored_rows = codes.rows();
  with_float_type(out.dtype, [&](auto element) { start<decltype(element)>(call, params); });
}

void widen_nibbles(Call& call) {
  const Tensor codes = read_matrix(call, "codes").dtype_is(DType::kInt8);
  const Tensor out = read_matrix(call, "out").dtype_is(DType::kInt8);
  start<int8_t>(call, describe(codes, true, out, codes.rows()));
}

const Binding kBindings[] = {{"decode_rows", decode_rows}, {"widen_nibbles", widen_nibbles}};

}  // namespace
}  // namespace ck::integer
