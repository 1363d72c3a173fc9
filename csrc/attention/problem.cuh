// What the attention kernels compute.
//
// A block of queries attends to the chosen blocks of keys, then to some extra blocks, and to a tail that is summed
// already. Dense attention is the case in which all blocks are chosen and there is nothing else.
#pragma once

#include <cfloat>

#include "attention/layout.cuh"
#include "core/dtype.h"

namespace ck::attention {

// Added to the scores, in natural-log units. With uint8, zero removes a key and anything else keeps it.
struct Bias {
  const void* data;
  DType dtype;
  int64_t batch_stride, head_stride, row_stride;
  int columns;
};

struct Problem {
  QueryBlocks queries;  // without codes, the kernel makes them from the next two
  Tokens float_queries;
  float factor;
  KeyBlocks keys;
  const float* extremes;
  int first_head;          // of the float tensors and `bias`; every other tensor starts there
  int group;               // of query heads that share their keys
  const uint32_t* chosen;  // (heads, query blocks, words). Null for all.
  Bias bias;

  KeyBlocks extra;          // `count` is that which one block of queries meets
  int extra_head_stride;    // in blocks
  int extra_pair_stride;    // between pairs of query blocks
  const float* extra_bias;  // (heads, query blocks, extra keys). May be null.

  float2* tail_weights;  // (heads, query blocks): an exponent, and the weights' sum over 2 to that. May be null.
  float* tail_values;    // (heads, query blocks, dim): their weighted sum, likewise
  Tokens out;
  DType dtype;  // of the float tensors

  // All blocks of queries in a head then meet the same keys, and can share their copies.
  bool is_dense() const { return !chosen && !extra.count; }
  CK_DEVICE int first_key_block(int head) const { return head / group * keys.count; }
  CK_DEVICE float2 tail_of(int64_t index) const {
    return tail_weights ? tail_weights[index] : make_float2(-FLT_MAX, 0.0f);
  }
  CK_DEVICE Bias bias_of_extra_keys() const { return {extra_bias, DType::kFloat32, 0, 0, 0, extra.count * kBlockRows}; }

  CK_DEVICE int64_t bias_row(int head, int block, int row) const {
    head += first_head;
    return head / out.heads * bias.batch_stride + head % out.heads * bias.head_stride +
           min(block * kBlockRows + row, out.positions - 1) * bias.row_stride;
  }
};

// Where a block of keys lies.
template <int kDim>
struct Source {
  const uint8_t *keys, *values;
  const BlockFacts* facts;

  static CK_DEVICE Source of(const KeyBlocks& blocks, uint32_t index) {
    const size_t offset = size_t{index} * kBlockBytes<kDim>;
    return {blocks.keys + offset, blocks.values + offset, blocks.facts + index};
  }
};

}  // namespace ck::attention
