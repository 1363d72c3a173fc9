// The checks that the attention bindings share. `heads` is batch * heads, except in float tensors.
#pragma once

#include "attention/layout.cuh"
#include "binding/call.h"
#include "core/integer.h"

namespace ck::attention {

// Positions are 32-bit, with room to spare.
constexpr int64_t kMaxBlocks = 1 << 24;
constexpr int kMetaWords = sizeof(KeyBlockMeta) / 4;

inline Tensor read_contiguous(Call& call, const char* name, DType dtype, std::initializer_list<int64_t> shape) {
  return call.tensor(name).dtype_is(dtype).shape_is(shape).contiguous().aligned(16);
}

inline float* read_floats(Call& call, const char* name, std::initializer_list<int64_t> shape) {
  return call.tensor(name).dtype_is(DType::kFloat32).shape_is(shape).contiguous().as<float>();
}

// For what is loaded in vectors.
inline float* read_aligned_floats(Call& call, const char* name, std::initializer_list<int64_t> shape) {
  return read_contiguous(call, name, DType::kFloat32, shape).as<float>();
}

// int8 (heads, blocks, 64, head_dim), with head_dim padded to 64, 128 or 256.
struct Codes {
  uint8_t* data;
  int64_t heads, blocks, head_dim;

  static Codes read(Call& call, const char* name) { return of(call.tensor(name)); }

  static Codes of(const Tensor& codes) {
    codes.dtype_is(DType::kInt8);
    const int64_t head_dim = codes.extent(0), blocks = codes.extent(2), heads = codes.extent(3);
    codes.require(
        codes.rank == 4 && codes.extent(1) == kBlockSize && (head_dim == 64 || head_dim == 128 || head_dim == 256),
        "must be heads x blocks x 64 rows x a head_dim of 64, 128 or 256");
    codes.require(heads >= 1 && blocks >= 1, "must have at least one head and one block");
    codes.require(blocks <= kMaxBlocks && heads <= INT32_MAX / blocks, "has more blocks than 32-bit indices hold");
    return {codes.contiguous().aligned(16).as<uint8_t>(), heads, blocks, head_dim};
  }
};

// float32 (heads, blocks, head_dim).
struct BlockStatistics {
  float* data;
  int64_t heads, blocks, head_dim;

