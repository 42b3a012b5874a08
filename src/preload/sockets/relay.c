#include "preload/sockets/relay.h"

#include "observe/log.h"
#include "preload/sockets/descriptors.h"
#include "preload/sockets/proxy.h"
#include "ulp/reactor/kept.h"
#include "ulp/sdp/socket.h"
#include "ulp/stream/sock.h"

#include <fcntl.h>
#include <pthread.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/time.h>
#include <unistd.h>

/* A Unix socket that is closed with bytes unread resets its peer. So the last byte from a proxy is
 * left unread, and neither a reset nor this process's end can pass for the end of the
 * stream. That pins its buffer, which must stay under a quarter of SO_SNDBUF or writers would never
 * wake. */
enum { HELD = 1, PROXY_BUFFER = 128 * 1024 };

/* While the SDP socket takes nothing, poll() must not find its proxy writable. So this process
 * fills the proxy with copies of a pattern, which it later drops. Other processes' bytes may come
 * between the pieces. */
struct padding {
	uint64_t time, name;
};

enum { PADDING_PIECE = 4096 };

struct relay {
	uint64_t name; /* the inode in its proxy's. First, as the key */
	struct anyv_socket *socket;
	struct anyv_observer observer;
	struct anyv_source source;
	struct anyv_task pump, tend; /* the second has every lock */
	struct anyv_node node;
	struct padding padding;
	size_t padding_length;
	int inode; /* the proxy's, with O_PATH, which does not keep it open; or -1 */
	int proxy; /* or -1. As in the kernel, blocked writes keep it open */
	unsigned blocked_writes;
	bool listens, input_ended, output_ended, was_reset;
	bool proxy_shut, has_backlog;
	bool left_unread; /* it was closed so, which resets a connection */
	bool abandoned;	  /* or shut in both directions */
};

/* Both change only with every lock. */
static struct anyv_list relays;
static void *by_name;
static atomic_uint connections; /* among the relays */
static _Alignas(struct padding) char buffers[ANYV_SOCKET_SHARDS][128 * 1024];

static int compare_names(const void *first, const void *second)
{
	uint64_t a = *(const uint64_t *)first, b = *(const uint64_t *)second;

	return (a > b) - (a < b);
}

static struct relay *find_connection(uint64_t name)
{
	struct relay **found = tfind(&name, &by_name, compare_names);

