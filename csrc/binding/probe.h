#pragma once

#include <atomic>

namespace ck {

// The architecture, such as 86, for which the code was compiled that the driver picks for the device. Throws GpuError
// if it can load none. Launches nothing.
int probe_device(int device);

// COMFY_KITCHEN_ARCH, such as 86, or 0.
inline std::atomic<int> imitated_arch = 0;

}  // namespace ck
