/* The receiving half: posted buffers, and the checks and effects of each message. */
#include "ulp/sdp/stream.h"

static void on_received(struct anyv_request *request, const struct ibv_wc *wc);

/* A tagged stream has one receive more than it admits to, for the Recall. */
static int open_pool(struct anyv_sdp *stream, struct anyv_buffers *pool, uint32_t size)
{
	return anyv_buffers_open(pool, stream->conn.pd, ANYV_SDP_RECEIVES + stream->tagged, size, 0,
				 stream, on_received);
}

int anyv_sdp_open_input(struct anyv_sdp *stream)
{
	int error = open_pool(stream, &stream->in.pool.small, ANYV_SDP_SMALL_BUFFER);

	stream->in.peer_credits = ANYV_SDP_RECEIVES;
	return error ? error : anyv_sdp_replenish(stream);
}

int anyv_sdp_replenish(struct anyv_sdp *stream)
{
	struct anyv_sdp_input *in = &stream->in;
	struct anyv_buffers *pool = anyv_sdp_pool_current(&in->pool);

	/* Short messages would otherwise close the window with a few bytes. */
	while (in->held_count > ANYV_SDP_RECEIVES / 2 &&
	       in->arrived - in->consumed < (uint64_t)stream->options[ANYV_SDP_RECEIVE_BUFFER] &&
	       !anyv_sdp_spill(stream))
		;
	while (in->posted + in->held_count < pool->count) {
		int error = anyv_buffer_receive(pool, anyv_buffer_take(pool), stream->conn.queue);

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
	in->peer_starved = message->flags & ANYV_SDP_STARVED;
	out->acknowledged = message->acknowledged;
	out->credits = message->buffers > on_the_way ? message->buffers - on_the_way : 0;
	if (out->sequence - out->short_sequence >= on_the_way)
		out->short_in_flight = false;
	return NULL;
}

static const char *take_finish(struct anyv_sdp *stream)
{
	if (stream->peer_finished || stream->advert.left)
		return "a DisConn came twice, or during a SrcAvail";
	stream->peer_finished = stream->read_shut = true;
	anyv_socket_changed(&stream->socket,
			    POLLIN | POLLRDHUP | (stream->write_shut ? POLLHUP : 0));
	anyv_sdp_finish_progressed(stream);
	return NULL;
}

static const char *take_control(struct anyv_sdp *stream, const struct anyv_sdp_message *message)
{
	switch (message->type) {
	case ANYV_SDP_DISCONN:
		return take_finish(stream);
	case ANYV_SDP_ABORT:
		anyv_sdp_break(stream, stream->peer_finished ? EPIPE : ECONNRESET);
		anyv_conn_close(&stream->conn, 0);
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

static const char *take_message(struct anyv_sdp *stream, const struct anyv_sdp_message *message)
{
	const char *broken;

	if (message->type == ANYV_SDP_RECALL) {
		if (!stream->tagged || stream->recalled)
			return "a message's type is unknown or out of place";
		stream->recalled = true;
		anyv_socket_changed(&stream->socket, POLLPRI);
		return NULL;
	}
	broken = take_credits(stream, message);
	if (broken)
		return broken;
	if (message->payload || message->type == ANYV_SDP_SRC_AVAIL) {
		if (stream->peer_finished || stream->advert.left)
			return "data came after a DisConn, or during a SrcAvail";
		if (stream->read_shut && stream->write_shut) {
			anyv_sdp_abort(stream, ECONNRESET);
			return NULL;
		}
	}
	if (message->flags & ANYV_SDP_URGENT_PENDING)
		stream->in.urgent_announced = true;
	return message->type == ANYV_SDP_DATA ? NULL : take_control(stream, message);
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
		anyv_conn_close(&stream->conn, -ECONNRESET);
	} else if (!stream->broken) {
		if (!stream->established && !stream->dialled)
			anyv_sdp_establish(stream);
		broken = anyv_sdp_parse(buffer->data, wc->byte_len, &message);
		if (!broken)
			broken = take_message(stream, &message);
	}
	if (broken)
		anyv_sdp_violation(stream, broken);
	if (message.payload && !stream->broken) {
		buffer->offset = wc->byte_len - message.payload;
		buffer->length = message.payload;
		anyv_sdp_keep(stream, buffer, message.flags & ANYV_SDP_URGENT_PRESENT);
	} else {
		anyv_buffer_give(pool, buffer);
	}
	anyv_sdp_serve_soon(stream);
}
