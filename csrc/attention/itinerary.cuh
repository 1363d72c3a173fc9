// The blocks of keys that one block of queries meets, in order.
#pragma once

#include "attention/problem.cuh"
#include "core/scheduling.cuh"

namespace ck::attention {

// It lies in shared memory, and has a window of them at a time.
class Itinerary {
 public:
  static constexpr int kWindow = 256;

  // Four warps list the window that starts at `first_visit`, and learn how many blocks are chosen in all.
  CK_DEVICE int list(const Problem& problem, int head, int block, int first_visit) {
    head = opaque(head), block = opaque(block);
    const int thread = opaque(threadIdx.x), lane = thread % kWarp, own_bit = thread / kWarp * 8;
    const int words = (problem.keys.count + 31) / 32;
    const int64_t first_word = int64_t{head * problem.queries.count + block} * words;
    const int first_block = problem.first_key_block(head);
    int chosen = 0;
#pragma unroll 1
    for (int start = 0; start < words; start += kWarp) {
      const int word = start + lane, spare = max(0, 32 * (word + 1) - problem.keys.count);
      const uint32_t bits =
          word >= words ? 0 : (problem.chosen ? problem.chosen[first_word + word] : ~0u) & ~0u >> spare;
      int through = __popc(bits);
#pragma unroll
      for (int distance = 1; distance < kWarp; distance *= 2) {
        const int before = from_lane_below(through, distance);
        if (lane >= distance) through += before;
      }
      uint32_t place = chosen + through - __popc(bits >> own_bit) - first_visit;
#pragma unroll 1
      for (uint32_t own = bits & 0xffu << own_bit; own != 0; own &= own - 1, ++place) {
        if (place < kWindow) blocks_[place] = first_block + 32 * word + __ffs(own) - 1;
      }
      chosen += from_lane(through, kWarp - 1);
    }
    const int first_extra = head * problem.extra_head_stride + block / 2 * problem.extra_pair_stride;
#pragma unroll
    for (int first = 0; first < kWindow; first += 4 * kWarp) {
      const int extra = first_visit + first + thread - chosen;
      if (extra >= 0 && extra < problem.extra.count) blocks_[first + thread] = first_extra + extra;
    }
    __syncthreads();
    return chosen;
  }

  // An index among all blocks of keys, or all extra ones.
  CK_DEVICE int at(uint32_t visit) const { return blocks_[visit % kWindow]; }

 private:
  int blocks_[kWindow];
};

}  // namespace ck::attention
