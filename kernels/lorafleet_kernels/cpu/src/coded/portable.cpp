#define VARIANT _coded_portable
#include "module.h"
