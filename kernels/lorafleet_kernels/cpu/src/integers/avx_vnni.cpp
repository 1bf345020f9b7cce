#define VARIANT _integers_avx_vnni
#include "module.h"
