/* For the interposers. Each serves a descriptor of ours, and leaves any other to libc. */
#pragma once

#include "preload/next.h"
#include "ulp/socket/layer.h"

/* With the lock, a call is the layer's own or a verb's, and is meant for the kernel. */
static inline bool anyv_serves(int fd)
{
	return anyv_fd_is_socket(fd) && !anyv_caller.inside;
}

static inline bool anyv_tracks(int fd)
{
	return anyv_fd_is_ours(fd) && !anyv_caller.inside;
}

/* Makes a socket work without this library, and in other processes. The result is where its next
 * byte is to be read: `fd`, or a file of unread bytes. */
int anyv_hand_to_kernel(int fd);

/* Returns from the interposer, unless the socket has gone back to the kernel meanwhile. */
#define SERVE_IF(condition, type, call) \
	do { \
		ssize_t served; \
\
		if ((condition) && (served = (call)) != -EBADF) \
			return (type)anyv_fd_result(served); \
	} while (0)

#define SERVE(fd, type, call) SERVE_IF(anyv_serves(fd), type, call)

/* Defines a function in libc's place; the body follows, and reaches libc's as NEXT(name). */
#define INTERPOSE(type, name, parameters) \
	DECLARE_NEXT(name) \
	type name parameters

#define ALIAS(name, original) \
	__asm__(".globl " #name "\n.type " #name ", %function\n.set " #name ", " #original)

void __chk_fail(void) __attribute__((noreturn));
