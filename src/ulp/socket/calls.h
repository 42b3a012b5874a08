/* The socket calls, by descriptor. Each has libc's arguments and returns -errno on failure, which
 * is -EBADF for a descriptor that is not ours. Any thread, without a lock. Signal handlers run
 * only while a call has no lock, so they may make calls too, or jump out. */
#pragma once

#include "ulp/socket/socket.h"

#include <errno.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/select.h>

/* Takes no lock and makes no system call. */
bool anyv_fd_is_ours(int fd);

/* `type` may have SOCK_NONBLOCK and SOCK_CLOEXEC. */
int anyv_fd_socket(anyv_socket_maker *make, int family, int type, int protocol);
int anyv_fd_bind(int fd, const struct sockaddr *address, socklen_t length);
int anyv_fd_listen(int fd, int backlog);
int anyv_fd_accept(int fd, struct sockaddr *address, socklen_t *length, int flags);
int anyv_fd_connect(int fd, const struct sockaddr *address, socklen_t length);
int anyv_fd_shutdown(int fd, int how);
int anyv_fd_close(int fd);
int anyv_fd_name(int fd, bool peer, struct sockaddr *address, socklen_t *length);
int anyv_fd_set_option(int fd, int level, int name, const void *value, socklen_t length);
int anyv_fd_get_option(int fd, int level, int name, void *value, socklen_t *length);
int anyv_fd_ioctl(int fd, unsigned long request, void *argument);
int anyv_fd_fcntl(int fd, int command, long argument); /* F_DUPFD too */

ssize_t anyv_fd_sendmsg(int fd, const struct msghdr *message, int flags);
ssize_t anyv_fd_recvmsg(int fd, struct msghdr *message, int flags);
ssize_t anyv_fd_sendto(int fd, const void *data, size_t size, int flags,
		       const struct sockaddr *address, socklen_t length);
ssize_t anyv_fd_recvfrom(int fd, void *data, size_t size, int flags, struct sockaddr *address,
			 socklen_t *length);

/* Both take any descriptors. `timeout_ns` is negative for none; `mask` may be NULL. */
int anyv_fd_poll(struct pollfd *fds, nfds_t count, int64_t timeout_ns, const sigset_t *mask);
int anyv_fd_select(int count, fd_set *read, fd_set *write, fd_set *except, int64_t timeout_ns,
		   const sigset_t *mask);

/* `epoll` is any kernel epoll descriptor: it becomes ours when one of our sockets is added, and is
 * then closed with anyv_fd_close(). Both take any descriptors. */
int anyv_fd_epoll_ctl(int epoll, int operation, int fd, struct epoll_event *event);
int anyv_fd_epoll_wait(int epoll, struct epoll_event *events, int most, int64_t timeout_ns,
		       const sigset_t *mask);

/* New sockets take numbers this far above the lowest that is free, if they can. */
extern int anyv_fd_margin;

/* For a call that only one protocol has. Takes its lock and holds the socket until leave. */
int anyv_fd_enter(int fd, struct anyv_socket **socket);
void anyv_fd_leave(struct anyv_socket *socket);

/* Between the two: runs `step` as a blocking send would run the protocol's send. */
ssize_t anyv_socket_send_with(struct anyv_socket *socket, struct anyv_io *io,
			      ssize_t (*step)(struct anyv_socket *socket, struct anyv_io *io));
/* Waits for the messages up to `last`, which nobody would send again if this process died. */
void anyv_socket_await_delivery(struct anyv_socket *socket, uint32_t last);

/* Turns a result into libc's convention. */
static inline ssize_t anyv_fd_result(ssize_t result)
{
	if (result >= 0)
		return result;
	errno = (int)-result;
	return -1;
}
