/* A signal handler may make socket calls while its thread is inside malloc(). So whatever those
 * calls and their threads allocate, in the verbs and in libc too, comes from a heap of their own.
 */
#include "base/interposed.h"
#include "preload/sockets/heap.h"
#include "preload/sockets/interpose.h"

#include <malloc.h>
#include <stdlib.h>

void __sanitizer_print_stack_trace(void) __attribute__((weak));

static bool has_heap;
static ANYV_THREAD_LOCAL bool is_library_thread;
static ANYV_THREAD_LOCAL volatile bool is_looking;
static ANYV_THREAD_LOCAL volatile unsigned null_blocks; /* given to free() and realloc() */

static bool is_apart(void)
{
	return anyv_unlikely(anyv_caller.signal_holds || is_library_thread) && has_heap;
}

/* These are called before any constructor. dlsym() may call them too, and copes with a failure. */
static bool finds(_Atomic function *next, const char *name)
{
	if (anyv_unlikely(!anyv_load(next)) && !is_looking) {
		is_looking = true;
		find_next(next, name);
		is_looking = false;
	}
	return anyv_load(next);
}

#define PASS_ON(name, ...) (finds(&next_##name, #name) ? NEXT(name)(__VA_ARGS__) : NULL)

INTERPOSE(void *, malloc, (size_t size))
{
	return is_apart() ? anyv_heap_take(0, size, false) : PASS_ON(malloc, size);
}

INTERPOSE(void *, aligned_alloc, (size_t alignment, size_t size))
{
	return is_apart() && alignment <= ANYV_HEAP_MOST_ALIGNMENT
		       ? anyv_heap_take(alignment, size, false)
		       : PASS_ON(aligned_alloc, alignment, size);
}

static size_t product(size_t count, size_t size)
{
	return __builtin_mul_overflow(count, size, &size) ? SIZE_MAX : size;
}

INTERPOSE(void *, calloc, (size_t count, size_t size))
{
	return is_apart() ? anyv_heap_take(0, product(count, size), true)
			  : PASS_ON(calloc, count, size);
}

INTERPOSE(void, free, (void *block))
{
	if (!block)
		null_blocks++;
	else if (anyv_heap_has(block))
		anyv_heap_give(block);
	else if (finds(&next_free, "free"))
		NEXT(free)(block);
}

INTERPOSE(void *, realloc, (void *block, size_t size))
{
	void *moved;

	null_blocks += !block;
	if (!block && is_apart())
		return anyv_heap_take(0, size, false);
	if (!block || !anyv_heap_has(block))
		return PASS_ON(realloc, block, size);
	if (size <= anyv_heap_usable(block))
		return block;
	moved = malloc(size);
	if (moved) {
		memcpy(moved, block, anyv_heap_usable(block));
		anyv_heap_give(block);
	}
	return moved;
}

INTERPOSE(void *, reallocarray, (void *block, size_t count, size_t size))
{
	return is_apart() || anyv_heap_has(block) ? realloc(block, product(count, size))
						  : PASS_ON(reallocarray, block, count, size);
}

INTERPOSE(size_t, malloc_usable_size, (void *block))
{
	return anyv_heap_has(block) ? anyv_heap_usable(block) : NEXT(malloc_usable_size)(block);
}

void *anyverbs_programs_free(void)
{
	return (void *)NEXT(free);
}

void anyverbs_note_library_thread(void)
{
	is_library_thread = true;
}

/* An allocator that comes before ours could not take our blocks back, and a leak checker would not
 * see what they point to. */
__attribute__((constructor)) static void decide(void)
{
	/* By name, since the compiler would call this file's. */
	__typeof__(free) *first_free = dlsym(RTLD_DEFAULT, "free");
	__typeof__(realloc) *first_realloc = dlsym(RTLD_DEFAULT, "realloc");
	unsigned before = null_blocks;
	void *block = first_realloc(NULL, 1);

	first_free(NULL);
	has_heap = null_blocks == before + 2 && !__sanitizer_print_stack_trace;
	first_free(block);
}
