// The host API of CUDA and HIP under one set of names.
#pragma once

#include <stdexcept>
#include <string>

#if defined(CK_HIP)
#include <hip/hip_runtime_api.h>
#define CK_RUNTIME(name) hip##name
#else
#include <cuda_runtime_api.h>
#define CK_RUNTIME(name) cuda##name
#endif

namespace ck {

using Stream = CK_RUNTIME(Stream_t);

class GpuError : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void check(CK_RUNTIME(Error_t) status, const char* action) {
  if (status == CK_RUNTIME(Success)) return;
  // The runtime is shared with torch, whose next launch would otherwise report this error as its own.
  (void)CK_RUNTIME(GetLastError)();
  throw GpuError(std::string(action) + ": " + CK_RUNTIME(GetErrorString)(status));
}

// Makes a device current for one scope.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(CK_RUNTIME(GetDevice)(&previous_), "finding the current GPU");
    if (previous_ != device_) check(CK_RUNTIME(SetDevice)(device_), "selecting the GPU");
  }
  ~DeviceGuard() {
    if (previous_ != device_) (void)CK_RUNTIME(SetDevice)(previous_);
  }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  int device_;
  int previous_ = 0;
};

}  // namespace ck
