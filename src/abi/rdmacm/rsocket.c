/* The r* calls, in libc's convention. No send raises SIGPIPE, which rdma-core's never do. */
#include "ulp/rsocket/rsocket.h"

#include "ulp/socket/calls.h"

#include <fcntl.h>
#include <rdma/rsocket.h>
#include <stdarg.h>
#include <sys/epoll.h>
#include <unistd.h>

/* Newer than some supported headers. */
int repoll_create(int flags);
int repoll_ctl(int epfd, int op, int fd, struct epoll_event *event);
int repoll_wait(int epfd, struct epoll_event *events, int maxevents, int timeout);

static int result(int value)
{
	return (int)anyv_fd_result(value);
}

static int64_t nanoseconds(int timeout_ms)
{
	return timeout_ms * 1000000LL;
}

int rsocket(int domain, int type, int protocol)
{
	int kind = type & ~(SOCK_NONBLOCK | SOCK_CLOEXEC);

	/* Before the lock: under librspreload, every socket() of ours comes here first. */
	if (domain != AF_INET && domain != AF_INET6)
		return result(-EAFNOSUPPORT);
	if (kind != SOCK_STREAM && kind != SOCK_DGRAM)
		return result(-ESOCKTNOSUPPORT);
	return result(
		anyv_fd_socket(kind == SOCK_STREAM ? anyv_rs_make_stream : anyv_rs_make_datagram,
			       domain, type, protocol));
}

int rbind(int socket, const struct sockaddr *addr, socklen_t addrlen)
{
	return result(anyv_fd_bind(socket, addr, addrlen));
}

int rlisten(int socket, int backlog)
{
	return result(anyv_fd_listen(socket, backlog));
}

int raccept(int socket, struct sockaddr *addr, socklen_t *addrlen)
{
	return result(anyv_fd_accept(socket, addr, addrlen, 0));
}

int rconnect(int socket, const struct sockaddr *addr, socklen_t addrlen)
{
	return result(anyv_fd_connect(socket, addr, addrlen));
}

int rshutdown(int socket, int how)
{
	int error = anyv_fd_shutdown(socket, how);

	if (!error)
		anyv_rs_settle(socket, false);
	return result(error);
}

int rclose(int socket)
{
	/* A set of repoll_create() is the kernel's alone until it holds an rsocket. */
	if (!anyv_fd_is_ours(socket) && epoll_wait(socket, &(struct epoll_event){ 0 }, 1, 0) >= 0)
		return close(socket);
	anyv_rs_settle(socket, true);
	return result(anyv_fd_close(socket));
}

ssize_t rrecvfrom(int socket, void *buf, size_t len, int flags, struct sockaddr *src_addr,
		  socklen_t *addrlen)
{
	return anyv_fd_result(anyv_fd_recvfrom(socket, buf, len, flags, src_addr, addrlen));
}

ssize_t rrecv(int socket, void *buf, size_t len, int flags)
{
	return rrecvfrom(socket, buf, len, flags, NULL, NULL);
}

ssize_t rread(int socket, void *buf, size_t count)
{
	return rrecv(socket, buf, count, 0);
}

ssize_t rrecvmsg(int socket, struct msghdr *msg, int flags)
{
	return anyv_fd_result(anyv_fd_recvmsg(socket, msg, flags));
}

ssize_t rreadv(int socket, const struct iovec *iov, int iovcnt)
{
	struct msghdr message = { .msg_iov = (struct iovec *)iov, .msg_iovlen = (size_t)iovcnt };

	return iovcnt < 0 ? result(-EINVAL) : rrecvmsg(socket, &message, 0);
}

ssize_t rsendto(int socket, const void *buf, size_t len, int flags,
		const struct sockaddr *dest_addr, socklen_t addrlen)
{
	return anyv_fd_result(
		anyv_fd_sendto(socket, buf, len, flags | MSG_NOSIGNAL, dest_addr, addrlen));
}

ssize_t rsend(int socket, const void *buf, size_t len, int flags)
{
	return rsendto(socket, buf, len, flags, NULL, 0);
}

