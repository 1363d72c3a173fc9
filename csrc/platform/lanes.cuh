// Exchanges of integers within a warp, on CUDA and HIP. Every lane of the warp takes part.
#pragma once

#include "platform/device.cuh"

namespace ck {

CK_DEVICE uint32_t shuffle_word(uint32_t word, int lane_mask) {
  return __float_as_uint(shuffle_xor(__uint_as_float(word), lane_mask));
}

template <class T>
CK_DEVICE T from_lane(T value, int lane) {
#if defined(CK_HIP)
  return __shfl(value, lane, kWarp);
#else
  return __shfl_sync(0xffffffffu, value, lane);
#endif
}

// The lowest lanes get their own.
CK_DEVICE int from_lane_below(int value, int distance) {
#if defined(CK_HIP)
  return __shfl_up(value, distance, kWarp);
#else
  return __shfl_up_sync(0xffffffffu, value, distance);
#endif
}

// A bit for each lane, in a thread block of one dimension.
CK_DEVICE uint32_t lanes_where(bool condition) {
#if defined(CK_HIP)
  return static_cast<uint32_t>(__ballot(condition) >> (threadIdx.x % warpSize & kWarp));
#else
  return __ballot_sync(0xffffffffu, condition);
#endif
}

// Orders the lanes' accesses to memory.
CK_DEVICE void sync_lanes() {
#if defined(CK_HIP)
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
#else
  __syncwarp();
#endif
}

}  // namespace ck
