// The arguments of the attention kernels.
#pragma once

#include "attention/arguments.h"
#include "attention/problem.cuh"

namespace ck::attention {

inline Bias read_bias(Call& call, const Tensor& out, int64_t key_blocks) {
  if (call.skip_none()) return {};
  const Tensor bias = call.tensor("bias").dtype_in({DType::kUInt8, DType::kFloat32, DType::kFloat16, DType::kBFloat16});
  bias.shape_is({out.extent(3), out.extent(2), out.extent(1), bias.columns()});
  bias.require(ceil_div(bias.columns(), kBlockRows) == key_blocks, "must have a column for each key");
  bias.require(bias.columns() == 1 || bias.stride(0) == 1, "the last axis must be contiguous");
  return {bias.data, bias.dtype, bias.stride(3), bias.stride(2), bias.stride(1), static_cast<int>(bias.columns())};
}

// Reads extra_keys, and unless that is None: extra_facts, extra_values, for_each_pair and extra_bias.
inline void read_extra(Call& call, const Codes& queries, Problem& problem) {
  if (call.skip_none()) return;
  const Codes keys = Codes::read(call, "extra_keys");
  problem.extra = read_key_blocks(call, keys, "extra_facts", "extra_values");
  const int64_t sets = call.flag("for_each_pair") ? ceil_div(queries.blocks, 2) : 1, count = keys.blocks / sets;
  if (keys.heads != queries.heads || keys.dim != queries.dim || count * sets != keys.blocks) {
    throw WrongValue("extra_keys: must have the heads and channels of queries, and as many blocks for each pair");
  }
  problem.extra_head_stride = static_cast<int>(keys.blocks), problem.extra.count = static_cast<int>(count);
  problem.extra_pair_stride = sets > 1 ? problem.extra.count : 0;
  if (!call.skip_none())
    problem.extra_bias = read_floats(call, "extra_bias", {queries.heads, queries.blocks, count * kBlockRows});
}

// Codes and their scales, or floats and then: factor, blocks and heads.
inline Codes read_queries(Call& call, const Tensor& queries, Problem& problem) {
  if (queries.dtype == DType::kInt8) {
    const Codes codes = Codes::of(queries);
    problem.queries = read_query_scales(call, codes, "query_scales");
    return codes;
  }
  require_runs(queries.floats().require(queries.rank == 4 && queries.numel() > 0, "must have 4 axes, none empty"));
  problem.factor = call.finite("factor");
  const int64_t blocks = call.integer("blocks", 1, kMaxBlocks), heads = call.integer("heads", 1, INT32_MAX / blocks);
  problem.queries.count = static_cast<int>(blocks);
  return {nullptr, heads, blocks, 0};
}

// Also gives the shape of the queries' codes.
inline Codes read_problem(Call& call, Problem& problem) {
  const Tensor given = call.tensor("queries");
  Codes queries = read_queries(call, given, problem);
  const Codes keys = Codes::read(call, "keys");
  if (!queries.data) queries.dim = keys.dim;
  if (keys.dim != queries.dim || queries.heads % keys.heads != 0) {
    throw WrongValue("keys: must have the channels of queries, and a number of heads that divides theirs");
  }
  problem.group = static_cast<int>(queries.heads / keys.heads);
  problem.keys = read_key_blocks(call, keys, "facts", "values");
  problem.extremes = read_channels(call, "extremes", {keys.heads, 2, keys.dim});

  const Tensor out = call.tensor("out").not_expanded();
  problem.out = read_tokens(call, out, queries.blocks, queries.dim), problem.dtype = out.dtype;
  if (!queries.data) {
    given.dtype_is(out.dtype).shaped_like(out);
    Tokens& q = problem.float_queries = problem.out;
    q.data = given.data, q.batch_stride = given.stride(3), q.head_stride = given.stride(2);
    q.token_stride = given.stride(1);
  }
  out.require(out.extent(3) * out.extent(2) >= queries.heads, "must have the heads of queries");
  problem.first_head = static_cast<int>(call.integer("first_head", 0, out.extent(3) * out.extent(2) - queries.heads));
  problem.bias = read_bias(call, out, keys.blocks);
  if (problem.bias.data && problem.out.order) throw WrongValue("bias: must be None with an order");
  if (!call.skip_none()) problem.chosen = read_bits(call, "chosen", queries.heads, queries.blocks, keys.blocks);
  read_tail(call, queries.heads, queries.blocks, queries.dim, problem.tail_weights, problem.tail_values);
  read_extra(call, queries, problem);
  return queries;
}

}  // namespace ck::attention
