#include "ulp/rsocket/stream.h"

#include "observe/log.h"
#include "ulp/rsocket/address.h"
#include "ulp/rsocket/counters.h"
#include "ulp/rsocket/rsocket.h"

#include <errno.h>
#include <stdlib.h>

/* A refused request is not repeated as a dropped SYN is, so a small backlog is raised to this. */
enum { LEAST_BACKLOG = 1024 };

static struct anyv_rs_stream *child_of(struct anyv_node *node)
{
	return ANYV_CONTAINER(node, struct anyv_rs_stream, node);
}

static void leave_listener(struct anyv_rs_stream *child)
{
	struct anyv_rs_stream *listener = child->listener;

	anyv_list_remove(child->state == ANYV_RS_OPENING ? &listener->opening : &listener->ready,
			 &child->node);
	listener->children--;
	child->listener = NULL;
}

static void note_address(union anyv_sockaddr *address, const struct sockaddr *from)
{
	if (from->sa_family == AF_INET || from->sa_family == AF_INET6)
		memcpy(address, from, anyv_sockaddr_size(from->sa_family));
}

static void become_open(struct anyv_rs_stream *stream)
{
	struct anyv_rs_stream *listener = stream->listener;

	stream->state = ANYV_RS_OPEN;
	note_address(&stream->local, rdma_get_local_addr(stream->channel.conn.id));
	note_address(&stream->peer, rdma_get_peer_addr(stream->channel.conn.id));
	anyv_rs_configure_connection(stream);
	if (!listener)
		return;
	anyv_list_remove(&listener->opening, &stream->node);
	anyv_list_append(&listener->ready, &stream->node);
	anyv_socket_changed(&listener->socket, POLLIN);
}

static void channel_changed(struct anyv_rs_channel *channel, unsigned events)
{
	struct anyv_rs_stream *stream = ANYV_CONTAINER(channel, struct anyv_rs_stream, channel);

	if (stream->state == ANYV_RS_OPENING && channel->connected)
		become_open(stream);
	if (!stream->orphan)
		anyv_socket_changed(&stream->socket, events);
}

static void destroy(struct anyv_rs_stream *stream)
{
	anyv_rs_channel_free(&stream->channel);
	free(stream);
}

static void channel_closed(struct anyv_rs_channel *channel, int error)
{
	struct anyv_rs_stream *stream = ANYV_CONTAINER(channel, struct anyv_rs_stream, channel);

	if (stream->orphan) {
		anyv_sockets_linger(-1);
		destroy(stream);
		return;
	}
	if (stream->state == ANYV_RS_OPEN) {
		stream->state = ANYV_RS_ENDED;
	} else if (stream->listener) {
		leave_listener(stream);
		destroy(stream);
		return;
	} else {
		anyv_rs_channel_free(channel);
		*channel = (struct anyv_rs_channel){ 0 };
		stream->state = ANYV_RS_IDLE;
		error = error ? error : -ECONNRESET;
	}
	stream->socket.error = -error;
	anyv_socket_changed(&stream->socket, POLLIN | POLLOUT | POLLRDHUP | POLLHUP);
}

static void start_opening(struct anyv_rs_stream *stream, const struct anyv_rs_hello *request)
{
	stream->state = ANYV_RS_OPENING;
	stream->channel.conn.reactor = anyv_sockets_reactor();
	stream->channel.changed = channel_changed;
	stream->channel.closed = channel_closed;
	anyv_rs_channel_init(&stream->channel, &stream->options.sizes, request);
}

