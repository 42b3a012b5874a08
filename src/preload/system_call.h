/* syscall(), by which allocators and runtimes unmap memory and close descriptors past libc's
 * functions for that. */
#pragma once

#include <sys/syscall.h>

#define ANYV_SYSCALL_WORDS 6

long anyv_next_syscall(long number, const long *words);

/* Each makes the call, as the wrapper of the same name would. */
long anyv_memory_syscall(long number, const long *words);
long anyv_capability_syscall(long number, const long *words);
long anyv_file_syscall(long number, const long *words);
long anyv_descriptor_syscall(long number, const long *words);
