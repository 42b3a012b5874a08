#include "ulp/rsocket/datagram.h"

#include "base/timer.h"
#include "observe/log.h"
#include "ulp/reactor/kept.h"
#include "ulp/rsocket/counters.h"
#include "ulp/rsocket/rsocket.h"

#include <errno.h>
#include <rdma/rsocket.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

/* The peer may have restarted. After this long a pause it is asked for its QP again. Without a
 * pause it is told ours this often, which draws an answer if it does not know us. */
#define STALE_NS 1000000000ULL

enum { UDP_BATCH = 16 };

static struct anyv_rs_datagrams *datagrams_of(struct anyv_socket *socket)
{
	return ANYV_CONTAINER(socket, struct anyv_rs_datagrams, socket);
}

/* With no `io`, it is an answer. */
static int send_udp(struct anyv_rs_datagrams *socket, struct anyv_rs_peer *peer, struct anyv_io *io)
{
	struct anyv_rs_header header = { .source = peer->endpoint->address,
					 .qpn = anyv_queue_qp(peer->endpoint->queue)->qp_num,
					 .answer = !io };
	union anyv_sockaddr to = anyv_sockaddr_export(&peer->address, socket->socket.family);
	uint8_t packet[ANYV_RS_PACKET_SIZE];
	size_t length = anyv_rs_udp_encode(&header, packet);

	if (io)
		length += anyv_io_take(io, packet + length, io->left);
	socket->has_just_answered = !io;
	peer->last_told = anyv_now();
	/* With the kernel's queue full, it is lost like any other datagram. */
	if (sendto(socket->udp.fd, packet, length, MSG_NOSIGNAL, &to.any,
		   anyv_sockaddr_size(to.any.sa_family)) < 0 &&
	    errno != EAGAIN)
		return -errno;
	anyv_rs_count(ANYV_RS_UDP_SENT, io != NULL);
	return 0;
}

static void queue_datagram(struct anyv_rs_datagrams *socket, const union anyv_sockaddr *source,
			   const uint8_t *payload, size_t length)
{
	struct anyv_buffer *buffer = malloc(sizeof(*buffer) + ANYV_RS_MAX_HEADER_SIZE + length);

	if (!buffer)
		return;
	*buffer = (struct anyv_buffer){ .data = (uint8_t *)(buffer + 1) };
	buffer->length = anyv_rs_ud_encode(source, buffer->data);
	memcpy(buffer->data + buffer->length, payload, length);
	buffer->length += (uint32_t)length;
	anyv_list_append(&socket->arrived, &buffer->node);
	socket->arrived_by_udp++;
	anyv_socket_changed(&socket->socket, POLLIN);
}

static void take_packet(struct anyv_rs_datagrams *socket, const union anyv_sockaddr *source,
			const uint8_t *packet, size_t length)
{
	struct anyv_rs_header header;
	const char *broken = length > ANYV_RS_PACKET_SIZE
				     ? "it is longer than 2048 bytes"
				     : anyv_rs_udp_parse(packet, length, &header);
	struct anyv_rs_peer *peer;
	bool is_stranger;

	if (broken) {
		anyv_explain_cause(broken, "rsocket: dropping a UDP datagram: %s", broken);
		anyv_rs_count(ANYV_SOCK_VIOLATIONS, 1);
		return;
	}
	if (!header.answer)
		queue_datagram(socket, source, packet + header.size, length - header.size);
	if (anyv_rs_find_peer(socket, source, &peer))
		return;
	is_stranger = !peer->last_contact;
	anyv_rs_introduce(peer, header.qpn);
	if (!header.answer || is_stranger)
		(void)send_udp(socket, peer, NULL);
}

static bool has_room(const struct anyv_rs_datagrams *socket)
{
	return socket->arrived_by_udp < socket->sizes.receive_queue;
}

/* Not before the socket's first use, so that a forked child can take over one that is only bound.
 * While the program lags, datagrams wait in the kernel. */
static int serve(struct anyv_rs_datagrams *socket)
{
	socket->serving = true;
	return anyv_reactor_watch(anyv_sockets_reactor(), &socket->udp,
				  has_room(socket) ? EPOLLIN : 0);
}

