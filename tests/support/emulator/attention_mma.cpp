// INT8 attention of the tier `mma`, with what it needs of CUDA.
#include "core/mma.cuh"

#define __cvta_shared_to_generic(address) static_cast<void*>(shared_pointer(address))
#define __ldg(pointer) (*(pointer))
#define __int_as_float __uint_as_float
#define __fmul_rn(a, b) ((a) * (b))

inline float __fmaf_ru(float a, float b, float c) {
  const double exact = double{a} * b + c;
  const auto nearest = static_cast<float>(exact);
  return nearest < exact ? nextafterf(nearest, INFINITY) : nearest;
}
inline int __vimax3_s32(int a, int b, int c) { return max(a, max(b, c)); }
inline uint32_t __dp4a(uint32_t a, uint32_t b, uint32_t sum) { return sum + ck::dot_of_bytes<uint8_t>(a, b); }

#include "attention/kv_block_list.cuh"
#include "attention/read_problem.h"
#include "attention/warp_rows.cuh"

// The kernel's `extern` declaration then names this.
#undef __shared__
#define __shared__
namespace ck::attention {
namespace {
alignas(128) uint8_t shared[kRtxSmemBytes];
}  // namespace
}  // namespace ck::attention

#include "attention/mma/attention.cu"
