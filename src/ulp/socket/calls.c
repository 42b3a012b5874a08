/* The calls that make, connect and close sockets and move their data, with their blocking rules. */
#include "observe/log.h"
#include "ulp/socket/layer.h"

#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* How long a send waits for a peer if it may not block, or after a signal or a time-out. Bytes on
 * the wire would die with this process, so it waits for those until the QP's retries have run out.
 */
#define WIRE_PATIENCE (10 * ANYV_SECOND)
/* For a probe, and for bytes in a local peer's ring. Once that has been in vain the thread is brief
 * for a while, or a peer that has gone would hold it up on each connection in turn. */
#define PATIENCE (100 * ANYV_MS)
#define BRIEF_PATIENCE (2 * ANYV_MS)
#define BRIEF_PERIOD ANYV_SECOND

int anyv_fd_enter(int fd, struct anyv_socket **entered)
{
	struct anyv_socket *socket;
	int error;

	if (anyv_unlikely(anyv_caller.inside)) {
		anyv_explain(
			"a signal handler that could not be put off has interrupted a socket call, and may not make another");
		return -EDEADLK;
	}
	socket = anyv_fd_lock(fd);
	/* A socket that a child has inherited comes with no reactor. */
	error = !socket || !socket->type || socket->released
			? -EBADF
			: anyv_sockets_start_shard(socket->shard);

	if (error) {
		anyv_sockets_unlock();
		return error;
	}
	socket->references++;
	*entered = socket;
	return 0;
}

void anyv_fd_leave(struct anyv_socket *socket)
{
	anyv_socket_put(socket);
	anyv_sockets_attend();
	anyv_sockets_unlock();
}

/* Why a call cannot go on with its descriptor, or 0. */
static int check_descriptor(const struct anyv_socket *socket, const struct anyv_io *io)
{
	if (io->fd < 0)
		return 0;
	if (socket->substituted)
		return -EBADF;
	return socket->replaced && anyv_fd_find(io->fd) != socket ? -EINTR : 0;
}

/* A call's time-out runs from its first wait. */
static int block(struct anyv_socket *socket, struct anyv_io *io, uint64_t limit, bool cancellable,
		 anyv_socket_undo *undo)
{
	struct anyv_wait_state wait = {
		.deadline = ANYV_NEVER, .cancellable = cancellable, .held = socket, .undo = undo
	};
	int result, error;

	if (io && io->flags & MSG_DONTWAIT)
		return -EAGAIN;
	if (cancellable && (error = check_descriptor(socket, io)))
		return error;
	if (io && io->timeout) {
		io->deadline = io->deadline ? io->deadline : anyv_now() + io->timeout;
		wait.deadline = io->deadline;
	}
	wait.restarts = wait.deadline == ANYV_NEVER;
	/* Only once, or a long wait would keep the service thread from taking over. */
	if (!io || !io->waited)
		anyv_sockets_kick();
	if (io)
		io->waited = true;
	if (limit)
		wait.deadline = ANYV_MIN(wait.deadline, anyv_now() + limit);
	anyv_wait_for(socket);
	result = anyv_wait(&wait);
	if (cancellable && (error = check_descriptor(socket, io)))
		return error;
	if (result == -ETIME)
		return !io || wait.deadline != io->deadline ? 0
		       : socket->family == AF_RDS	    ? -ETIMEDOUT
							    : -EAGAIN;
	return io ? result : 0;
}

int anyv_socket_block(struct anyv_socket *socket, struct anyv_io *io, uint64_t limit_ns,
		      anyv_socket_undo *undo)
{
	return block(socket, io, limit_ns, false, undo);
}

/* After -EAGAIN. Returns 0 to try again, which even a call that may not wait does once, since what
 * it lacks may be in the CQ. */
static int await(struct anyv_socket *socket, struct anyv_io *io, bool *looked)
{
	if (!(io->flags & MSG_DONTWAIT) || *looked)
		return block(socket, io, 0, true, NULL);
	*looked = true;
	anyv_sockets_serve(false);
	return socket->substituted && io->fd >= 0 ? -EBADF : 0;
}

int anyv_fd_socket(anyv_socket_maker *make, int family, int type, int protocol)
{
	int kind = type & ~(SOCK_NONBLOCK | SOCK_CLOEXEC), result;
	struct anyv_socket *socket;
	unsigned shard;

	anyv_sockets_lock();
	shard = kind == SOCK_STREAM ? anyv_caller.shard : 0;
	result = anyv_sockets_start_shard(shard);
	if (!result)
		result = make(family, kind, protocol, &socket);
	if (!result) {
		socket->shard = shard;
		result = anyv_fd_open(socket, type);
	}
	anyv_sockets_attend();
	anyv_sockets_unlock();
	return result;
}