static void read_udp(struct anyv_source *udp, uint32_t events)
{
	struct anyv_rs_datagrams *socket = ANYV_CONTAINER(udp, struct anyv_rs_datagrams, udp);

	(void)events;
	for (int i = 0; i < UDP_BATCH && has_room(socket); i++) {
		uint8_t packet[ANYV_RS_PACKET_SIZE];
		union anyv_sockaddr from = { .v6 = { 0 } }, source;
		socklen_t size = sizeof(from);
		ssize_t length =
			recvfrom(udp->fd, packet, sizeof(packet), MSG_TRUNC, &from.any, &size);

		if (length < 0 && errno != EAGAIN && !socket->has_just_answered) {
			socket->socket.error = errno;
			anyv_socket_changed(&socket->socket, POLLERR);
		}
		if (length < 0)
			break;
		if (!anyv_sockaddr_import(&source, socket->socket.family, &from.any, size))
			take_packet(socket, &source, packet, (size_t)length);
	}
	(void)serve(socket);
}

static int datagram_name(struct anyv_socket *base, bool peer, struct sockaddr_storage *address)
{
	socklen_t length = sizeof(*address);
	int fd = datagrams_of(base)->udp.fd;

	if (peer ? getpeername(fd, (struct sockaddr *)address, &length)
		 : getsockname(fd, (struct sockaddr *)address, &length))
		return -errno;
	return (int)length;
}

static int datagram_bind(struct anyv_socket *base, const struct sockaddr *address, socklen_t length)
{
	return bind(datagrams_of(base)->udp.fd, address, length) ? -errno : 0;
}

static int datagram_connect(struct anyv_socket *base, const struct sockaddr *address,
			    socklen_t length)
{
	struct anyv_rs_datagrams *socket = datagrams_of(base);
	struct sockaddr_storage peer = { 0 };
	int size;

	if (connect(socket->udp.fd, address, length))
		return -errno;
	socket->connected.any.sa_family = AF_UNSPEC;
	size = datagram_name(base, true, &peer);
	return size < 0 ? 0
			: anyv_sockaddr_import(&socket->connected, base->family,
					       (struct sockaddr *)&peer, (socklen_t)size);
}

static int find_destination(struct anyv_rs_datagrams *socket, const struct msghdr *message,
			    struct anyv_rs_peer **peer)
{
	union anyv_sockaddr to = socket->connected;
	int family = socket->socket.family, error = 0;

	if (message->msg_name && message->msg_namelen)
		error = anyv_sockaddr_import(&to, family, message->msg_name, message->msg_namelen);
	if (error || !to.any.sa_family)
		return error ? error : -EDESTADDRREQ;
	/* Headers carry the port, so it is chosen now. One that is bound already refuses. */
	if (!socket->endpoints.first)
		(void)bind(socket->udp.fd,
			   &(union anyv_sockaddr){ .v6.sin6_family = (sa_family_t)family }.any,
			   anyv_sockaddr_size((sa_family_t)family));
	return anyv_rs_find_peer(socket, &to, peer);
}

static ssize_t datagram_send(struct anyv_socket *base, struct anyv_io *io)
{
	struct anyv_rs_datagrams *socket = datagrams_of(base);
	uint8_t header[ANYV_RS_MAX_HEADER_SIZE];
	size_t length = io->left;
	struct anyv_rs_peer *peer;
	uint64_t now = anyv_now();
	int error = base->error ? anyv_socket_take_error(base) : serve(socket);

	if (socket->write_shut || io->flags & MSG_OOB)
		return socket->write_shut ? -EPIPE : -EOPNOTSUPP;
	if (!error)
		error = find_destination(socket, io->message, &peer);
	if (error)
		return error;
	if (length > anyv_rs_largest_payload(peer->address.any.sa_family))
		return -EMSGSIZE;
	if (now > peer->last_contact + STALE_NS)
		peer->qpn = 0;
	peer->last_contact = now;
	if (peer->qpn && now > peer->last_told + STALE_NS)
		(void)send_udp(socket, peer, NULL);
	if (peer->qpn && peer->ah &&
	    length + anyv_rs_ud_encode(&peer->endpoint->address, header) <= peer->endpoint->mtu)
		error = anyv_rs_send_ud(peer, io);
	else
		error = send_udp(socket, peer, io);
	return error ? error : (ssize_t)length;
}

static void discard_first(struct anyv_rs_datagrams *socket)
{
	struct anyv_buffer *buffer =
		ANYV_CONTAINER(anyv_list_pop(&socket->arrived), struct anyv_buffer, node);

	if (buffer->owner) {
		anyv_rs_repost(buffer);
	} else {
		socket->arrived_by_udp--;
		free(buffer);
	}
}

