/* The receiving half: posted buffers, and the checks and effects of each message. */
#include "ulp/sdp/stream.h"

/* Copying unread bytes out of their buffers would slow a program that is reading. So beyond this
 * much, it waits until the program has read nothing for that long. */
#define EAGER_SPILL (128U << 10)
#define STALL_TIME ANYV_MS
#define VANISHING_PROBE_TIME (200 * ANYV_MS)

static void on_received(struct anyv_request *request, const struct ibv_wc *wc);

static int open_pool(struct anyv_sdp *stream, struct anyv_buffers *pool, uint32_t size)
{
	return anyv_buffers_open(pool, stream->sock.conn.pd, ANYV_SDP_RECEIVES, size, 0, stream,
				 on_received);
}

static void ring_stall(struct anyv_alarm *alarm)
{
	struct anyv_sdp *stream = ANYV_CONTAINER(alarm, struct anyv_sdp, in.stall);

	stream->in.is_stalled = !stream->in.has_read;
	anyv_sock_serve(&stream->sock);
}

/* The sender queues nothing, so the window stays open until SO_RCVBUF is unread. */
static void free_buffers(struct anyv_sdp *stream)
{
	struct anyv_sdp_input *in = &stream->in;

	while (in->held_count > ANYV_SDP_RECEIVES / 2) {
		uint64_t unread = in->arrived - in->consumed;

		if (unread >= (uint64_t)stream->sock.options[ANYV_SOCK_RECEIVE_BUFFER])
			return;
		if (unread >= EAGER_SPILL && !in->is_stalled)
			break;
		if (anyv_sdp_spill(stream))
			return;
	}
	/* Connections that nobody has accepted get no more, since a stranger may open thousands. */
	if (in->held_count > ANYV_SDP_RECEIVES / 2 && !stream->sock.listener &&
	    !anyv_alarm_is_set(&in->stall)) {
		in->has_read = false;
		anyv_alarm_start(stream->sock.conn.reactor, &in->stall, STALL_TIME);
	}
}

int anyv_sdp_open_input(struct anyv_sdp *stream)
{
	int error = open_pool(stream, &stream->in.pool.small, ANYV_SDP_SMALL_BUFFER);

	stream->in.stall.ring = ring_stall;
	stream->in.peer_credits = ANYV_SDP_RECEIVES;
	return error ? error : anyv_sdp_replenish(stream);
}

int anyv_sdp_replenish(struct anyv_sdp *stream)
{
	struct anyv_sdp_input *in = &stream->in;
	struct anyv_buffers *pool = anyv_sdp_pool_current(&in->pool);

	free_buffers(stream);
	while (in->posted + in->held_count < pool->count) {
		int error =
			anyv_buffer_receive(pool, anyv_buffer_take(pool), stream->sock.conn.queue);

		if (error)
			return error;
		in->posted++;
		in->small_posted += pool == &in->pool.small;
	}
	/* A longer message may come only when no small buffer is left to catch it. */
	if (in->granted_size && (in->granted_size <= ANYV_SDP_SMALL_BUFFER || !in->small_posted))
		stream->out.debts |= ANYV_SDP_OWE_RESIZE_ACK;
	return 0;
}

/* Buffers grow once. Any other request is answered with the size that they have. */
static const char *take_resize(struct anyv_sdp *stream, uint32_t wanted)
{
	struct anyv_sdp_pool *pool = &stream->in.pool;

	if (stream->in.granted_size)
		return "a second ChRcvBuf came before the first was answered";
	if (!pool->large.all && wanted > ANYV_SDP_SMALL_BUFFER)
		(void)open_pool(stream, &pool->large, ANYV_MIN(wanted, ANYV_SDP_LARGEST_BUFFER));
	stream->in.granted_size = anyv_sdp_pool_current(pool)->size;
	return NULL;
}

static const char *take_credits(struct anyv_sdp *stream, const struct anyv_sdp_message *message)
{
	struct anyv_sdp_output *out = &stream->out;
	struct anyv_sdp_input *in = &stream->in;
	uint32_t on_the_way = out->sequence - message->acknowledged;

	if (message->sequence != in->sequence + 1)
		return "a message is out of sequence";
	if (on_the_way > out->sequence - out->acknowledged)
		return "a message acknowledges one that was never sent, or goes back";
	if (in->peer_credits < (message->payload ? ANYV_SDP_DATA_CREDITS : ANYV_SDP_UPDATE_CREDITS))
		return "a message came without the credits for it";
	in->sequence++;
	in->peer_credits--;
	in->last_was_update = message->type == ANYV_SDP_DATA && !message->payload;
	out->acknowledged = message->acknowledged;
	out->credits = message->buffers > on_the_way ? message->buffers - on_the_way : 0;
	return NULL;
}

static const char *take_finish(struct anyv_sdp *stream)
{
	if (stream->sock.peer_finished || stream->advert.left)
		return "a DisConn came twice, or during a SrcAvail";
	anyv_sock_peer_finished(&stream->sock);
	return NULL;
}