#define SIMPLE_CALL(fd, operation, ...) \
	struct anyv_socket *socket; \
	int result = anyv_fd_enter(fd, &socket); \
\
	if (!result) { \
		anyv_sockets_hold(ANYV_ALL_SHARDS); \
		result = socket->ops->operation ? socket->ops->operation(socket, __VA_ARGS__) \
						: -EOPNOTSUPP; \
		anyv_fd_leave(socket); \
	}

static int check_address(const struct sockaddr *address, socklen_t length)
{
	if (length > sizeof(struct sockaddr_storage))
		return -EINVAL;
	if (length && !address)
		return -EFAULT;
	return length < sizeof(address->sa_family) ? -EINVAL : 0;
}

int anyv_fd_bind(int fd, const struct sockaddr *address, socklen_t length)
{
	int error = check_address(address, length);

	if (error)
		return error;
	/* What the program has just closed may still hold the port. */
	anyv_sockets_lock();
	anyv_sockets_serve(true);
	anyv_sockets_unlock();
	SIMPLE_CALL(fd, bind, address, length)
	return result;
}

int anyv_fd_listen(int fd, int backlog)
{
	SIMPLE_CALL(fd, listen, backlog)
	return result;
}

int anyv_fd_shutdown(int fd, int how)
{
	if (how != SHUT_RD && how != SHUT_WR && how != SHUT_RDWR)
		return -EINVAL;
	SIMPLE_CALL(fd, shutdown, how)
	return result;
}

static int copy_name(struct anyv_socket *socket, bool peer, struct sockaddr *address,
		     socklen_t *length)
{
	struct sockaddr_storage name = { 0 };
	int size = socket->ops->name ? socket->ops->name(socket, peer, &name) : -EOPNOTSUPP;

	if (size < 0)
		return size;
	if (!length || (!address && *length))
		return -EFAULT;
	if (*length)
		memcpy(address, &name, ANYV_MIN(*length, (socklen_t)size));
	*length = (socklen_t)size;
	return 0;
}

int anyv_fd_name(int fd, bool peer, struct sockaddr *address, socklen_t *length)
{
	struct anyv_socket *socket;
	int result = anyv_fd_enter(fd, &socket);

	if (result)
		return result;
	result = copy_name(socket, peer, address, length);
	anyv_fd_leave(socket);
	return result;
}

/* Keeps every lock unless it has to wait. */
static int take_child(struct anyv_socket *socket, struct anyv_socket **child)
{
	int result;

	anyv_sockets_hold(ANYV_ALL_SHARDS);
	if (socket->substituted)
		return -EBADF;
	/* A connection stays in the queue until there is a descriptor for it. */
	if ((result = eventfd(0, EFD_CLOEXEC)) < 0)
		return errno == ENFILE ? -ENFILE : -EMFILE;
	close(result);
	result = socket->ops->accept ? socket->ops->accept(socket, child) : -EOPNOTSUPP;
	if (result == -EAGAIN)
		anyv_sockets_hold(1U << socket->shard);
	return result;
}

int anyv_fd_accept(int fd, struct sockaddr *address, socklen_t *length, int flags)
{
	struct anyv_socket *socket, *child;
	struct anyv_io io = { .fd = fd };
	int result;

	pthread_testcancel();
	result = flags & ~(SOCK_NONBLOCK | SOCK_CLOEXEC) ? -EINVAL : anyv_fd_enter(fd, &socket);
	if (result)
		return result;
	io.flags = socket->nonblocking ? MSG_DONTWAIT : 0;
	io.timeout = socket->receive_timeout;
	anyv_sockets_serve(true);
	while ((result = take_child(socket, &child)) == -EAGAIN &&
	       !(result = block(socket, &io, 0, true, NULL)))
		continue;
	if (!result) {
		child->receive_timeout = socket->receive_timeout;
		child->send_timeout = socket->send_timeout;
		child->linger = socket->linger;
		if (address && length && copy_name(child, true, address, length))
			*length = 0;
		result = anyv_fd_open(child, flags);
	}
	anyv_fd_leave(socket);
	return result;
}

static int await_connection(struct anyv_socket *socket, int fd)
{
	struct anyv_io io = { .timeout = socket->send_timeout, .fd = fd };
	int result = 0;

	while (!result && !(anyv_socket_events(socket) & (POLLOUT | POLLERR | POLLHUP)))
		result = block(socket, &io, 0, true, NULL);
	if (socket->substituted) /* which only a connected one can be */
		return 0;
	return result == -EAGAIN ? -EINPROGRESS : result ? result : anyv_socket_take_error(socket);
}

