#define VARIANT _coded_avx512
#include "module.h"
