// The layout of quantized Q, K and V: blocks of 64 tokens, each in the order that ldmatrix and wgmma read, so that a
// block reaches shared memory in one linear copy.
//
// A block is a grid of core matrices ("tiles") of 8 rows by 16 bytes. Q and K blocks have an int8 row for each token,
// after the same Hadamard rotation. A V block is transposed: it has a row of 64 uint8 for each channel, quantized to
// that channel's range over the whole head.
#pragma once

#include "core/exponential.cuh"

namespace ck::attention {

constexpr int kBlockSize = 64, kChunkBytes = 16, kTileBytes = 8 * kChunkBytes;
constexpr int kVec = 8;  // channels of a float tensor in one vector access

template <int kHeadDim>
constexpr int kBlockBytes = kBlockSize * kHeadDim;

CK_DEVICE int chunk_offset(int row, int chunk, int chunks_in_row) {
  return (row / 8 * chunks_in_row + chunk) * kTileBytes + row % 8 * kChunkBytes;
}

// The keys whose scores one lane of a quad holds. They share a scale.
CK_DEVICE int scale_group(int key) { return key % 8 / 2; }

// V's keys are permuted within each 16, so that a lane's scores are its A fragment for PV without a shuffle.
CK_DEVICE int value_position(int key) { return key / 16 * 16 + scale_group(key) * 4 + key % 16 / 8 * 2 + key % 2; }
CK_DEVICE int key_at(int position) {
  return position / 16 * 16 + position % 4 / 2 * 8 + position % 16 / 4 * 2 + position % 2;
}

struct alignas(16) KeyBlockMeta {
  float scales[4];
  int length;  // the keys from here on are masked
  int first_column;
  int live_blocks;  // in a head's first block: those from here on are empty. 0 if any may have keys.
  int is_unbiased;  // whether the bias is known to be zero for all its keys
};

// Quantized K and V, head after head.
struct KeyBlocks {
  uint8_t *keys, *values;
  KeyBlockMeta* meta;
  int count;  // in a head
};

// Quantized Q. A row's scale includes the softmax scale and log2(e).
struct QueryBlocks {
  uint8_t* codes;
  float* scales;
  int count;
};

// A float tensor (batch, heads, tokens, head_dim), whose tokens are cut into blocks.
struct Tokens {
  void* data;
  int64_t batch_stride, head_stride, token_stride;
  int heads, tokens, head_dim;
  const int32_t* order;  // the token at each position; null for the identity
  int64_t order_stride;  // between heads
  int positions;
  const int32_t* length;  // the valid positions of each block; null for all

  CK_DEVICE int block_length(int block) const {
    return min(length ? max(length[block], 0) : kBlockSize, min(kBlockSize, positions - block * kBlockSize));
  }

  // Without `order`, rows past a block's length get a finite result. With it, they have no token to go to.
  CK_DEVICE int rows_to_store(int block) const {
    return order ? block_length(block) : min(kBlockSize, positions - block * kBlockSize);
  }

  // `head` indexes batch * heads. A bad entry of `order` reaches a wrong token, but stays in bounds.
  CK_DEVICE int64_t offset(int head, int position) const {
    const int token = order ? min(max(order[head * order_stride + position], 0), tokens - 1) : position;
    return head / heads * batch_stride + head % heads * head_stride + token * token_stride;
  }
};

}  // namespace ck::attention