int anyv_fd_connect(int fd, const struct sockaddr *address, socklen_t length)
{
	struct anyv_socket *socket;
	int result = check_address(address, length);

	if (result || (result = anyv_fd_enter(fd, &socket)))
		return result;
	result = socket->ops->connect ? socket->ops->connect(socket, address, length) : -EOPNOTSUPP;
	if ((result == -EINPROGRESS || result == -EALREADY) && !socket->nonblocking)
		result = await_connection(socket, fd);
	anyv_fd_leave(socket);
	return result;
}

static void linger(struct anyv_socket *socket)
{
	uint64_t end = anyv_now() + (unsigned)socket->linger.l_linger * ANYV_SECOND;

	while (anyv_socket_unsent(socket) && anyv_now() < end)
		anyv_socket_block(socket, NULL, ANYV_MS, NULL);
}

int anyv_fd_close(int fd)
{
	struct anyv_socket *socket;
	int result;

	anyv_sockets_lock();
	socket = anyv_fd_find(fd);
	if (socket && socket->descriptors == 1 && socket->linger.l_onoff &&
	    socket->linger.l_linger > 0) {
		socket->references++;
		linger(socket);
		anyv_socket_put(socket);
	}
	anyv_fd_forget(fd);
	result = !socket ? -EBADF : close(fd) ? -errno : 0;
	anyv_sockets_attend();
	anyv_sockets_unlock();
	return result;
}

/* The result of a call that has moved `total` bytes. The next call is to report what has cut it
 * short. */
static ssize_t conclude(struct anyv_socket *socket, ssize_t total, ssize_t last)
{
	if (total && (last == -ECONNRESET || last == -ETIMEDOUT))
		socket->error = (int)-last;
	return total ? total : last;
}

/* For a blocking call whose socket has become the kernel's midway. Returns the bytes added. */
static ssize_t go_on_in_kernel(struct anyv_io *io, bool sends)
{
	size_t wanted = io->left;

	while (io->left && !(io->flags & MSG_DONTWAIT)) {
		struct iovec span = anyv_io_span(io);
		ssize_t moved =
			sends ? send(io->fd, span.iov_base, span.iov_len, io->flags | MSG_NOSIGNAL)
			      : recv(io->fd, span.iov_base, span.iov_len, io->flags);

		if (moved < 0 || anyv_io_skip(io, (size_t)moved) < span.iov_len)
			break;
	}
	return (ssize_t)(wanted - io->left);
}

static bool is_delivered(const struct anyv_socket *socket, uint32_t message)
{
	return (int32_t)(message - socket->delivered) <= 0;
}

static bool is_delivered_within(struct anyv_socket *socket, uint32_t last, uint64_t patience)
{
	for (uint64_t now = anyv_now(), end = now + patience;
	     !is_delivered(socket, last) && now < end; now = anyv_now())
		anyv_socket_block(socket, NULL, end - now, NULL);
	return is_delivered(socket, last);
}

static void await_briefly(struct anyv_socket *socket, uint32_t last)
{
	if (anyv_now() < anyv_caller.brief_until)
		is_delivered_within(socket, last, BRIEF_PATIENCE);
	else if (!is_delivered_within(socket, last, PATIENCE))
		anyv_caller.brief_until = anyv_now() + BRIEF_PERIOD;
}

void anyv_socket_await_delivery(struct anyv_socket *socket, uint32_t last)
{
	if (socket->is_local)
		await_briefly(socket, last);
	else
		is_delivered_within(socket, last, WIRE_PATIENCE);
}

ssize_t anyv_socket_send_with(struct anyv_socket *socket, struct anyv_io *io,
			      ssize_t (*step)(struct anyv_socket *socket, struct anyv_io *io))
{
	ssize_t total = 0, result;
	uint32_t last = 0;
	bool looked = false;

	io->flags |= socket->nonblocking ? MSG_DONTWAIT : 0;
	io->may_queue = !(io->flags & MSG_DONTWAIT);
	io->timeout = socket->send_timeout;
	for (;;) {
		bool was_silent = socket->is_silent;

		result = step(socket, io);
		if (result > 0) {
			total += result;
			last = socket->posted;
		} else if (socket->is_silent && !was_silent && !total && !io->may_queue) {
			await_briefly(socket, socket->posted);
			continue;
		}
		if (result == -EAGAIN && !(result = await(socket, io, &looked)))
			continue;
		if (result <= 0 || !io->left || socket->type != SOCK_STREAM)
			break;
	}
	if (total && socket->delivered != socket->posted) {
		for (bool hurries = result < 0; !hurries && !is_delivered(socket, last);)
			hurries = block(socket, io, 0, true, NULL);
		anyv_socket_await_delivery(socket, last);
	}
	return conclude(socket, total, result);
}

