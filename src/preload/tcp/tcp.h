/* TCP between two programs of one fabric, for the interposers. A busy connection gains a ring in
 * each direction (ring.h), and the kernel's socket stays the program's descriptor. So whatever is
 * unusual, and every sleep, is the kernel's own call.
 *
 * Any thread or signal handler may call these with any descriptor. They keep errno. */
#pragma once

#include "base/cleanup.h"

#include <poll.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <sys/socket.h>

/* table.c. Only a connection that has one descriptor, in one process, can move. */

void anyv_tcp_created(int fd, int flags);
/* Without `peer` it has been accepted, with those flags. */
void anyv_tcp_connected(int fd, const struct sockaddr *peer, socklen_t length, int flags);
void anyv_tcp_set_nonblocking(int fd, bool nonblocking);
/* Flushes its rings and leaves it to the kernel: for good; or until it is busy again. */
void anyv_tcp_fall_back(int fd);
void anyv_tcp_pause(int fd);
void anyv_tcp_will_close(unsigned first, unsigned last);
/* By dup2(), which may yet fail. */
void anyv_tcp_will_replace(int fd);
/* For all that a new program would inherit; or for all. */
void anyv_tcp_fall_back_inherited(void);
void anyv_tcp_fall_back_all(void);
/* Nothing moves any more, and the TCP thread ends. */
void anyv_tcp_stop(void);
/* The same in its children too, which inherit what confines it. */
void anyv_tcp_stop_for_good(void);

/* transfer.c */

struct anyv_tcp_call {
	struct anyv_tcp_file *file;
	bool sends, sleeps;
	uint64_t start, opened_at;
	struct _pthread_cleanup_buffer cleanup;
};

/* Each returns how many bytes it has moved. After 0, make the kernel's call and pass on its result.
 * With no `message` the call is one that rings cannot serve. */
ssize_t anyv_tcp_send(struct anyv_tcp_call *call, int fd, const struct msghdr *message, int flags);
ssize_t anyv_tcp_receive(struct anyv_tcp_call *call, int fd, struct msghdr *message, int flags);
ssize_t anyv_tcp_finish(struct anyv_tcp_call *call, ssize_t result);
/* Completes a blocking MSG_WAITALL on any stream. The call began at `start`, and has received
 * `done` bytes. Returns the total. */
ssize_t anyv_tcp_receive_rest(int fd, struct msghdr *message, size_t done, uint64_t start);
/* FIONREAD, with libc's convention. */
int anyv_tcp_count_readable(int fd, int *count, int (*next)(int, unsigned long, ...));

/* poll.c and epoll.c. `ask` makes the kernel's call. */

enum anyv_tcp_ask {
	ANYV_ASK_AS_GIVEN,
	ANYV_ASK_NO_WAIT,
	ANYV_ASK_NO_MASK, /* nor a wait. A ring has input, so a pending signal must stay so */
};

typedef int anyv_tcp_asker(void *call, enum anyv_tcp_ask how);

int anyv_tcp_poll(struct pollfd *fds, nfds_t count, bool waits, anyv_tcp_asker *ask, void *call);
int anyv_tcp_select(int limit, fd_set *const sets[3], bool waits, anyv_tcp_asker *ask, void *call);
int anyv_tcp_epoll_wait(int epoll, struct epoll_event *events, int most, bool waits,
			anyv_tcp_asker *ask, void *call);
/* 0 or -errno; or 1 if the call is left to the caller. */
int anyv_tcp_epoll_ctl(int epoll, int operation, int fd, struct epoll_event *event);
