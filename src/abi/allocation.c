/* The linker sends our libraries' own allocations here. Those of socket calls reach the sockets'
 * heap this way even if the program's allocator comes before that heap's interposers; see
 * preload/sockets/calls_heap.c. */
#include "base/interposed.h"
#include "base/util.h"

#include <stdlib.h>

#pragma weak anyverbs_socket_heap

#define WRAP(type, name, parameters) \
	type __real_##name parameters; \
	__attribute__((visibility("hidden"))) type __wrap_##name parameters; \
	type __wrap_##name parameters

static const struct anyv_socket_heap *const heap = &anyverbs_socket_heap;

static bool is_apart(const void *block)
{
	return heap && (block ? heap->has(block) : heap->is_wanted());
}

WRAP(void *, malloc, (size_t size))
{
	return is_apart(NULL) ? heap->take(0, size, false) : __real_malloc(size);
}

/* We ask for a cache line at most. */
WRAP(void *, aligned_alloc, (size_t alignment, size_t size))
{
	return is_apart(NULL) ? heap->take(alignment, size, false)
			      : __real_aligned_alloc(alignment, size);
}

WRAP(void *, calloc, (size_t count, size_t size))
{
	return is_apart(NULL) ? heap->take(0, anyv_saturated_product(count, size), true)
			      : __real_calloc(count, size);
}

WRAP(void *, realloc, (void *block, size_t size))
{
	return is_apart(block) ? heap->resize(block, size) : __real_realloc(block, size);
}

WRAP(void *, reallocarray, (void *block, size_t count, size_t size))
{
	return __wrap_realloc(block, anyv_saturated_product(count, size));
}

WRAP(void, free, (void *block))
{
	if (block && is_apart(block))
		heap->give(block);
	else if (block)
		__real_free(block);
}