ssize_t anyv_fd_sendmsg(int fd, const struct msghdr *message, int flags)
{
	struct msghdr copy = *message;
	struct anyv_socket *socket;
	struct anyv_io io;
	ssize_t result = anyv_io_start(&io, &copy, flags);
	bool signals, goes_on;

	pthread_testcancel();
	if (result || (result = anyv_fd_enter(fd, &socket)))
		return result;
	io.fd = fd;
	result = socket->ops->send ? anyv_socket_send_with(socket, &io, socket->ops->send)
				   : -EOPNOTSUPP;
	signals = result == -EPIPE && socket->type == SOCK_STREAM && !(flags & MSG_NOSIGNAL);
	goes_on = socket->substituted && result > 0;
	anyv_fd_leave(socket);
	if (signals)
		pthread_kill(pthread_self(), SIGPIPE);
	return goes_on ? result + go_on_in_kernel(&io, true) : result;
}

static ssize_t receive(struct anyv_socket *socket, struct anyv_io *io)
{
	const struct anyv_io start = *io;
	bool wants_all =
		socket->type == SOCK_STREAM && (io->flags & (MSG_WAITALL | MSG_OOB)) == MSG_WAITALL;
	bool looked = false;
	ssize_t total = 0, result;

	for (;;) {
		result = socket->ops->receive(socket, io);
		if (result > 0)
			total = io->flags & MSG_PEEK ? result : total + result;
		if (result > 0 && (!wants_all || !io->left))
			return total;
		if (result > 0 && io->flags & MSG_PEEK) {
			if (socket->ops->poll(socket) & (POLLRDHUP | POLLHUP | POLLERR))
				return total;
			io->left = start.left;
			io->piece = start.piece;
			io->offset = 0;
			result = -EAGAIN;
		}
		if (result == -EAGAIN && !(io->flags & (MSG_OOB | MSG_ERRQUEUE)) &&
		    !(result = await(socket, io, &looked)))
			continue;
		if (result <= 0)
			return conclude(socket,
					result == -EBADF && io->flags & MSG_PEEK ? 0 : total,
					result);
	}
}

ssize_t anyv_fd_recvmsg(int fd, struct msghdr *message, int flags)
{
	struct msghdr copy = *message;
	struct anyv_socket *socket;
	struct anyv_io io;
	ssize_t result = anyv_io_start(&io, &copy, flags);
	bool goes_on;

	pthread_testcancel();
	if (result || (result = anyv_fd_enter(fd, &socket)))
		return result;
	io.fd = fd;
	io.name_room = copy.msg_namelen;
	io.control_room = copy.msg_controllen;
	io.flags |= socket->nonblocking ? MSG_DONTWAIT : 0;
	io.timeout = socket->receive_timeout;
	copy.msg_namelen = 0;
	copy.msg_controllen = 0;
	copy.msg_flags = 0;
	result = socket->ops->receive ? receive(socket, &io) : -EOPNOTSUPP;
	goes_on = socket->substituted && result > 0 &&
		  (flags & (MSG_WAITALL | MSG_PEEK | MSG_OOB)) == MSG_WAITALL;
	anyv_fd_leave(socket);
	if (result >= 0)
		*message = copy;
	return goes_on ? result + go_on_in_kernel(&io, false) : result;
}

ssize_t anyv_fd_sendto(int fd, const void *data, size_t size, int flags,
		       const struct sockaddr *address, socklen_t length)
{
	struct iovec piece = { (void *)data, size };
	struct msghdr message = { .msg_name = (void *)address,
				  .msg_namelen = address ? length : 0,
				  .msg_iov = &piece,
				  .msg_iovlen = 1 };

	return anyv_fd_sendmsg(fd, &message, flags);
}

ssize_t anyv_fd_recvfrom(int fd, void *data, size_t size, int flags, struct sockaddr *address,
			 socklen_t *length)
{
	bool named = address && length;
	struct iovec piece = { data, size };
	struct msghdr message = { .msg_name = named ? address : NULL,
				  .msg_namelen = named ? *length : 0,
				  .msg_iov = &piece,
				  .msg_iovlen = 1 };
	ssize_t result = anyv_fd_recvmsg(fd, &message, flags);

	if (result >= 0 && named)
		*length = message.msg_namelen;
	return result;
}
