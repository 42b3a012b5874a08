/* Large writes that the reader fetches with RDMA READ, from one program's buffer into the other's.
 */
#include "observe/log.h"
#include "ulp/sdp/stream.h"

#include <sched.h>

/* A writer must not wait for a program that is not reading. Our sink gives the buffer back by
 * itself; another's is asked to. */
#define SINK_PATIENCE (2 * ANYV_MS)
#define SOURCE_PATIENCE (20 * ANYV_MS)
/* A READ cannot be taken back, so a time-out that ends one resets the connection. It is given at
 * least this long, which is more than a QP's retries. */
#define READ_PATIENCE (5 * ANYV_SECOND)
/* The same for a signal handler that jumps out of the call. All sockets wait meanwhile. */
#define JUMP_PATIENCE ANYV_SECOND

enum {
	LONGEST_LOAN = 4 << 20,
	LONGEST_READ = 1 << 20,
	/* A reader that takes less at a time is served faster by copies. */
	SHORTEST_USEFUL_READ = 32 << 10,
	LARGEST_PENALTY = 64,
};

void anyv_sdp_end_loan(struct anyv_sdp *stream)
{
	if (!stream->source.region)
		return;
	ibv_dereg_mr(stream->source.region);
	stream->source.region = NULL;
	stream->out.debts &= ~(unsigned)ANYV_SDP_OWE_CANCEL;
	stream->out.was_full = true;
	anyv_socket_changed(&stream->sock.socket, POLLOUT);
}

const char *anyv_sdp_take_repayment(struct anyv_sdp *stream, const struct anyv_sdp_message *message)
{
	struct anyv_sdp_source *source = &stream->source;

	/* A SendSM may answer the cancelling of a SrcAvail that had already ended. */
	if (!source->region || (int32_t)(message->acknowledged - source->sequence) < 0)
		return message->type == ANYV_SDP_SEND_SM ? NULL
							 : "an RdmaRdCompl answers no SrcAvail";
	if (message->size > source->length - source->taken)
		return "an RdmaRdCompl reports more than was advertised";
	source->taken += message->size;
	anyv_sock_count(&stream->sock, ANYV_SDP_BYTES_SENT, message->size);
	anyv_sock_count(&stream->sock, ANYV_SDP_BYTES_LENT, message->size);
	if (message->type == ANYV_SDP_SEND_SM || source->taken == source->length)
		anyv_sdp_end_loan(stream);
	return NULL;
}

/* In combined mode a SrcAvail must carry the first byte. */
static bool advertise(struct anyv_sdp *stream, struct anyv_io *io, struct iovec span)
{
	struct anyv_sdp_source *source = &stream->source;
	struct anyv_sdp_message message = { .type = ANYV_SDP_SRC_AVAIL,
					    .size = (uint32_t)ANYV_MIN(span.iov_len, LONGEST_LOAN),
					    .address = (uintptr_t)span.iov_base,
					    .payload = 1 };
	struct ibv_mr *region = ibv_reg_mr(stream->sock.conn.pd, span.iov_base, message.size,
					   IBV_ACCESS_REMOTE_READ);

	if (!region) {
		source->writes_to_skip = LARGEST_PENALTY;
		return false;
	}
	message.key = region->rkey;
	if (!anyv_sdp_emit(stream, ANYV_SDP_DATA_CREDITS, &message, io)) {
		ibv_dereg_mr(region);
		return false;
	}
	source->region = region;
	source->is_cancelled = false;
	source->length = message.size;
	source->taken = message.payload;
	source->sequence = message.sequence;
	return true;
}

/* After a jump the buffer is the program's again, so the transfer must end first. */
static void end_transfer(struct anyv_sdp *stream, struct ibv_mr *const *region)
{
	uint64_t deadline = anyv_now() + JUMP_PATIENCE;

	for (anyv_sock_serve(&stream->sock); *region; sched_yield()) {
		if (anyv_now() > deadline && stream->sock.conn.state != ANYV_CONN_CLOSING) {
			anyv_explain(
				"SDP: reset a connection: a signal handler jumped out of a zero-copy transfer, and the peer did not answer");
			anyv_conn_close(&stream->sock.conn, -ECONNRESET);
		}
		anyv_sockets_serve(true);
	}
}

