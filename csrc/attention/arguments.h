// The checks that the attention bindings share. "Heads" counts on through the batch, except in float tensors.
#pragma once

#include "attention/layout.cuh"
#include "binding/call.h"
#include "core/integer.h"

namespace ck::attention {

// Positions are counted in 32 bits, with room to spare.
constexpr int64_t kMaxBlocks = 1 << 24;
constexpr int kFactWords = sizeof(BlockFacts) / 4;

inline Tensor read_packed(Call& call, const char* name, DType dtype, std::initializer_list<int64_t> shape) {
  return call.tensor(name).dtype_is(dtype).shape_is(shape).packed().aligned(16);
}

inline float* read_floats(Call& call, const char* name, std::initializer_list<int64_t> shape) {
  return call.tensor(name).dtype_is(DType::kFloat32).shape_is(shape).packed().as<float>();
}

// For what is loaded in vectors.
inline float* read_channels(Call& call, const char* name, std::initializer_list<int64_t> shape) {
  return read_packed(call, name, DType::kFloat32, shape).as<float>();
}

// int8 (heads, blocks, 64, 64 or 128 or 256).
struct Codes {
  uint8_t* data;
  int64_t heads, blocks, dim;

  static Codes read(Call& call, const char* name) { return of(call.tensor(name)); }

  static Codes of(const Tensor& codes) {
    codes.dtype_is(DType::kInt8);
    const int64_t dim = codes.extent(0), blocks = codes.extent(2), heads = codes.extent(3);
    codes.require(codes.rank == 4 && codes.extent(1) == kBlockRows && (dim == 64 || dim == 128 || dim == 256),
                  "must be heads x blocks x 64 rows x 64, 128 or 256 channels");
    codes.require(heads >= 1 && blocks >= 1, "must have at least one head and one block");
    codes.require(blocks <= kMaxBlocks && heads <= INT32_MAX / blocks, "has more blocks than 32-bit indices hold");
    return {codes.packed().aligned(16).as<uint8_t>(), heads, blocks, dim};
  }
};

// float32 (heads, blocks, `per_channel` times 64 or 128 or 256).
struct BlockStatistics {
  float* data;
  int64_t heads, blocks, dim;

  static BlockStatistics read(Call& call, const char* name, int per_channel) {
    const Tensor x = call.tensor(name).dtype_is(DType::kFloat32).packed().aligned(16);
    const int64_t heads = x.extent(2), blocks = x.extent(1), dim = x.columns() / per_channel;
    x.require(x.rank == 3 && x.numel() == heads * blocks * dim * per_channel && x.numel() > 0 &&
                  (dim == 64 || dim == 128 || dim == 256),
              "must be heads x blocks x the statistics of 64, 128 or 256 channels");
    x.require(blocks <= kMaxBlocks && heads <= INT32_MAX / blocks, "has more blocks than 32-bit indices hold");
    return {x.as<float>(), heads, blocks, dim};
  }
};

inline QueryBlocks read_query_scales(Call& call, const Codes& codes, const char* name) {
  return {codes.data, read_floats(call, name, {codes.heads, codes.blocks, kBlockRows}), static_cast<int>(codes.blocks)};
}

inline BlockFacts* read_facts(Call& call, const Codes& keys, const char* name) {
  return read_packed(call, name, DType::kFloat32, {keys.heads, keys.blocks, kFactWords}).as<BlockFacts>();
}

// Reads the two tensors that follow the keys.
inline KeyBlocks read_key_blocks(Call& call, const Codes& keys, const char* facts_name, const char* values_name) {
  BlockFacts* const facts = read_facts(call, keys, facts_name);
  const Tensor values = read_packed(call, values_name, DType::kInt8, {keys.heads, keys.blocks, kBlockRows, keys.dim});
  return {keys.data, values.as<uint8_t>(), facts, static_cast<int>(keys.blocks)};
}

// A bit for each block, in words.
inline uint32_t* read_bits(Call& call, const char* name, int64_t heads, int64_t rows, int64_t blocks) {
  return call.tensor(name)
      .dtype_is(DType::kInt32)
      .shape_is({heads, rows, ceil_div(blocks, 32)})
      .packed()
      .as<uint32_t>();
}

inline float2* read_tail_weights(Call& call, int64_t heads, int64_t blocks) {
  return call.tensor("tail_weights")
      .dtype_is(DType::kFloat32)
      .shape_is({heads, blocks, 2})
      .packed()
      .aligned(8)
      .as<float2>();
}

// Both or neither.
inline void read_tail(Call& call, int64_t heads, int64_t blocks, int64_t dim, float2*& weights, float*& values) {
  if (!call.skip_none()) {
    weights = read_tail_weights(call, heads, blocks), values = read_channels(call, "tail_values", {heads, blocks, dim});
  } else if (!call.skip_none()) {
    throw WrongValue("tail_values: must be None without tail_weights");
  }
}

inline void require_runs(const Tensor& x) {
  x.require(x.columns() % kRun == 0 && x.stride(0) == 1 && x.rows_aligned(kRun),
            "the channels must be contiguous, in whole, aligned runs of 8");
}

// Reads order and live, either of which may be None.
inline Tokens read_tokens(Call& call, const Tensor& x, int64_t blocks, int64_t dim) {
  x.floats().require(x.rank == 4 && x.numel() > 0, "must be batch x heads x tokens x channels, each at least 1");
  x.require(x.extent(1) <= kMaxBlocks * kBlockRows && x.extent(3) * x.extent(2) <= INT32_MAX, "is too large");
  x.require(x.columns() <= dim, "has more channels than the codes");
  require_runs(x);
  const auto tokens = static_cast<int>(x.extent(1));
  Tokens read{x.data,
              x.stride(3),
              x.stride(2),
              x.stride(1),
              static_cast<int>(x.extent(2)),
              tokens,
              static_cast<int>(x.columns()),
              nullptr,
              0,
              tokens,
              nullptr};
  if (call.skip_none()) {
    x.require(ceil_div(tokens, kBlockRows) == blocks, "must have the tokens of the codes' blocks");
  } else {
    const Tensor order = call.tensor("order").dtype_is(DType::kInt32);
    order.require(ceil_div(order.columns(), kBlockRows) == blocks, "must have the positions of the codes' blocks");
    order.shape_is({order.rows() == 1 ? 1 : x.extent(3) * x.extent(2), order.columns()}).packed();
    read.order = order.as<int32_t>(), read.order_stride = order.stride(1),
    read.positions = static_cast<int>(order.columns());
  }
  if (!call.skip_none())
    read.live = call.tensor("live").dtype_is(DType::kInt32).shape_is({blocks}).packed().as<int32_t>();
  return read;
}

template <class Body>
void with_dim(int64_t dim, Body body) {
  if (dim == 64) return body(std::integral_constant<int, 64>{});
  if (dim == 128) return body(std::integral_constant<int, 128>{});
  body(std::integral_constant<int, 256>{});
}

// What Call::run takes.
template <class Params>
struct Launch {
  Plan name;
  void (*kernel)(Params);
  int64_t blocks;
  int threads;
  Params params;
  int shared_bytes = 0;

  Plan plan() const { return name; }
  void operator()(Stream stream) const { launch(kernel, blocks, threads, stream, params, shared_bytes); }
};

}  // namespace ck::attention
