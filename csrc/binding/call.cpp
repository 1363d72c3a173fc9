#include "binding/torch.h"

#include <cfloat>
#include <cmath>

#include "binding/call.h"

namespace ck {

PyObject* Call::take(const char* name) {
  if (!has_more()) throw WrongType(std::string(name) + ": argument is missing");
  return *next_++;
}

bool Call::skip_none() {
  const bool is_none = has_more() && *next_ == Py_None;
  next_ += is_none;
  return is_none;
}

Tensor Call::tensor(const char* name) {
  const Tensor tensor = torch::read_tensor(take(name), name);
  if (!first_tensor_) first_tensor_ = name, device_ = tensor.device;
  // Reported last, so that every other check can be tested with CPU tensors.
  if (!misplaced_tensor_ && (tensor.device < 0 || tensor.device != device_)) misplaced_tensor_ = name;
  return tensor;
}

int64_t Call::integer(const char* name, int64_t min_value, int64_t max_value) {
  PyObject* const object = take(name);
  if (!PyLong_Check(object)) throw WrongType(std::string(name) + ": must be an int");
  int overflow = 0;
  const int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
  if (overflow || value < min_value || value > max_value) {
    throw WrongValue(std::string(name) + ": must be from " + std::to_string(min_value) + " to " +
                     std::to_string(max_value));
  }
  return value;
}

double Call::number(const char* name) {
  const double value = PyFloat_AsDouble(take(name));
  if (value == -1.0 && PyErr_Occurred()) {
    PyErr_Clear();
    throw WrongType(std::string(name) + ": must be a number");
  }
  return value;
}

float Call::not_nan(const char* name) {
  const double value = number(name);
  if (value != value) throw WrongValue(std::string(name) + ": must not be NaN");
  return value > FLT_MAX ? INFINITY : value < -FLT_MAX ? -INFINITY : static_cast<float>(value);
}

float Call::finite(const char* name) {
  const double value = number(name);
  if (!(value >= -FLT_MAX && value <= FLT_MAX)) throw WrongValue(std::string(name) + ": must be finite");
  return static_cast<float>(value);
}

float Call::non_negative(const char* name) {
  const double value = number(name);
  if (!(value >= 0.0 && value <= FLT_MAX)) throw WrongValue(std::string(name) + ": must be finite and not negative");
  return static_cast<float>(value);
}

bool Call::flag(const char* name) {
  PyObject* const object = take(name);
  if (!PyBool_Check(object)) throw WrongType(std::string(name) + ": must be a bool");
  return object == Py_True;
}

void Call::start(void (*thunk)(const void*, Stream), const void* launch) {
  if (has_more()) throw WrongType("too many arguments");
  if (misplaced_tensor_) {
    const std::string wanted = misplaced_tensor_ == first_tensor_ ? "a GPU" : std::string("that of ") + first_tensor_;
    throw WrongValue(std::string(misplaced_tensor_) + ": device must be " + wanted);
  }
  if (plan_only_) return;
  const Stream stream = torch::current_stream(device_);
  const torch::DeviceScope scope(device_);
  // A launch blocks while the GPU's queue is full.
  const WithoutGil others_may_run;
  const DeviceGuard guard(device_);  // for a runtime that is not shared with torch
  thunk(launch, stream);
}

}  // namespace ck
