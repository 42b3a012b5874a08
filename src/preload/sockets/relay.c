#include "preload/sockets/relay.h"

#include "base/sockaddr.h"
#include "observe/log.h"
#include "preload/sockets/descriptors.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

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
	struct anyv_task task;
	struct anyv_node node;
	bool listens, input_ended, output_ended, abandoned;
};

union rights {
	struct cmsghdr header;
	char room[CMSG_SPACE(sizeof(int))];
};

static struct anyv_list relays;
static char buffer[128 * 1024]; /* under the lock */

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
	return read_name(fd, &(struct proxy_name){ 0 });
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

/* A listener's proxy receives its connections' proxies as messages. */
int anyv_proxy_accept(int fd, struct sockaddr *address, socklen_t *length, int flags)
{
	union rights rights = { .room = { 0 } };
	struct msghdr message = { .msg_iov = &(struct iovec){ &(char){ 0 }, 1 },
				  .msg_iovlen = 1,
				  .msg_control = &rights,
				  .msg_controllen = sizeof(rights) };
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
	if (flags & SOCK_NONBLOCK)
		fcntl(accepted, F_SETFL, O_NONBLOCK);
	if (address && length && anyv_proxy_name(accepted, true, address, length))
		*length = 0;
	return accepted;
}

static ssize_t transfer(struct relay *relay, bool sends, size_t length, int flags)
{
	struct msghdr message = { .msg_iov = &(struct iovec){ buffer, length }, .msg_iovlen = 1 };
	struct anyv_socket *socket = relay->socket;
	struct anyv_io io;

	anyv_io_start(&io, &message, flags | MSG_DONTWAIT);
	return sends ? socket->ops->send(socket, &io) : socket->ops->receive(socket, &io);
}

/* Each direction peeks, and then drops what the other side has taken, so it holds no bytes. */

static void pump_input(struct relay *relay)
{
	while (!relay->input_ended) {
		ssize_t moved = transfer(relay, false, sizeof(buffer), MSG_PEEK);

		if (moved > 0 && (moved = send(relay->source.fd, buffer, (size_t)moved,
					       MSG_DONTWAIT | MSG_NOSIGNAL)) < 0)
			moved = -errno;
		if (moved == -EAGAIN)
			return;
		if (moved > 0) {
			transfer(relay, false, (size_t)moved, MSG_TRUNC);
			continue;
		}
		relay->input_ended = true;
		shutdown(relay->source.fd, SHUT_WR);
	}
}

static void pump_output(struct relay *relay)
{
	while (!relay->output_ended) {
		ssize_t moved =
			recv(relay->source.fd, buffer, sizeof(buffer), MSG_DONTWAIT | MSG_PEEK);

		moved = moved < 0 ? -errno : moved ? transfer(relay, true, (size_t)moved, 0) : 0;
		if (moved == -EAGAIN)
			return;
		if (moved > 0) {
			recv(relay->source.fd, buffer, (size_t)moved, MSG_DONTWAIT);
			continue;
		}
		relay->output_ended = true;
		shutdown(relay->source.fd, SHUT_RD);
		relay->socket->ops->shutdown(relay->socket, SHUT_WR);
	}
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
		struct msghdr message = { .msg_iov = &(struct iovec){ buffer, 1 },
					  .msg_iovlen = 1,
					  .msg_control = &rights,
					  .msg_controllen = sizeof(rights) };
		int proxy = open_relay(child, false);

		if (proxy < 0) {
			child->ops->close(child);
			continue;
		}
		memcpy(CMSG_DATA(&rights.header), &proxy, sizeof(proxy));
		sendmsg(room.fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
		close(proxy);
	}
}

static void pump(struct anyv_task *task)
{
	struct relay *relay = ANYV_CONTAINER(task, struct relay, task);

	if (relay->listens) {
		pump_connections(relay);
	} else {
		pump_input(relay);
		pump_output(relay);
	}
	if (!relay->abandoned || (!relay->listens && !relay->output_ended))
		return;
	anyv_list_remove(&relay->socket->observers, &relay->observer.node);
	anyv_list_remove(&relays, &relay->node);
	anyv_task_cancel(anyv_sockets_reactor(), task);
	anyv_reactor_watch(anyv_sockets_reactor(), &relay->source, 0);
	close(relay->source.fd);
	anyv_socket_put(relay->socket);
	anyv_sockets_linger(-!relay->listens);
	free(relay);
}