static void undo_loan(struct anyv_socket *socket)
{
	struct anyv_sdp *stream = anyv_sdp_of(anyv_sock_of(socket));

	if (stream->source.region && !stream->source.is_cancelled)
		stream->out.debts |= ANYV_SDP_OWE_CANCEL;
	end_transfer(stream, &stream->source.region);
	stream->source.busy = false;
}

/* The buffer cannot be taken back without the peer's word, since its READ would then fail. */
static int await_repayment(struct anyv_sdp *stream, struct anyv_io *io)
{
	struct anyv_sdp_source *source = &stream->source;
	uint64_t deadline = 0;
	uint32_t taken = 0;
	int error = 0;

	while (source->region && !error) {
		uint64_t now = anyv_now();

		if (taken != source->taken)
			deadline = now + SOURCE_PATIENCE;
		if (now >= deadline)
			break;
		taken = source->taken;
		error = anyv_socket_block(&stream->sock.socket, io, deadline - now, undo_loan);
	}
	if (source->region) {
		source->is_cancelled = true;
		stream->out.debts |= ANYV_SDP_OWE_CANCEL;
		anyv_sock_serve(&stream->sock);
	}
	while (source->region)
		(void)anyv_socket_block(&stream->sock.socket, NULL, 0, undo_loan);
	return error;
}

size_t anyv_sdp_lend(struct anyv_sdp *stream, struct anyv_io *io)
{
	struct anyv_sdp_source *source = &stream->source;
	size_t threshold = (size_t)stream->lend_threshold;
	struct iovec span = anyv_io_span(io);

	if (!threshold || span.iov_len < ANYV_MAX(threshold, ANYV_SDP_SMALL_BUFFER) ||
	    io->flags & (MSG_DONTWAIT | MSG_OOB) || io->copies || source->busy ||
	    !anyv_sdp_is_writable(stream))
		return 0;
	io->copies = true;
	if (source->writes_to_skip) {
		source->writes_to_skip--;
		return 0;
	}
	if (!advertise(stream, io, span))
		return 0;
	source->busy = true;
	/* After a signal or a time-out, the caller must not go on to wait again. */
	if (await_repayment(stream, io))
		io->flags |= MSG_DONTWAIT;
	source->busy = false;
	/* A peer that refuses is asked less and less often. */
	io->copies = source->taken != source->length;
	source->penalty =
		io->copies ? (uint8_t)ANYV_MIN(2 * source->penalty + 1, LARGEST_PENALTY) : 0;
	source->writes_to_skip = source->penalty;
	anyv_io_skip(io, source->taken - 1);
	return source->taken;
}

void anyv_sdp_decline_advert(struct anyv_sdp *stream)
{
	stream->advert.is_cancelled = stream->advert.region;
	if (!stream->advert.left || stream->advert.region)
		return;
	stream->advert.left = 0;
	stream->out.debts |= ANYV_SDP_OWE_SEND_SM;
	anyv_alarm_stop(stream->sock.conn.reactor, &stream->advert.patience);
}

static void lose_patience(struct anyv_alarm *alarm)
{
	struct anyv_sdp *stream = ANYV_CONTAINER(alarm, struct anyv_sdp, advert.patience);

	anyv_sdp_decline_advert(stream);
	anyv_sock_serve(&stream->sock);
}

static void on_read(struct anyv_request *request, const struct ibv_wc *wc)
{
	struct anyv_sdp *stream = ANYV_CONTAINER(request, struct anyv_sdp, advert.read);
	struct anyv_sdp_advert *advert = &stream->advert;
	uint32_t length = (uint32_t)advert->region->length;

	ibv_dereg_mr(advert->region);
	advert->region = NULL;
	anyv_socket_changed(&stream->sock.socket, 0);
	if (wc->status != IBV_WC_SUCCESS) {
		anyv_conn_close(&stream->sock.conn, -ECONNRESET);
		return;
	}
	advert->pulled = length;
	advert->address += length;
	advert->left -= length;
	advert->unreported += length;
	stream->out.debts |= ANYV_SDP_OWE_READ_REPORT;
	anyv_sock_count(&stream->sock, ANYV_SDP_BYTES_RECEIVED, length);
	anyv_sock_count(&stream->sock, ANYV_SDP_BYTES_PULLED, length);
	if (advert->is_cancelled || length < SHORTEST_USEFUL_READ)
		anyv_sdp_decline_advert(stream);
	if (advert->left)
		anyv_alarm_start(stream->sock.conn.reactor, &advert->patience, SINK_PATIENCE);
	anyv_sock_serve_soon(&stream->sock);
}

