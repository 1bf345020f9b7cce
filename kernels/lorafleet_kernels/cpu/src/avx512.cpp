#define VARIANT _avx512
#include "module.h"
