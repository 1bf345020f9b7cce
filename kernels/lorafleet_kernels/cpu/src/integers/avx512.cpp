#define VARIANT _integers_avx512
#include "module.h"
