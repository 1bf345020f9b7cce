// The Python module, under the name VARIANT. It holds only the addresses of its products, which
// `project` calls, so a new instruction set costs a few seconds to compile.
#pragma once
#include "../python.h"
#include "eight_bit.h"
#include "four_bit.h"

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, QUOTE(VARIANT), nullptr, -1};

PyMODINIT_FUNC INIT(VARIANT)() {
  const auto address = [](Multiply product) { return reinterpret_cast<long>(product); };
  const long EIGHT_BIT = address(multiply_words<EightBit>), FOUR_BIT = address(multiply_four_bit);
  PyObject* module = PyModule_Create(&definition);
  if (module && (PyModule_AddIntMacro(module, PANEL_COLUMNS) < 0 ||
                 PyModule_AddIntMacro(module, EIGHT_BIT) < 0 ||
                 PyModule_AddIntMacro(module, FOUR_BIT) < 0))
    Py_CLEAR(module);
  return module;
}
