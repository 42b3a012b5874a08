#include "ulp/rsocket/channel.h"

#include "ulp/rsocket/counters.h"
#include "ulp/rsocket/rsocket.h"

#include <endian.h>
#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/mman.h>

enum {
	QUARTERS = 4,
	/* Receives for the messages that need no credit. Beyond them the peer's QP retries. */
	SPARE_RECEIVES = 16,
	/* Short enough for the reader's copy to overlap with ours. */
	LONGEST_MESSAGE = 64 << 10,
};

#define CHANNEL_OF(pointer, member) ANYV_CONTAINER(pointer, struct anyv_rs_channel, member)

static size_t ring_size(const struct anyv_rs_channel *channel)
{
	return (size_t)channel->window.segment_size * ANYV_RS_SEGMENTS;
}

static struct anyv_rs_span *table(const struct anyv_rs_channel *channel)
{
	return (void *)(channel->inbound.bytes + ring_size(channel));
}

static struct anyv_rs_span segment_span(const struct anyv_rs_channel *channel, uint32_t segment)
{
	uint32_t size = channel->window.segment_size;

	return (struct anyv_rs_span){ (uintptr_t)channel->inbound.bytes + (size_t)segment * size,
				      channel->inbound_region->rkey, size };
}

static void post(struct anyv_rs_channel *channel, const struct ibv_send_wr *write)
{
	if (anyv_queue_send(channel->sock.conn.queue, write))
		anyv_conn_close(&channel->sock.conn, -ECONNRESET);
}

void anyv_rs_post_entry(struct anyv_rs_channel *channel, uint32_t message, uint64_t place,
			const void *entry, uint32_t size)
{
	const struct anyv_rs_span *remote = &channel->window.peer.table;
	struct ibv_sge payload = { .addr = (uintptr_t)entry, .length = size };

	post(channel, &(struct ibv_send_wr){ .sg_list = &payload,
					     .num_sge = size != 0,
					     .opcode = IBV_WR_RDMA_WRITE_WITH_IMM,
					     .send_flags = IBV_SEND_INLINE,
					     .imm_data = htobe32(message),
					     .wr.rdma = { remote->address + place, remote->key } });
}

static void send_updates(struct anyv_rs_channel *channel)
{
	struct anyv_rs_update update;

	while (anyv_sock_is_live(&channel->sock) && !channel->said_disconnect &&
	       anyv_rs_window_update(&channel->window, &update)) {
		struct anyv_rs_span span = anyv_rs_span_order(segment_span(channel, update.segment),
							      channel->window.peer.big_endian);

		anyv_rs_post_entry(channel, update.message, (uint64_t)update.slot * sizeof(span),
				   &span, update.grants ? sizeof(span) : 0);
		anyv_sock_count(&channel->sock, ANYV_RS_CREDIT_UPDATES, 1);
	}
}

static void take_effect(struct anyv_rs_channel *channel, uint32_t message)
{
	const struct anyv_rs_mapping *mappings = (void *)(table(channel) + ANYV_RS_SEGMENTS);
	struct anyv_sock *sock = &channel->sock;

	switch (message >> ANYV_RS_VALUE_BITS) {
	case ANYV_RS_DATA:
		anyv_socket_changed(&sock->socket, POLLIN);
		break;
	case ANYV_RS_MAPPED:
		channel->peer_mappings[(uint16_t)message] = mappings[(uint16_t)message];
		break;
	default:
		sock->peer_closed = channel->window.gone;
		if (channel->window.ended && !sock->peer_finished)
			anyv_sock_peer_finished(sock);
		anyv_socket_changed(&sock->socket, POLLOUT);
	}
}

static void take_message(struct anyv_request *request, const struct ibv_wc *wc)
{
	struct anyv_rs_channel *channel = CHANNEL_OF(request, receive);
	uint32_t message = be32toh(wc->imm_data);
	const char *broken = "a message is not an RDMA write with immediate data";

	if (wc->status != IBV_WC_SUCCESS) {
		anyv_conn_close(&channel->sock.conn, -ECONNRESET);
		return;
	}
	if (channel->sock.broken)
		return;
	anyv_sock_heard(&channel->sock);
	if (wc->opcode == IBV_WC_RECV_RDMA_WITH_IMM)
		broken = anyv_rs_window_hear(&channel->window, message);
	if (broken) {
		anyv_sock_violation(&channel->sock, broken);
		return;
	}
	if (channel->sock.conn.state != ANYV_CONN_CLOSING &&
	    anyv_queue_receive(channel->sock.conn.queue, request, NULL, 0))
		anyv_conn_close(&channel->sock.conn, -ECONNRESET);
	send_updates(channel);
	take_effect(channel, message);
}

static size_t readable(const struct anyv_rs_channel *channel)
{
	return channel->window.arrived - channel->window.read;
}

