#pragma once

#include <stdint.h>

/* From the kernel's generator, buffered. Hold the loop lock. */
uint32_t anyv_random(void);