ssize_t rwrite(int socket, const void *buf, size_t count)
{
	return rsend(socket, buf, count, 0);
}

ssize_t rsendmsg(int socket, const struct msghdr *msg, int flags)
{
	return anyv_fd_result(anyv_fd_sendmsg(socket, msg, flags | MSG_NOSIGNAL));
}

ssize_t rwritev(int socket, const struct iovec *iov, int iovcnt)
{
	struct msghdr message = { .msg_iov = (struct iovec *)iov, .msg_iovlen = (size_t)iovcnt };

	return iovcnt < 0 ? result(-EINVAL) : rsendmsg(socket, &message, 0);
}

int rpoll(struct pollfd *fds, nfds_t nfds, int timeout)
{
	return result(anyv_fd_poll(fds, nfds, nanoseconds(timeout), NULL));
}

int rselect(int nfds, fd_set *readfds, fd_set *writefds, fd_set *exceptfds, struct timeval *timeout)
{
	int64_t limit = -1;

	if (timeout && (timeout->tv_sec < 0 || timeout->tv_usec < 0))
		return result(-EINVAL);
	/* Anything longer than 68 years is for ever. */
	if (timeout && timeout->tv_sec <= INT32_MAX)
		limit = timeout->tv_sec * 1000000000LL +
			ANYV_MIN(timeout->tv_usec, INT32_MAX) * 1000LL;
	return result(anyv_fd_select(nfds, readfds, writefds, exceptfds, limit, NULL));
}

int repoll_create(int flags)
{
	return epoll_create1(flags & EPOLL_CLOEXEC);
}

int repoll_ctl(int epfd, int op, int fd, struct epoll_event *event)
{
	return result(anyv_fd_epoll_ctl(epfd, op, fd, event));
}

int repoll_wait(int epfd, struct epoll_event *events, int maxevents, int timeout)
{
	return result(anyv_fd_epoll_wait(epfd, events, maxevents, nanoseconds(timeout), NULL));
}

int rgetpeername(int socket, struct sockaddr *addr, socklen_t *addrlen)
{
	return result(anyv_fd_name(socket, true, addr, addrlen));
}

int rgetsockname(int socket, struct sockaddr *addr, socklen_t *addrlen)
{
	return result(anyv_fd_name(socket, false, addr, addrlen));
}

int rsetsockopt(int socket, int level, int optname, const void *optval, socklen_t optlen)
{
	return result(anyv_fd_set_option(socket, level, optname, optval, optlen));
}

int rgetsockopt(int socket, int level, int optname, void *optval, socklen_t *optlen)
{
	return result(anyv_fd_get_option(socket, level, optname, optval, optlen));
}

int rfcntl(int socket, int cmd, ...)
{
	va_list arguments;
	int argument = 0;

	if (cmd != F_GETFL && cmd != F_SETFL && cmd != F_GETFD && cmd != F_SETFD)
		return result(-EOPNOTSUPP);
	va_start(arguments, cmd);
	if (cmd == F_SETFL || cmd == F_SETFD)
		argument = va_arg(arguments, int);
	va_end(arguments);
	return result(anyv_fd_fcntl(socket, cmd, argument));
}

off_t riomap(int socket, void *buf, size_t len, int prot, int flags, off_t offset)
{
	(void)flags; /* none is defined */
	return anyv_fd_result(anyv_rs_iomap(socket, buf, len, prot, offset));
}

int riounmap(int socket, void *buf, size_t len)
{
	return result(anyv_rs_iounmap(socket, buf, len));
}

size_t riowrite(int socket, const void *buf, size_t count, off_t offset, int flags)
{
	return (size_t)anyv_fd_result(anyv_rs_iowrite(socket, buf, count, offset, flags));
}

/* librspreload.so opens a descriptor for each rsocket first, and its select() fails unless ours has
 * the higher number. But the library thread may have held a few lower ones at that moment. */
__attribute__((constructor)) static void keep_numbers_high(void)
{
	anyv_fd_margin = 8;
}
