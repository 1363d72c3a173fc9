// Launches the kernels of the tier `mma`, whose shared memory depends on the card.
#pragma once

#include "binding/probe.h"
#include "core/occupancy.h"
#include "platform/device.cuh"

namespace ck {

struct Gpu {
  int device = -1;
  int arch, compiled_arch;  // as in __CUDA_ARCH__
  int multiprocessors, l2_bytes;
};

inline Gpu current_gpu() {
  static thread_local Gpu latest;
  int device;
  check(cudaGetDevice(&device), "finding the current GPU");
  if (device == latest.device) return latest;
  const auto ask = [device](cudaDeviceAttr attribute) {
    int value;
    check(cudaDeviceGetAttribute(&value, attribute, device), "asking about the GPU");
    return value;
  };
  return latest = {device, 100 * ask(cudaDevAttrComputeCapabilityMajor) + 10 * ask(cudaDevAttrComputeCapabilityMinor),
                   10 * probe_device(device), ask(cudaDevAttrMultiProcessorCount), ask(cudaDevAttrL2CacheSize)};
}

// `smem_bytes_on(arch)` is the dynamic shared memory of the kernel as compiled for an architecture. While a smaller
// card is imitated, it is padded until no more blocks share a multiprocessor than would there.
template <class Params, class SmemBytesOn>
void launch_mma(void (*kernel)(Params), int64_t blocks, int threads, Stream stream, Params params,
                SmemBytesOn smem_bytes_on) {
  const Gpu gpu = current_gpu();
  int smem_bytes = smem_bytes_on(gpu.compiled_arch);
  if (const int imitated = 10 * imitated_arch; imitated >= kTuring && imitated != gpu.arch) {
    const auto* const function = reinterpret_cast<const void*>(kernel);
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, function), "loading a kernel");
    const int fixed = static_cast<int>(attributes.sharedSizeBytes);
    const int resident = std::max(1, blocks_per_sm(imitated, threads, fixed + smem_bytes_on(imitated)));
    if (blocks_per_sm(gpu.arch, threads, fixed + smem_bytes) > resident) {
      smem_bytes = Multiprocessor::of(gpu.arch).smem_bytes_for_at_most(resident) - fixed;
      // Static shared memory counts towards the 48 KB that need no asking.
      if (fixed + smem_bytes > 48 << 10) set_max_dynamic_smem(kernel, (48 << 10) + 1);
    }
  }
  launch(kernel, blocks, threads, stream, params, smem_bytes);
}

template <class Params>
void launch_mma(void (*kernel)(Params), int64_t blocks, int threads, Stream stream, Params params, int smem_bytes = 0) {
  launch_mma(kernel, blocks, threads, stream, params, [smem_bytes](int) { return smem_bytes; });
}

}  // namespace ck