static bool admit(struct anyv_rs_stream *listener, const struct rdma_cm_event *request)
{
	struct anyv_rs_hello hello;
	const char *broken = anyv_rs_hello_parse(request->param.conn.private_data,
						 request->param.conn.private_data_len, &hello);
	struct anyv_socket *socket;
	struct anyv_rs_stream *child;

	if (broken) {
		anyv_explain_cause(broken, "rsocket: rejecting a connection request: %s", broken);
		anyv_rs_count(ANYV_RS_PROTOCOL_ERRORS, 1);
		return false;
	}
	if (listener->children >= listener->backlog) {
		anyv_explain("rsocket: rejecting a connection request: %u already wait for raccept",
			     listener->children);
		return false;
	}
	if (anyv_rs_make_stream(listener->socket.family, SOCK_STREAM, 0, &socket))
		return false;
	child = anyv_rs_stream_of(socket);
	child->options = listener->options;
	child->listener = listener;
	listener->children++;
	anyv_list_append(&listener->opening, &child->node);
	start_opening(child, &hello);
	anyv_conn_accept(&child->channel.conn, request);
	return true;
}

static void take_request(struct anyv_id_handler *handler, const struct rdma_cm_event *event)
{
	if (event->event != RDMA_CM_EVENT_CONNECT_REQUEST ||
	    admit(ANYV_CONTAINER(handler, struct anyv_rs_stream, handler), event))
		return;
	rdma_reject(event->id, NULL, 0);
	rdma_destroy_id(event->id);
}

static void drop_id(struct anyv_rs_stream *stream)
{
	if (stream->id)
		rdma_destroy_id(stream->id);
	stream->id = NULL;
}

/* Binds it too, unless `address` is NULL. */
static int make_id(struct anyv_rs_stream *stream, union anyv_sockaddr *address)
{
	int error = anyv_reactor_create_id(anyv_sockets_reactor(), &stream->handler, RDMA_PS_TCP,
					   &stream->id);

	if (!error)
		error = anyv_rs_configure_id(stream);
	if (!error && address && rdma_bind_addr(stream->id, &address->any))
		error = errno == ENODEV ? -EADDRNOTAVAIL : -errno;
	if (error)
		drop_id(stream);
	else if (address)
		note_address(&stream->local, rdma_get_local_addr(stream->id));
	return error;
}

static int stream_bind(struct anyv_socket *socket, const struct sockaddr *given, socklen_t length)
{
	struct anyv_rs_stream *stream = anyv_rs_stream_of(socket);
	union anyv_sockaddr address;
	int error = anyv_sockaddr_import(&address, socket->family, given, length);

	if (error)
		return error;
	return stream->id || stream->state != ANYV_RS_IDLE ? -EINVAL : make_id(stream, &address);
}

static int stream_listen(struct anyv_socket *socket, int backlog)
{
	struct anyv_rs_stream *stream = anyv_rs_stream_of(socket);
	union anyv_sockaddr any = { .v6 = { .sin6_family = (sa_family_t)socket->family } };
	int error;

	if (stream->state > ANYV_RS_LISTENING)
		return -EINVAL;
	stream->backlog = (unsigned)ANYV_MAX(backlog, LEAST_BACKLOG);
	if (stream->state == ANYV_RS_LISTENING)
		return 0;
	error = stream->id ? 0 : make_id(stream, &any);
	if (error)
		return error;
	if (rdma_listen(stream->id, LEAST_BACKLOG))
		return -errno;
	stream->state = ANYV_RS_LISTENING;
	return 0;
}

static int stream_accept(struct anyv_socket *socket, struct anyv_socket **accepted)
{
	struct anyv_rs_stream *stream = anyv_rs_stream_of(socket), *child;

	if (stream->state != ANYV_RS_LISTENING)
		return -EINVAL;
	if (!stream->ready.first)
		return -EAGAIN;
	child = child_of(stream->ready.first);
	leave_listener(child);
	*accepted = &child->socket;
	return 0;
}

