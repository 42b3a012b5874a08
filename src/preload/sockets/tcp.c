/* The calls on a TCP connection whose bytes are partly the kernel's and partly SDP's. */
#include "preload/sockets/tcp.h"

#include <fcntl.h>
#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

/* With any other flag, a send needs the kernel. */
#define SDP_SEND_FLAGS (MSG_DONTWAIT | MSG_NOSIGNAL | MSG_MORE | MSG_EOR | MSG_DONTROUTE)
/* Beyond the allowance, waits for handshakes get a tenth of a process's time. */
#define WAIT_ALLOWANCE (200 * ANYV_MS)
#define WAIT_PRICE 10
#define ENDINGS (POLLRDHUP | POLLHUP | POLLERR)

enum { MOST_PIECES = 64 };

static int checked(long result)
{
	return result < 0 ? -errno : (int)result;
}

static bool writes_to_sdp(const struct anyv_tcp *tcp)
{
	return tcp->writes_moved && !tcp->sdp_write_ended && !tcp->write_shut;
}

static bool is_steady(const struct anyv_tcp *tcp)
{
	return tcp->phase == ANYV_TCP_JOINED && anyv_tcp_knows_offset(tcp) && !tcp->broken;
}

static ssize_t kernel_transfer(struct anyv_tcp *tcp, struct anyv_io *io, uint64_t most, bool sends)
{
	struct iovec pieces[MOST_PIECES];
	struct msghdr message = { .msg_iov = pieces };
	struct anyv_io ahead = *io;
	int flags = (io->flags | MSG_DONTWAIT) & ~MSG_WAITALL;
	ssize_t result;

	for (; ahead.left && most && message.msg_iovlen < MOST_PIECES; message.msg_iovlen++) {
		struct iovec *piece = &pieces[message.msg_iovlen];

		*piece = anyv_io_span(&ahead);
		piece->iov_len = anyv_io_skip(&ahead, ANYV_MIN(piece->iov_len, most));
		most -= piece->iov_len;
	}
	if (sends) {
		message.msg_name = io->message->msg_name;
		message.msg_namelen = io->message->msg_namelen;
		message.msg_control = io->message->msg_control;
		message.msg_controllen = io->message->msg_controllen;
	}
	result = sends ? sendmsg(tcp->socket.fd, &message, flags | MSG_NOSIGNAL)
		       : recvmsg(tcp->socket.fd, &message, flags);
	if (result < 0)
		return -errno;
	if (!sends)
		io->message->msg_flags |= message.msg_flags;
	return (ssize_t)anyv_io_skip(io, (size_t)result);
}

ssize_t anyv_tcp_kernel_receive(struct anyv_tcp *tcp, struct anyv_io *io, uint64_t most)
{
	ssize_t result = kernel_transfer(tcp, io, most, false);

	if (result > 0 && !(io->flags & MSG_PEEK))
		atomic_fetch_add(&tcp->counts->consumed, (uint64_t)result);
	return result;
}

ssize_t anyv_tcp_sdp_transfer(struct anyv_tcp *tcp, struct anyv_io *io, bool sends)
{
	int flags = io->flags;
	ssize_t result;

	io->flags = (flags & (MSG_PEEK | MSG_TRUNC)) | MSG_DONTWAIT;
	result = sends ? tcp->sdp->ops->send(tcp->sdp, io) : tcp->sdp->ops->receive(tcp->sdp, io);
	io->flags = flags;
	/* Once the error has been taken, a broken stream looks like one that has ended. */
	if (result < 0 && result != -EAGAIN)
		tcp->broken = true;
	else if (!result && !sends && !tcp->broken)
		tcp->sdp_read_ended = true;
	return result;
}

static void hand_back(struct anyv_tcp *tcp)
{
	anyv_tcp_recall(tcp);
	anyv_tcp_await_recalls();
}

static int take_error(struct anyv_tcp *tcp)
{
	int error = anyv_socket_take_error(&tcp->socket);

	if (!error && !anyv_tcp_expects_sdp(tcp)) {
		error = -tcp->kernel_error;
		tcp->kernel_error = 0;
	}
	anyv_tcp_settle(tcp);
	return error;
}

/* A peer on this machine answers in well under a millisecond. Without this wait, a short reply
 * would always go through the kernel. It holds up an event loop, so it is rationed. */