static ssize_t receive(struct anyv_sock *sock, struct anyv_io *io)
{
	struct anyv_rs_channel *channel = anyv_rs_channel_of(sock);
	size_t done = 0;

	if (io->flags & MSG_OOB)
		return -EINVAL;
	if (io->left && !readable(channel))
		return -EAGAIN;
	while (io->left && done < readable(channel)) {
		size_t start = (channel->window.read + done) % ring_size(channel);
		size_t length = ANYV_MIN(readable(channel) - done, ring_size(channel) - start);

		done += io->flags & MSG_TRUNC
				? anyv_io_skip(io, length)
				: anyv_io_put(io, channel->inbound.bytes + start, length);
	}
	if (!(io->flags & MSG_PEEK)) {
		channel->window.read += done;
		anyv_sock_count(&channel->sock, ANYV_RS_RECEIVED_BYTES, done);
		send_updates(channel);
	}
	return (ssize_t)done;
}

static void finish_write(struct anyv_request *request, const struct ibv_wc *wc)
{
	struct anyv_rs_channel *channel = CHANNEL_OF(request, write);

	if (wc->status != IBV_WC_SUCCESS)
		anyv_conn_close(&channel->sock.conn, -ECONNRESET);
	anyv_sock_delivered(&channel->sock);
}

static void reclaim_quarter(struct anyv_request *request, const struct ibv_wc *wc)
{
	struct anyv_rs_channel *channel = CHANNEL_OF(request, reclaim);

	finish_write(&channel->write, wc);
	if (channel->quarters_in_flight-- == QUARTERS)
		anyv_socket_changed(&channel->sock.socket, POLLOUT);
}

static uint8_t *staging_cursor(const struct anyv_rs_channel *channel)
{
	return (uint8_t *)channel->staging->addr +
	       (size_t)channel->quarter * channel->quarter_size + channel->quarter_used;
}

struct iovec anyv_rs_staging_room(struct anyv_rs_channel *channel)
{
	if (channel->quarters_in_flight == QUARTERS)
		return (struct iovec){ 0 };
	return (struct iovec){ staging_cursor(channel),
			       ANYV_MIN(channel->quarter_size - channel->quarter_used,
					LONGEST_MESSAGE) };
}

void anyv_rs_post_staged(struct anyv_rs_channel *channel, struct ibv_send_wr *write,
			 uint32_t length)
{
	struct ibv_sge payload = { (uintptr_t)staging_cursor(channel), length,
				   channel->staging->lkey };
	struct ibv_send_wr complete = *write;

	complete.sg_list = &payload;
	complete.num_sge = 1;
	complete.wr_id = (uintptr_t)&channel->write;
	complete.send_flags =
		IBV_SEND_SIGNALED | (length <= channel->sizes.inline_size ? IBV_SEND_INLINE : 0);
	channel->quarter_used += (uint32_t)anyv_align_up(length, ANYV_CACHE_LINE);
	if (channel->quarter_used == channel->quarter_size) {
		complete.wr_id = (uintptr_t)&channel->reclaim;
		channel->quarter = (channel->quarter + 1) % QUARTERS;
		channel->quarter_used = 0;
		channel->quarters_in_flight++;
	}
	post(channel, &complete);
	anyv_sock_posted(&channel->sock, length);
}

/* A span's length is written last. The peer leaves its slot alone until we have filled it. */
static void take_next_span(struct anyv_rs_channel *channel)
{
	struct anyv_rs_span *slot = &table(channel)[channel->next_slot];
	uint32_t length = __atomic_load_n(&slot->length, __ATOMIC_ACQUIRE);

	if (!length)
		return;
	channel->target = (struct anyv_rs_span){ slot->address, slot->key, length };
	slot->length = 0;
	channel->next_slot = (channel->next_slot + 1) % ANYV_RS_SEGMENTS;
}

/* Where the next message's bytes go; empty while there is no room. */
static struct iovec find_room(struct anyv_rs_channel *channel)
{
	struct iovec room = anyv_rs_staging_room(channel);

	if (!channel->target.length)
		take_next_span(channel);
	room.iov_len = channel->window.sent == channel->window.limit
			       ? 0
			       : ANYV_MIN(room.iov_len, channel->target.length);
	return room;
}

static void post_data(struct anyv_rs_channel *channel, uint32_t length)
{
	struct ibv_send_wr write = { .opcode = IBV_WR_RDMA_WRITE_WITH_IMM,
				     .imm_data = htobe32(anyv_rs_message(ANYV_RS_DATA, length)),
				     .wr.rdma = { channel->target.address, channel->target.key } };

	channel->target.address += length;
	channel->target.length -= length;
	channel->window.sent++;
	anyv_sock_count(&channel->sock, ANYV_RS_SENT_BYTES, length);
	anyv_rs_post_staged(channel, &write, length);
}

