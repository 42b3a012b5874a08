#include "allocator.h"

#include <signal.h>
#include <stdlib.h>

void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);
void *__libc_realloc(void *block, size_t size);
void *__libc_memalign(size_t alignment, size_t size);
void __libc_free(void *block);

atomic_long allocator_calls;
atomic_int allocator_signal;

static void enter(void)
{
	int number = atomic_exchange(&allocator_signal, 0);

	allocator_calls++;
	if (number)
		raise(number);
}

void *malloc(size_t size)
{
	enter();
	return __libc_malloc(size);
}

void *calloc(size_t count, size_t size)
{
	enter();
	return __libc_calloc(count, size);
}

void *realloc(void *block, size_t size)
{
	enter();
	return __libc_realloc(block, size);
}

#ifndef MINIMAL
void *aligned_alloc(size_t alignment, size_t size)
{
	enter();
	return __libc_memalign(alignment, size);
}
#endif

void free(void *block)
{
	if (block)
		enter();
	__libc_free(block);
}
