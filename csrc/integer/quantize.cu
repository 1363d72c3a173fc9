#include <algorithm>

#include "integer/arguments.h"
#include "integer/quantize.cuh"

namespace ck::integer {
namespace {

QuantizeParams describe(const Tensor& x, const Tensor& scales) {
  scales.dtype_is(DType::kFloat32).packed();
  return {TileGrid(x), x.columns() % kRun == 0 && x.rows_aligned(kRun), x.data, x.stride(1), scales.as<float>()};
}

Tensor read_codes(Call& call, const Tensor& x, bool nibbles) {
  const int64_t width = nibbles ? x.columns() / 2 : x.columns();
  return call.tensor("codes").dtype_is(DType::kInt8).shape_is({x.rows(), width}).packed().aligned(kRun);
}

void read_noise(Call& call, QuantizeParams& params) {
  params.stochastic = call.flag("stochastic");
  params.noise_key = static_cast<uint32_t>(call.integer("noise_key", 0, UINT32_MAX));
}

// Raises `scale` to max|x| / 127.
void raise_int8_scale(Call& call) {
  const Tensor x = read_matrix(call, "x").floats();
  const QuantizeParams params = describe(x, call.tensor("scale").numel_is(1));
  with_float_type(x.dtype, [&](auto element) {
    using T = decltype(element);
    call.run(Launch<QuantizeParams>{raise_scale_kernel<T>, params.grid.blocks(), dim3(kThreads), params});
  });
}

void quantize_int8_scaled(Call& call) {
  const Tensor x = read_matrix(call, "x").floats();
  const Tensor scales = read_scales(call, x.rows());
  QuantizeParams params = describe(x, scales);
  params.scale_per_row = scales.numel() > 1;
  params.codes = read_codes(call, x, false).as<int8_t>();
  read_noise(call, params);
  with_float_type(x.dtype, [&](auto element) {
    using T = decltype(element);
    call.run(Launch<QuantizeParams>{quantize_scaled_kernel<T>, params.grid.blocks(), dim3(kThreads), params});
  });
}

// Whole warps for one row, or a power of two of lanes for each of several.
dim3 threads_for_rows(int64_t columns) {
  const int64_t wanted = std::clamp<int64_t>(ceil_div(columns, kTileColumns) * kTileLanes, kTileLanes, kMaxRowThreads);
  if (wanted > kWarp) return dim3(static_cast<unsigned>(round_up(wanted, kWarp)));
  const auto lanes = static_cast<unsigned>(next_power_of_two(wanted));
  return dim3(lanes, kThreads / lanes);
}

void quantize_rotated_rows(Call& call) {
  const Tensor x = read_matrix(call, "x").floats();
  const int group_size = read_group_size(call, x.columns());
  const int64_t bits = call.integer("bits", 4, 8);
  if (bits != 4 && bits != 8) throw WrongValue("bits: must be 4 or 8");
  const bool nibbles = call.flag("nibbles");
  if (nibbles && (bits != 4 || x.columns() % 2)) throw WrongValue("nibbles: need 4 bits and an even number of columns");
  const Tensor codes = read_codes(call, x, nibbles);
  RotatedParams params{describe(x, call.tensor("scales").numel_is(x.rows())), static_cast<uint32_t>(x.rows()),
                       group_size, bits == 4, nibbles};
  params.codes = codes.as<int8_t>();
  read_noise(call, params);
  const dim3 threads = threads_for_rows(x.columns());
  const int64_t blocks = x.numel() ? ceil_div(x.rows(), threads.y) : 0;
  const bool usual = params.vector && group_size == kUsualGroup && x.columns() <= kSpan;
  with_float_type(x.dtype, [&](auto element) {
    using T = decltype(element);
    const auto kernel = usual ? quantize_rotated_kernel<T, true> : quantize_rotated_kernel<T, false>;
    call.run(Launch<RotatedParams>{kernel, blocks, threads, params});
  });
}

const Binding kBindings[] = {{"raise_int8_scale", raise_int8_scale},
                             {"quantize_int8_scaled", quantize_int8_scaled},
                             {"quantize_rotated_rows", quantize_rotated_rows}};

}  // namespace
}  // namespace ck::integer