static ssize_t send_bytes(struct anyv_sock *sock, struct anyv_io *io)
{
	struct anyv_rs_channel *channel = anyv_rs_channel_of(sock);
	size_t wanted = io->left;

	if (io->flags & MSG_OOB)
		return -EOPNOTSUPP;
	while (io->left && anyv_sock_is_live(sock)) {
		struct iovec room = find_room(channel);
		size_t most = room.iov_len ? anyv_sock_allowance(sock, io) : 0;

		if (!most)
			break;
		post_data(channel,
			  (uint32_t)anyv_io_take(io, room.iov_base, ANYV_MIN(room.iov_len, most)));
	}
	return io->left == wanted ? -EAGAIN : (ssize_t)(wanted - io->left);
}

static unsigned poll_channel(struct anyv_sock *sock)
{
	struct anyv_rs_channel *channel = anyv_rs_channel_of(sock);

	return (readable(channel) ? POLLIN : 0U) |
	       (anyv_sock_is_live(sock) && find_room(channel).iov_len ? POLLOUT : 0U);
}

static void finish_farewell(struct anyv_request *request, const struct ibv_wc *wc)
{
	struct anyv_rs_channel *channel = CHANNEL_OF(request, farewell);

	(void)wc;
	if (--channel->farewells)
		return;
	anyv_sock_finish_delivered(&channel->sock);
	if (channel->said_disconnect)
		anyv_conn_close(&channel->sock.conn, 0);
	anyv_socket_changed(&channel->sock.socket, 0);
}

static void say_farewell(struct anyv_rs_channel *channel, enum anyv_rs_control control)
{
	channel->farewells++;
	channel->said_disconnect = control == ANYV_RS_DISCONNECT;
	anyv_sock_finish_sent(&channel->sock);
	post(channel, &(struct ibv_send_wr){
			      .wr_id = (uintptr_t)&channel->farewell,
			      .opcode = IBV_WR_RDMA_WRITE_WITH_IMM,
			      .send_flags = IBV_SEND_SIGNALED,
			      .imm_data = htobe32(anyv_rs_message(ANYV_RS_CONTROL, control)) });
}

static void serve(struct anyv_sock *sock)
{
	struct anyv_rs_channel *channel = anyv_rs_channel_of(sock);

	send_updates(channel);
	if (!sock->write_shut || channel->said_disconnect)
		return;
	if (sock->peer_closed)
		anyv_conn_close(&sock->conn, 0);
	else if (sock->read_shut || !sock->finish_sent)
		say_farewell(channel, sock->read_shut ? ANYV_RS_DISCONNECT : ANYV_RS_SHUTDOWN);
}

static int open_staging(struct anyv_rs_channel *channel)
{
	size_t size = (size_t)channel->quarter_size * QUARTERS;
	void *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	int error;

	if (bytes == MAP_FAILED)
		return -errno;
	channel->staging = ibv_reg_mr(channel->sock.conn.pd, bytes, size, 0);
	if (channel->staging)
		return 0;
	error = -errno;
	munmap(bytes, size);
	return error;
}

