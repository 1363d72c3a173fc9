#include "attention/quantize.cuh"

#include "attention/arguments.h"

namespace ck::attention {
namespace {

// Reads order and block_lengths, for a result of the given shape.
template <class Shape>
BlockGrid read_grid(Call& call, const Tensor& x, const Shape& shape) {
  const Tokens tokens = read_tokens(call, x, shape.blocks, shape.head_dim);
  x.require(x.extent(3) * x.extent(2) == shape.heads, "must have the heads of the result");
  return {tokens, {}, static_cast<int>(shape.heads), static_cast<int>(shape.blocks)};
}

// `kernel_of` takes an element and the head_dim.
template <class Params, class KernelOf>
void run(Call& call, const char* name, DType dtype, int64_t head_dim, int64_t threads, const Params& params,
         KernelOf kernel_of, int64_t rounds = 1) {
  dispatch_float_type(dtype, [&](auto element) {
    dispatch_head_dim(head_dim, [&](auto dim) {
      call.run(Launch<Params>{{"simt", name},
                              kernel_of(element, dim),
                              rounds * params.grid.heads * params.grid.blocks,
                              static_cast<int>(threads),
                              params});
    });
  });
}

void block_means(Call& call) {
  const BlockStatistics means = BlockStatistics::read(call, "means");
  const float* const weights =
      call.skip_none() ? nullptr : read_floats(call, "weights", {means.heads, means.blocks, kBlockSize});
  const Tensor x = call.tensor("x");
  run(call, "block_means", x.dtype, means.head_dim, kQuantizeThreads / 2,
      MeansParams{read_grid(call, x, means), means.data, weights},
      [](auto element, auto dim) { return &block_means_kernel<decltype(element), dim()>; });
}

void quantize_queries(Call& call) {
  const Codes codes = Codes::read(call, "codes");
  const QueryBlocks queries = read_query_scales(call, codes, "scales");
  const float softmax_scale = call.finite("softmax_scale");
  const Tensor x = call.tensor("x");
  run(call, "attention_queries", x.dtype, codes.head_dim, kQuantizeThreads,
      QueryParams{read_grid(call, x, codes), queries, softmax_scale},
      [](auto element, auto dim) { return &quantize_queries_kernel<decltype(element), dim()>; });
}

void quantize_keys(Call& call) {
  const Codes codes = Codes::read(call, "codes");
  KeyParams params = {};
  params.codes = codes.data, params.meta = read_key_meta(call, codes, "key_meta");
  params.key_means = read_aligned_floats(call, "key_means", {codes.heads, codes.head_dim});
  if (!call.skip_none()) params.value_bounds = read_value_bounds(call, codes.heads, codes.head_dim);
  if (!call.skip_none())
    params.value_means = read_floats(call, "value_means", {codes.heads, codes.blocks, codes.head_dim});
  const Tensor k = call.tensor("k");
  params.grid = read_grid(call, k, codes);
  params.grid.attended = Attended::read(call, k, params.grid.x);
  params.values = read_tokens_like(call, "v", k, params.grid.x);
  run(
      call, "attention_keys", k.dtype, codes.head_dim, kQuantizeThreads, params,
      [](auto element, auto dim) { return &quantize_keys_kernel<decltype(element), dim()>; },
      params.value_bounds || params.value_means ? 2 : 1);
}

void quantize_values(Call& call) {
  const Codes codes = Codes::read(call, "codes");
  ValueParams params = {};
  params.codes = codes.data;
  params.value_ranges = read_aligned_floats(call, "value_ranges", {codes.heads, 2, codes.head_dim});
  params.value_bounds = read_value_bounds(call, codes.heads, codes.head_dim);
  const Tensor v = call.tensor("v");
  params.grid = read_grid(call, v, codes);
  params.grid.attended = Attended::read(call, v, params.grid.x);
  run(call, "attention_values", v.dtype, codes.head_dim, 2 * codes.head_dim, params,
      [](auto element, auto dim) { return &quantize_values_kernel<decltype(element), dim()>; });
}

const Binding kBindings[] = {{"block_means", block_means},
                             {"quantize_queries", quantize_queries},
                             {"quantize_keys", quantize_keys},
                             {"quantize_values", quantize_values}};

}  // namespace
}  // namespace ck::attention
