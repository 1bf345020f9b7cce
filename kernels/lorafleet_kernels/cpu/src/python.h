// Names a Python module after VARIANT. Each instruction set defines that in a file of its own, so
// that they compile side by side.
#pragma once
#include <Python.h>

#define QUOTE_(name) #name
#define QUOTE(name) QUOTE_(name)
#define INIT_(name) PyInit_##name
#define INIT(name) INIT_(name)