static void await_handshake(struct anyv_tcp *tcp)
{
	static uint64_t paid_until;

	while (!tcp->writes_moved &&
	       (tcp->phase == ANYV_TCP_DIALLING || tcp->phase == ANYV_TCP_JOINED)) {
		uint64_t now = anyv_now();

		if (now >= tcp->patience_ends || paid_until > now + WAIT_ALLOWANCE * WAIT_PRICE)
			return;
		anyv_socket_block(&tcp->socket, NULL, tcp->patience_ends - now);
		paid_until = ANYV_MAX(paid_until, now) + (anyv_now() - now) * WAIT_PRICE;
	}
}

static ssize_t tcp_send(struct anyv_socket *socket, struct anyv_io *io)
{
	struct anyv_tcp *tcp = anyv_tcp_of(socket);
	ssize_t result;

	if (anyv_unlikely(io->flags & ~SDP_SEND_FLAGS || io->message->msg_controllen))
		hand_back(tcp);
	if (anyv_unlikely(!is_steady(tcp) && !writes_to_sdp(tcp))) {
		tcp->has_spoken = true;
		anyv_tcp_use(tcp);
		await_handshake(tcp);
	}
	if (anyv_likely(writes_to_sdp(tcp) && !tcp->broken)) {
		result = anyv_tcp_sdp_transfer(tcp, io, true);
		if (anyv_likely(!tcp->broken))
			return result;
		anyv_tcp_advance(tcp);
	}
	if (tcp->broken && !tcp->write_shut)
		return -EAGAIN;
	result = take_error(tcp);
	if (!result)
		result = kernel_transfer(tcp, io, UINT64_MAX, true);
	if (result > 0)
		atomic_fetch_add(&tcp->counts->written, (uint64_t)result);
	tcp->wants_room = io->left;
	return result;
}

/* The kernel's bytes, where SDP's may come next. Its end or its error counts only after those. */
static ssize_t receive_before_sdp(struct anyv_tcp *tcp, struct anyv_io *io, uint64_t prefix)
{
	ssize_t result = anyv_tcp_kernel_receive(tcp, io, prefix);

	if (result > 0 || result == -EAGAIN || (!result && tcp->read_shut))
		return result;
	if (result)
		tcp->kernel_error = (int)-result;
	if (!anyv_tcp_knows_offset(tcp))
		return -EAGAIN;
	/* Some bytes of the first stretch will never come. */
	tcp->kernel_error = 0;
	anyv_tcp_give_up(tcp);
	return -ECONNRESET;
}

/* Goes on from one stretch to the next, since a short read tells a program that it has all. */
static ssize_t receive_stretches(struct anyv_tcp *tcp, struct anyv_io *io, ssize_t *total)
{
	uint64_t prefix = anyv_tcp_prefix(tcp);
	ssize_t result;

	if (anyv_unlikely(tcp->unread.fd >= 0)) {
		*total += (ssize_t)anyv_unread_take(&tcp->unread, io);
		anyv_tcp_settle(tcp);
	}
	if (anyv_unlikely(prefix && io->left && anyv_tcp_expects_sdp(tcp))) {
		result = receive_before_sdp(tcp, io, prefix);
		*total += ANYV_MAX(result, 0);
		if (result <= 0 || (uint64_t)result < prefix)
			return result;
	}
	if (!io->left)
		return 0;
	if (anyv_likely(anyv_tcp_expects_sdp(tcp))) {
		result = anyv_tcp_sdp_transfer(tcp, io, false);
		*total += ANYV_MAX(result, 0);
		if (anyv_likely(result > 0 || result == -EAGAIN))
			return result == -EAGAIN && tcp->read_shut ? 0 : result;
		if (*total)
			return 0;
		anyv_tcp_advance(tcp);
		if (anyv_tcp_expects_sdp(tcp))
			return -EAGAIN;
	}
	if (!*total && (result = take_error(tcp)))
		return result;
	/* An error would be used up here. */
	if (*total && !anyv_tcp_kernel_readable(tcp))
		return 0;
	result = anyv_tcp_kernel_receive(tcp, io, UINT64_MAX);
	*total += ANYV_MAX(result, 0);
	return result;
}

static ssize_t tcp_receive(struct anyv_socket *socket, struct anyv_io *io)
{
	struct anyv_tcp *tcp = anyv_tcp_of(socket);
	ssize_t total = 0, result;

	if (anyv_unlikely(io->flags & (MSG_OOB | MSG_ERRQUEUE)))
		return kernel_transfer(tcp, io, UINT64_MAX, false);
	if (anyv_unlikely(!is_steady(tcp)))
		anyv_tcp_use(tcp);
	result = receive_stretches(tcp, io, &total);
	if (anyv_unlikely(total && result == -ECONNRESET))
		socket->error = ECONNRESET;
	return total ? total : result;
}

