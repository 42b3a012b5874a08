/* A signal handler may make socket calls while its thread is inside malloc(). So whatever those
 * calls and their threads allocate, in the verbs and in libc too, comes from a heap of their own.
 */
#include "base/interposed.h"
#include "base/thread.h"
#include "preload/sockets/heap.h"
#include "preload/sockets/interpose.h"

#include <malloc.h>
#include <stdlib.h>

static bool is_apart(void)
{
	return anyv_unlikely(anyv_caller.signal_holds);
}

/* dlsym() may allocate, and malloc() is called before any constructor. */
#define ALLOCATOR(name) \
	({ \
		if (anyv_unlikely(!anyv_load(&next_##name))) { \
			anyv_signals_hold(); \
			(void)NEXT(name); \
			anyv_signals_release(); \
		} \
		NEXT(name); \
	})

INTERPOSE(void *, malloc, (size_t size))
{
	return is_apart() ? anyv_heap_take(0, size) : ALLOCATOR(malloc)(size);
}

INTERPOSE(void *, aligned_alloc, (size_t alignment, size_t size))
{
	return is_apart() && alignment <= ANYV_HEAP_MOST_ALIGNMENT
		       ? anyv_heap_take(alignment, size)
		       : ALLOCATOR(aligned_alloc)(alignment, size);
}

INTERPOSE(void *, calloc, (size_t count, size_t size))
{
	size_t total;
	void *block;

	if (!is_apart())
		return ALLOCATOR(calloc)(count, size);
	block = anyv_heap_take(0, __builtin_mul_overflow(count, size, &total) ? SIZE_MAX : total);
	return block ? memset(block, 0, total) : NULL;
}

INTERPOSE(void, free, (void *block))
{
	if (anyv_heap_has(block))
		anyv_heap_give(block);
	else if (block)
		ALLOCATOR(free)(block);
}

INTERPOSE(void *, realloc, (void *block, size_t size))
{
	void *moved;

	if (!block)
		return malloc(size);
	if (!anyv_heap_has(block))
		return ALLOCATOR(realloc)(block, size);
	if (size <= anyv_heap_usable(block))
		return block;
	moved = malloc(size);
	if (moved) {
		memcpy(moved, block, anyv_heap_usable(block));
		anyv_heap_give(block);
	}
	return moved;
}

INTERPOSE(size_t, malloc_usable_size, (void *block))
{
	return anyv_heap_has(block) ? anyv_heap_usable(block) : NEXT(malloc_usable_size)(block);
}

void *anyverbs_programs_free(void)
{
	return (void *)NEXT(free);
}

void anyverbs_set_thread_apart(void)
{
	anyv_caller.signal_holds = 1;
}
