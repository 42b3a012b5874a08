/* For the interposers. Each serves a descriptor of ours, and leaves any other to libc. */
#pragma once

#include "preload/next.h"
#include "preload/tcp/tcp.h"
#include "ulp/socket/layer.h"

#include <unistd.h>

/* With the lock, a call is the layer's own or a verb's, and is meant for the kernel. */
static inline bool anyv_serves(int fd)
{
	return anyv_fd_is_socket(fd) && !anyv_caller.inside;
}

static inline bool anyv_tracks(int fd)
{
	return anyv_fd_is_ours(fd) && !anyv_caller.inside;
}

/* Makes a socket work without this library, and in other processes. */
void anyv_hand_to_kernel(int fd);

/* Before seccomp or Landlock. Either would miss the TCP thread, and may forbid the calls that we
 * add to the program's. */
void anyv_will_be_confined(void);

/* For a new copy of a socket. stdio writes a standard stream by calls that we do not see. */
static inline int anyv_note_copy(int fd)
{
	if (fd >= 0 && fd <= STDERR_FILENO)
		anyv_hand_to_kernel(fd);
	return fd;
}

/* Returns from the interposer, unless the socket has become a relay's meanwhile. */
#define SERVE_IF(condition, type, call) \
	do { \
		ssize_t served; \
\
		if ((condition) && (served = (call)) != -EBADF) \
			return (type)anyv_fd_result(served); \
	} while (0)

#define SERVE(fd, type, call) SERVE_IF(anyv_serves(fd), type, call)

/* Returns from the interposer, with what a TCP connection's rings have moved or else with the
 * result of the kernel's call. `direction` is send or receive. */
#define TRANSFER(direction, fd, message, flags, kernel_call) \
	do { \
		struct anyv_tcp_call call; \
		ssize_t moved = anyv_tcp_##direction(&call, fd, message, flags); \
\
		return moved ? moved : anyv_tcp_finish(&call, kernel_call); \
	} while (0)

#define VECTOR(pieces, count) \
	(&(struct msghdr){ .msg_iov = (struct iovec *)(pieces), .msg_iovlen = (size_t)(count) })
#define BUFFER(data, size) VECTOR((&(struct iovec){ (void *)(data), size }), 1)

/* Defines a function in libc's place; the body follows, and reaches libc's as NEXT(name). */
#define INTERPOSE(type, name, parameters) \
	DECLARE_NEXT(name) \
	type name parameters

#define ALIAS(name, original) \
	__asm__(".globl " #name "\n.type " #name ", %function\n.set " #name ", " #original)

void __chk_fail(void) __attribute__((noreturn));
