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

}  // namespace ck::torch
