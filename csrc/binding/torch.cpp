#include "binding/torch.h"

#include "binding/dlpack.h"

namespace ck::torch {
namespace {

constexpr int kKnownDTypes = static_cast<int>(DType::kOther);

// These references are kept for the life of the process.
struct {
  PyObject* cuda;
  PyObject* tensor_type;
  PyObject* parameter_type;
  PyObject* dtypes[kKnownDTypes];
  PyObject* raw_stream;                 // null in a torch that lacks it
  const dlpack::ExchangeApi* exchange;  // null before torch 2.10
  PyObject *data_ptr, *shape, *stride, *dtype, *device, *type, *index;
} cached;

Owned attribute(PyObject* object, const char* name) { return own(PyObject_GetAttrString(object, name)); }

PyObject* optional_attribute(PyObject* object, const char* name) {
  return PyObject_HasAttrString(object, name) ? attribute(object, name).release() : nullptr;
}

PyObject* intern(const char* text) { return own(PyUnicode_InternFromString(text)).release(); }

const dlpack::ExchangeApi* find_exchange_api() {
  const Owned capsule(optional_attribute(cached.tensor_type, dlpack::kTypeAttribute));
  if (!capsule || !PyCapsule_IsValid(capsule.get(), dlpack::kCapsuleName)) return nullptr;
  const auto* api = static_cast<const dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule.get(), dlpack::kCapsuleName));
  return api->major_version == dlpack::kMajorVersion && api->describe ? api : nullptr;
}

DType dtype_of(const dlpack::Tensor& tensor) {
  static constexpr dlpack::TypeCode kCodes[kKnownDTypes] = {dlpack::kFloat,        dlpack::kFloat,      dlpack::kBFloat,
                                                            dlpack::kFloat8E4M3Fn, dlpack::kFloat8E5M2, dlpack::kInt,
                                                            dlpack::kUInt,         dlpack::kInt,        dlpack::kInt};
  for (int i = 0; i < kKnownDTypes; ++i) {
    const auto dtype = static_cast<DType>(i);
    if (tensor.type_code == kCodes[i] && tensor.type_bits == 8 * info(dtype).bytes && tensor.type_lanes == 1)
      return dtype;
  }
  return DType::kOther;
}

void set_rank(Tensor& tensor, int64_t rank) {
  if (rank > kMaxRank)
    throw WrongValue(std::string(tensor.name) + ": rank must be at most " + std::to_string(kMaxRank));
  tensor.rank = static_cast<int>(rank);
}

// About six times faster than reading attributes. Declines what DLPack cannot describe, such as a meta tensor.
bool read_by_exchange(PyObject* object, Tensor& tensor) {
  dlpack::Tensor source;
  if (cached.exchange->describe(object, &source) != 0) {
    PyErr_Clear();
    return false;
  }
  if (source.rank > 0 && !source.strides) return false;
  set_rank(tensor, source.rank);
  for (int axis = 0; axis < tensor.rank; ++axis) {
    tensor.shape[axis] = source.shape[axis];
    tensor.strides[axis] = source.strides[axis];
  }
  tensor.data = source.data ? static_cast<char*>(source.data) + source.byte_offset : nullptr;
  tensor.dtype = dtype_of(source);
  if (source.device_type == dlpack::kCuda || source.device_type == dlpack::kRocm) tensor.device = source.device_index;
  return true;
}

int64_t to_integer(PyObject* object) {
  const int64_t value = object ? PyLong_AsLongLong(object) : -1;
  if (value == -1 && PyErr_Occurred()) throw PythonError{};
  return value;
}

