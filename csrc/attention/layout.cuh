// How q, k and v lie in memory once they are quantized: in blocks of 64 rows, each laid out as the matrix instructions
// read it, so that a block reaches shared memory in one plain copy.
//
// A block is a grid of tiles of 8 rows by 16 bytes. Blocks of q and k have a row of int8 for each token, with the
// channels rotated alike. A block of v is transposed: it has a row of 64 uint8 for each channel, which span the
// channel's range over the whole head.
#pragma once

#include "core/exponential.cuh"

namespace ck::attention {

constexpr int kBlockRows = 64, kChunkBytes = 16, kTileBytes = 8 * kChunkBytes;
constexpr int kRun = 8;  // channels of a float tensor that move together

template <int kDim>
constexpr int kBlockBytes = kBlockRows * kDim;

CK_DEVICE int chunk_offset(int row, int chunk, int chunks_in_row) {
  return (row / 8 * chunks_in_row + chunk) * kTileBytes + row % 8 * kChunkBytes;
}

// The keys whose scores one lane of a quad holds. They share a scale.
CK_DEVICE int scale_group(int key) { return key % 8 / 2; }

// Within each 16, the values are in the order in which a lane's scores become the left operand of the next product.
CK_DEVICE int value_position(int key) { return key / 16 * 16 + scale_group(key) * 4 + key % 16 / 8 * 2 + key % 2; }
CK_DEVICE int key_at(int position) {
  return position / 16 * 16 + position % 4 / 2 * 8 + position % 16 / 4 * 2 + position % 2;
}

struct alignas(16) BlockFacts {
  float scales[4];
  int live;  // the keys after so many count for nothing
  int first_column;
  int unused[2];
};

// Blocks of keys, head after head.
struct KeyBlocks {
  uint8_t *keys, *values;
  BlockFacts* facts;
  int count;  // in a head
};

// The same for queries. A row's scale includes the softmax's, in units of log2.
struct QueryBlocks {
  uint8_t* codes;
  float* scales;
  int count;
};

// A float tensor (batch, heads, tokens, channels), whose tokens are cut into blocks.
struct Tokens {
  void* data;
  int64_t batch_stride, head_stride, token_stride;
  int heads, tokens, channels;
  const int32_t* order;  // the token at each position, if that is not the position itself
  int64_t order_stride;  // between heads
  int positions;
  const int32_t* live;  // of each block, if not all of its positions are

  CK_DEVICE int live_in(int block) const {
    return min(live ? max(live[block], 0) : kBlockRows, min(kBlockRows, positions - block * kBlockRows));
  }

  // Dead rows of a plain order get a finite result, and those of another have no place.
  CK_DEVICE int written_in(int block) const {
    return order ? live_in(block) : min(kBlockRows, positions - block * kBlockRows);
  }

  // `head` counts on through the batch. A bad entry of `order` reaches a wrong token, but no other memory.
  CK_DEVICE int64_t offset(int head, int position) const {
    const int token = order ? min(max(order[head * order_stride + position], 0), tokens - 1) : position;
    return head / heads * batch_stride + head % heads * head_stride + token * token_stride;
  }
};

}  // namespace ck::attention
