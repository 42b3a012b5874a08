#include "ulp/rsocket/channel.h"

#include "observe/log.h"
#include "ulp/rsocket/counters.h"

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
	if (anyv_queue_send(channel->conn.queue, write))
		anyv_conn_close(&channel->conn, -ECONNRESET);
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

	while (channel->conn.state != ANYV_CONN_CLOSING && !channel->said_disconnect &&
	       anyv_rs_window_update(&channel->window, &update)) {
		struct anyv_rs_span span = anyv_rs_span_order(segment_span(channel, update.segment),
							      channel->window.peer.big_endian);

		anyv_rs_post_entry(channel, update.message, (uint64_t)update.slot * sizeof(span),
				   &span, update.grants ? sizeof(span) : 0);
		anyv_rs_count(ANYV_RS_CREDIT_UPDATES, 1);
	}
}

static void refuse(struct anyv_rs_channel *channel, const char *what, const char *rule)
{
	anyv_explain_cause(rule, "rsocket: resetting a connection for the peer's %s: %s", what,
			   rule);
	anyv_rs_count(ANYV_RS_PROTOCOL_ERRORS, 1);
	channel->window.ended = channel->window.gone = false;
	anyv_conn_close(&channel->conn, -EPROTO);
}

static void become_connected(struct anyv_rs_channel *channel)
{
	channel->connected = true;
	anyv_rs_count(ANYV_RS_CONNECTIONS, 1);
	anyv_rs_keep_alive(channel, channel->keepalive_ns);
}

static void take_message(struct anyv_request *request, const struct ibv_wc *wc)
{
	static const unsigned events_of[] = { [ANYV_RS_DATA] = POLLIN,
					      [ANYV_RS_CREDIT] = POLLOUT,
					      [ANYV_RS_CONTROL] =
						      POLLIN | POLLOUT | POLLRDHUP | POLLHUP };
	struct anyv_rs_channel *channel = CHANNEL_OF(request, receive);
	const struct anyv_rs_mapping *mappings = (void *)(table(channel) + ANYV_RS_SEGMENTS);
	uint32_t message = be32toh(wc->imm_data), index = (uint16_t)message;
	const char *broken = "it is not an RDMA write with immediate data";

	if (wc->status != IBV_WC_SUCCESS) {
		anyv_conn_close(&channel->conn, -ECONNRESET);
		return;
	}
	if (channel->conn.error == -EPROTO)
		return;
	if (wc->opcode == IBV_WC_RECV_RDMA_WITH_IMM)
		broken = anyv_rs_window_hear(&channel->window, message);
	if (broken) {
		refuse(channel, "message", broken);
		return;
	}
	if (message >> ANYV_RS_VALUE_BITS == ANYV_RS_MAPPED)
		channel->peer_mappings[index] = mappings[index];
	if (channel->conn.state != ANYV_CONN_CLOSING &&
	    anyv_queue_receive(channel->conn.queue, request, NULL, 0))
		anyv_conn_close(&channel->conn, -ECONNRESET);
	/* A message can overtake the CM's event. */
	if (!channel->connected && channel->conn.passive)
		become_connected(channel);
	send_updates(channel);
	channel->changed(channel, events_of[message >> ANYV_RS_VALUE_BITS]);
}

struct iovec anyv_rs_unread(const struct anyv_rs_channel *channel, size_t skip)
{
	size_t start = (channel->window.read + skip) % ring_size(channel);

	return (struct iovec){ channel->inbound.bytes + start,
			       ANYV_MIN(anyv_rs_readable(channel) - skip,
					ring_size(channel) - start) };
}

void anyv_rs_consume(struct anyv_rs_channel *channel, size_t length)
{
	channel->window.read += length;
	anyv_rs_count(ANYV_RS_RECEIVED_BYTES, length);
	send_updates(channel);
}