static void socket_changed(struct anyv_observer *observer, unsigned events)
{
	(void)events;
	anyv_task_defer(anyv_sockets_reactor(),
			&ANYV_CONTAINER(observer, struct relay, observer)->task);
}

static void proxy_changed(struct anyv_source *source, uint32_t events)
{
	struct relay *relay = ANYV_CONTAINER(source, struct relay, source);

	relay->abandoned |= events & EPOLLHUP;
	anyv_task_defer(anyv_sockets_reactor(), &relay->task);
}

static void forget_relays(void)
{
	for (struct anyv_node *node; (node = anyv_list_pop(&relays));)
		syscall(SYS_close, ANYV_CONTAINER(node, struct relay, node)->source.fd);
}

static int name_proxy(int proxy, struct anyv_socket *socket)
{
	struct proxy_name name = { .family = AF_UNIX, .mark = MARK };
	struct stat status;

	for (int peer = 0; peer < 2; peer++) {
		struct sockaddr_storage address = { 0 };

		socket->ops->name(socket, peer, &address);
		memcpy(&name.address[peer], &address, sizeof(name.address[peer]));
	}
	if (fstat(proxy, &status))
		return -errno;
	name.inode = status.st_ino;
	return bind(proxy, (struct sockaddr *)&name, sizeof(name)) ? -errno : 0;
}

/* Returns the proxy. */
static int open_relay(struct anyv_socket *socket, bool listens)
{
	struct relay *relay = calloc(1, sizeof(*relay));
	int ends[2], error;

	if (!relay ||
	    socketpair(AF_UNIX, (listens ? SOCK_SEQPACKET : SOCK_STREAM) | SOCK_CLOEXEC, 0, ends)) {
		error = errno;
		free(relay);
		return -error;
	}
	*relay = (struct relay){ .socket = socket,
				 .observer.changed = socket_changed,
				 .source = { .fd = ends[1], .ready = proxy_changed },
				 .task.run = pump,
				 .listens = listens };
	error = name_proxy(ends[0], socket);
	if (!error)
		error = anyv_reactor_watch(anyv_sockets_reactor(), &relay->source,
					   EPOLLIN | EPOLLOUT | EPOLLET);
	if (error) {
		close(ends[0]);
		close(ends[1]);
		free(relay);
		return error;
	}
	socket->references++;
	anyv_list_append(&socket->observers, &relay->observer.node);
	anyv_list_append(&relays, &relay->node);
	anyv_sockets_linger(!listens);
	return ends[0];
}

static void copy_timeout(int proxy, int name, uint64_t timeout)
{
	struct timespec time = anyv_timespec(timeout);

	setsockopt(proxy, SOL_SOCKET, name, &(struct timeval){ time.tv_sec, time.tv_nsec / 1000 },
		   sizeof(struct timeval));
}

void anyv_relay_start(struct anyv_socket *socket)
{
	int listens = 0, waiting = 0, proxy;

	if (socket->in_kernel || socket->type != SOCK_STREAM || !socket->ops->name ||
	    !socket->descriptors || socket->ops->inherit(socket))
		return;
	socket->ops->get_option(socket, SOL_SOCKET, SO_ACCEPTCONN, &listens,
				&(socklen_t){ sizeof(listens) });
	socket->ops->ioctl(socket, FIONREAD, &waiting);
	if (!listens && !waiting &&
	    socket->ops->name(socket, true, &(struct sockaddr_storage){ 0 }) < 0)
		return;
	proxy = open_relay(socket, listens);
	if (proxy < 0) {
		anyv_explain("cannot share an SDP socket with another process: %s",
			     strerror(-proxy));
		return;
	}
	fcntl(proxy, F_SETFL, socket->nonblocking ? O_NONBLOCK : 0);
	copy_timeout(proxy, SO_RCVTIMEO, socket->receive_timeout);
	copy_timeout(proxy, SO_SNDTIMEO, socket->send_timeout);
	anyv_socket_substitute(socket, proxy);
	close(proxy);
	anyv_sockets_kick();
}

static void close_if_proxy(int fd, void *unused)
{
	(void)unused;
	if (anyv_is_proxy(fd))
		close(fd);
}

void anyv_relay_close_proxies(void)
{
	if (relays.first)
		anyv_each_descriptor(close_if_proxy, NULL);
}

__attribute__((constructor)) static void handle_fork(void)
{
	pthread_atfork(NULL, NULL, forget_relays);
}
