/* A stream socket's operations. */
#include "ulp/stream/sock.h"

#include <stdlib.h>

static int bind_sock(struct anyv_socket *socket, const struct sockaddr *given, socklen_t length)
{
	struct anyv_sock *sock = anyv_sock_of(socket);
	union anyv_sockaddr address;
	int error = anyv_sockaddr_import(&address, socket->family, given, length);

	if (error)
		return error;
	return sock->port || sock->state != ANYV_SOCK_IDLE ? -EINVAL
							   : anyv_sock_take_port(sock, &address);
}

/* A full queue refuses where TCP only delays, so none is short. */
static int listen_sock(struct anyv_socket *socket, int backlog)
{
	struct anyv_sock *sock = anyv_sock_of(socket);
	union anyv_sockaddr address = sock->bound;
	int error = 0;

	sock->backlog = (unsigned)ANYV_MAX(backlog, SOMAXCONN);
	if (sock->state != ANYV_SOCK_IDLE)
		return sock->state == ANYV_SOCK_LISTENING ? 0 : -EINVAL;
	if (!address.any.sa_family)
		address.any.sa_family = (sa_family_t)socket->family;
	if (!sock->port)
		error = anyv_sock_take_port(sock, &address);
	if (!error && rdma_listen(sock->port, SOMAXCONN))
		error = errno == EADDRNOTAVAIL ? -EADDRINUSE : -errno;
	if (!error)
		sock->state = ANYV_SOCK_LISTENING;
	return error;
}

static int accept_sock(struct anyv_socket *socket, struct anyv_socket **child)
{
	struct anyv_sock *sock = anyv_sock_of(socket);

	if (!sock->ready.first)
		return sock->state == ANYV_SOCK_LISTENING ? -EAGAIN : -EINVAL;
	*child = &anyv_sock_accept(sock)->socket;
	return 0;
}

static int connect_sock(struct anyv_socket *socket, const struct sockaddr *given, socklen_t length)
{
	struct anyv_sock *sock = anyv_sock_of(socket);
	int error;

	if (sock->state != ANYV_SOCK_IDLE)
		return sock->state == ANYV_SOCK_OPENING ? -EALREADY : -EISCONN;
	if (socket->error)
		return anyv_socket_take_error(socket);
	error = anyv_sockaddr_import(&sock->peer, socket->family, given, length);
	if (!error && !sock->port)
		error = anyv_sock_take_port(sock, sock->bound.any.sa_family ? &sock->bound : NULL);
	if (error)
		return error;
	anyv_sock_dial(sock);
	return -EINPROGRESS;
}

int anyv_sock_send_error(struct anyv_sock *sock)
{
	if (sock->socket.error)
		return anyv_socket_take_error(&sock->socket);
	if (sock->write_shut || sock->peer_closed || sock->state < ANYV_SOCK_OPENING ||
	    sock->state == ANYV_SOCK_ENDED)
		return -EPIPE;
	return anyv_sock_is_live(sock) ? 0 : -EAGAIN;
}

static ssize_t send_sock(struct anyv_socket *socket, struct anyv_io *io)
{
	struct anyv_sock *sock = anyv_sock_of(socket);
	int error = anyv_sock_send_error(sock);

	if (anyv_likely(!error))
		return io->left ? sock->protocol->send(sock, io) : 0;
	if (sock->state != ANYV_SOCK_ENDED || sock->write_shut || sock->peer_closed)
		return error;
	/* TCP learns that its peer has closed only from the reset that answers a write. */
	if (io->left)
		anyv_sock_break(sock, EPIPE);
	return (ssize_t)anyv_io_skip(io, io->left);
}

static ssize_t receive_sock(struct anyv_socket *socket, struct anyv_io *io)
{
	struct anyv_sock *sock = anyv_sock_of(socket);
	ssize_t result = sock->state < ANYV_SOCK_OPEN ? -EAGAIN : sock->protocol->receive(sock, io);

	if (result != -EAGAIN)
		return result;
	if (io->flags & MSG_OOB && sock->state != ANYV_SOCK_LISTENING)
		return sock->state < ANYV_SOCK_OPEN ? -EINVAL : result;
	if (sock->peer_finished)
		return 0;
	if (socket->error)
		return anyv_socket_take_error(socket);
	return sock->state < ANYV_SOCK_OPENING ? -ENOTCONN : sock->read_shut ? 0 : -EAGAIN;
}

