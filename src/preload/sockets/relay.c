#include "preload/sockets/relay.h"

#include "base/sockaddr.h"
#include "observe/log.h"
#include "preload/sockets/descriptors.h"
#include "preload/tcp/tcp.h"
#include "ulp/reactor/kept.h"
#include "ulp/sdp/socket.h"
#include "ulp/stream/sock.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <unistd.h>

/* A Unix socket that is closed with bytes unread resets its peer. So the last byte from a proxy is
 * left unread, and neither a reset nor this process's end can pass for the end of the
 * stream. That pins its buffer, which must stay under a quarter of SO_SNDBUF or writers would never
 * wake. */
enum { HELD = 1, PROXY_BUFFER = 128 * 1024 };

/* A proxy's mode has this while SO_LINGER asks for a reset. Of what any process can set and clear,
 * only the inode can be read after the last close. */
#define NO_LINGER S_ISVTX

#define MARK "\0anyverbs-sdp" /* in the abstract namespace */

struct proxy_name {
	sa_family_t family;
	char mark[sizeof(MARK)];
	uint64_t inode;			/* makes it unique */
	struct sockaddr_in6 address[2]; /* its own and its peer's */
};

struct relay {
	struct anyv_socket *socket;
	struct anyv_observer observer;
	struct anyv_source source;
	struct anyv_task pump, tend; /* the second has every lock */
	struct anyv_node node;
	uint64_t name; /* the inode in its proxy's */
	int inode;     /* the proxy's, with O_PATH, which does not keep it open; or -1 */
	bool listens, input_ended, output_ended, was_reset;
	bool proxy_shut;
	bool left_unread; /* it was closed so, which resets a connection */
	bool abandoned;	  /* or shut in both directions */
};

union rights {
	struct cmsghdr header;
	char room[CMSG_SPACE(sizeof(int))];
};

static struct anyv_list relays;
static atomic_bool has_no_proxy;
static atomic_uint connections; /* among the relays */
static char buffers[ANYV_SOCKET_SHARDS][128 * 1024];

static bool read_name(int fd, struct proxy_name *name)
{
	socklen_t length = sizeof(*name);
	int saved_errno = errno;
	bool found = !syscall(SYS_getsockname, fd, name, &length) && length == sizeof(*name) &&
		     name->family == AF_UNIX && !memcmp(name->mark, MARK, sizeof(MARK));

	errno = saved_errno;
	return found;
}

bool anyv_is_proxy(int fd)
{
	return !anyv_load(&has_no_proxy) && read_name(fd, &(struct proxy_name){ 0 });
}

void anyv_proxy_look_once(void)
{
	int fd = 0;

	while (fd < FD_SETSIZE && !anyv_is_proxy(fd))
		fd++;
	anyv_store(&has_no_proxy, fd == FD_SETSIZE);
}

int anyv_proxy_name(int fd, bool peer, struct sockaddr *address, socklen_t *length)
{
	struct proxy_name name = { 0 };
	socklen_t size;

	if (!read_name(fd, &name) || !name.address[peer].sin6_family)
		return (int)anyv_fd_result(-ENOTCONN);
	size = anyv_sockaddr_size(name.address[peer].sin6_family);
	memcpy(address, &name.address[peer], ANYV_MIN(*length, size));
	*length = size;
	return 0;
}

void anyv_proxy_note_linger(int fd, const struct linger *linger)
{
	if (anyv_is_proxy(fd))
		fchmod(fd, ACCESSPERMS | (linger->l_onoff && !linger->l_linger ? NO_LINGER : 0));
}

