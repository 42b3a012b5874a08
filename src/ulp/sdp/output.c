/* The sending half: credits and control messages. Nothing is queued here: a write takes only what
 * it can post at once, so that the bytes do not die with this process. */
#include "ulp/sdp/stream.h"

static uint32_t payload_room(const struct anyv_sdp *stream)
{
	const struct anyv_sdp_output *out = &stream->out;
	uint32_t size = out->pool.large.all ? ANYV_SDP_BULK_BUFFER : ANYV_SDP_SMALL_BUFFER;

	return ANYV_MIN(size, out->peer_size) - ANYV_SDP_HEADER_SIZE;
}

/* A sent buffer's `offset` is its message's type, and `length` is its payload's. */
static void on_sent(struct anyv_request *request, const struct ibv_wc *wc)
{
	struct anyv_buffer *buffer = anyv_buffer_of(request);
	struct anyv_sdp *stream = buffer->owner;
	struct anyv_buffers *pool = anyv_sdp_pool_of(&stream->out.pool, buffer);

	stream->out.in_flight -= buffer->length;
	if (buffer->length)
		anyv_sock_delivered(&stream->sock);
	if (wc->status != IBV_WC_SUCCESS || buffer->offset == ANYV_SDP_ABORT) {
		anyv_conn_close(&stream->sock.conn, -ECONNRESET);
	} else if (buffer->offset == ANYV_SDP_DISCONN) {
		anyv_sock_finish_delivered(&stream->sock);
	} else if (!pool->available) {
		anyv_sock_serve_soon(&stream->sock);
	}
	anyv_buffer_give(pool, buffer);
}

int anyv_sdp_open_output(struct anyv_sdp *stream)
{
	return anyv_buffers_open(&stream->out.pool.small, stream->sock.conn.pd, ANYV_SDP_SENDS,
				 ANYV_SDP_SMALL_BUFFER, 0, stream, on_sent);
}

bool anyv_sdp_is_writable(const struct anyv_sdp *stream)
{
	const struct anyv_sdp_pool *pool = &stream->out.pool;

	return stream->out.credits >= ANYV_SDP_DATA_CREDITS && !stream->source.region &&
	       (pool->large.all ? &pool->large : &pool->small)->available;
}

static void stamp(struct anyv_sdp *stream, struct anyv_sdp_message *message)
{
	stream->out.credits--;
	stream->out.may_vanish &= !message->payload && message->type != ANYV_SDP_SRC_AVAIL;
	message->flags |= stream->out.may_vanish ? ANYV_SDP_MAY_VANISH : 0;
	message->sequence = ++stream->out.sequence;
	message->acknowledged = stream->in.sequence;
	message->buffers = (uint16_t)stream->in.posted;
	stream->in.peer_credits = message->buffers;
}

bool anyv_sdp_emit(struct anyv_sdp *stream, uint32_t credits, struct anyv_sdp_message *message,
		   struct anyv_io *payload)
{
	struct anyv_buffers *pool = anyv_sdp_pool_current(&stream->out.pool);
	struct anyv_buffer *buffer;
	unsigned flags = 0;
	uint32_t length;

	if (stream->out.credits < credits || !anyv_sock_is_live(&stream->sock))
		return false;
	if (pool->available <= ANYV_SDP_SENDS / 2)
		anyv_queue_reap(stream->sock.conn.queue);
	buffer = anyv_buffer_take(pool);
	if (!buffer)
		return false;
	stamp(stream, message);
	length = anyv_sdp_write(message, buffer->data);
	if (payload) {
		length += (uint32_t)anyv_io_take(payload, buffer->data + length, message->payload);
		anyv_sock_count(&stream->sock, ANYV_SDP_BYTES_SENT, message->payload);
		stream->out.in_flight += message->payload;
		stream->in.sink_advertised &= message->type != ANYV_SDP_DATA;
	}
	buffer->offset = message->type;
	buffer->length = message->payload;
	if (length <= stream->sock.conn.cap.max_inline_data)
		flags |= IBV_SEND_INLINE;
	if (payload || !pool->available || message->type == ANYV_SDP_DISCONN ||
	    message->type == ANYV_SDP_ABORT)
		flags |= IBV_SEND_SIGNALED;
	if (anyv_buffer_send(pool, buffer, length, flags, stream->sock.conn.queue))
		anyv_conn_close(&stream->sock.conn, -ECONNRESET);
	if (payload)
		anyv_sock_posted(&stream->sock, message->payload);
	stream->out.was_full |= !anyv_sdp_is_writable(stream);
	return true;
}

/* Asks for bigger buffers, and uses them once they are granted. Without them it is only slower. */
static void expect_bulk(struct anyv_sdp *stream)
{
	struct anyv_sdp_output *out = &stream->out;

	if (!out->asked_resize && out->peer_size < ANYV_SDP_BULK_BUFFER) {
		out->asked_resize = true;
		out->debts |= ANYV_SDP_OWE_RESIZE;
	}
	if (!out->pool.large.all && out->peer_size > ANYV_SDP_SMALL_BUFFER)
		(void)anyv_buffers_open(&out->pool.large, stream->sock.conn.pd, ANYV_SDP_SENDS,
					ANYV_SDP_BULK_BUFFER, 0, stream, on_sent);
}

