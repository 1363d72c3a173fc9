#include "attention/quantize.cuh"

#include "attention/arguments.h"

namespace ck::attention {
namespace {

// Reads x, order and live, for blocks that are given.
template <class Body>
void with_tokens(Call& call, int64_t heads, int64_t blocks, int64_t dim, Body body) {
  const Tensor x = call.tensor("x");
  const Tokens tokens = read_tokens(call, x, blocks, dim);
  x.require(x.extent(3) * x.extent(2) == heads, "must have the heads of the result");
  with_float_type(x.dtype, [&](auto element) { with_dim(dim, [&](auto width) { body(tokens, element, width); }); });
}

void attention_statistics(Call& call) {
  const BlockStatistics means = BlockStatistics::read(call, "means", 1);
  const int64_t heads = means.heads, blocks = means.blocks, dim = means.dim;
  float* const extremes = call.skip_none() ? nullptr : read_floats(call, "block_extremes", {heads, blocks, 2 * dim});
  const float* const weights = call.skip_none() ? nullptr : read_floats(call, "weights", {heads, blocks, kBlockRows});
  with_tokens(call, heads, blocks, dim, [&](const Tokens& x, auto element, auto width) {
    call.run(Launch<StatisticsParams>{
        {"simt", "attention_statistics"},
        statistics_kernel<decltype(element), width()>,
        heads * blocks,
        kQuantizeThreads / 2,
        {x, static_cast<int>(heads), static_cast<int>(blocks), means.data, extremes, weights}});
  });
}

void quantize_rows(Call& call, const Codes& codes, RowParams params, const char* name) {
  params.heads = static_cast<int>(codes.heads), params.blocks = static_cast<int>(codes.blocks),
  params.codes = codes.data;
  with_tokens(call, codes.heads, codes.blocks, codes.dim, [&](const Tokens& x, auto element, auto width) {
    params.x = x;
    call.run(Launch<RowParams>{{"simt", name},
                               quantize_rows_kernel<decltype(element), width()>,
                               codes.heads * codes.blocks,
                               kQuantizeThreads,
                               params});
  });
}

void quantize_queries(Call& call) {
  const Codes codes = Codes::read(call, "codes");
  RowParams params = {};
  params.scales = read_query_scales(call, codes, "scales").scales;
  params.factor = call.finite("factor");
  quantize_rows(call, codes, params, "attention_queries");
}

void quantize_keys(Call& call) {
  const Codes codes = Codes::read(call, "codes");
  RowParams params = {};
  params.facts = read_facts(call, codes, "facts");
  params.centres = read_channels(call, "centres", {codes.heads, codes.dim});
  quantize_rows(call, codes, params, "attention_keys");
}

void quantize_values(Call& call) {
  const Codes codes = Codes::read(call, "codes");
  const float* const extremes = read_channels(call, "extremes", {codes.heads, 2, codes.dim});
  with_tokens(call, codes.heads, codes.blocks, codes.dim, [&](const Tokens& x, auto element, auto width) {
    call.run(
        Launch<ValueParams>{{"simt", "attention_values"},
                            quantize_values_kernel<decltype(element), width()>,
                            codes.heads * codes.blocks,
                            2 * width(),
                            {x, static_cast<int>(codes.heads), static_cast<int>(codes.blocks), codes.data, extremes}});
  });
}

const Binding kBindings[] = {{"attention_statistics", attention_statistics},
                             {"quantize_queries", quantize_queries},
                             {"quantize_keys", quantize_keys},
                             {"quantize_values", quantize_values}};

}  // namespace
}  // namespace ck::attention
