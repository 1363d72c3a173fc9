// The parameters of the INT8 attention kernels.
//
// A query block attends to the KV blocks of its block mask, then to some extra blocks, and is merged with a tail: a
// partial softmax that is already computed. Dense attention has no mask, no extra blocks and no tail.
#pragma once

#include <cfloat>

#include "attention/layout.cuh"
#include "core/dtype.h"

namespace ck::attention {

// Added to the scores, in natural-log units. As uint8 it is a mask: zero removes a key.
struct Bias {
  const void* data;
  DType dtype;
  int64_t batch_stride, head_stride, row_stride;
  int columns;
};

struct Problem {
  QueryBlocks queries;  // without codes, the kernel quantizes `float_queries`
  Tokens float_queries;
  float softmax_scale;
  KeyBlocks keys;
  const float* value_ranges;
  int first_head;              // of the float tensors and `bias`; every other tensor starts there
  int gqa_group;               // query heads per KV head
  const uint32_t* block_mask;  // (heads, query blocks, words). Null for all.
  Bias bias;
  bool is_causal;  // query i attends to keys 0 to i

  KeyBlocks extra;          // `count` is for one query block
  int extra_head_stride;    // in blocks
  int extra_pair_stride;    // between pairs of query blocks
  const float* extra_bias;  // (heads, query blocks, extra keys). May be null.

  float2* tail_stats;  // (heads, query blocks): the tail's row max and row sum. May be null.
  float* tail_acc;     // (heads, query blocks, head_dim): its accumulator
  Tokens out;
  DType dtype;  // of the float tensors
  float* lse;   // (heads, query blocks, 64): the natural log-sum-exp of each row. May be null.

  // All query blocks of a head then attend to the same keys, and can share their loads.
  bool is_dense() const { return !block_mask && !extra.count; }
  CK_DEVICE int first_key_block(int head) const { return head / gqa_group * keys.count; }
  CK_DEVICE int first_extra_block(int head, int block) const {
    return head * extra_head_stride + block / 2 * extra_pair_stride;
  }

  // No query block up to `block` attends to a later KV block of its head than so many.
  CK_DEVICE int key_blocks_reached(int head, int block) const {
    const int live = extra.count ? 0 : keys.meta[first_key_block(head)].live_blocks;
    return min(keys.count, is_causal ? block + 1 : live > 0 ? live : INT32_MAX);
  }

  // From here on, the keys are hidden from some of a query block.
  CK_DEVICE int first_causal_key(int block) const { return is_causal ? block * kBlockSize : INT32_MAX; }

  // How many keys of a KV block a query attends to.
  CK_DEVICE int visible_keys(int block, int row, int first_column, int length) const {
    return is_causal ? min(length, block * kBlockSize + row + 1 - first_column) : length;
  }

  // Causal attention starts with the query blocks that have the most keys.
  CK_DEVICE int in_launch_order(int index, int count) const { return is_causal ? count - 1 - index : index; }

  CK_DEVICE float2 tail_of(int64_t index) const { return tail_stats ? tail_stats[index] : make_float2(-FLT_MAX, 0.0f); }
  CK_DEVICE Bias bias_of_extra_keys() const { return {extra_bias, DType::kFloat32, 0, 0, 0, extra.count * kBlockSize}; }

  CK_DEVICE int64_t bias_row(int head, int block, int row) const {
    head += first_head;
    return head / out.heads * bias.batch_stride + head % out.heads * bias.head_stride +
           min(block * kBlockSize + row, out.positions - 1) * bias.row_stride;
  }
};

// Where a KV block lies.
template <int kHeadDim>
struct KvBlockPointers {
  const uint8_t *keys, *values;
  const KeyBlockMeta* meta;

  static CK_DEVICE KvBlockPointers of(const KeyBlocks& blocks, uint32_t index) {
    const size_t offset = size_t{index} * kBlockBytes<kHeadDim>;
    return {blocks.keys + offset, blocks.values + offset, blocks.meta + index};
  }
};

}  // namespace ck::attention