static int stream_connect(struct anyv_socket *socket, const struct sockaddr *given,
			  socklen_t length)
{
	struct anyv_rs_stream *stream = anyv_rs_stream_of(socket);
	struct anyv_conn *conn = &stream->channel.conn;
	int error;

	if (stream->state != ANYV_RS_IDLE)
		return stream->state == ANYV_RS_OPENING ? -EALREADY : -EISCONN;
	if (socket->error)
		return anyv_socket_take_error(socket);
	error = anyv_sockaddr_import(&stream->peer, socket->family, given, length);
	if (!error && !stream->id)
		error = make_id(stream, NULL);
	if (error)
		return error;
	start_opening(stream, NULL);
	conn->id = stream->id;
	conn->path = stream->path_size ? stream->path : NULL;
	conn->path_size = stream->path_size;
	stream->id = NULL;
	anyv_conn_dial(conn, RDMA_PS_TCP, NULL, &stream->peer.any);
	return -EINPROGRESS;
}

int anyv_rs_send_error(struct anyv_rs_stream *stream)
{
	if (anyv_likely(anyv_rs_is_open(&stream->channel)))
		return 0;
	if (stream->socket.error)
		return anyv_socket_take_error(&stream->socket);
	return stream->state == ANYV_RS_OPENING ? -EAGAIN : -EPIPE;
}

static ssize_t stream_send(struct anyv_socket *socket, struct anyv_io *io)
{
	struct anyv_rs_stream *stream = anyv_rs_stream_of(socket);
	int error = io->flags & MSG_OOB ? -EOPNOTSUPP : anyv_rs_send_error(stream);
	size_t wanted = io->left;

	if (error)
		return error;
	while (io->left && anyv_rs_is_open(&stream->channel)) {
		struct iovec room = anyv_rs_room(&stream->channel);

		if (!room.iov_len)
			break;
		anyv_rs_post(&stream->channel,
			     (uint32_t)anyv_io_take(io, room.iov_base, room.iov_len));
	}
	return wanted && io->left == wanted ? -EAGAIN : (ssize_t)(wanted - io->left);
}

static bool reading_has_ended(const struct anyv_rs_stream *stream)
{
	return stream->channel.window.ended || stream->read_shut || stream->state == ANYV_RS_ENDED;
}

static ssize_t stream_receive(struct anyv_socket *socket, struct anyv_io *io)
{
	struct anyv_rs_stream *stream = anyv_rs_stream_of(socket);
	struct anyv_rs_channel *channel = &stream->channel;
	size_t done = 0;

	if (io->flags & MSG_OOB)
		return -EINVAL;
	while (io->left && done < anyv_rs_readable(channel)) {
		struct iovec part = anyv_rs_unread(channel, done);

		if (io->flags & MSG_TRUNC)
			done += anyv_io_skip(io, part.iov_len);
		else
			done += anyv_io_put(io, part.iov_base, part.iov_len);
	}
	if (done && !(io->flags & MSG_PEEK))
		anyv_rs_consume(channel, done);
	if (anyv_likely(done) || anyv_rs_readable(channel))
		return (ssize_t)done;
	if (socket->error)
		return anyv_socket_take_error(socket);
	if (stream->state < ANYV_RS_OPENING)
		return -ENOTCONN;
	return reading_has_ended(stream) || !io->left ? 0 : -EAGAIN;
}

void anyv_rs_hang_up(struct anyv_rs_stream *stream)
{
	if (stream->socket.linger.l_onoff && !stream->socket.linger.l_linger)
		anyv_conn_close(&stream->channel.conn, 0);
	anyv_rs_shutdown(&stream->channel, true);
}

static void abandon(struct anyv_rs_stream *stream)
{
	if (stream->state != ANYV_RS_OPENING && stream->state != ANYV_RS_OPEN) {
		destroy(stream);
		return;
	}
	stream->orphan = true;
	anyv_sockets_linger(+1);
	anyv_rs_hang_up(stream);
	anyv_rs_revoke_mappings(&stream->channel);
}

static void abandon_all(struct anyv_list *children)
{
	anyv_list_for_each (node, children) {
		leave_listener(child_of(node));
		abandon(child_of(node));
	}
}

static void stop_listening(struct anyv_rs_stream *stream)
{
	drop_id(stream);
	abandon_all(&stream->opening);
	abandon_all(&stream->ready);
	stream->state = ANYV_RS_IDLE;
}

