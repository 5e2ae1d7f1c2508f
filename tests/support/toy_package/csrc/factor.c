#include "factor.h"

int factor(void) { return FACTOR; }
