/* Whether Linux would pin a range of this process for an adapter. Nothing is pinned here. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* 0, or -EFAULT with an explanation. The range is not empty and does not wrap. `flags` gets those
 * of a key that its files call for. Hold the loop lock. */
int anyv_pinning_check(uint64_t start, uint64_t length, bool writes, unsigned *flags);
