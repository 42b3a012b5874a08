/* Memory that shares no cache line with other allocations, for what one thread keeps writing. */
#pragma once

#include "base/util.h"

#include <stdlib.h>

/* Uninitialised, or NULL. Released with free(). */
static inline void *anyv_allocate_lines(size_t size)
{
	return aligned_alloc(ANYV_CACHE_LINE, anyv_align_up(size, ANYV_CACHE_LINE));
}

static inline void *anyv_allocate_zeroed_lines(size_t size)
{
	void *memory = anyv_allocate_lines(size);

	return memory ? memset(memory, 0, size) : NULL;
}
