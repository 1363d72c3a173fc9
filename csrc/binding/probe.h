#pragma once

namespace ck {

// Throws GpuError unless the driver can load this build's kernels on the device. Launches nothing.
void probe_device(int device);

}  // namespace ck
