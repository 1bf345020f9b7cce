#define VARIANT _integers_avx512_vnni
#include "module.h"