void read_by_attributes(PyObject* object, Tensor& tensor) {
  const Owned shape = own(PyObject_GetAttr(object, cached.shape));
  const Owned strides = own(PyObject_CallMethodObjArgs(object, cached.stride, nullptr));
  const Py_ssize_t rank = PyTuple_Size(shape.get());
  if (rank < 0) throw PythonError{};
  set_rank(tensor, rank);
  for (int axis = 0; axis < tensor.rank; ++axis) {
    tensor.shape[axis] = to_integer(PyTuple_GetItem(shape.get(), axis));
    tensor.strides[axis] = to_integer(PyTuple_GetItem(strides.get(), axis));
  }
  tensor.data = PyLong_AsVoidPtr(own(PyObject_CallMethodObjArgs(object, cached.data_ptr, nullptr)).get());
  if (!tensor.data && PyErr_Occurred()) throw PythonError{};

  const Owned dtype = own(PyObject_GetAttr(object, cached.dtype));
  for (int i = 0; i < kKnownDTypes; ++i) {
    if (dtype.get() == cached.dtypes[i]) tensor.dtype = static_cast<DType>(i);
  }
  // torch calls AMD GPUs "cuda" too.
  const Owned device = own(PyObject_GetAttr(object, cached.device));
  const Owned type = own(PyObject_GetAttr(device.get(), cached.type));
  if (PyUnicode_Check(type.get()) && PyUnicode_CompareWithASCIIString(type.get(), "cuda") == 0) {
    tensor.device = static_cast<int>(to_integer(own(PyObject_GetAttr(device.get(), cached.index)).get()));
  }
}

// The private function spares making a torch.cuda.Stream.
Owned stream_handle(PyObject* index) {
  if (cached.raw_stream) return own(PyObject_CallFunctionObjArgs(cached.raw_stream, index, nullptr));
  const Owned current = attribute(cached.cuda, "current_stream");
  return attribute(own(PyObject_CallFunctionObjArgs(current.get(), index, nullptr)).get(), "cuda_stream");
}

}  // namespace

void initialize() {
  const Owned module = own(PyImport_ImportModule("torch"));
  cached.cuda = attribute(module.get(), "cuda").release();
  cached.tensor_type = attribute(module.get(), "Tensor").release();
  cached.parameter_type = attribute(attribute(module.get(), "nn").get(), "Parameter").release();
  for (int i = 0; i < kKnownDTypes; ++i) {
    cached.dtypes[i] = optional_attribute(module.get(), info(static_cast<DType>(i)).name);
  }
  cached.raw_stream = optional_attribute(attribute(module.get(), "_C").get(), "_cuda_getCurrentRawStream");
  cached.exchange = find_exchange_api();
  cached.data_ptr = intern("data_ptr");
  cached.shape = intern("shape");
  cached.stride = intern("stride");
  cached.dtype = intern("dtype");
  cached.device = intern("device");
  cached.type = intern("type");
  cached.index = intern("index");
}

Tensor read_tensor(PyObject* object, const char* name) {
  Tensor tensor;
  tensor.name = name;
  const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
  const bool plain = type == cached.tensor_type || type == cached.parameter_type;
  if (!(plain && cached.exchange && read_by_exchange(object, tensor))) {
    try {
      read_by_attributes(object, tensor);
    } catch (const PythonError&) {
      if (!PyErr_ExceptionMatches(PyExc_Exception)) throw;
      PyErr_Clear();
      throw WrongType(std::string(name) + ": must be a strided tensor with storage");
    }
  }
  for (int axis = 0; axis < tensor.rank; ++axis) {
    tensor.require(tensor.shape[axis] >= 0 && tensor.strides[axis] >= 0, "extents and strides must not be negative");
  }
  // Wrapper subclasses, meta tensors and tensors whose storage was freed all have a null address.
  tensor.require(tensor.data || tensor.numel() == 0, "has no memory of its own");
  return tensor.aligned(info(tensor.dtype).bytes);
}

Stream current_stream(int device) {
  const Owned index = own(PyLong_FromLong(device));
  void* handle = PyLong_AsVoidPtr(stream_handle(index.get()).get());
  if (!handle && PyErr_Occurred()) throw PythonError{};
  return static_cast<Stream>(handle);
}

DeviceScope::DeviceScope(int device) {
  int current = 0;
  check(CK_RUNTIME(GetDevice)(&current), "finding the current GPU");
  if (current == device) return;
  manager_ = own(PyObject_CallMethod(cached.cuda, "device", "i", device));
  own(PyObject_CallMethod(manager_.get(), "__enter__", nullptr));
}

DeviceScope::~DeviceScope() {
  if (!manager_) return;
  const Owned result(PyObject_CallMethod(manager_.get(), "__exit__", "OOO", Py_None, Py_None, Py_None));
  if (!result) PyErr_WriteUnraisable(manager_.get());
}

}  // namespace ck::torch
