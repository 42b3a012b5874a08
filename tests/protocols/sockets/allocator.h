/* The allocator of a program: glibc's, with a count. */
#pragma once

#include <stdatomic.h>

/* By any thread. */
extern atomic_long allocator_calls;
/* If set, the next call raises this signal. */
extern atomic_int allocator_signal;
