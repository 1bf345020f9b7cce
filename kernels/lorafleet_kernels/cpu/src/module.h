// The Python module, under the name VARIANT. Each instruction set includes it from a file of its
// own, so that they compile side by side.
#pragma once
#include <Python.h>

#include <tuple>
#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "stack.h"

namespace {

template <class T>
T from_python(PyObject* value) {
  if constexpr (std::is_pointer_v<T>) {
    // An address, or a record. A bytes object's contents are aligned as a pointer is.
    void* to = PyBytes_Check(value) ? PyBytes_AsString(value) : PyLong_AsVoidPtr(value);
    return static_cast<T>(to);
  } else if constexpr (std::is_floating_point_v<T>) {
    return PyFloat_AsDouble(value);
  } else {
    return PyLong_AsLongLong(value);
  }
}

template <class... Parameters, size_t... I>
std::tuple<Parameters...> convert(PyObject* const* given, std::index_sequence<I...>) {
  return {from_python<Parameters>(given[I])...};
}

template <class... Parameters>
PyObject* call(void (*kernel)(Parameters...), PyObject* const* given, Py_ssize_t count) {
  if (count != sizeof...(Parameters))
    return PyErr_Format(PyExc_TypeError, "expected %zu arguments", sizeof...(Parameters));
  auto arguments = convert<Parameters...>(given, std::index_sequence_for<Parameters...>{});
  if (PyErr_Occurred()) return nullptr;
  Py_BEGIN_ALLOW_THREADS
  std::apply(kernel, arguments);
  Py_END_ALLOW_THREADS
  return Py_BuildValue("");
}

template <auto kernel>
PyObject* bound(PyObject*, PyObject* const* given, Py_ssize_t count) {
  return call(kernel, given, count);
}

void set_threads(i64 count) { Pool::instance().grow_to(count); }

PyObject* instruction_sets(PyObject*, PyObject*) {
#if defined(__x86_64__)
  unsigned a, b, features = 0, d;
  __get_cpuid(1, &a, &b, &features, &d);
  if (__builtin_cpu_supports("avx2") && (features & bit_FMA) && (features & bit_F16C)) {
    if (__builtin_cpu_supports("avx512f")) return Py_BuildValue("[ss]", "avx512", "avx2");
    return Py_BuildValue("[s]", "avx2");
  }
#endif
  return Py_BuildValue("[]");
}

#define KERNEL(name) {#name, (PyCFunction)(void (*)())bound<name>, METH_FASTCALL, nullptr}

PyMethodDef methods[] = {
    KERNEL(project),
    KERNEL(run_layers),
    KERNEL(add_lora),
    KERNEL(attention),
    KERNEL(add_norm),
    KERNEL(norm_heads),
    KERNEL(gate),
    KERNEL(rotate_and_store),
    KERNEL(set_threads),
    {"instruction_sets", instruction_sets, METH_NOARGS, nullptr},
    {},
};

#define QUOTE_(name) #name
#define QUOTE(name) QUOTE_(name)
#define INIT_(name) PyInit_##name
#define INIT(name) INIT_(name)

PyModuleDef definition = {PyModuleDef_HEAD_INIT, QUOTE(VARIANT), nullptr, -1, methods};

}  // namespace

PyMODINIT_FUNC INIT(VARIANT)() {
  PyObject* module = PyModule_Create(&definition);
  if (module && (PyModule_AddIntMacro(module, PANEL_COLUMNS) < 0 ||
                 PyModule_AddIntMacro(module, DEPTH_STEP) < 0))
    Py_CLEAR(module);
  return module;
}
