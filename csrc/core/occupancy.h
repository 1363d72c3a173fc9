// How many blocks share a multiprocessor. Architectures are written as in __CUDA_ARCH__, such as 860.
#pragma once

#include <algorithm>

#include "core/integer.h"

namespace ck {

constexpr int kTuring = 750, kRtx = 860;  // RTX 30, 40 and 50 have the same limits

struct Multiprocessor {
  int smem_bytes, reserved_smem_bytes, smem_granule, max_threads;

  // From the CUDA programming guide's table of compute capabilities, and cuda_occupancy.h.
  static constexpr Multiprocessor of(int arch) {
    if (arch == kTuring) return {64 << 10, 0, 256, 1024};
    if (arch == 800 || arch == 870) return {164 << 10, 1024, 128, arch == 800 ? 2048 : 1536};
    if (arch >= 900 && arch < 1200) return {228 << 10, 1024, 128, 2048};
    return {100 << 10, 1024, 128, 1536};
  }

  // Registers are left out: all cards have as many, and __launch_bounds__ limits their use.
  constexpr int blocks(int threads, int block_smem_bytes) const {
    const int allocated = round_up(std::max(1, block_smem_bytes + reserved_smem_bytes), smem_granule);
    return std::min(max_threads / threads, smem_bytes / allocated);
  }

  // The least shared memory for a block that keeps more than `count` of them out.
  constexpr int smem_bytes_for_at_most(int count) const {
    return (smem_bytes / (count + 1) / smem_granule + 1) * smem_granule - reserved_smem_bytes;
  }
};

constexpr int blocks_per_sm(int arch, int threads, int smem_bytes) {
  return Multiprocessor::of(arch).blocks(threads, smem_bytes);
}

static_assert(blocks_per_sm(kTuring, 128, 32768) == 2 && blocks_per_sm(kTuring, 128, 32769) == 1);
static_assert(blocks_per_sm(kRtx, 128, 50176) == 2 && blocks_per_sm(kRtx, 128, 50177) == 1);
static_assert(blocks_per_sm(900, 128, Multiprocessor::of(900).smem_bytes_for_at_most(2)) == 2);

}  // namespace ck