static const char *take_control(struct anyv_sdp *stream, const struct anyv_sdp_message *message)
{
	switch (message->type) {
	case ANYV_SDP_DISCONN:
		return take_finish(stream);
	case ANYV_SDP_ABORT:
		anyv_sock_break(&stream->sock, stream->sock.peer_finished ? EPIPE : ECONNRESET);
		anyv_conn_close(&stream->sock.conn, 0);
		return NULL;
	case ANYV_SDP_SRC_AVAIL:
		return anyv_sdp_take_advert(stream, message);
	case ANYV_SDP_SRC_AVAIL_CANCEL:
		anyv_sdp_decline_advert(stream);
		return NULL;
	case ANYV_SDP_SEND_SM:
	case ANYV_SDP_RDMA_RD_COMPL:
		return anyv_sdp_take_repayment(stream, message);
	case ANYV_SDP_SINK_AVAIL:
		/* We never write to it. Data that we send, or have sent meanwhile, retires it. */
		stream->in.sink_advertised = true;
		return NULL;
	case ANYV_SDP_SINK_AVAIL_CANCEL:
		if (stream->in.sink_advertised)
			stream->out.debts |= ANYV_SDP_OWE_SINK_CANCEL_ACK;
		stream->in.sink_advertised = false;
		return NULL;
	case ANYV_SDP_CH_RCV_BUF:
		return take_resize(stream, message->size);
	case ANYV_SDP_CH_RCV_BUF_ACK:
		if (!stream->out.asked_resize || message->size < stream->out.peer_size)
			return "a ChRcvBufAck answers no request, or shrinks the buffers";
		stream->out.peer_size = message->size;
		return NULL;
	case ANYV_SDP_MODE_CHANGE: /* we take one SrcAvail at a time in any mode */
		return NULL;
	default:
		return "a SinkCancelAck came, and we advertise no sink";
	}
}

/* Between machines, only a probe finds that the peer has gone. */
static void note_vanishing(struct anyv_sdp *stream, bool may_vanish)
{
	if (may_vanish == stream->in.peer_may_vanish)
		return;
	stream->in.peer_may_vanish = may_vanish;
	if (may_vanish)
		anyv_conn_keep_alive(&stream->sock.conn, VANISHING_PROBE_TIME);
	else
		anyv_sock_restart_keepalive(&stream->sock);
}

static const char *take_message(struct anyv_sdp *stream, const struct anyv_sdp_message *message)
{
	const char *broken = take_credits(stream, message);

	if (broken)
		return broken;
	if (message->payload || message->type == ANYV_SDP_SRC_AVAIL) {
		if (stream->sock.peer_finished || stream->advert.left)
			return "data came after a DisConn, or during a SrcAvail";
		if (stream->sock.read_shut && stream->sock.write_shut) {
			anyv_sock_abort(&stream->sock, ECONNRESET);
			return NULL;
		}
	}
	note_vanishing(stream, message->flags & ANYV_SDP_MAY_VANISH);
	if (message->flags & ANYV_SDP_URGENT_PENDING)
		stream->in.urgent_announced = true;
	return message->type == ANYV_SDP_DATA ? NULL : take_control(stream, message);
}

/* Nothing waits for credits, and the peer has plenty. Data then needs no answer until it is read.
 */
static bool is_at_ease(const struct anyv_sdp *stream)
{
	return !stream->out.was_full && !stream->out.debts && !stream->sock.write_shut &&
	       !stream->in.granted_size && stream->in.peer_credits > ANYV_SDP_AMPLE_CREDITS;
}

static void on_received(struct anyv_request *request, const struct ibv_wc *wc)
{
	struct anyv_buffer *buffer = anyv_buffer_of(request);
	struct anyv_sdp *stream = buffer->owner;
	struct anyv_buffers *pool = anyv_sdp_pool_of(&stream->in.pool, buffer);
	struct anyv_sdp_message message = { 0 };
	const char *broken = NULL;

	stream->in.posted--;
	stream->in.small_posted -= pool == &stream->in.pool.small;
	if (wc->status == IBV_WC_LOC_LEN_ERR) {
		broken = "a message is longer than the receive buffers";
	} else if (wc->status != IBV_WC_SUCCESS) {
		anyv_conn_close(&stream->sock.conn, -ECONNRESET);
	} else if (!stream->sock.broken) {
		anyv_sock_heard(&stream->sock);
		broken = anyv_sdp_parse(buffer->data, wc->byte_len, &message);
		if (!broken)
			broken = take_message(stream, &message);
	}
	if (broken)
		anyv_sock_violation(&stream->sock, broken);
	if (message.payload && !stream->sock.broken) {
		buffer->offset = wc->byte_len - message.payload;
		buffer->length = message.payload;
		anyv_sdp_keep(stream, buffer, message.flags & ANYV_SDP_URGENT_PRESENT);
	} else {
		anyv_buffer_give(pool, buffer);
	}
	if (message.type != ANYV_SDP_DATA || !message.payload || !is_at_ease(stream))
		anyv_sock_serve_soon(&stream->sock);
}