static unsigned poll_sock(struct anyv_socket *socket)
{
	struct anyv_sock *sock = anyv_sock_of(socket);
	unsigned events = sock->read_shut ? POLLIN | POLLRDHUP : 0;

	if (sock->state == ANYV_SOCK_LISTENING)
		return sock->ready.first ? POLLIN : 0;
	if (sock->state == ANYV_SOCK_IDLE || (sock->read_shut && sock->write_shut))
		events |= POLLOUT | POLLHUP;
	if (sock->write_shut || sock->peer_closed || sock->state == ANYV_SOCK_ENDED)
		events |= POLLOUT;
	if (sock->state < ANYV_SOCK_OPEN)
		return events;
	return events |
	       (sock->protocol->poll(sock) & (anyv_sock_has_room(sock) ? ~0U : ~(unsigned)POLLOUT));
}

static int shut_sock(struct anyv_socket *socket, int how)
{
	struct anyv_sock *sock = anyv_sock_of(socket);
	int state = anyv_sock_tcp_state(sock);

	if (state == TCP_CLOSE || state == TCP_TIME_WAIT)
		return -ENOTCONN;
	if (state == TCP_SYN_SENT) {
		anyv_sock_abort(sock, ECONNRESET);
	} else if (state != TCP_LISTEN) {
		anyv_sock_shut(sock, how);
	} else if (how != SHUT_WR) {
		anyv_sock_give_up_port(sock);
		sock->state = ANYV_SOCK_IDLE;
	}
	anyv_socket_changed(socket, poll_sock(socket));
	return 0;
}

static int name_sock(struct anyv_socket *socket, bool peer, struct sockaddr_storage *address)
{
	const struct anyv_sock *sock = anyv_sock_of(socket);
	union anyv_sockaddr shown =
		anyv_sockaddr_export(peer ? &sock->peer : &sock->local, socket->family);
	int state = anyv_sock_tcp_state(sock);

	/* accept() names the peer even of a connection that has been reset. */
	if (peer && socket->descriptors &&
	    (state == TCP_CLOSE || state == TCP_TIME_WAIT || state == TCP_SYN_SENT ||
	     state == TCP_LISTEN))
		return -ENOTCONN;
	memcpy(address, &shown, anyv_sockaddr_size(socket->family));
	return (int)anyv_sockaddr_size(socket->family);
}

static int control_sock(struct anyv_socket *socket, unsigned long request, void *argument)
{
	struct anyv_sock *sock = anyv_sock_of(socket);

	return sock->protocol->ioctl ? sock->protocol->ioctl(sock, request, argument) : -ENOTTY;
}

static void close_sock(struct anyv_socket *socket)
{
	anyv_sock_give_up_port(anyv_sock_of(socket));
	anyv_sock_release(anyv_sock_of(socket));
}

static bool inherit_sock(struct anyv_socket *socket)
{
	return anyv_sock_of(socket)->state == ANYV_SOCK_IDLE && !anyv_sock_of(socket)->port;
}

static void reset_sock(struct anyv_socket *socket)
{
	if (anyv_sock_of(socket)->state >= ANYV_SOCK_OPENING)
		anyv_sock_abort(anyv_sock_of(socket), ECONNRESET);
}

const struct anyv_socket_ops anyv_sock_ops = {
	.bind = bind_sock,
	.listen = listen_sock,
	.accept = accept_sock,
	.connect = connect_sock,
	.send = send_sock,
	.receive = receive_sock,
	.shutdown = shut_sock,
	.name = name_sock,
	.set_option = anyv_sock_set_option,
	.get_option = anyv_sock_get_option,
	.ioctl = control_sock,
	.poll = poll_sock,
	.close = close_sock,
	.inherit = inherit_sock,
	.reset = reset_sock,
};

int anyv_sock_make(const struct anyv_sock_protocol *protocol, int family, int number,
		   struct anyv_socket **socket)
{
	struct anyv_sock *sock;

	if (number && number != IPPROTO_TCP)
		return -EPROTONOSUPPORT;
	sock = calloc(1, protocol->size);
	if (!sock)
		return -ENOMEM;
	anyv_socket_init(&sock->socket, &anyv_sock_ops, family, SOCK_STREAM);
	sock->protocol = protocol;
	anyv_sock_default_options(sock);
	anyv_socket_meters_publish(protocol->meters);
	*socket = &sock->socket;
	return 0;
}