static void reclaim_quarter(struct anyv_request *request, const struct ibv_wc *wc)
{
	struct anyv_rs_channel *channel = CHANNEL_OF(request, reclaim);

	if (wc->status != IBV_WC_SUCCESS)
		anyv_conn_close(&channel->conn, -ECONNRESET);
	if (channel->quarters_in_flight-- == QUARTERS)
		channel->changed(channel, POLLOUT);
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
	complete.send_flags = length <= channel->sizes.inline_size ? IBV_SEND_INLINE : 0;
	channel->quarter_used += (uint32_t)anyv_align_up(length, ANYV_CACHE_LINE);
	if (channel->quarter_used == channel->quarter_size) {
		complete.wr_id = (uintptr_t)&channel->reclaim;
		complete.send_flags |= IBV_SEND_SIGNALED;
		channel->quarter = (channel->quarter + 1) % QUARTERS;
		channel->quarter_used = 0;
		channel->quarters_in_flight++;
	}
	post(channel, &complete);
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

struct iovec anyv_rs_room(struct anyv_rs_channel *channel)
{
	struct iovec room = anyv_rs_staging_room(channel);

	if (!channel->target.length)
		take_next_span(channel);
	room.iov_len = channel->window.sent == channel->window.limit
			       ? 0
			       : ANYV_MIN(room.iov_len, channel->target.length);
	return room;
}

void anyv_rs_post(struct anyv_rs_channel *channel, uint32_t length)
{
	struct ibv_send_wr write = { .opcode = IBV_WR_RDMA_WRITE_WITH_IMM,
				     .imm_data = htobe32(anyv_rs_message(ANYV_RS_DATA, length)),
				     .wr.rdma = { channel->target.address, channel->target.key } };

	channel->target.address += length;
	channel->target.length -= length;
	channel->window.sent++;
	anyv_rs_count(ANYV_RS_SENT_BYTES, length);
	anyv_rs_post_staged(channel, &write, length);
}

static void finish_farewell(struct anyv_request *request, const struct ibv_wc *wc)
{
	struct anyv_rs_channel *channel = CHANNEL_OF(request, farewell);

	(void)wc;
	if (!--channel->farewells && channel->said_disconnect)
		anyv_conn_close(&channel->conn, 0);
	channel->changed(channel, 0);
}

static void say_farewell(struct anyv_rs_channel *channel, enum anyv_rs_control control)
{
	channel->farewells++;
	post(channel, &(struct ibv_send_wr){
			      .wr_id = (uintptr_t)&channel->farewell,
			      .opcode = IBV_WR_RDMA_WRITE_WITH_IMM,
			      .send_flags = IBV_SEND_SIGNALED,
			      .imm_data = htobe32(anyv_rs_message(ANYV_RS_CONTROL, control)) });
}

static void stop_lingering(struct anyv_alarm *alarm)
{
	anyv_conn_close(&CHANNEL_OF(alarm, linger)->conn, -ETIMEDOUT);
}

void anyv_rs_shutdown(struct anyv_rs_channel *channel, bool both)
{
	if (!channel->connected || channel->window.gone) {
		anyv_conn_close(&channel->conn, 0);
	} else if (channel->conn.state == ANYV_CONN_CLOSING || channel->said_disconnect) {
		/* The peer hears nothing more. */
	} else if (both || channel->window.ended) {
		channel->said_disconnect = true;
		anyv_alarm_start(channel->conn.reactor, &channel->linger, ANYV_RS_LINGER_NS);
		say_farewell(channel, ANYV_RS_DISCONNECT);
	} else if (!channel->said_shutdown) {
		say_farewell(channel, ANYV_RS_SHUTDOWN);
	}
	channel->said_shutdown = true;
}

/* The peer's device answers an empty write. If it does not, the QP fails and flushes receives. */
static void probe(struct anyv_alarm *alarm)
{
	struct anyv_rs_channel *channel = CHANNEL_OF(alarm, keepalive);

	if (channel->conn.state == ANYV_CONN_CLOSING)
		return;
	post(channel, &(struct ibv_send_wr){ .opcode = IBV_WR_RDMA_WRITE });
	anyv_rs_count(ANYV_RS_KEEPALIVES, 1);
	anyv_rs_keep_alive(channel, channel->keepalive_ns);
}

void anyv_rs_keep_alive(struct anyv_rs_channel *channel, uint64_t interval_ns)
{
	channel->keepalive_ns = interval_ns;
	if (interval_ns && channel->connected && channel->conn.state != ANYV_CONN_CLOSING)
		anyv_alarm_start(channel->conn.reactor, &channel->keepalive, interval_ns);
	else
		anyv_alarm_stop(channel->conn.reactor, &channel->keepalive);
}

static int open_staging(struct anyv_rs_channel *channel)
{
	size_t size = (size_t)channel->quarter_size * QUARTERS;
	void *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	int error;

	if (bytes == MAP_FAILED)
		return -errno;
	channel->staging = ibv_reg_mr(channel->conn.pd, bytes, size, 0);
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
	channel->inbound_region = ibv_reg_mr(channel->conn.pd, channel->inbound.bytes, size,
					     IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
	return channel->inbound_region ? 0 : -errno;
}

static int prepare(struct anyv_conn *conn, struct rdma_conn_param *param)
{
	struct anyv_rs_channel *channel = CHANNEL_OF(conn, conn);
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
	hello.first = segment_span(channel, 0);
	hello.table = (struct anyv_rs_span){ (uintptr_t)table(channel), hello.first.key,
					     ANYV_RS_SEGMENTS };
	anyv_rs_hello_encode(&hello, channel->hello);
	param->private_data = channel->hello;
	param->private_data_len = sizeof(channel->hello);
	param->responder_resources = param->initiator_depth = 0;
	return 0;
}

static void greet(struct anyv_rs_channel *channel, const struct anyv_rs_hello *peer)
{
	anyv_rs_window_greet(&channel->window, peer);
	channel->target = peer->first; /* stands for slot 0 */
	channel->next_slot = 1;
}

static void established(struct anyv_conn *conn, const struct rdma_conn_param *peer)
{
	struct anyv_rs_channel *channel = CHANNEL_OF(conn, conn);

	if (!conn->passive) {
		struct anyv_rs_hello hello;
		const char *broken =
			anyv_rs_hello_parse(peer->private_data, peer->private_data_len, &hello);

		if (broken) {
			refuse(channel, "reply", broken);
			return;
		}
		greet(channel, &hello);
	}
	if (!channel->connected)
		become_connected(channel);
	send_updates(channel);
	channel->changed(channel, POLLOUT);
}

static void closed(struct anyv_conn *conn, int error)
{
	struct anyv_rs_channel *channel = CHANNEL_OF(conn, conn);

	anyv_alarm_stop(conn->reactor, &channel->keepalive);
	anyv_alarm_stop(conn->reactor, &channel->linger);
	anyv_rs_revoke_mappings(channel);
	if (channel->inbound_region)
		ibv_dereg_mr(channel->inbound_region);
	if (channel->staging) {
		struct iovec ring = { channel->staging->addr, channel->staging->length };

		ibv_dereg_mr(channel->staging);
		munmap(ring.iov_base, ring.iov_len);
	}
	channel->inbound_region = channel->staging = NULL;
	/* What we posted after the peer's last word may have failed, and that loses nothing. */
	if (channel->window.gone || channel->said_disconnect ||
	    (channel->window.ended && error == -ECONNRESET))
		error = 0;
	channel->failed = error;
	channel->closed(channel, error == -EPROTO && channel->connected ? -ECONNRESET : error);
}

void anyv_rs_channel_init(struct anyv_rs_channel *channel, const struct anyv_rs_sizes *sizes,
			  const struct anyv_rs_hello *request)
{
	static const struct anyv_conn_ops ops = { prepare, established, closed };

	channel->sizes = *sizes;
	channel->conn.ops = &ops;
	channel->conn.cap = (struct ibv_qp_cap){
		.max_send_wr = sizes->send_queue,
		.max_recv_wr = sizes->receive_queue + SPARE_RECEIVES,
		.max_send_sge = 1,
		.max_recv_sge = 1,
		.max_inline_data = ANYV_MAX(sizes->inline_size, ANYV_RS_MAPPING_SIZE),
	};
	channel->receive.done = take_message;
	channel->reclaim.done = reclaim_quarter;
	channel->farewell.done = finish_farewell;
	channel->keepalive.ring = probe;
	channel->linger.ring = stop_lingering;
	channel->quarter_size =
		(uint32_t)anyv_align_up(sizes->send_buffer / QUARTERS, ANYV_CACHE_LINE);
	anyv_rs_window_open(
		&channel->window,
		(uint32_t)anyv_align_up(sizes->receive_buffer / ANYV_RS_SEGMENTS, ANYV_CACHE_LINE),
		(uint16_t)sizes->receive_queue, sizes->mappings);
	if (request)
		greet(channel, request);
}

void anyv_rs_channel_free(struct anyv_rs_channel *channel)
{
	anyv_rs_unmap_all(channel);
	anyv_rs_memory_close(&channel->inbound);
	free(channel->peer_mappings);
}