static struct anyv_sdp_message describe_debt(const struct anyv_sdp *stream, unsigned debt)
{
	switch (debt) {
	case ANYV_SDP_OWE_READ_REPORT:
		return (struct anyv_sdp_message){ .type = ANYV_SDP_RDMA_RD_COMPL,
						  .size = stream->advert.unreported };
	case ANYV_SDP_OWE_SEND_SM:
		return (struct anyv_sdp_message){ .type = ANYV_SDP_SEND_SM };
	case ANYV_SDP_OWE_CANCEL:
		return (struct anyv_sdp_message){ .type = ANYV_SDP_SRC_AVAIL_CANCEL };
	case ANYV_SDP_OWE_SINK_CANCEL_ACK:
		return (struct anyv_sdp_message){ .type = ANYV_SDP_SINK_CANCEL_ACK };
	case ANYV_SDP_OWE_RESIZE_ACK:
		return (struct anyv_sdp_message){ .type = ANYV_SDP_CH_RCV_BUF_ACK,
						  .size = stream->in.granted_size };
	default:
		return (struct anyv_sdp_message){ .type = ANYV_SDP_CH_RCV_BUF,
						  .size = ANYV_SDP_BULK_BUFFER };
	}
}

static void pay_debts(struct anyv_sdp *stream)
{
	while (stream->out.debts) {
		unsigned debt = stream->out.debts & -stream->out.debts;
		struct anyv_sdp_message message = describe_debt(stream, debt);

		if (!anyv_sdp_emit(stream, ANYV_SDP_CONTROL_CREDITS, &message, NULL))
			return;
		stream->out.debts &= ~debt;
		if (debt == ANYV_SDP_OWE_READ_REPORT)
			stream->advert.unreported = 0;
		if (debt == ANYV_SDP_OWE_RESIZE_ACK)
			stream->in.granted_size = 0;
	}
}

/* An update costs the peer's own view of us a credit, so a rule that answered every shortfall would
 * make two full windows trade updates for ever. */
static bool update_is_due(const struct anyv_sdp *stream)
{
	const struct anyv_sdp_input *in = &stream->in;
	uint32_t offer = in->posted;

	if (offer <= in->peer_credits || (stream->sock.finish_sent && stream->sock.peer_finished))
		return false;
	if (in->peer_credits < ANYV_SDP_CONTROL_CREDITS &&
	    (!in->peer_credits || !in->last_was_update || stream->source.region))
		return true;
	return in->peer_credits <= ANYV_SDP_AMPLE_CREDITS &&
	       offer - in->peer_credits >= ANYV_SDP_RECEIVES / 4;
}

static bool send_bare(struct anyv_sdp *stream, uint32_t credits, enum anyv_sdp_type type)
{
	struct anyv_sdp_message message = { .type = (uint8_t)type };

	return anyv_sdp_emit(stream, credits, &message, NULL);
}

/* A closed socket has nothing more to say, so it need not wait for a peer to return a credit. */
static bool send_finish(struct anyv_sdp *stream)
{
	bool is_closed = stream->sock.released || stream->sock.socket.released;

	return send_bare(stream, is_closed ? ANYV_SDP_UPDATE_CREDITS : ANYV_SDP_CONTROL_CREDITS,
			 ANYV_SDP_DISCONN);
}

void anyv_sdp_may_vanish(struct anyv_socket *socket)
{
	struct anyv_sdp *stream = anyv_sdp_of(anyv_sock_of(socket));
	bool resets = stream->in.arrived != stream->in.consumed || stream->advert.left ||
		      (socket->linger.l_onoff && !socket->linger.l_linger);

	if (resets || stream->out.may_vanish || stream->out.in_flight || stream->source.region)
		return;
	stream->out.may_vanish = true;
	stream->out.may_vanish = send_bare(stream, ANYV_SDP_UPDATE_CREDITS, ANYV_SDP_DATA);
}

void anyv_sdp_transmit(struct anyv_sdp *stream)
{
	struct anyv_sock *sock = &stream->sock;

	pay_debts(stream);
	if (sock->write_shut && !sock->finish_sent && !stream->source.region &&
	    send_finish(stream)) {
		anyv_sock_finish_sent(sock);
		anyv_queue_reap(sock->conn.queue);
	}
	if (update_is_due(stream) && send_bare(stream, ANYV_SDP_UPDATE_CREDITS, ANYV_SDP_DATA))
		anyv_sock_count(&stream->sock, ANYV_SDP_CREDIT_UPDATES, 1);
	if (stream->out.was_full && anyv_sdp_is_writable(stream)) {
		stream->out.was_full = false;
		anyv_socket_changed(&sock->socket, POLLOUT);
	}
}

ssize_t anyv_sdp_send(struct anyv_sock *sock, struct anyv_io *io)
{
	struct anyv_sdp *stream = anyv_sdp_of(sock);
	size_t offered = io->left;

	if (offered > ANYV_SDP_SMALL_BUFFER && anyv_sdp_lend(stream, io))
		return (ssize_t)(offered - io->left);
	if (offered > payload_room(stream)) {
		expect_bulk(stream);
		pay_debts(stream);
	}
	for (size_t most;
	     io->left && anyv_sdp_is_writable(stream) && (most = anyv_sock_allowance(sock, io));) {
		struct anyv_sdp_message message = { .type = ANYV_SDP_DATA };

		message.payload =
			(uint32_t)ANYV_MIN(ANYV_MIN(io->left, most), payload_room(stream));
		if (io->flags & MSG_OOB && message.payload == io->left)
			message.flags = ANYV_SDP_URGENT_PRESENT | ANYV_SDP_URGENT_PENDING;
		if (!anyv_sdp_emit(stream, ANYV_SDP_DATA_CREDITS, &message, io))
			break;
	}
	stream->out.was_full |= !anyv_sdp_is_writable(stream);
	return io->left == offered ? -EAGAIN : (ssize_t)(offered - io->left);
}
