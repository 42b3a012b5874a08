/* Interposers that make, name, connect and configure sockets. */
#include "base/settings.h"
#include "preload/sockets/interpose.h"
#include "preload/sockets/proxy.h"
#include "ulp/rds/rds.h"
#include "ulp/sdp/socket.h"

#include <fcntl.h>
#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdarg.h>
#include <sys/ioctl.h>
#include <unistd.h>

enum { AF_INET_SDP = 27, AF_INET6_SDP = 28 };

/* The libraries read their settings on first use. By then nginx's workers have no environment, and
 * a thread may have too little stack. */
__attribute__((constructor)) static void read_settings(void)
{
	struct ibv_device **devices;
	int saved_errno = errno;

	anyv_settings();
	if ((devices = ibv_get_device_list(NULL)))
		ibv_free_device_list(devices);
	errno = saved_errno;
}

INTERPOSE(int, socket, (int family, int type, int protocol))
{
	bool is_stream = (type & ~(SOCK_NONBLOCK | SOCK_CLOEXEC)) == SOCK_STREAM;
	int fd;

	if (family == AF_RDS)
		return (int)anyv_fd_result(
			anyv_fd_socket(anyv_rds_socket_open, family, type, protocol));
	if (family == AF_INET_SDP || family == AF_INET6_SDP)
		return (int)anyv_fd_result(
			anyv_fd_socket(anyv_sdp_socket, family == AF_INET_SDP ? AF_INET : AF_INET6,
				       type, protocol));
	fd = NEXT(socket)(family, type, protocol);
	if ((family == AF_INET || family == AF_INET6) && is_stream &&
	    (!protocol || protocol == IPPROTO_TCP) && fd >= 0)
		anyv_tcp_created(fd, type);
	return fd;
}

/* Programs written for SDP may put its family into their addresses. */
static const struct sockaddr *as_inet(const struct sockaddr *address, socklen_t length,
				      struct sockaddr_storage *copy)
{
	if (!address || length < sizeof(sa_family_t) || length > sizeof(*copy) ||
	    (address->sa_family != AF_INET_SDP && address->sa_family != AF_INET6_SDP))
		return address;
	memcpy(copy, address, length);
	copy->ss_family = address->sa_family == AF_INET_SDP ? AF_INET : AF_INET6;
	return (struct sockaddr *)copy;
}

/* qperf gives AF_INET_SDP whatever address it has, so an unused socket takes that family. */
static const struct sockaddr *fit(int fd, const struct sockaddr *address, socklen_t length,
				  struct sockaddr_storage *copy)
{
	struct anyv_socket *socket;

	address = as_inet(address, length, copy);
	if (!address || length < sizeof(struct sockaddr_in6) || address->sa_family != AF_INET6 ||
	    anyv_fd_enter(fd, &socket))
		return address;
	if (socket->family == AF_INET && socket->ops->inherit && socket->ops->inherit(socket))
		socket->family = AF_INET6;
	anyv_fd_leave(socket);
	return address;
}

INTERPOSE(int, bind, (int fd, __CONST_SOCKADDR_ARG address, socklen_t length))
{
	struct sockaddr_storage copy;

	SERVE(fd, int, anyv_fd_bind(fd, fit(fd, address.__sockaddr__, length, &copy), length));
	return NEXT(bind)(fd, address, length);
}

INTERPOSE(int, connect, (int fd, __CONST_SOCKADDR_ARG argument, socklen_t length))
{
	const struct sockaddr *address = argument.__sockaddr__;
	struct sockaddr_storage copy;
	int result;

	SERVE(fd, int, anyv_fd_connect(fd, fit(fd, address, length, &copy), length));
	if (address && length >= sizeof(sa_family_t) && address->sa_family == AF_UNSPEC)
		anyv_tcp_fall_back(fd);
	result = NEXT(connect)(fd, argument, length);
	if (address && (!result || errno == EINPROGRESS || errno == EINTR))
		anyv_tcp_connected(fd, address, length, 0);
	return result;
}

INTERPOSE(int, listen, (int fd, int backlog))
{
	SERVE(fd, int, anyv_fd_listen(fd, backlog));
	anyv_tcp_fall_back(fd);
	if (!NEXT(listen)(fd, backlog))
		return 0;
	return errno == EINVAL && anyv_is_proxy(fd) ? 0 : -1;
}

/* `fd` is what libc has accepted. */
static int accepted(int fd, int listener, struct sockaddr *address, socklen_t *length, int flags)
{
	if (fd < 0 && errno == EINVAL && anyv_is_proxy(listener))
		return anyv_proxy_accept(listener, address, length, flags);
	if (fd >= 0)
		anyv_tcp_connected(fd, NULL, 0, flags);
	return fd;
}

INTERPOSE(int, accept4, (int fd, __SOCKADDR_ARG address, socklen_t *length, int flags))
{
	SERVE(fd, int, anyv_fd_accept(fd, address.__sockaddr__, length, flags));
	return accepted(NEXT(accept4)(fd, address, length, flags), fd, address.__sockaddr__, length,
			flags);
}