const char *anyv_sdp_take_advert(struct anyv_sdp *stream, const struct anyv_sdp_message *message)
{
	struct anyv_sdp_advert *advert = &stream->advert;

	if (stream->out.debts & (ANYV_SDP_OWE_READ_REPORT | ANYV_SDP_OWE_SEND_SM))
		return "a second SrcAvail came before the first was answered";
	if (!message->size || message->size < message->payload)
		return "a SrcAvail is empty, or shorter than its own payload";
	advert->address = message->address + message->payload;
	advert->key = message->key;
	advert->left = message->size - message->payload;
	advert->read.done = on_read;
	advert->patience.ring = lose_patience;
	if (advert->left)
		anyv_alarm_start(stream->sock.conn.reactor, &advert->patience, SINK_PATIENCE);
	else
		stream->out.debts |= ANYV_SDP_OWE_READ_REPORT;
	if (!message->payload)
		anyv_socket_changed(&stream->sock.socket, POLLIN);
	return NULL;
}

static bool post_read(struct anyv_sdp *stream, void *place, uint32_t length)
{
	struct anyv_sdp_advert *advert = &stream->advert;
	struct ibv_mr *region =
		ibv_reg_mr(stream->sock.conn.pd, place, length, IBV_ACCESS_LOCAL_WRITE);
	struct ibv_sge target = { (uintptr_t)place, length, region ? region->lkey : 0 };
	struct ibv_send_wr read = { .wr_id = (uintptr_t)&advert->read,
				    .sg_list = &target,
				    .num_sge = 1,
				    .opcode = IBV_WR_RDMA_READ,
				    .send_flags = IBV_SEND_SIGNALED,
				    .wr.rdma = { advert->address, advert->key } };

	if (!region)
		return false;
	advert->region = region;
	advert->pulled = 0;
	anyv_alarm_stop(stream->sock.conn.reactor, &advert->patience);
	if (anyv_queue_send(stream->sock.conn.queue, &read))
		anyv_conn_close(&stream->sock.conn, -ECONNRESET);
	anyv_queue_reap(stream->sock.conn.queue);
	return true;
}

static void end_read(struct anyv_socket *socket)
{
	struct anyv_sdp *stream = anyv_sdp_of(anyv_sock_of(socket));

	end_transfer(stream, &stream->advert.region);
	stream->advert.busy = false;
	if (stream->advert.left)
		anyv_socket_changed(socket, POLLIN);
}

static void await_read(struct anyv_sdp *stream, uint64_t timeout)
{
	uint64_t limit = timeout ? ANYV_MAX(timeout, READ_PATIENCE) : 0, start = anyv_now();

	stream->advert.busy = true;
	while (stream->advert.region) {
		if (limit && anyv_now() - start >= limit && anyv_sock_is_live(&stream->sock)) {
			anyv_explain("SDP: reset a connection: an RDMA READ outlasted SO_RCVTIMEO");
			anyv_conn_close(&stream->sock.conn, -ETIMEDOUT);
		}
		(void)anyv_socket_block(&stream->sock.socket, NULL, limit ? ANYV_SECOND : 0,
					end_read);
	}
	end_read(&stream->sock.socket);
}

size_t anyv_sdp_pull(struct anyv_sdp *stream, struct anyv_io *io)
{
	struct iovec span = anyv_io_span(io);
	size_t length = ANYV_MIN(span.iov_len, ANYV_MIN(stream->advert.left, LONGEST_READ));

	if (io->flags & (MSG_PEEK | MSG_TRUNC | MSG_DONTWAIT) ||
	    !post_read(stream, span.iov_base, (uint32_t)length)) {
		anyv_sdp_decline_advert(stream);
		return 0;
	}
	await_read(stream, io->timeout);
	return anyv_io_skip(io, stream->advert.pulled);
}