	return found && !(*found)->listens ? *found : NULL;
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

static bool takes_bytes(const struct relay *relay)
{
	return anyv_socket_events(relay->socket) & POLLOUT;
}

/* Sends the first of these bytes, or passes over them if they are padding. */
static ssize_t pass_on(struct relay *relay, char *bytes, size_t length)
{
	const size_t unit = sizeof(relay->padding);
	char *padding = relay->padding_length ? memmem(bytes, length, &relay->padding, unit) : NULL;
	size_t passed = 0;

	/* A full buffer may end in the middle of the pattern. */
	if (padding != bytes)
		return transfer(relay, true, bytes,
				padding ? (size_t)(padding - bytes)
					: ANYV_MIN(length, sizeof(buffers[0]) - HELD - unit),
				0);
	if (!relay->proxy_shut && !takes_bytes(relay))
		return -EAGAIN;
	while (passed + unit <= length && !memcmp(bytes + passed, &relay->padding, unit))
		passed += unit;
	relay->padding_length -= passed;
	return (ssize_t)passed;
}

static void end_output(struct relay *relay)
{
	relay->output_ended = true;
	shutdown(relay->source.fd, SHUT_RD);
	anyv_socket_defer(relay->socket, &relay->tend);
}

static void pump_output(struct relay *relay, char *buffer)
{
	while (!relay->output_ended) {
		ssize_t moved = recv(relay->source.fd, buffer, sizeof(buffers[0]),
				     MSG_DONTWAIT | MSG_PEEK) -
				HELD;

		relay->has_backlog = moved > 0;
		if (moved > 0)
			moved = pass_on(relay, buffer + HELD, (size_t)moved);
		else if (!relay->proxy_shut)
			return;
		if (moved == -EAGAIN)
			return;
		if (moved > 0)
			recv(relay->source.fd, buffer, (size_t)moved, MSG_DONTWAIT);
		else
			end_output(relay);
	}
}

static bool shows(int fd, short events)
{
	struct pollfd state = { .fd = fd, .events = events };

	return poll(&state, 1, 0) > 0 && state.revents & events;
}

/* Dropping even one piece gives the edge that EPOLLET waits for after a short write. */
static void pad(struct relay *relay, int proxy)
{
	struct padding *piece = (void *)buffers[relay->socket->shard];
	size_t length = takes_bytes(relay) ? sizeof(*piece) : PADDING_PIECE;

	if (!relay->padding_length)
		relay->padding = (struct padding){ anyv_now(), relay->name };
	for (size_t i = 0; i < length / sizeof(*piece); i++)
		piece[i] = relay->padding;
	while (shows(proxy, POLLOUT) &&
	       send(proxy, piece, length, MSG_DONTWAIT | MSG_NOSIGNAL) > 0) {
		relay->padding_length += length;
		if (length < PADDING_PIECE)
			break;
	}
}

struct own_write {
	struct anyv_io io;
	struct anyv_proxy_name name;
	int fd;
	bool is_blocked;
	struct _pthread_cleanup_buffer cleanup;
};

/* Another thread may have closed it during a wait. */
static bool has_descriptor(const struct own_write *write)
{
	struct anyv_proxy_name now;

	return anyv_proxy_read_name(write->fd, &now) && now.inode == write->name.inode;
}

/* The relay may have ended during a wait. */
static ssize_t send_after_backlog(struct anyv_socket *socket, struct anyv_io *io)
{
	struct own_write *write = ANYV_CONTAINER(io, struct own_write, io);
	struct relay *relay = find_connection(write->name.inode);
	ssize_t result;

	if (!relay)
		return -EPIPE;
	relay->proxy_shut |= shows(relay->source.fd, POLLRDHUP);
	pump_output(relay, buffers[socket->shard]);
	if (relay->output_ended || relay->proxy_shut)
		return -EPIPE;
	result = relay->has_backlog && io->left ? -EAGAIN : socket->ops->send(socket, io);
	if (result < 0 && result != -EAGAIN) {
		relay->was_reset |= result != -EPIPE;
		end_output(relay);
	}
	if (result == -EAGAIN && io->may_queue && !write->is_blocked && has_descriptor(write)) {
		write->is_blocked = true;
		if (!relay->blocked_writes++)
			relay->proxy = anyv_kept_open(fcntl(write->fd, F_DUPFD_CLOEXEC, 0));
	}
	return result;
}

static void unblock(void *pointer)
{
	struct own_write *write = pointer;
	struct relay *relay;

	if (!write->is_blocked || anyv_caller.inside)
		return;
	anyv_sockets_lock_shards(1U << write->name.shard);
	relay = find_connection(write->name.inode);
	if (relay && !--relay->blocked_writes)
		anyv_kept_close(&relay->proxy);
	write->is_blocked = false;
	anyv_sockets_unlock();
}

/* Returns with its shard's lock, unless it is NULL. */
static struct relay *lock_own(int fd, struct anyv_proxy_name *name, bool is_cancellable)
{
	struct relay *relay;

