/* A heap apart from the program's, in sizes that are powers of two. The thread's signals must be
 * blocked to take a block; anyone may give one back at any time. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum { ANYV_HEAP_MOST_ALIGNMENT = 4096 };

/* `alignment` is a power of two, or 0. NULL comes with ENOMEM. */
void *anyv_heap_take(size_t alignment, size_t size, bool zeroes);
/* `block` may be NULL. */
void *anyv_heap_resize(void *block, size_t size);
void anyv_heap_give(void *block);
bool anyv_heap_has(const void *block);
size_t anyv_heap_usable(const void *block);

/* Whether what libc allocates during socket calls comes from it too. */
extern bool anyv_heap_serves_libc;
