#define VARIANT _avx2
#include "module.h"
