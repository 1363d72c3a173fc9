// The KV blocks that one query block attends to, in order: the set bits of its block mask, then its extra blocks.
#pragma once

#include "attention/problem.cuh"
#include "core/scheduling.cuh"

namespace ck::attention {

// In shared memory. It holds a window of the list at a time.
class KvBlockList {
 public:
  static constexpr int kWindow = 256;

  // Four warps build the window that starts at `first_kv_index`. Returns the number of blocks that the mask selects.
  CK_DEVICE int build(const Problem& problem, int head, int block, int first_kv_index) {
    head = opaque(head), block = opaque(block);
    const int thread = opaque(threadIdx.x), lane = thread % kWarpSize, own_bit = thread / kWarpSize * 8;
    const int words = (problem.keys.count + 31) / 32;
    const int64_t first_word = int64_t{head * problem.queries.count + block} * words;
    const int first_block = problem.first_key_block(head);
    int selected = 0;
#pragma unroll 1
    for (int start = 0; start < words; start += kWarpSize) {
      const int word = start + lane, spare = max(0, 32 * (word + 1) - problem.keys.count);
      const uint32_t bits =
          word >= words ? 0 : (problem.block_mask ? problem.block_mask[first_word + word] : ~0u) & ~0u >> spare;
      int through = __popc(bits);
#pragma unroll
      for (int distance = 1; distance < kWarpSize; distance *= 2) {
        const int before = shuffle_up(through, distance);
        if (lane >= distance) through += before;
      }
      uint32_t slot = selected + through - __popc(bits >> own_bit) - first_kv_index;
#pragma unroll 1
      for (uint32_t own = bits & 0xffu << own_bit; own != 0; own &= own - 1, ++slot) {
        if (slot < kWindow) blocks_[slot] = first_block + 32 * word + __ffs(own) - 1;
      }
      selected += shuffle_idx(through, kWarpSize - 1);
    }
    const int first_extra = problem.first_extra_block(head, block);
#pragma unroll
    for (int first = 0; first < kWindow; first += 4 * kWarpSize) {
      const int extra = first_kv_index + first + thread - selected;
      if (extra >= 0 && extra < problem.extra.count) blocks_[first + thread] = first_extra + extra;
    }
    __syncthreads();
    return selected;
  }

  // An index among all key blocks, or among all extra blocks.
  CK_DEVICE int at(uint32_t kv_index) const { return blocks_[kv_index % kWindow]; }

 private:
  int blocks_[kWindow];
};

}  // namespace ck::attention
