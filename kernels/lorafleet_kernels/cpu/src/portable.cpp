#define VARIANT _portable
#include "module.h"