/* A listener's proxy receives its connections' proxies as messages. */
int anyv_proxy_accept(int fd, struct sockaddr *address, socklen_t *length, int flags)
{
	union rights rights = { .room = { 0 } };
	struct msghdr message = { .msg_iov = &(struct iovec){ &(char){ 0 }, 1 },
				  .msg_iovlen = 1,
				  .msg_control = &rights,
				  .msg_controllen = sizeof(rights) };
	struct linger linger = { 0 };
	int type = 0, accepted;
	ssize_t got;

	getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &(socklen_t){ sizeof(type) });
	if (type != SOCK_SEQPACKET)
		return (int)anyv_fd_result(-EINVAL);
	got = recvmsg(fd, &message, flags & SOCK_CLOEXEC ? MSG_CMSG_CLOEXEC : 0);
	if (got < 0)
		return -1;
	if (!got)
		return (int)anyv_fd_result(anyv_fail(
			EINVAL, "accept: the process that made this SDP listener has ended"));
	if (!message.msg_controllen)
		return (int)anyv_fd_result(-EMFILE);
	memcpy(&accepted, CMSG_DATA(&rights.header), sizeof(accepted));
	getsockopt(fd, SOL_SOCKET, SO_LINGER, &linger, &(socklen_t){ sizeof(linger) });
	if (linger.l_onoff)
		setsockopt(accepted, SOL_SOCKET, SO_LINGER, &linger, sizeof(linger));
	if (flags & SOCK_NONBLOCK)
		fcntl(accepted, F_SETFL, O_NONBLOCK);
	if (address && length && anyv_proxy_name(accepted, true, address, length))
		*length = 0;
	return accepted;
}

/* The kernel's MSG_WAITALL would drop a reset that follows some bytes. */
ssize_t anyv_proxy_receive_all(int fd, struct msghdr *message, int flags)
{
	uint64_t start = anyv_now();
	ssize_t got = recvmsg(fd, message, flags & ~MSG_WAITALL);

	if (got <= 0 || flags & (MSG_DONTWAIT | MSG_PEEK) || fcntl(fd, F_GETFL) & O_NONBLOCK)
		return got;
	return anyv_tcp_receive_rest(fd, message, (size_t)got, start);
}

static ssize_t transfer(struct relay *relay, bool sends, char *bytes, size_t length, int flags)
{
	struct msghdr message = { .msg_iov = &(struct iovec){ bytes, length }, .msg_iovlen = 1 };
	struct anyv_socket *socket = relay->socket;
	struct anyv_io io;
	ssize_t result;

	anyv_io_start(&io, &message, flags | MSG_DONTWAIT);
	io.may_queue = true; /* the proxy has accepted them already */
	result = sends ? socket->ops->send(socket, &io) : socket->ops->receive(socket, &io);
	relay->was_reset |= result < 0 && result != -EAGAIN && result != -EPIPE;
	return result;
}

/* Each direction peeks, and then drops what the other side has taken, so it holds no bytes. */

static void pump_input(struct relay *relay, char *buffer)
{
	while (!relay->input_ended) {
		ssize_t moved = transfer(relay, false, buffer, sizeof(buffers[0]), MSG_PEEK);

		if (moved > 0 && (moved = send(relay->source.fd, buffer, (size_t)moved,
					       MSG_DONTWAIT | MSG_NOSIGNAL)) < 0)
			moved = -errno;
		if (moved == -EAGAIN)
			return;
		if (moved > 0) {
			transfer(relay, false, buffer, (size_t)moved, MSG_TRUNC);
			continue;
		}
		relay->input_ended = true;
		if (!relay->was_reset)
			shutdown(relay->source.fd, SHUT_WR);
	}
}

static void pump_output(struct relay *relay, char *buffer)
{
	while (!relay->output_ended) {
		ssize_t moved = recv(relay->source.fd, buffer, sizeof(buffers[0]),
				     MSG_DONTWAIT | MSG_PEEK) -
				HELD;

		if (moved > 0)
			moved = transfer(relay, true, buffer + HELD, (size_t)moved, 0);
		else if (!relay->proxy_shut)
			return;
		if (moved == -EAGAIN)
			return;
		if (moved > 0) {
			recv(relay->source.fd, buffer, (size_t)moved, MSG_DONTWAIT);
			continue;
		}
		relay->output_ended = true;
		shutdown(relay->source.fd, SHUT_RD);
		anyv_socket_defer(relay->socket, &relay->tend);
	}
}