int anyv_tcp_kernel_readable(const struct anyv_tcp *tcp)
{
	int waiting = 0;

	ioctl(tcp->socket.fd, FIONREAD, &waiting);
	return waiting;
}

static unsigned kernel_events(const struct anyv_tcp *tcp)
{
	struct pollfd fd = { .fd = tcp->socket.fd, .events = ANYV_POLL_ALL };

	return poll(&fd, 1, 0) > 0 ? (unsigned short)fd.revents : 0;
}

static unsigned tcp_poll(struct anyv_socket *socket)
{
	struct anyv_tcp *tcp = anyv_tcp_of(socket);
	bool reads_sdp = !anyv_tcp_prefix(tcp), writes_sdp = writes_to_sdp(tcp);
	unsigned sdp = tcp->phase == ANYV_TCP_JOINED ? tcp->sdp->ops->poll(tcp->sdp) : 0, events;

	if (anyv_likely(reads_sdp && writes_sdp && !(sdp & ENDINGS) && !tcp->read_shut &&
			!tcp->broken && tcp->unread.fd < 0))
		return sdp & (POLLIN | POLLOUT);
	anyv_tcp_watch_kernel(tcp);
	events = kernel_events(tcp) | (tcp->kernel_error ? POLLERR : 0);
	/* The kernel's end may overtake SDP's bytes. */
	if (anyv_tcp_expects_sdp(tcp) && !tcp->read_shut && events & ENDINGS &&
	    (tcp->broken || !(sdp & POLLRDHUP)))
		events &= ~(unsigned)(ENDINGS | (anyv_tcp_kernel_readable(tcp) ? 0 : POLLIN));
	if (reads_sdp && !tcp->read_shut)
		events = (events & ~(unsigned)POLLIN) | (tcp->broken ? 0 : sdp & POLLIN);
	if (writes_sdp)
		events = (events & ~(unsigned)POLLOUT) | (tcp->broken ? 0 : sdp & POLLOUT);
	tcp->wants_room |= !(events & POLLOUT);
	return events | (anyv_unread_size(&tcp->unread) ? POLLIN : 0);
}

static int tcp_shutdown(struct anyv_socket *socket, int how)
{
	struct anyv_tcp *tcp = anyv_tcp_of(socket);
	int error = checked(shutdown(socket->fd, how));

	if (error)
		return error;
	tcp->read_shut |= how != SHUT_WR;
	tcp->write_shut |= how != SHUT_RD;
	if (tcp->phase == ANYV_TCP_JOINED)
		anyv_tcp_advance(tcp);
	anyv_socket_changed(socket, ANYV_POLL_ALL);
	return 0;
}

static int tcp_ioctl(struct anyv_socket *socket, unsigned long request, void *argument)
{
	struct anyv_tcp *tcp = anyv_tcp_of(socket);
	int result, more = 0;

	if (request == FIOASYNC)
		hand_back(tcp);
	result = checked(ioctl(socket->fd, request, argument));
	if (result)
		return result;
	if (tcp->phase == ANYV_TCP_JOINED &&
	    (request == SIOCOUTQ || (request == FIONREAD && anyv_tcp_knows_offset(tcp))))
		tcp->sdp->ops->ioctl(tcp->sdp, request, &more);
	if (request == FIONREAD)
		more += (int)anyv_unread_size(&tcp->unread);
	if (more)
		*(int *)argument += more;
	return 0;
}

static bool needs_kernel(int level, int name, const void *value, socklen_t length)
{
	int number = 0;

	anyv_option_read(value, length, &number);
	if (level == IPPROTO_TCP)
		return name == TCP_ULP || name == TCP_REPAIR || name == TCP_INQ;
	return level == SOL_SOCKET &&
	       ((name == SO_RCVLOWAT && number > 1) || name == SO_PEEK_OFF || name == SO_ZEROCOPY ||
		name == SO_TIMESTAMPING || name == SO_ATTACH_FILTER);
}

static int tcp_set_option(struct anyv_socket *socket, int level, int name, const void *value,
			  socklen_t length)
{
	if (needs_kernel(level, name, value, length))
		hand_back(anyv_tcp_of(socket));
	return checked(setsockopt(socket->fd, level, name, value, length));
}

static int tcp_get_option(struct anyv_socket *socket, int level, int name, void *value,
			  socklen_t *length)
{
	return checked(getsockopt(socket->fd, level, name, value, length));
}

static int tcp_name(struct anyv_socket *socket, bool peer, struct sockaddr_storage *address)
{
	struct sockaddr *any = (struct sockaddr *)address;
	socklen_t length = sizeof(*address);
	int error = checked(peer ? getpeername(socket->fd, any, &length)
				 : getsockname(socket->fd, any, &length));

	return error ? error : (int)length;
}

