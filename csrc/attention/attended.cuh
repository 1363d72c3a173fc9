// The keys that a mask leaves, as attention/masks.cu finds them. The others must not reach K's mean or any scale.
#pragma once

#include "attention/arguments.h"
#include "core/pack.cuh"

namespace ck::attention {

// At most one of the two is set.
struct Attended {
  // (batch, keys + 2): the keys that take the first positions. Then their number, and whether all have a bias of zero.
  const int32_t* kept;
  const uint8_t* flags;  // (batch, heads, keys + 1). The last entry says whether some query weighs all keys alike.
  int64_t batch_stride, head_stride;

  // Reads kept and attended, either of which may be None. Their leading axes may have a size of 1.
  static Attended read(Call& call, const Tensor& x, const Tokens& tokens) {
    Attended read = {};
    const auto check = [&](const Tensor& given) {
      given.contiguous().require(!tokens.order && !tokens.length && !read.kept,
                                 "must be None with another choice of keys");
    };
    const auto either = [](int64_t size, int64_t whole) { return size == 1 ? 1 : whole; };
    if (!call.skip_none()) {
      const Tensor kept = call.tensor("kept").dtype_is(DType::kInt32);
      check(kept.shape_is({either(kept.extent(1), x.extent(3)), x.extent(1) + 2}));
      read = {kept.as<int32_t>(), nullptr, kept.extent(1) > 1 ? kept.stride(1) : 0, 0};
    }
    if (!call.skip_none()) {
      const Tensor flags = call.tensor("attended").dtype_is(DType::kUInt8);
      const int64_t batch = either(flags.extent(2), x.extent(3)), heads = either(flags.extent(1), x.extent(2));
      check(flags.shape_is({batch, heads, x.extent(1) + 1}));
      read = {nullptr, flags.as<uint8_t>(), batch > 1 ? flags.stride(2) : 0, heads > 1 ? flags.stride(1) : 0};
    }
    return read;
  }
};

// The positions of one head of a float tensor. It is not an altered copy of `x`, since nvcc 13.0 can drop a conditional
// store to a copy of a kernel's parameter.
struct HeadTokens {
  const Tokens& x;
  int head;
  const int32_t* kept;
  const uint8_t* flags;
  int positions;

  CK_DEVICE HeadTokens(const Tokens& all, const Attended& attended, int index) : x(all), head(index) {
    const int64_t first = head / x.heads * attended.batch_stride + head % x.heads * attended.head_stride;
    kept = attended.kept ? attended.kept + first : nullptr, flags = attended.flags ? attended.flags + first : nullptr;
    positions = kept ? min(max(kept[x.tokens], 0), x.tokens) : x.positions;
  }

  CK_DEVICE int block_length(int block) const {
    return max(min(x.block_length(block), positions - block * kBlockSize), 0);
  }
  CK_DEVICE bool is_attended(int position) const { return !flags || flags[position]; }
  CK_DEVICE bool is_unbiased() const { return kept && kept[x.tokens + 1]; }
  CK_DEVICE bool has_flat_row() const { return flags && flags[x.tokens]; }

  template <class T>
  CK_DEVICE const T* row(int position) const {
    return static_cast<const T*>(x.data) + x.offset(head, kept ? min(max(kept[position], 0), x.tokens - 1) : position);
  }

  // Zeros unless `is_live`, and past head_dim.
  template <class T>
  CK_DEVICE Pack<T, kVec> load(bool is_live, int position, int channel) const {
    if (!is_live || channel >= x.head_dim) return {};
    return Pack<T, kVec>::load(row<T>(position) + channel);
  }
};

// The rows of `value_bounds`, which is (heads, 3, head_dim) in the bits of core/ordered.cuh, and zero before any key.
// The fill stands in for the values that are not attended.
enum ValueBound { kNegatedMin, kMax, kFill, kValueBounds };

inline uint32_t* read_value_bounds(Call& call, int64_t heads, int64_t head_dim) {
  return read_contiguous(call, "value_bounds", DType::kInt32, {heads, kValueBounds, head_dim}).as<uint32_t>();
}

}  // namespace ck::attention
