// Limits on how far the compiler moves work, for kernels whose sums leave few registers. None changes a result.
#pragma once

#include "platform/lanes.cuh"

namespace ck {

// No load is moved above this. Left alone, the assembler starts so many at once that it spills the sums.
CK_DEVICE void limit_hoisting() {
#if defined(CK_HIP)
  __builtin_amdgcn_sched_barrier(0);
#else
  sync_lanes();
#endif
}

// Nor is any sum put off past this: a branch, never taken, on a zero that NVIDIA's assembler cannot know.
CK_DEVICE void limit_reordering([[maybe_unused]] uint32_t zero) {
#if !defined(CK_HIP)
  if (zero) __trap();
#endif
}

// Hides a number from the compiler, which would otherwise compute the addresses of a rare path ahead of the main loop,
// and keep them in registers that the usual path needs.
CK_DEVICE int opaque(int number) {
#if !defined(CK_HIP)
  asm volatile("" : "+r"(number));
#endif
  return number;
}

}  // namespace ck
