/* 9P over RDMA is one message in each SEND, so both directions are one relay. It differs only in
 * which side the requests come from. A message stays in the buffer that it arrived in. */
#include "ulp/9p/ledger.h"
#include "ulp/bridge/bridge.h"

#include <errno.h>

enum {
	RECEIVES = 32, /* as many requests as Linux has in flight by default */
	SENDS = 16,
	RETRY_FOR_EVER = 7,
};

struct inbound {
	struct anyv_output output;
	struct iovec bytes;
	struct anyv_buffer *buffer;
};

struct outbound {
	struct anyv_post post;
	struct anyv_buffer *buffer;
};

struct relay {
	struct anyv_session session;
	bool serves_rdma;
	uint32_t most_outstanding;
	struct anyv_buffers receives, sends;
	struct anyv_buffer *filling; /* NULL while the stream is held back */
	struct inbound inbound[RECEIVES];
	struct outbound outbound[SENDS];
	struct anyv_9p_ledger ledger;
};

static struct relay *relay_of(struct anyv_session *session)
{
	return ANYV_CONTAINER(session, struct relay, session);
}

static void refuse(struct relay *relay, bool request)
{
	anyv_session_fail(&relay->session, "a malformed 9P message from the %s: %s",
			  request ? "client" : "server", relay->ledger.problem);
}

/* Returns whether the message is to be passed on. */
static bool admit(struct relay *relay, bool request, uint8_t *message, uint32_t length)
{
	uint32_t before = relay->ledger.outstanding;
	int error;

	if (request && !anyv_session_begin(&relay->session))
		return false;
	error = request ? anyv_9p_request(&relay->ledger, message, length)
			: anyv_9p_reply(&relay->ledger, message, length);
	if (error == -EPROTO)
		refuse(relay, request);
	for (; before > relay->ledger.outstanding; before--)
		anyv_session_finish(&relay->session);
	return !error;
}

static void on_header(struct anyv_session *session);

static void read_next(struct relay *relay)
{
	if (relay->filling || relay->ledger.outstanding >= relay->most_outstanding)
		return;
	relay->filling = anyv_buffer_take(&relay->sends);
	if (relay->filling)
		anyv_session_read(&relay->session, relay->filling->data, ANYV_9P_HEADER, on_header);
}

static void on_sent(struct anyv_post *post)
{
	struct anyv_buffer *buffer = ANYV_CONTAINER(post, struct outbound, post)->buffer;
	struct relay *relay = buffer->owner;

	anyv_buffer_give(&relay->sends, buffer);
	read_next(relay);
}

static void on_body(struct anyv_session *session)
{
	struct relay *relay = relay_of(session);
	struct anyv_buffer *buffer = relay->filling;
	struct outbound *outbound = &relay->outbound[buffer - relay->sends.all];
	struct ibv_sge bytes = { (uintptr_t)buffer->data, buffer->length,
				 relay->sends.region->lkey };
	struct ibv_send_wr send = { .sg_list = &bytes, .num_sge = 1, .opcode = IBV_WR_SEND };

	*outbound = (struct outbound){ .post.done = on_sent, .buffer = buffer };
	if (admit(relay, !relay->serves_rdma, buffer->data, buffer->length))
		anyv_session_post(session, &outbound->post, &send);
	else
		anyv_buffer_give(&relay->sends, buffer);
	relay->filling = NULL;
	read_next(relay);
}

static void on_header(struct anyv_session *session)
{
	struct relay *relay = relay_of(session);
	struct anyv_buffer *buffer = relay->filling;
	int size = anyv_9p_size(&relay->ledger, buffer->data);

	if (size < 0) {
		refuse(relay, !relay->serves_rdma);
		return;
	}
	buffer->length = (uint32_t)size;
	anyv_session_read(session, buffer->data + ANYV_9P_HEADER, buffer->length - ANYV_9P_HEADER,
			  on_body);
}

static void on_written(struct anyv_output *output)
{
	struct anyv_buffer *buffer = ANYV_CONTAINER(output, struct inbound, output)->buffer;
	struct relay *relay = buffer->owner;

	anyv_session_receive(&relay->session, &relay->receives, buffer);
}

static void on_received(struct anyv_request *request, const struct ibv_wc *wc)
{
	struct anyv_buffer *buffer = anyv_buffer_of(request);
	struct relay *relay = buffer->owner;
	struct inbound *inbound = &relay->inbound[buffer - relay->receives.all];

	if (!anyv_session_received(&relay->session, wc))
		return;
	*inbound = (struct inbound){ .output = { &inbound->bytes, 1, .done = on_written },
				     .bytes = { buffer->data, wc->byte_len },
				     .buffer = buffer };
	if (admit(relay, relay->serves_rdma, buffer->data, wc->byte_len))
		anyv_session_write(&relay->session, &inbound->output);
	else
		on_written(&inbound->output);
	if (!relay->serves_rdma)
		read_next(relay);
}

static int prepare(struct anyv_session *session, const struct rdma_conn_param *peer,
		   struct rdma_conn_param *param)
{
	struct relay *relay = relay_of(session);
	int error = anyv_buffers_open(&relay->receives, session->conn.pd, RECEIVES,
				      ANYV_9P_MOST_MSIZE, 0, relay, on_received);

	relay->serves_rdma = peer != NULL;
	param->initiator_depth = param->responder_resources = 0;
	if (!error)
		error = anyv_buffers_open(&relay->sends, session->conn.pd, SENDS,
					  ANYV_9P_MOST_MSIZE, 0, relay, NULL);
	return error ? error : anyv_buffers_receive_all(&relay->receives, session->conn.queue);
}

static void start(struct anyv_session *session, const struct rdma_conn_param *peer)
{
	struct relay *relay = relay_of(session);

	/* There are no credits. A server that does not let us retry is owed Linux's restraint. */
	relay->most_outstanding = relay->serves_rdma || peer->rnr_retry_count == RETRY_FOR_EVER
					  ? UINT32_MAX
					  : RECEIVES;
	read_next(relay);
}

static void release(struct anyv_session *session)
{
	anyv_buffers_close(&relay_of(session)->receives);
	anyv_buffers_close(&relay_of(session)->sends);
}

static const struct anyv_bridge_role role = {
	.size = sizeof(struct relay),
	.cap = { .max_send_wr = SENDS,
		 .max_recv_wr = RECEIVES,
		 .max_send_sge = 1,
		 .max_recv_sge = 1 },
	.prepare = prepare,
	.start = start,
	.release = release,
};

const struct anyv_bridge_protocol anyv_bridge_9p = {
	.name = "9p",
	.tcp_port = 564,
	.rdma_port = 5640,
	.rdma_server = &role,
	.rdma_client = &role,
};
