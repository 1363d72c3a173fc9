// HIP's device language on a CPU, as far as the kernels use it. Blocks run in turn, and each thread is a coroutine.
#pragma once

#include <math.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "hip/hip_runtime_api.h"

#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

struct alignas(8) float2 {
  float x, y;
};
struct alignas(8) int2 {
  int x, y;
};
struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct alignas(16) int4 {
  int x, y, z, w;
};
inline float2 make_float2(float x, float y) { return {x, y}; }
inline uint2 make_uint2(uint32_t x, uint32_t y) { return {x, y}; }
inline uint4 make_uint4(uint32_t x, uint32_t y, uint32_t z, uint32_t w) { return {x, y, z, w}; }
inline int4 make_int4(int x, int y, int z, int w) { return {x, y, z, w}; }

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

template <class A, class B>
std::common_type_t<A, B> min(A a, B b) {
  return std::min<std::common_type_t<A, B>>(a, b);
}
template <class A, class B>
std::common_type_t<A, B> max(A a, B b) {
  return std::max<std::common_type_t<A, B>>(a, b);
}

inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }
inline int __float2int_rd(float value) { return static_cast<int>(floorf(value)); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __saturatef(float value) { return fminf(fmaxf(value, 0.0f), 1.0f); }
inline float rsqrtf(float value) { return 1.0f / sqrtf(value); }
#define __expf expf
#define __builtin_amdgcn_exp2f exp2f

inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }
inline int __ffs(uint32_t bits) { return __builtin_ffs(bits); }
inline int __clz(uint32_t bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __clzll(uint64_t bits) { return bits ? __builtin_clzll(bits) : 64; }
inline uint32_t __umulhi(uint32_t a, uint32_t b) { return uint64_t{a} * b >> 32; }
inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift) {
  return (uint64_t{high} << 32 | low) >> shift % 32;
}
inline uint32_t __funnelshift_l(uint32_t low, uint32_t high, uint32_t shift) {
  return (uint64_t{high} << 32 | low) << shift % 32 >> 32;
}
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) word |= ((uint64_t{high} << 32 | low) >> (selectors >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return word;
}

template <class T>
T atomicAdd(T* target, T term) {
  return (*target += term) - term;
}
inline void atomicMax(unsigned* target, unsigned value) { *target = max(*target, value); }
inline unsigned atomicCAS(unsigned* target, unsigned expected, unsigned value) {
  return *target == expected ? std::exchange(*target, value) : *target;
}
inline void __threadfence() {}
inline void __builtin_amdgcn_fence(int, const char*) {}
inline void __builtin_amdgcn_sched_barrier(int) {}

int __syncthreads_count(bool condition);
inline void __syncthreads() { __syncthreads_count(false); }
inline bool __syncthreads_or(bool condition) { return __syncthreads_count(condition); }

// Waits for the other lanes among these 32, and gives what each lane of the wave has offered: zeros if it is elsewhere.
using Offer = std::array<uint32_t, 8>;
const Offer* exchange(const Offer& own);
inline int own_lane() { return (threadIdx.y * blockDim.x + threadIdx.x) % warpSize; }

inline void __builtin_amdgcn_wave_barrier() { exchange({}); }

template <class T>
T __shfl(T value, int lane, int width) {
  const Offer* const offers = exchange({__builtin_bit_cast(uint32_t, value)});
  return __builtin_bit_cast(T, offers[own_lane() / width * width + lane % width][0]);
}
template <class T>
T __shfl_xor(T value, int mask, int width) {
  return __shfl(value, own_lane() ^ mask, width);
}
template <class T>
T __shfl_up(T value, int distance, int width) {
  return __shfl(value, own_lane() - (own_lane() % width < distance ? 0 : distance), width);
}

inline uint64_t __ballot(bool condition) {
  const Offer* const offers = exchange({condition});
  uint64_t bits = 0;
  // The other half of a wave may be in a shuffle, and offer any word.
  for (int lane = 0; lane < warpSize; ++lane) bits |= uint64_t{offers[lane][0] != 0} << lane;
  return bits;
}
inline bool __any(bool condition) { return __ballot(condition); }
