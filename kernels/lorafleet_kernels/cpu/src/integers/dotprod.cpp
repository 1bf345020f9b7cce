#define VARIANT _integers_dotprod
#include "module.h"
