#define VARIANT _coded_avx2
#include "module.h"
