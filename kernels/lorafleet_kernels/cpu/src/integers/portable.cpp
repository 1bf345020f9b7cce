#define VARIANT _integers_portable
#include "module.h"
