// All that the module asks of torch, through Python alone: no libtorch, so one binary serves every torch version.
#pragma once

#include "binding/python.h"
#include "binding/tensor.h"
#include "platform/runtime.h"

namespace ck::torch {

void initialize();

// Takes a torch.Tensor, or any object with its data_ptr(), shape, stride(), dtype and device.
Tensor read_tensor(PyObject* object, const char* name);

Stream current_stream(int device);

// `with torch.cuda.device(device)`, where another is current. Since CUDA 12, going back with cudaSetDevice would create
// a context on a GPU that the process may never use, such as GPU 0 in a new thread. Torch defers that until it is used.
// Needs the GIL at both ends.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  ~DeviceScope();

 private:
  Owned manager_;
};

}  // namespace ck::torch
