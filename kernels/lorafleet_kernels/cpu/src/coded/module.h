// The Python module, under the name VARIANT. It holds only the address of each `Coding`'s product.
#pragma once
#include "../python.h"

#include "../linear.h"
#include "panels.h"

template <class Codes>
void multiply_coded(Pool& pool, float* y, const float* x, i64 tokens, const Weight& w,
                    const Warming& warming) {
  const auto panel_at = [&](i64 column, i64 depth) {
    return CodedPanel<Codes>::at(w, column, depth);
  };
  multiply(pool, y, x, panel_at, w, tokens, warming);
}

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, QUOTE(VARIANT), nullptr, -1};

PyMODINIT_FUNC INIT(VARIANT)() {
  const auto address = [](Multiply product) { return reinterpret_cast<long>(product); };
  const std::pair<const char*, long> constants[] = {
      {"PANEL_COLUMNS", PANEL_COLUMNS},
      {"FP8", address(multiply_coded<Fp8>)},
      {"INT8", address(multiply_coded<Int8>)},
      {"MXFP4", address(multiply_coded<MxFp4>)},
      {"NVFP4", address(multiply_coded<NvFp4>)},
      {"TABLE", address(multiply_coded<Table<float>>)},
      {"TABLE_TO_BFLOAT16", address(multiply_coded<Table<BFloat16>>)},
      {"TABLE_TO_FLOAT16", address(multiply_coded<Table<Float16>>)},
  };
  PyObject* module = PyModule_Create(&definition);
  for (const auto& [name, value] : constants)
    if (module && PyModule_AddIntConstant(module, name, value) < 0) Py_CLEAR(module);
  return module;
}
