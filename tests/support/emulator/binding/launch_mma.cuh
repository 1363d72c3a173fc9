// Stands in for csrc/binding/launch_mma.cuh. The emulator runs one block at a time, in shared memory of its own.
#pragma once

#include "core/occupancy.h"
#include "platform/device.cuh"

namespace ck {

template <class Params, class... SmemBytes>
void launch_mma(void (*kernel)(Params), int64_t blocks, int threads, Stream stream, Params params, SmemBytes...) {
  launch(kernel, blocks, threads, stream, params);
}

}  // namespace ck
