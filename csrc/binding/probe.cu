#include "binding/probe.h"
#include "platform/device.cuh"

namespace ck {
namespace {

// Compiled for the same architectures as every other kernel.
__global__ void probe_kernel() {}

}  // namespace

int probe_device(int device) {
  const DeviceGuard guard(device);
  CK_RUNTIME(FuncAttributes) attributes;
  check(CK_RUNTIME(FuncGetAttributes)(&attributes, reinterpret_cast<const void*>(probe_kernel)), "loading a kernel");
  return attributes.ptxVersion;
}

}  // namespace ck
