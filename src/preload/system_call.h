/* syscall(), by which allocators and runtimes unmap memory and close descriptors past libc's
 * functions for that. */
#pragma once

#include <stdarg.h>
#include <stddef.h>
#include <sys/syscall.h>

#define ANYV_SYSCALL_WORDS 6

/* Fills the array from the arguments after `last`, however many there are, as libc's syscall() and
 * prctl() do. So ASan must leave the function alone. */
#define ANYV_READ_WORDS(words, last) \
	do { \
		va_list rest; \
\
		va_start(rest, last); \
		for (size_t i = 0; i < sizeof(words) / sizeof(long); i++) \
			(words)[i] = va_arg(rest, long); \
		va_end(rest); \
	} while (0)

long anyv_next_syscall(long number, const long *words);

/* Each makes the call, as the wrapper of the same name would. */
long anyv_memory_syscall(long number, const long *words);
long anyv_capability_syscall(long number, const long *words);
long anyv_file_syscall(long number, const long *words);
long anyv_descriptor_syscall(long number, const long *words);
