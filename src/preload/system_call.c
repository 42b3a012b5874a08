#include "preload/system_call.h"

#include "preload/next.h"

long syscall(long number, ...);
DECLARE_NEXT(syscall)

long anyv_next_syscall(long number, const long *words)
{
	return NEXT(syscall)(number, words[0], words[1], words[2], words[3], words[4], words[5]);
}

__attribute__((no_sanitize_address)) long syscall(long number, ...)
{
	long words[ANYV_SYSCALL_WORDS];

	ANYV_READ_WORDS(words, number);
	switch (number) {
	case SYS_madvise:
	case SYS_mmap:
	case SYS_mprotect:
	case SYS_mremap:
	case SYS_munmap:
	case SYS_pkey_mprotect:
	case SYS_shmat:
	case SYS_shmdt:
		return anyv_memory_syscall(number, words);
	case SYS_fallocate:
	case SYS_ftruncate:
	case SYS_truncate:
		return anyv_file_syscall(number, words);
	case SYS_close:
	case SYS_close_range:
		return anyv_descriptor_syscall(number, words);
	case SYS_capset:
	case SYS_prctl:
		return anyv_capability_syscall(number, words);
	default:
		return anyv_next_syscall(number, words);
	}
}
