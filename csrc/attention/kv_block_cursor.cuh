// Walks the KV blocks of one query block in registers, for a kernel that has no shared memory left for a KvBlockList.
#pragma once

#include "attention/problem.cuh"
#include "core/scheduling.cuh"

namespace ck::attention {

// Positions below `reached` are key blocks of the head, and the extra blocks follow.
class KvBlockCursor {
 public:
  CK_DEVICE KvBlockCursor(const Problem& problem, int head, int block, int reached)
      : row_(head * problem.queries.count + block), reached_(reached) {}

  // The next position that the mask selects. Each call takes the result of the one before, and the first -1.
  CK_DEVICE int after(const Problem& problem, int position) {
    if (++position >= reached_ || !problem.block_mask) return position;
    if (bits_ == 0) {
      const uint32_t* const words = problem.block_mask + opaque(row_) * int64_t{(problem.keys.count + 31) / 32};
      position = (position + 31) & -32;
#pragma unroll 1
      for (; position < reached_; position += 32) {
        if ((bits_ = __ldg(words + position / 32)) != 0) break;
      }
      if (bits_ == 0) return reached_;
    }
    position = (position & -32) + __ffs(bits_) - 1;
    bits_ &= bits_ - 1;
    return min(position, reached_);
  }

 private:
  int row_, reached_;
  uint32_t bits_ = 0;  // what is left of the latest position's word
};

}  // namespace ck::attention
