/* A seccomp filter may kill for any call, and nothing shows which. The user has chosen those that
 * the launcher runs under, such as a container's; a later one was made for the program alone. */
#pragma once

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/* How many the launcher had. */
#define ANYV_SECCOMP_VARIABLE "ANYVERBS_SECCOMP_FILTERS"

/* The calling thread's, or 0 if /proc does not say. Not a cancellation point. */
static inline long anyv_seccomp_filters(void)
{
	static const char label[] = "\nSeccomp_filters:";
	long fd = syscall(SYS_openat, (long)AT_FDCWD, "/proc/thread-self/status", (long)O_CLOEXEC);
	char text[4096] = "", *found;

	if (fd >= 0) {
		syscall(SYS_read, fd, text, sizeof(text) - 1);
		syscall(SYS_close, fd);
	}
	found = strstr(text, label);
	return found ? strtol(found + sizeof(label) - 1, NULL, 10) : 0;
}