	if (!anyv_load(&connections) || anyv_caller.inside || !anyv_proxy_read_name(fd, name) ||
	    !anyv_sockets_are_live())
		return NULL;
	if (is_cancellable)
		pthread_testcancel();
	anyv_sockets_lock_shards(1U << name->shard % ANYV_SOCKET_SHARDS);
	relay = find_connection(name->inode);
	if (!relay)
		anyv_sockets_unlock();
	return relay;
}

bool anyv_relay_is_own(int fd)
{
	bool is_own = lock_own(fd, &(struct anyv_proxy_name){ 0 }, false);

	if (is_own)
		anyv_sockets_unlock();
	return is_own;
}

ssize_t anyv_relay_finish_write(int fd, ssize_t written)
{
	struct relay *relay =
		written > 0 ? lock_own(fd, &(struct anyv_proxy_name){ 0 }, false) : NULL;
	struct anyv_socket *socket;

	if (!relay)
		return written;
	socket = relay->socket;
	socket->references++;
	pump_output(relay, buffers[socket->shard]);
	anyv_socket_await_delivery(socket, socket->posted);
	anyv_fd_leave(socket);
	return written;
}

/* Any process that has the proxy may have changed them. */
static void read_modes(struct anyv_socket *socket, int proxy)
{
	struct timeval time = { 0 };

	socket->nonblocking = fcntl(proxy, F_GETFL) & O_NONBLOCK;
	if (!socket->nonblocking)
		getsockopt(proxy, SOL_SOCKET, SO_SNDTIMEO, &time, &(socklen_t){ sizeof(time) });
	socket->send_timeout = (uint64_t)time.tv_sec * ANYV_SECOND + (uint64_t)time.tv_usec * 1000;
}

ANYV_HAS_CLEANUP ssize_t anyv_relay_send(int fd, const struct msghdr *message, int flags)
{
	struct own_write write;
	struct relay *relay = message ? lock_own(fd, &write.name, true) : NULL;
	struct anyv_socket *socket;
	struct msghdr copy;
	ssize_t result;

	if (!relay)
		return -EBADF;
	copy = *message;
	if (anyv_io_start(&write.io, &copy, flags)) { /* the kernel knows the error */
		anyv_sockets_unlock();
		return -EBADF;
	}
	write.fd = fd;
	write.is_blocked = false;
	write.io.fd = -1;
	write.io.copies = true;
	socket = relay->socket;
	socket->references++;
	read_modes(socket, fd);
	_pthread_cleanup_push(&write.cleanup, unblock, &write);
	result = anyv_socket_send_with(socket, &write.io, send_after_backlog);
	relay = find_connection(write.name.inode);
	if (relay && (write.io.left || !takes_bytes(relay)) && has_descriptor(&write))
		pad(relay, fd);
	anyv_fd_leave(socket);
	unblock(&write);
	_pthread_cleanup_pop(&write.cleanup, 0);
	if (result == -EPIPE && !(flags & MSG_NOSIGNAL))
		pthread_kill(pthread_self(), SIGPIPE);
	return result;
}

static int open_relay(struct anyv_socket *socket, bool listens);

static void pump_connections(struct relay *relay)
{
	struct pollfd room = { .fd = relay->source.fd, .events = POLLOUT };
	struct anyv_socket *child;

	while (poll(&room, 1, 0) > 0 && room.revents == POLLOUT &&
	       !relay->socket->ops->accept(relay->socket, &child)) {
		int proxy = open_relay(child, false);

		if (proxy < 0) {
			anyv_explain("reset a connection to a shared SDP listener: %s",
				     strerror(-proxy));
			child->ops->reset(child);
			child->ops->close(child);
			continue;
		}
		anyv_proxy_offer(room.fd, proxy);
		close(proxy);
	}
}

/* As TCP does, without waiting for what is unsent: the peer may never read it. */
static bool closes_with_reset(struct relay *relay)
{
	return relay->abandoned && !relay->listens &&
	       (relay->left_unread || transfer(relay, false, &(char){ 0 }, 1, MSG_PEEK) > 0 ||
		anyv_proxy_resets(relay->inode));
}

static bool is_over(const struct relay *relay)
{
	return (relay->abandoned && (relay->listens || relay->output_ended)) ||
	       (relay->was_reset && relay->input_ended);
}

static void let_go(struct relay *relay)
{
	tdelete(relay, &by_name, compare_names);
	anyv_kept_close(&relay->proxy);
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
	let_go(relay);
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
	anyv_socket_changed(relay->socket, 0);
}

static void forget_relays(void)
{
	connections = 0;
	for (struct anyv_node *node; (node = anyv_list_pop(&relays));)
		let_go(ANYV_CONTAINER(node, struct relay, node));
}

static int name_proxy(int proxy, struct relay *relay)
{
	struct anyv_proxy_name name = { .shard = relay->socket->shard };
	int error;

	for (int peer = 0; peer < 2; peer++) {
		struct sockaddr_storage address = { 0 };

		relay->socket->ops->name(relay->socket, peer, &address);
		memcpy(&name.address[peer], &address, sizeof(name.address[peer]));
	}
	error = anyv_proxy_bind(proxy, &name);
	relay->name = name.inode;
	return error ? error : tsearch(relay, &by_name, compare_names) ? 0 : -ENOMEM;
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
				.proxy = -1,
				.listens = listens };
	setsockopt(ends[0], SOL_SOCKET, SO_SNDBUF, &(int){ PROXY_BUFFER }, sizeof(int));
	error = !listens && send(ends[0], "", HELD, MSG_NOSIGNAL) < 0 ? -errno
								      : name_proxy(ends[0], relay);
	if (!error)
		error = anyv_reactor_watch(anyv_socket_reactor(socket), &relay->source,
					   EPOLLIN | EPOLLOUT | EPOLLRDHUP | EPOLLET);
	if (error) {
		tdelete(relay, &by_name, compare_names);
		close(ends[0]);
		anyv_kept_close(&relay->source.fd);
		free(relay);
		return error;
	}
	snprintf(path, sizeof(path), "/proc/thread-self/fd/%d", ends[0]);
	relay->inode = anyv_kept_open(open(path, O_PATH | O_CLOEXEC));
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

	anyv_list_for_each (node, &relays)
		anyv_kept_close(&ANYV_CONTAINER(node, struct relay, node)->proxy);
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
