#pragma once

namespace ck {

// The architecture, such as 86, for which the code was compiled that the driver picks for the device. Throws GpuError
// if it can load none. Launches nothing.
int probe_device(int device);

}  // namespace ck