static int tcp_bind(struct anyv_socket *socket, const struct sockaddr *address, socklen_t length)
{
	return checked(bind(socket->fd, address, length));
}

static int tcp_listen(struct anyv_socket *socket, int backlog)
{
	int error = checked(listen(socket->fd, backlog));

	if (!error)
		anyv_tcp_give_up(anyv_tcp_of(socket));
	return error;
}

static int tcp_accept(struct anyv_socket *socket, struct anyv_socket **child)
{
	(void)socket, (void)child;
	return -EINVAL; /* a listener is no longer ours */
}

/* None has an SDP socket at a fork. */
static bool tcp_inherit(struct anyv_socket *socket)
{
	anyv_tcp_prepare(anyv_tcp_of(socket));
	return true;
}

static void tcp_renumber(struct anyv_socket *socket)
{
	struct anyv_tcp *tcp = anyv_tcp_of(socket);

	if (!tcp->source.events)
		return;
	anyv_reactor_watch(anyv_sockets_reactor(), &tcp->source, 0);
	anyv_tcp_watch_kernel(tcp);
}

const struct anyv_socket_ops anyv_tcp_ops = {
	.bind = tcp_bind,
	.listen = tcp_listen,
	.accept = tcp_accept,
	.send = tcp_send,
	.receive = tcp_receive,
	.shutdown = tcp_shutdown,
	.name = tcp_name,
	.set_option = tcp_set_option,
	.get_option = tcp_get_option,
	.ioctl = tcp_ioctl,
	.poll = tcp_poll,
	.close = anyv_tcp_close,
	.inherit = tcp_inherit,
	.renumber = tcp_renumber,
};

static uint64_t timeout_of(int fd, int name)
{
	struct timeval time = { 0 };

	getsockopt(fd, SOL_SOCKET, name, &time, &(socklen_t){ sizeof(time) });
	return (uint64_t)time.tv_sec * ANYV_SECOND + (uint32_t)time.tv_usec * ANYV_US;
}

/* Another descriptor of a socket that an exec has left with unread bytes. */
static struct anyv_tcp *find_by_unread(int unread)
{
	anyv_list_for_each (node, &anyv_sockets)
		if (anyv_tcp_of(anyv_socket_of(node))->unread.fd == unread)
			return anyv_tcp_of(anyv_socket_of(node));
	return NULL;
}

static struct anyv_tcp *create(int fd, enum anyv_tcp_phase phase, int unread)
{
	struct anyv_tcp *tcp = calloc(1, sizeof(*tcp));

	if (!tcp)
		return NULL;
	anyv_socket_init(&tcp->socket, &anyv_tcp_ops, AF_UNSPEC, SOCK_STREAM);
	anyv_tcp_prepare(tcp);
	tcp->socket.in_kernel = true;
	tcp->socket.nonblocking = fcntl(fd, F_GETFL) & O_NONBLOCK;
	if (phase != ANYV_TCP_FRESH) {
		tcp->socket.receive_timeout = timeout_of(fd, SO_RCVTIMEO);
		tcp->socket.send_timeout = timeout_of(fd, SO_SNDTIMEO);
	}
	tcp->phase = phase;
	tcp->counts = &tcp->own_counts;
	tcp->counts->holders = 1;
	tcp->unread.fd = unread;
	tcp->shared = unread >= 0;
	return tcp;
}

void anyv_tcp_adopt(int fd, enum anyv_tcp_phase phase, int unread)
{
	struct anyv_tcp *tcp;

	anyv_sockets_lock();
	tcp = unread >= 0 ? find_by_unread(unread) : NULL;
	if (!tcp)
		tcp = create(fd, phase, unread);
	if (tcp && anyv_fd_install(fd, &tcp->socket) && !tcp->socket.descriptors)
		free(tcp);
	anyv_sockets_unlock(); // NOLINT(clang-analyzer-unix.Malloc): the table has it
}

bool anyv_tcp_is(int fd)
{
	bool is;

	anyv_sockets_lock();
	is = anyv_as_tcp(anyv_fd_find(fd));
	anyv_sockets_unlock();
	return is;
}

void anyv_tcp_connected(int fd, const struct sockaddr *address, socklen_t length)
{
	struct anyv_tcp *tcp;

	anyv_sockets_lock();
	tcp = anyv_as_tcp(anyv_fd_find(fd));
	if (tcp && tcp->phase == ANYV_TCP_FRESH)
		anyv_tcp_offer(tcp, address, length);
	anyv_sockets_attend();
	anyv_sockets_unlock();
}