  static BlockStatistics read(Call& call, const char* name) {
    const Tensor x = call.tensor(name).dtype_is(DType::kFloat32).contiguous().aligned(16);
    const int64_t heads = x.extent(2), blocks = x.extent(1), head_dim = x.columns();
    x.require(x.rank == 3 && x.numel() > 0 && (head_dim == 64 || head_dim == 128 || head_dim == 256),
              "must be heads x blocks x the statistics of a head_dim of 64, 128 or 256");
    x.require(blocks <= kMaxBlocks && heads <= INT32_MAX / blocks, "has more blocks than 32-bit indices hold");
    return {x.as<float>(), heads, blocks, head_dim};
  }
};

inline QueryBlocks read_query_scales(Call& call, const Codes& codes, const char* name) {
  return {codes.data, read_floats(call, name, {codes.heads, codes.blocks, kBlockSize}), static_cast<int>(codes.blocks)};
}

inline KeyBlockMeta* read_key_meta(Call& call, const Codes& keys, const char* name) {
  return read_contiguous(call, name, DType::kFloat32, {keys.heads, keys.blocks, kMetaWords}).as<KeyBlockMeta>();
}

// Reads the metadata and the values, which follow the keys.
inline KeyBlocks read_key_blocks(Call& call, const Codes& keys, const char* meta_name, const char* values_name) {
  KeyBlockMeta* const meta = read_key_meta(call, keys, meta_name);
  const Tensor values =
      read_contiguous(call, values_name, DType::kInt8, {keys.heads, keys.blocks, kBlockSize, keys.head_dim});
  return {keys.data, values.as<uint8_t>(), meta, static_cast<int>(keys.blocks)};
}

// A block mask: a bit for each block, in 32-bit words.
inline uint32_t* read_bits(Call& call, const char* name, int64_t heads, int64_t rows, int64_t blocks) {
  return call.tensor(name)
      .dtype_is(DType::kInt32)
      .shape_is({heads, rows, ceil_div(blocks, 32)})
      .contiguous()
      .as<uint32_t>();
}

inline float2* read_tail_stats(Call& call, int64_t heads, int64_t blocks) {
  return call.tensor("tail_stats")
      .dtype_is(DType::kFloat32)
      .shape_is({heads, blocks, 2})
      .contiguous()
      .aligned(8)
      .as<float2>();
}

// Both or neither.
inline void read_tail(Call& call, int64_t heads, int64_t blocks, int64_t head_dim, float2*& stats, float*& values) {
  if (!call.skip_none()) {
    stats = read_tail_stats(call, heads, blocks),
    values = read_aligned_floats(call, "tail_acc", {heads, blocks, head_dim});
  } else if (!call.skip_none()) {
    throw WrongValue("tail_acc: must be None without tail_stats");
  }
}

inline void require_vectors(const Tensor& x) {
  x.require(x.columns() % kVec == 0 && x.stride(0) == 1 && x.rows_aligned(kVec),
            "the last axis must be contiguous, in whole, aligned vectors of 8");
}

inline Tokens tokens_in_order(const Tensor& x, int64_t head_dim) {
  x.floats().require(x.rank == 4 && x.numel() > 0, "must be batch x heads x tokens x head_dim, each at least 1");
  x.require(x.extent(1) <= kMaxBlocks * kBlockSize && x.extent(3) * x.extent(2) <= INT32_MAX, "is too large");
  x.require(x.columns() <= head_dim, "has a larger head_dim than the codes");
  require_vectors(x);
  const auto tokens = static_cast<int>(x.extent(1));
  return {x.data,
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
}

// Reads a tensor that is cut into blocks as `x` is.
inline Tokens read_tokens_like(Call& call, const char* name, const Tensor& x, Tokens tokens) {
  const Tensor other = call.tensor(name).dtype_is(x.dtype).shaped_like(x);
  require_vectors(other);
  tokens.data = other.data, tokens.batch_stride = other.stride(3), tokens.head_stride = other.stride(2);
  tokens.token_stride = other.stride(1);
  return tokens;
}

// Reads order and block_lengths, either of which may be None.
inline Tokens read_tokens(Call& call, const Tensor& x, int64_t blocks, int64_t head_dim) {
  Tokens read = tokens_in_order(x, head_dim);
  if (call.skip_none()) {
    x.require(ceil_div(read.tokens, kBlockSize) == blocks, "must have the tokens of the codes' blocks");
  } else {
    const Tensor order = call.tensor("order").dtype_is(DType::kInt32);
    order.require(ceil_div(order.columns(), kBlockSize) == blocks, "must have the positions of the codes' blocks");
    order.shape_is({order.rows() == 1 ? 1 : x.extent(3) * x.extent(2), order.columns()}).contiguous();
    read.order = order.as<int32_t>(), read.order_stride = order.stride(1),
    read.positions = static_cast<int>(order.columns());
  }
  if (!call.skip_none())
    read.length = call.tensor("block_lengths").dtype_is(DType::kInt32).shape_is({blocks}).contiguous().as<int32_t>();
  return read;
}

template <class Body>
void dispatch_head_dim(int64_t head_dim, Body body) {
  if (head_dim == 64) return body(std::integral_constant<int, 64>{});
  if (head_dim == 128) return body(std::integral_constant<int, 128>{});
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
  int smem_bytes = 0;

  Plan plan() const { return name; }
  void operator()(Stream stream) const { launch(kernel, blocks, threads, stream, params, smem_bytes); }
};

}  // namespace ck::attention
