// The Python module, under the name VARIANT.
#pragma once
#include "python.h"

#include <tuple>
#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "delta_rule.h"
#include "experts.h"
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

// For the products in integers/, fastest first.
PyObject* integer_instruction_sets(PyObject*, PyObject*) {
  const char* names[] = {"", "", "", ""};
  int count = 0;
#if defined(__x86_64__)
  unsigned features = 0, b, c, d;
  __get_cpuid_count(7, 1, &features, &b, &c, &d);  // older compilers have no name for AVX-VNNI
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool avx512 = __builtin_cpu_supports("avx512bw");
    if (avx512 && __builtin_cpu_supports("avx512vnni")) names[count++] = "avx512_vnni";
    if (features >> 4 & 1) names[count++] = "avx_vnni";
    if (avx512) names[count++] = "avx512";
    names[count++] = "avx2";
  }
#elif defined(__aarch64__) && defined(__APPLE__)
  names[count++] = "dotprod";
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) names[count++] = "dotprod";
#endif
  const char* const formats[] = {"[]", "[s]", "[ss]", "[sss]", "[ssss]"};
  return Py_BuildValue(formats[count], names[0], names[1], names[2], names[3]);
}

PyObject* has_bfloat16_dots(PyObject*, PyObject*) {
  unsigned features = 0;
#if defined(__x86_64__)
  unsigned b, c, d;
  if (__builtin_cpu_supports("avx512bw")) __get_cpuid_count(7, 1, &features, &b, &c, &d);
#endif
  return PyBool_FromLong(features >> 5 & 1);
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
    KERNEL(delta_rule),
    KERNEL(route),
    KERNEL(project_experts),
    KERNEL(gate_experts),
    KERNEL(mix_experts),
    KERNEL(set_threads),
    {"instruction_sets", instruction_sets, METH_NOARGS, nullptr},
    {"integer_instruction_sets", integer_instruction_sets, METH_NOARGS, nullptr},
    {"has_bfloat16_dots", has_bfloat16_dots, METH_NOARGS, nullptr},
    {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, QUOTE(VARIANT), nullptr, -1, methods};

}  // namespace

PyMODINIT_FUNC INIT(VARIANT)() {
  PyObject* module = PyModule_Create(&definition);
  if (module && (PyModule_AddIntMacro(module, PANEL_COLUMNS) < 0 ||
                 PyModule_AddIntMacro(module, DEPTH_STEP) < 0))
    Py_CLEAR(module);
  return module;
}
