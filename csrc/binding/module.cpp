// The extension module: one function per Binding, and `plan`, `probe` and `imitate`.
#include "binding/torch.h"

#include <deque>

#include "binding/call.h"
#include "binding/probe.h"

namespace ck {
namespace {

constexpr char kBindingCapsule[] = "comfy_kitchen.binding";

template <class Body>
PyObject* translate_errors(Body body) {
  try {
    return body();
  } catch (const PythonError&) {
  } catch (const WrongType& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  } catch (const WrongValue& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

PyObject* run_binding(PyObject* capsule, PyObject* const* arguments, Py_ssize_t count) {
  return translate_errors([&] {
    Call call(arguments, count, false);
    static_cast<const Binding*>(PyCapsule_GetPointer(capsule, kBindingCapsule))->function(call);
    Py_RETURN_NONE;
  });
}

PyObject* plan(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return translate_errors([&]() -> PyObject* {
    if (count < 1 || !PyUnicode_Check(arguments[0])) throw WrongType("name: must be a str");
    for (const Binding* binding = Binding::first; binding; binding = binding->next) {
      if (PyUnicode_CompareWithASCIIString(arguments[0], binding->name) != 0) continue;
      Call call(arguments + 1, count - 1, true);
      binding->function(call);
      const Plan& chosen = call.plan();
      return Py_BuildValue("sszz", chosen.tier, chosen.kernel, chosen.faster_kernel, chosen.reason);
    }
    throw WrongValue("name: no such binding");
  });
}

PyObject* probe(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return translate_errors([&] {
    const int device = static_cast<int>(Call(arguments, count, false).integer("device", 0, INT32_MAX));
    const torch::DeviceScope scope(device);
    return PyLong_FromLong(probe_device(device));
  });
}

PyObject* imitate(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return translate_errors([&] {
    imitated_arch = static_cast<int>(Call(arguments, count, false).integer("arch", 0, 999));
    Py_RETURN_NONE;
  });
}

PyMethodDef method(const char* name, PyObject* (*function)(PyObject*, PyObject* const*, Py_ssize_t),
                   const char* doc = nullptr) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)), METH_FASTCALL, doc};
}

PyObject* create_module() {
  static PyMethodDef methods[] = {
      method("plan", plan, "plan(name, *arguments): check a call and return (tier, kernel, faster kernel, reason)."),
      method("probe", probe,
             "probe(device): the architecture whose code vectors on that GPU, or RuntimeError if none."),
      method("imitate", imitate,
             "imitate(arch): give kernels the occupancy of that architecture, or with 0 their own."),
      {}};
  static PyModuleDef definition = {
      PyModuleDef_HEAD_INIT, "_C", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};
  // Python keeps pointers to these, and a deque never moves its elements.
  static std::deque<PyMethodDef> bound_methods;

  torch::initialize();
  Owned module = own(PyModule_Create(&definition));
  for (const Binding* binding = Binding::first; binding; binding = binding->next) {
    const Owned capsule = own(PyCapsule_New(const_cast<Binding*>(binding), kBindingCapsule, nullptr));
    bound_methods.push_back(method(binding->name, run_binding));
    const Owned function = own(PyCFunction_NewEx(&bound_methods.back(), capsule.get(), nullptr));
    if (PyModule_AddObjectRef(module.get(), binding->name, function.get()) < 0) throw PythonError{};
  }
  return module.release();
}

}  // namespace
}  // namespace ck

PyMODINIT_FUNC PyInit__C() { return ck::translate_errors(ck::create_module); }
