/* A signal handler may make socket calls while its thread is inside malloc(). So whatever those
 * calls and their threads allocate, in the verbs and in libc too, comes from a heap of their own.
 * An allocator that comes before these interposers gets only libc's; see abi/allocation.c. */
#include "base/interposed.h"
#include "base/sanitizer.h"
#include "preload/sockets/heap.h"
#include "preload/sockets/interpose.h"

#include <malloc.h>
#include <stdlib.h>

void __tsan_init(void) __attribute__((weak));

static ANYV_THREAD_LOCAL bool is_library_thread;
static ANYV_THREAD_LOCAL volatile unsigned null_blocks; /* given to free() and realloc() */

bool anyv_heap_serves_libc;

/* ThreadSanitizer puts handlers off itself, and would take a reused block for a race. */
static bool is_wanted(void)
{
	return anyv_unlikely(anyv_caller.signal_holds || is_library_thread) && !__tsan_init;
}

static bool is_apart(void)
{
	return is_wanted() && anyv_heap_serves_libc;
}

/* The block may have outlived the socket call that took it. */
static void *resize(void *block, size_t size)
{
	anyv_signals_hold();
	block = anyv_heap_resize(block, size);
	anyv_signals_release();
	return block;
}

#define PASS_ON(name, ...) (HAS_NEXT(name) ? NEXT(name)(__VA_ARGS__) : NULL)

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

INTERPOSE(void *, calloc, (size_t count, size_t size))
{
	return is_apart() ? anyv_heap_take(0, anyv_saturated_product(count, size), true)
			  : PASS_ON(calloc, count, size);
}

INTERPOSE(void, free, (void *block))
{
	if (!block)
		null_blocks++;
	else if (anyv_heap_has(block))
		anyv_heap_give(block);
	else if (HAS_NEXT(free))
		NEXT(free)(block);
}

INTERPOSE(void *, realloc, (void *block, size_t size))
{
	null_blocks += !block;
	return (block ? anyv_heap_has(block) : is_apart()) ? resize(block, size)
							   : PASS_ON(realloc, block, size);
}

INTERPOSE(void *, reallocarray, (void *block, size_t count, size_t size))
{
	return is_apart() || anyv_heap_has(block)
		       ? realloc(block, anyv_saturated_product(count, size))
		       : PASS_ON(reallocarray, block, count, size);
}

INTERPOSE(size_t, malloc_usable_size, (void *block))
{
	return anyv_heap_has(block) ? anyv_heap_usable(block) : NEXT(malloc_usable_size)(block);
}

static void note_library_thread(void)
{
	is_library_thread = true;
}

static void *find_next_free(void)
{
	return (void *)NEXT(free);
}

const struct anyv_socket_heap anyverbs_socket_heap = {
	.is_wanted = is_wanted,
	.has = anyv_heap_has,
	.take = anyv_heap_take,
	.resize = resize,
	.give = anyv_heap_give,
	.note_library_thread = note_library_thread,
	.next_free = find_next_free,
};

/* libc would give our blocks back to an allocator that comes before ours. */
__attribute__((constructor)) static void decide(void)
{
	/* By name, since the compiler would call this file's. */
	__typeof__(free) *first_free = dlsym(RTLD_DEFAULT, "free");
	__typeof__(realloc) *first_realloc = dlsym(RTLD_DEFAULT, "realloc");
	unsigned before = null_blocks;
	void *block = first_realloc(NULL, 1);

	first_free(NULL);
	anyv_heap_serves_libc = null_blocks == before + 2 && !anyv_sanitizer();
	first_free(block);
}
