// Loads that no register waits for, on NVIDIA cards. Before sm_80, a copy to shared memory waits after all.
#pragma once

#include "platform/device.cuh"

namespace ck {

CK_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

CK_DEVICE void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// 16 aligned bytes, or zeros unless `exists`; the source is then not read.
CK_DEVICE void copy_async(uint32_t target, const void* source, bool exists = true) {
#if CK_CUDA_ARCH >= 800
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(exists ? 16 : 0)
               : "memory");
#else
  *static_cast<uint4*>(__cvta_shared_to_generic(target)) = exists ? __ldg(static_cast<const uint4*>(source)) : uint4{};
#endif
}

// The same for data that is read once: it leaves the L2 cache first, and so spares what else is there.
CK_DEVICE void stream_async(uint32_t target, const void* source, bool exists) {
#if CK_CUDA_ARCH >= 800
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(target), "l"(source),
               "r"(exists ? 16 : 0), "l"(policy)
               : "memory");
#else
  copy_async(target, source, exists);
#endif
}

CK_DEVICE void commit_copies() {
#if CK_CUDA_ARCH >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Until at most kPending of this thread's committed groups are in flight.
template <int kPending>
CK_DEVICE void wait_for_copies() {
#if CK_CUDA_ARCH >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

}  // namespace ck
