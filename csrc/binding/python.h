// Ownership and errors for the limited CPython API.
#pragma once

#include <Python.h>

#include <memory>

namespace ck {

// Thrown when Python's error indicator is already set.
struct PythonError {};

struct Decref {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Decref>;

inline Owned own(PyObject* result) {
  if (!result) throw PythonError{};
  return Owned(result);
}

class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  ~WithoutGil() { PyEval_RestoreThread(state_); }
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

 private:
  PyThreadState* state_;
};

}  // namespace ck