static int open_inbound(struct anyv_rs_channel *channel)
{
	size_t mappings = channel->sizes.mappings;
	size_t size = ring_size(channel) + ANYV_RS_SEGMENTS * sizeof(struct anyv_rs_span) +
		      mappings * sizeof(struct anyv_rs_mapping);
	int error = anyv_rs_memory_open(&channel->inbound, size);

	if (error)
		return error;
	if (mappings) {
		channel->peer_mappings = calloc(mappings, sizeof(struct anyv_rs_mapping));
		if (!channel->peer_mappings)
			return -ENOMEM;
	}
	channel->inbound_region = ibv_reg_mr(channel->sock.conn.pd, channel->inbound.bytes, size,
					     IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
	return channel->inbound_region ? 0 : -errno;
}

static int prepare(struct anyv_sock *sock, struct rdma_conn_param *param)
{
	struct anyv_rs_channel *channel = anyv_rs_channel_of(sock);
	const struct anyv_conn *conn = &sock->conn;
	struct anyv_rs_hello hello = { .big_endian = BYTE_ORDER == BIG_ENDIAN,
				       .credits = channel->window.credits,
				       .mappings = channel->window.mappings };
	int error = open_inbound(channel);

	if (!error)
		error = open_staging(channel);
	for (uint32_t i = 0; !error && i < conn->cap.max_recv_wr; i++)
		error = anyv_queue_receive(conn->queue, &channel->receive, NULL, 0);
	if (error)
		return error;
	anyv_rs_note_route(channel);
	hello.first = segment_span(channel, 0);
	hello.table = (struct anyv_rs_span){ (uintptr_t)table(channel), hello.first.key,
					     ANYV_RS_SEGMENTS };
	anyv_rs_hello_encode(&hello, channel->hello);
	param->private_data = channel->hello;
	param->private_data_len = sizeof(channel->hello);
	param->responder_resources = param->initiator_depth = 0;
	return 0;
}

static const char *greet(struct anyv_sock *sock, const uint8_t *bytes, size_t length)
{
	struct anyv_rs_channel *channel = anyv_rs_channel_of(sock);
	struct anyv_rs_hello peer;
	const char *broken = anyv_rs_hello_parse(bytes, length, &peer);

	if (broken)
		return broken;
	anyv_rs_window_greet(&channel->window, &peer);
	channel->target = peer.first; /* stands for slot 0 */
	channel->next_slot = 1;
	return NULL;
}

static void release(struct anyv_sock *sock)
{
	anyv_rs_revoke_mappings(anyv_rs_channel_of(sock));
}

static void closed(struct anyv_sock *sock)
{
	struct anyv_rs_channel *channel = anyv_rs_channel_of(sock);

	anyv_rs_revoke_mappings(channel);
	if (channel->inbound_region)
		ibv_dereg_mr(channel->inbound_region);
	if (channel->staging) {
		struct iovec ring = { channel->staging->addr, channel->staging->length };

		ibv_dereg_mr(channel->staging);
		munmap(ring.iov_base, ring.iov_len);
	}
	channel->inbound_region = channel->staging = NULL;
	/* The peer does not answer a disconnect. */
	sock->peer_finished |= channel->said_disconnect;
}

static void begin(struct anyv_sock *sock, struct anyv_sock *listener)
{
	struct anyv_rs_channel *channel = anyv_rs_channel_of(sock);
	const struct anyv_rs_sizes *sizes = &channel->sizes;

	if (listener)
		channel->sizes = anyv_rs_channel_of(listener)->sizes;
	memset(&channel->window, 0, sizeof(*channel) - offsetof(struct anyv_rs_channel, window));
	sock->conn.path = channel->path_size ? channel->path : NULL;
	sock->conn.path_size = channel->path_size;
	sock->conn.keepalives = anyv_sock_meter(sock, ANYV_RS_KEEPALIVES);
	sock->conn.cap = (struct ibv_qp_cap){
		.max_send_wr = sizes->send_queue,
		.max_recv_wr = sizes->receive_queue + SPARE_RECEIVES,
		.max_send_sge = 1,
		.max_recv_sge = 1,
		.max_inline_data = ANYV_MAX(sizes->inline_size, ANYV_RS_MAPPING_SIZE),
	};
	channel->receive.done = take_message;
	channel->write.done = finish_write;
	channel->reclaim.done = reclaim_quarter;
	channel->farewell.done = finish_farewell;
	channel->quarter_size =
		(uint32_t)anyv_align_up(sizes->send_buffer / QUARTERS, ANYV_CACHE_LINE);
	anyv_rs_window_open(
		&channel->window,
		(uint32_t)anyv_align_up(sizes->receive_buffer / ANYV_RS_SEGMENTS, ANYV_CACHE_LINE),
		(uint16_t)sizes->receive_queue, sizes->mappings);
}

static void discard(struct anyv_sock *sock)
{
	struct anyv_rs_channel *channel = anyv_rs_channel_of(sock);

	anyv_rs_unmap_all(channel);
	anyv_rs_memory_close(&channel->inbound);
	free(channel->peer_mappings);
	channel->peer_mappings = NULL;
	/* The route of a failed attempt would mislead the next. */
	if (!sock->conn.path)
		channel->path_size = 0;
}

static enum rdma_port_space port_space(struct anyv_sock *sock)
{
	(void)sock;
	return RDMA_PS_TCP;
}

const struct anyv_sock_protocol anyv_rs_protocol = {
	.name = "rsocket",
	.size = sizeof(struct anyv_rs_channel),
	.meters = &anyv_rs_meters,
	.port_space = port_space,
	.begin = begin,
	.greet = greet,
	.prepare = prepare,
	.serve = serve,
	.release = release,
	.closed = closed,
	.discard = discard,
	.send = send_bytes,
	.receive = receive,
	.poll = poll_channel,
	.set_option = anyv_rs_set_option,
	.get_option = anyv_rs_get_option,
	.describe = anyv_rs_describe,
};

int anyv_rs_make_stream(int family, int type, int protocol, struct anyv_socket **socket)
{
	int error = anyv_sock_make(&anyv_rs_protocol, family, protocol, socket);

	(void)type;
	if (!error)
		anyv_rs_channel_of(anyv_sock_of(*socket))->sizes = anyv_rs_default_sizes();
	return error;
}
