// The arguments of the attention kernels.
#pragma once

#include "attention/arguments.h"
#include "attention/problem.cuh"

namespace ck::attention {

inline Bias read_bias(Call& call, const Tensor& out, int64_t key_blocks) {
  if (call.skip_none()) return {};
  const Tensor bias = call.tensor("bias").dtype_in({DType::kUInt8, DType::kFloat32, DType::kFloat16, DType::kBFloat16});
  bias.shape_is({out.extent(3), out.extent(2), out.extent(1), bias.columns()});
  bias.require(ceil_div(bias.columns(), kBlockSize) == key_blocks, "must have a column for each key");
  bias.require(bias.columns() == 1 || bias.stride(0) == 1, "the last axis must be contiguous");
  return {bias.data, bias.dtype, bias.stride(3), bias.stride(2), bias.stride(1), static_cast<int>(bias.columns())};
}

// Reads extra_keys, extra_key_meta, extra_values, for_each_pair and extra_bias.
inline void read_extra(Call& call, const Codes& queries, Problem& problem) {
  if (call.skip_none()) {
    const auto skip = [&](const char* name) {
      if (call.skip_none()) return;
      call.tensor(name).require(false, "must be None without extra_keys");
    };
    skip("extra_key_meta"), skip("extra_values");
    call.flag("for_each_pair");
    return skip("extra_bias");
  }
  const Codes keys = Codes::read(call, "extra_keys");
  problem.extra = read_key_blocks(call, keys, "extra_key_meta", "extra_values");
  const int64_t sets = call.flag("for_each_pair") ? ceil_div(queries.blocks, 2) : 1, count = keys.blocks / sets;
  if (keys.heads != queries.heads || keys.head_dim != queries.head_dim || count * sets != keys.blocks) {
    throw WrongValue("extra_keys: must have the heads and head_dim of queries, and as many blocks for each pair");
  }
  problem.extra_head_stride = static_cast<int>(keys.blocks), problem.extra.count = static_cast<int>(count);
  problem.extra_pair_stride = sets > 1 ? problem.extra.count : 0;
  if (!call.skip_none())
    problem.extra_bias = read_floats(call, "extra_bias", {queries.heads, queries.blocks, count * kBlockSize});
}

// Reads query_scales, softmax_scale, blocks and heads. The scales of codes include the softmax scale already.
inline Codes read_queries(Call& call, const Tensor& queries, Problem& problem) {
  if (queries.dtype == DType::kInt8) {
    const Codes codes = Codes::of(queries);
    problem.queries = read_query_scales(call, codes, "query_scales");
    call.finite("softmax_scale");
    call.integer("blocks", codes.blocks, codes.blocks), call.integer("heads", codes.heads, codes.heads);
    return codes;
  }
  require_vectors(queries.floats().require(queries.rank == 4 && queries.numel() > 0, "must have 4 axes, none empty"));
  if (!call.skip_none()) call.tensor("query_scales").require(false, "must be None with float queries");
  problem.softmax_scale = call.finite("softmax_scale");
  const int64_t blocks = call.integer("blocks", 1, kMaxBlocks), heads = call.integer("heads", 1, INT32_MAX / blocks);
  problem.queries.count = static_cast<int>(blocks);
  return {nullptr, heads, blocks, 0};
}

// Also gives the shape of the queries' codes.
inline Codes read_problem(Call& call, Problem& problem) {
  const Tensor given = call.tensor("queries");
  Codes queries = read_queries(call, given, problem);
  const Codes keys = Codes::read(call, "keys");
  if (!queries.data) queries.head_dim = keys.head_dim;
  if (keys.head_dim != queries.head_dim || queries.heads % keys.heads != 0) {
    throw WrongValue("keys: must have the head_dim of queries, and a number of heads that divides theirs");
  }
  problem.gqa_group = static_cast<int>(queries.heads / keys.heads);
  problem.keys = read_key_blocks(call, keys, "key_meta", "values");
  problem.value_ranges = read_aligned_floats(call, "value_ranges", {keys.heads, 2, keys.head_dim});

  const Tensor out = call.tensor("out").not_expanded();
  problem.out = read_tokens(call, out, queries.blocks, queries.head_dim), problem.dtype = out.dtype;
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
  if (!call.skip_none()) problem.block_mask = read_bits(call, "block_mask", queries.heads, queries.blocks, keys.blocks);
  read_tail(call, queries.heads, queries.blocks, queries.head_dim, problem.tail_stats, problem.tail_acc);
  read_extra(call, queries, problem);
  if (!call.skip_none()) problem.lse = read_floats(call, "lse", {queries.heads, queries.blocks, kBlockSize});
  problem.is_causal = call.flag("is_causal");
  if (problem.is_causal && (!problem.is_dense() || problem.out.order))
    throw WrongValue("is_causal: excludes an order, a block mask and extra keys");
  return queries;
}

}  // namespace ck::attention