INTERPOSE(int, accept, (int fd, __SOCKADDR_ARG address, socklen_t *length))
{
	SERVE(fd, int, anyv_fd_accept(fd, address.__sockaddr__, length, 0));
	return accepted(NEXT(accept)(fd, address, length), fd, address.__sockaddr__, length, 0);
}

INTERPOSE(int, shutdown, (int fd, int how))
{
	SERVE(fd, int, anyv_fd_shutdown(fd, how));
	anyv_tcp_fall_back(fd);
	/* The peer is to see this end, and a relay could not tell it from a close. */
	if (how != SHUT_RD)
		anyv_proxy_note_linger(fd, &(struct linger){ 0 });
	return NEXT(shutdown)(fd, how);
}

static int get_name(int (*call)(int, __SOCKADDR_ARG, socklen_t *), int fd, bool peer,
		    struct sockaddr *address, socklen_t *length)
{
	socklen_t room = length ? *length : 0;

	SERVE(fd, int, anyv_fd_name(fd, peer, address, length));
	if (call(fd, address, length))
		return -1;
	if (room < sizeof(sa_family_t) || address->sa_family != AF_UNIX || !anyv_is_proxy(fd))
		return 0;
	*length = room;
	return anyv_proxy_address(fd, peer, address, length);
}

INTERPOSE(int, getsockname, (int fd, __SOCKADDR_ARG address, socklen_t *length))
{
	return get_name(NEXT(getsockname), fd, false, address.__sockaddr__, length);
}

INTERPOSE(int, getpeername, (int fd, __SOCKADDR_ARG address, socklen_t *length))
{
	return get_name(NEXT(getpeername), fd, true, address.__sockaddr__, length);
}

/* Programs change these as they go, and rings are indifferent to them. */
static bool is_tuning(int level, int name)
{
	return level == IPPROTO_TCP
		       ? name == TCP_NODELAY || name == TCP_QUICKACK
		       : level == SOL_SOCKET && (name == SO_RCVTIMEO || name == SO_SNDTIMEO);
}

INTERPOSE(int, setsockopt, (int fd, int level, int name, const void *value, socklen_t length))
{
	SERVE(fd, int, anyv_fd_set_option(fd, level, name, value, length));
	/* A relay depends on its proxy's. */
	if (level == SOL_SOCKET && name == SO_SNDBUF && anyv_is_proxy(fd))
		return 0;
	if (!is_tuning(level, name))
		anyv_tcp_pause(fd);
	if (!NEXT(setsockopt)(fd, level, name, value, length)) {
		if (level == SOL_SOCKET && name == SO_LINGER)
			anyv_proxy_note_linger(fd, value);
		return 0;
	}
	/* TCP's options only tune, and a proxy has nothing to tune. */
	return errno == EOPNOTSUPP && level == IPPROTO_TCP && anyv_is_proxy(fd) ? 0 : -1;
}

INTERPOSE(int, getsockopt, (int fd, int level, int name, void *value, socklen_t *length))
{
	SERVE(fd, int, anyv_fd_get_option(fd, level, name, value, length));
	return NEXT(getsockopt)(fd, level, name, value, length);
}

INTERPOSE(int, ioctl, (int fd, unsigned long request, ...))
{
	va_list rest;
	void *argument;
	int result;

	va_start(rest, request);
	argument = va_arg(rest, void *);
	va_end(rest);
	SERVE(fd, int, anyv_fd_ioctl(fd, (uint32_t)request, argument));
	if ((uint32_t)request == FIONREAD)
		return anyv_tcp_count_readable(fd, argument, NEXT(ioctl));
	if ((uint32_t)request == FIOASYNC)
		anyv_tcp_fall_back(fd);
	/* Programs ask before a close that resets, which drops what the peer's socket lacks. */
	if ((uint32_t)request == SIOCOUTQ || (uint32_t)request == SIOCOUTQNSD)
		anyv_tcp_pause(fd);
	result = NEXT(ioctl)(fd, request, argument);
	if ((uint32_t)request == FIONBIO && !result)
		anyv_tcp_set_nonblocking(fd, *(int *)argument);
	return result;
}

INTERPOSE(int, fcntl, (int fd, int command, ...))
{
	va_list rest;
	long argument;

	va_start(rest, command);
	argument = va_arg(rest, long);
	va_end(rest);
	if (command == F_SETFL && argument & O_ASYNC)
		anyv_hand_to_kernel(fd);
	if (command == F_SETFL || command == F_DUPFD || command == F_DUPFD_CLOEXEC)
		SERVE_IF(anyv_tracks(fd), int,
			 command == F_SETFL ? anyv_fd_fcntl(fd, command, argument)
					    : anyv_note_copy(anyv_fd_fcntl(fd, command, argument)));
	if (command == F_DUPFD || command == F_DUPFD_CLOEXEC)
		anyv_tcp_fall_back(fd);
	if (command == F_SETFL)
		anyv_tcp_set_nonblocking(fd, argument & O_NONBLOCK);
	return NEXT(fcntl)(fd, command, argument);
}

ALIAS(fcntl64, fcntl);