static ssize_t datagram_receive(struct anyv_socket *base, struct anyv_io *io)
{
	struct anyv_rs_datagrams *socket = datagrams_of(base);
	int error = base->error ? anyv_socket_take_error(base) : serve(socket);
	struct anyv_rs_header header;
	union anyv_sockaddr source;
	struct anyv_buffer *buffer;
	size_t length, copied;

	if (error)
		return error;
	if (!socket->arrived.first)
		return socket->read_shut ? 0 : -EAGAIN;
	buffer = ANYV_CONTAINER(socket->arrived.first, struct anyv_buffer, node);
	anyv_rs_ud_parse(buffer->data + buffer->offset, buffer->length, &header);
	source = anyv_sockaddr_export(&header.source, base->family);
	anyv_io_name(io, &source, anyv_sockaddr_size(source.any.sa_family));
	length = buffer->length - header.size;
	copied = anyv_io_put(io, buffer->data + buffer->offset + header.size, length);
	if (copied < length)
		io->message->msg_flags |= MSG_TRUNC;
	if (!(io->flags & MSG_PEEK)) {
		discard_first(socket);
		anyv_rs_count(ANYV_RS_DATAGRAMS_RECEIVED, 1);
		(void)serve(socket);
	}
	return (ssize_t)(io->flags & MSG_TRUNC ? length : copied);
}

static int datagram_shutdown(struct anyv_socket *base, int how)
{
	struct anyv_rs_datagrams *socket = datagrams_of(base);

	socket->read_shut |= how != SHUT_WR;
	socket->write_shut |= how != SHUT_RD;
	anyv_socket_changed(base, POLLIN | POLLOUT);
	return socket->connected.any.sa_family ? 0 : -ENOTCONN;
}

static int datagram_set_option(struct anyv_socket *base, int level, int name, const void *value,
			       socklen_t length)
{
	struct anyv_rs_datagrams *socket = datagrams_of(base);
	int error = anyv_rs_set_size(&socket->sizes, socket->endpoints.first, level, name, value,
				     length);

	if (level == SOL_RDMA)
		return error;
	return setsockopt(socket->udp.fd, level, name, value, length) ? -errno : 0;
}

static int datagram_get_option(struct anyv_socket *base, int level, int name, void *value,
			       socklen_t *length)
{
	struct anyv_rs_datagrams *socket = datagrams_of(base);
	int error = anyv_rs_get_size(&socket->sizes, level, name, value, length);

	if (error != -ENOPROTOOPT || level == SOL_RDMA)
		return error;
	return getsockopt(socket->udp.fd, level, name, value, length) ? -errno : 0;
}

static unsigned datagram_poll(struct anyv_socket *base)
{
	struct anyv_rs_datagrams *socket = datagrams_of(base);

	(void)serve(socket);
	return (socket->arrived.first || socket->read_shut ? POLLIN : 0) |
	       (anyv_rs_can_send_ud(socket) ? POLLOUT : 0) |
	       (socket->read_shut && socket->write_shut ? POLLHUP : 0);
}

static void datagram_close(struct anyv_socket *base)
{
	struct anyv_rs_datagrams *socket = datagrams_of(base);

	(void)anyv_reactor_watch(anyv_sockets_reactor(), &socket->udp, 0);
	anyv_kept_close(&socket->udp.fd);
	socket->closed = true;
	while (socket->arrived.first)
		discard_first(socket);
	anyv_rs_close_paths(socket);
	free(socket);
}

static bool datagram_inherit(struct anyv_socket *base)
{
	struct anyv_rs_datagrams *socket = datagrams_of(base);

	if (socket->serving)
		anyv_kept_close(
			&socket->udp.fd); /* or the child would keep the parent's port taken */
	return !socket->serving;
}

int anyv_rs_make_datagram(int family, int type, int protocol, struct anyv_socket **made)
{
	static const struct anyv_socket_ops ops = {
		.bind = datagram_bind,
		.connect = datagram_connect,
		.send = datagram_send,
		.receive = datagram_receive,
		.shutdown = datagram_shutdown,
		.name = datagram_name,
		.set_option = datagram_set_option,
		.get_option = datagram_get_option,
		.poll = datagram_poll,
		.close = datagram_close,
		.inherit = datagram_inherit,
	};
	struct anyv_rs_datagrams *socket;
	int fd;

	if (protocol && protocol != IPPROTO_UDP)
		return -EPROTONOSUPPORT;
	fd = anyv_rs_udp_socket(family);
	if (fd < 0 || (fd = anyv_kept_open(fd)) < 0)
		return fd < -1 ? fd : -EMFILE;
	socket = calloc(1, sizeof(*socket));
	if (!socket) {
		anyv_kept_close(&fd);
		return -ENOMEM;
	}
	anyv_socket_init(&socket->socket, &ops, family, type);
	socket->udp = (struct anyv_source){ .fd = fd, .ready = read_udp };
	socket->sizes = anyv_rs_default_sizes();
	anyv_socket_meters_publish(&anyv_rs_meters);
	*made = &socket->socket;
	return 0;
}
