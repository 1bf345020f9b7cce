#define VARIANT _integers_avx2
#include "module.h"