ssize_t anyv_relay_finish_write(int fd, ssize_t written)
{
	struct proxy_name name = { 0 };

	if (written <= 0 || !anyv_load(&connections) || !read_name(fd, &name) ||
	    !anyv_sockets_are_live())
		return written;
	anyv_sockets_lock();
	anyv_list_for_each (node, &relays) {
		struct relay *relay = ANYV_CONTAINER(node, struct relay, node);
		struct anyv_socket *socket = relay->socket;

		if (relay->name != name.inode || relay->listens)
			continue;
		socket->references++;
		anyv_sockets_hold(1U << socket->shard);
		pump_output(relay, buffers[socket->shard]);
		anyv_socket_await_delivery(socket, socket->posted);
		anyv_fd_leave(socket);
		return written;
	}
	anyv_sockets_unlock();
	return written;
}

static int open_relay(struct anyv_socket *socket, bool listens);

static void pump_connections(struct relay *relay)
{
	struct pollfd room = { .fd = relay->source.fd, .events = POLLOUT };
	struct anyv_socket *child;

	while (poll(&room, 1, 0) > 0 && room.revents == POLLOUT &&
	       !relay->socket->ops->accept(relay->socket, &child)) {
		union rights rights = { .header = { CMSG_LEN(sizeof(int)), SOL_SOCKET,
						    SCM_RIGHTS } };
		struct msghdr message = { .msg_iov = &(struct iovec){ &(char){ 0 }, 1 },
					  .msg_iovlen = 1,
					  .msg_control = &rights,
					  .msg_controllen = sizeof(rights) };
		int proxy = open_relay(child, false);

		if (proxy < 0) {
			anyv_explain("reset a connection to a shared SDP listener: %s",
				     strerror(-proxy));
			child->ops->reset(child);
			child->ops->close(child);
			continue;
		}
		memcpy(CMSG_DATA(&rights.header), &proxy, sizeof(proxy));
		sendmsg(room.fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
		close(proxy);
	}
}

/* As TCP does, without waiting for what is unsent: the peer may never read it. */
static bool closes_with_reset(struct relay *relay)
{
	struct stat status;

	return relay->abandoned && !relay->listens &&
	       (relay->left_unread || transfer(relay, false, &(char){ 0 }, 1, MSG_PEEK) > 0 ||
		(!fstat(relay->inode, &status) && status.st_mode & NO_LINGER));
}

static bool is_over(const struct relay *relay)
{
	return (relay->abandoned && (relay->listens || relay->output_ended)) ||
	       (relay->was_reset && relay->input_ended);
}

static void close_descriptors(struct relay *relay)
{
	anyv_kept_close(&relay->source.fd);
	anyv_kept_close(&relay->inode);
}

static void tend(struct anyv_task *task)
{
	struct relay *relay = ANYV_CONTAINER(task, struct relay, tend);
	struct anyv_socket *socket = relay->socket;

	if (relay->listens)
		pump_connections(relay);
	if (closes_with_reset(relay)) {
		socket->ops->reset(socket);
		relay->output_ended = true;
	} else if (relay->output_ended) {
		socket->ops->shutdown(socket, SHUT_WR);
	}
	if (!is_over(relay))
		return;
	anyv_list_remove(&socket->observers, &relay->observer.node);
	anyv_list_remove(&relays, &relay->node);
	anyv_task_cancel(anyv_socket_reactor(socket), &relay->pump);
	anyv_socket_cancel(socket, task);
	anyv_reactor_watch(anyv_socket_reactor(socket), &relay->source, 0);
	if (!relay->was_reset)
		recv(relay->source.fd, &(char){ 0 }, HELD, MSG_DONTWAIT);
	close_descriptors(relay);
	anyv_socket_put(socket);
	anyv_sockets_linger(-!relay->listens);
	connections -= !relay->listens;
	free(relay);
}

static void pump(struct anyv_task *task)
{
	struct relay *relay = ANYV_CONTAINER(task, struct relay, pump);

	if (!relay->listens) {
		pump_input(relay, buffers[relay->socket->shard]);
		pump_output(relay, buffers[relay->socket->shard]);
	}
	if (relay->listens || relay->abandoned || is_over(relay))
		anyv_socket_defer(relay->socket, &relay->tend);
}

static void socket_changed(struct anyv_observer *observer, unsigned events)
{
	struct relay *relay = ANYV_CONTAINER(observer, struct relay, observer);

	(void)events;
	anyv_task_defer(anyv_socket_reactor(relay->socket), &relay->pump);
}

static void proxy_changed(struct anyv_source *source, uint32_t events)
{
	struct relay *relay = ANYV_CONTAINER(source, struct relay, source);

	relay->proxy_shut |= events & EPOLLRDHUP;
	relay->abandoned |= events & EPOLLHUP;
	relay->left_unread |= events & EPOLLERR;
	socket_changed(&relay->observer, 0);
}

static void forget_relays(void)
{
	connections = 0;
	for (struct anyv_node *node; (node = anyv_list_pop(&relays));)
		close_descriptors(ANYV_CONTAINER(node, struct relay, node));
}

static int name_proxy(int proxy, struct relay *relay)
{
	struct proxy_name name = { .family = AF_UNIX, .mark = MARK };
	struct stat status;

	for (int peer = 0; peer < 2; peer++) {
		struct sockaddr_storage address = { 0 };

		relay->socket->ops->name(relay->socket, peer, &address);
		memcpy(&name.address[peer], &address, sizeof(name.address[peer]));
	}
	if (fstat(proxy, &status))
		return -errno;
	relay->name = name.inode = status.st_ino;
	return bind(proxy, (struct sockaddr *)&name, sizeof(name)) ? -errno : 0;
}

/* Returns the proxy. */
static int open_relay(struct anyv_socket *socket, bool listens)
{
	struct relay *relay = calloc(1, sizeof(*relay));
	int ends[2], error;
	char path[40];

	if (!relay ||
	    socketpair(AF_UNIX, (listens ? SOCK_SEQPACKET : SOCK_STREAM) | SOCK_CLOEXEC, 0, ends)) {
		error = errno;
		free(relay);
		return -error;
	}
	*relay =
		(struct relay){ .socket = socket,
				.observer.changed = socket_changed,
				.source = { .fd = anyv_kept_open(ends[1]), .ready = proxy_changed },
				.pump.run = pump,
				.tend.run = tend,
				.listens = listens };
	setsockopt(ends[0], SOL_SOCKET, SO_SNDBUF, &(int){ PROXY_BUFFER }, sizeof(int));
	error = !listens && send(ends[0], "", HELD, MSG_NOSIGNAL) < 0 ? -errno
								      : name_proxy(ends[0], relay);
	if (!error)
		error = anyv_reactor_watch(anyv_socket_reactor(socket), &relay->source,
					   EPOLLIN | EPOLLOUT | EPOLLRDHUP | EPOLLET);
	if (error) {
		close(ends[0]);
		anyv_kept_close(&relay->source.fd);
		free(relay);
		return error;
	}
	snprintf(path, sizeof(path), "/proc/thread-self/fd/%d", ends[0]);
	relay->inode = anyv_kept_open(open(path, O_PATH | O_CLOEXEC));
	anyv_store(&has_no_proxy, false);
	socket->linger.l_onoff = 0; /* the proxy's counts from now on */
	socket->references++;
	anyv_list_append(&socket->observers, &relay->observer.node);
	anyv_list_append(&relays, &relay->node);
	anyv_sockets_linger(!listens);
	connections += !listens;
	if (!listens) /* what a poll has shown stays readable */
		pump_input(relay, buffers[socket->shard]);
	return ends[0];
}

static void copy_timeout(int proxy, int name, uint64_t timeout)
{
	struct timespec time = anyv_timespec(timeout);

	setsockopt(proxy, SOL_SOCKET, name, &(struct timeval){ time.tv_sec, time.tv_nsec / 1000 },
		   sizeof(struct timeval));
}

/* Whether it is an SDP socket that listens, or is or was connected. */
static bool is_in_use(struct anyv_socket *socket)
{
	return socket->ops == &anyv_sock_ops && socket->descriptors &&
	       anyv_sock_of(socket)->state != ANYV_SOCK_IDLE &&
	       anyv_sock_of(socket)->state != ANYV_SOCK_OPENING;
}

void anyv_relay_start(struct anyv_socket *socket)
{
	struct linger linger;
	int proxy;

	if (!is_in_use(socket))
		return;
	linger = socket->linger;
	proxy = open_relay(socket, anyv_sock_of(socket)->state == ANYV_SOCK_LISTENING);
	if (proxy < 0) {
		anyv_explain("cannot share an SDP socket with another process: %s",
			     strerror(-proxy));
		return;
	}
	fcntl(proxy, F_SETFL, socket->nonblocking ? O_NONBLOCK : 0);
	copy_timeout(proxy, SO_RCVTIMEO, socket->receive_timeout);
	copy_timeout(proxy, SO_SNDTIMEO, socket->send_timeout);
	setsockopt(proxy, SOL_SOCKET, SO_LINGER, &linger, sizeof(linger));
	anyv_socket_substitute(socket, proxy);
	close(proxy);
	anyv_sockets_kick();
}

void anyv_relay_flush_for_exec(void)
{
	bool loses = false;
	int endless = 0;

	anyv_sockets_serve(true);
	anyv_list_for_each (node, &relays) {
		endless += !ANYV_CONTAINER(node, struct relay, node)->listens;
		loses = true;
	}
	for (int fd = 0; (fd = anyv_fd_next(fd)) >= 0; fd++)
		loses |= is_in_use(anyv_fd_find(fd)) && !(fcntl(fd, F_GETFD) & FD_CLOEXEC);
	if (loses)
		anyv_explain(
			"exec ends the SDP sockets that this process has made, and resets their connections: a queue pair cannot outlive its program");
	/* This process may hold their proxies, so they would never end. */
	anyv_sockets_linger(-endless);
	anyv_sockets_flush();
	anyv_sockets_linger(endless);
	for (int fd = 0; (fd = anyv_fd_next(fd)) >= 0; fd++)
		if (is_in_use(anyv_fd_find(fd)) && fcntl(fd, F_GETFD) & FD_CLOEXEC)
			anyv_sdp_may_vanish(anyv_fd_find(fd));
}

static void close_if_proxy(int fd, void *closed)
{
	int blank[2];

	if (!anyv_is_proxy(fd))
		return;
	*(bool *)closed = true;
	/* Other threads may still use the number, and must meet no error before the process ends.
	 */
	anyv_fd_retire(fd);
	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, blank)) {
		close(fd);
		return;
	}
	copy_timeout(blank[0], SO_RCVTIMEO, ANYV_SECOND);
	copy_timeout(blank[0], SO_SNDTIMEO, ANYV_SECOND);
	dup3(blank[0], fd, O_CLOEXEC);
	close(blank[0]);
}

static bool some_proxy_is_open(void)
{
	anyv_list_for_each (node, &relays) {
		const struct relay *relay = ANYV_CONTAINER(node, struct relay, node);

		if (!relay->listens && !poll(&(struct pollfd){ .fd = relay->source.fd }, 1, 0))
			return true;
	}
	return false;
}

void anyv_relay_close_proxies(void)
{
	bool closed = false;

	if (relays.first)
		anyv_each_descriptor(close_if_proxy, &closed);
	/* A thread's blocked call keeps a proxy open. This changes no id, but libc interrupts every
	 * thread for it with a signal of its own, and the call restarts on the blank. */
	if (closed && some_proxy_is_open())
		(void)!setresgid((gid_t)-1, (gid_t)-1, (gid_t)-1);
}

__attribute__((constructor)) static void handle_fork(void)
{
	pthread_atfork(NULL, NULL, forget_relays);
}