static int stream_shutdown(struct anyv_socket *socket, int how)
{
	struct anyv_rs_stream *stream = anyv_rs_stream_of(socket);

	if (stream->state == ANYV_RS_IDLE)
		return -ENOTCONN;
	if (stream->state == ANYV_RS_LISTENING) {
		if (how != SHUT_WR)
			stop_listening(stream);
	} else {
		stream->read_shut |= how != SHUT_WR && stream->channel.connected;
		if (how != SHUT_RD || stream->channel.said_shutdown)
			anyv_rs_shutdown(&stream->channel, stream->read_shut);
	}
	anyv_socket_changed(socket, POLLIN | POLLOUT | POLLRDHUP);
	return 0;
}

static int stream_name(struct anyv_socket *socket, bool peer, struct sockaddr_storage *address)
{
	struct anyv_rs_stream *stream = anyv_rs_stream_of(socket);
	union anyv_sockaddr shown;

	if (peer && !stream->channel.connected)
		return -ENOTCONN;
	if (stream->state == ANYV_RS_OPENING && stream->channel.conn.id)
		note_address(&stream->local, rdma_get_local_addr(stream->channel.conn.id));
	shown = anyv_sockaddr_export(peer ? &stream->peer : &stream->local, socket->family);
	memcpy(address, &shown, sizeof(shown));
	return (int)anyv_sockaddr_size(shown.any.sa_family);
}

static unsigned stream_poll(struct anyv_socket *socket)
{
	struct anyv_rs_stream *stream = anyv_rs_stream_of(socket);
	struct anyv_rs_channel *channel = &stream->channel;
	unsigned events = anyv_rs_readable(channel) ? POLLIN : 0;

	if (stream->state == ANYV_RS_IDLE)
		return POLLOUT | POLLHUP;
	if (stream->state < ANYV_RS_OPEN)
		return stream->ready.first ? POLLIN : 0;
	if (!anyv_rs_is_open(channel) || anyv_rs_room(channel).iov_len)
		events |= POLLOUT;
	if (reading_has_ended(stream))
		events |= POLLIN | POLLRDHUP;
	/* As on TCP, the peer's orderly close alone is no hang-up. */
	if (reading_has_ended(stream) && (channel->said_shutdown || channel->failed))
		events |= POLLHUP;
	return events;
}

static void stream_close(struct anyv_socket *socket)
{
	struct anyv_rs_stream *stream = anyv_rs_stream_of(socket);

	if (stream->state <= ANYV_RS_LISTENING)
		stop_listening(stream);
	abandon(stream);
}

static bool stream_inherit(struct anyv_socket *socket)
{
	return anyv_rs_stream_of(socket)->state == ANYV_RS_IDLE && !anyv_rs_stream_of(socket)->id;
}

const struct anyv_socket_ops anyv_rs_stream_ops = {
	.bind = stream_bind,
	.listen = stream_listen,
	.accept = stream_accept,
	.connect = stream_connect,
	.send = stream_send,
	.receive = stream_receive,
	.shutdown = stream_shutdown,
	.name = stream_name,
	.set_option = anyv_rs_stream_set_option,
	.get_option = anyv_rs_stream_get_option,
	.poll = stream_poll,
	.close = stream_close,
	.inherit = stream_inherit,
};

int anyv_rs_make_stream(int family, int type, int protocol, struct anyv_socket **socket)
{
	struct anyv_rs_stream *stream;

	if (protocol && protocol != IPPROTO_TCP)
		return -EPROTONOSUPPORT;
	stream = calloc(1, sizeof(*stream));
	if (!stream)
		return -ENOMEM;
	anyv_socket_init(&stream->socket, &anyv_rs_stream_ops, family, type);
	stream->options = anyv_rs_default_options();
	stream->handler.event = take_request;
	anyv_rs_publish_counters();
	*socket = &stream->socket;
	return 0;
}
