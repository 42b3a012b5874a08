/* `anyverbs bridge nfs`: RPC messages pass unchanged between records on TCP (RFC 5531) and the
 * transport. The two directions differ only in which side the requests come from. */
#include "ulp/bridge/bridge.h"

#include "ulp/rpcrdma/transport.h"

#define LAST_FRAGMENT 0x80000000
enum { MARK = 4 };

struct record {
	struct anyv_output output;
	struct iovec bytes;
	struct anyv_buffer *message;
};

struct relay {
	struct anyv_session session;
	struct anyv_rpc rpc;
	struct anyv_buffer *reading;
	uint8_t mark[MARK];
	bool starved; /* the mark is read, and there is no buffer for its fragment */
	bool holding;
	struct record records[ANYV_RPC_MOST_BUFFERS]; /* one for each incoming buffer */
};

static struct relay *relay_of(struct anyv_rpc *rpc)
{
	return ANYV_CONTAINER(rpc, struct relay, rpc);
}

static bool serves_rdma(const struct relay *relay)
{
	return relay->rpc.role == &anyv_rpc_server;
}

static void hold_while_sending(struct relay *relay)
{
	if (relay->holding == (relay->rpc.sends != 0))
		return;
	relay->holding = !relay->holding;
	if (relay->holding)
		anyv_session_hold(&relay->session);
	else
		anyv_session_let_go(&relay->session);
}

static void forward(struct relay *relay, struct anyv_buffer *message)
{
	bool call = message->length >= ANYV_RPC_SHORTEST && anyv_rpc_is_call(message);
	bool request = call && !serves_rdma(relay), answer = !call && serves_rdma(relay), sent;

	if (request && !anyv_session_begin(&relay->session)) {
		anyv_rpc_release(&relay->rpc, message);
		return;
	}
	sent = anyv_rpc_send(&relay->rpc, message);
	hold_while_sending(relay);
	if (sent ? answer : request)
		anyv_session_finish(&relay->session);
}

static void on_mark(struct anyv_session *session);

static void on_fragment(struct anyv_session *session)
{
	struct relay *relay = (struct relay *)session;

	if (anyv_xdr_peek(relay->mark, 0) & LAST_FRAGMENT) {
		forward(relay, relay->reading);
		relay->reading = NULL;
	}
	anyv_session_read(session, relay->mark, MARK, on_mark);
}

static void on_mark(struct anyv_session *session)
{
	struct relay *relay = (struct relay *)session;
	uint32_t length = anyv_xdr_peek(relay->mark, 0) & ~LAST_FRAGMENT;
	struct anyv_buffer *message = relay->reading ? relay->reading : anyv_rpc_take(&relay->rpc);

	relay->reading = message;
	relay->starved = !message;
	if (!message)
		return;
	if (length > relay->rpc.limit - message->length) {
		anyv_session_fail(session,
				  "the %s sent a record of at least %u bytes; the limit is %u",
				  serves_rdma(relay) ? "server" : "client",
				  message->length + length, relay->rpc.limit);
		return;
	}
	anyv_session_read(session, anyv_rpc_bytes(message) + message->length, length, on_fragment);
	message->length += length;
}

static void on_progress(struct anyv_rpc *rpc)
{
	struct relay *relay = relay_of(rpc);

	hold_while_sending(relay);
	if (relay->starved)
		on_mark(&relay->session);
}

static void on_written(struct anyv_output *output)
{
	struct anyv_buffer *message = ANYV_CONTAINER(output, struct record, output)->message;

	anyv_rpc_release(message->owner, message);
}

static void on_message(struct anyv_rpc *rpc, struct anyv_buffer *message, int error)
{
	struct relay *relay = relay_of(rpc);
	struct record *record = &relay->records[message - rpc->incoming.all];
	uint8_t *mark = anyv_rpc_bytes(message) - MARK;
	bool call = anyv_rpc_is_call(message);

	(void)error; /* the message tells the client, and the transport has logged it */
	if (call && serves_rdma(relay) && !anyv_session_begin(&relay->session)) {
		anyv_rpc_abandon(rpc, anyv_rpc_xid(message));
		anyv_rpc_release(rpc, message);
		return;
	}
	anyv_xdr_put(mark, LAST_FRAGMENT | message->length);
	*record = (struct record){
		.output = { .parts = &record->bytes, .count = 1, .done = on_written },
		.bytes = { mark, MARK + message->length },
		.message = message
	};
	anyv_session_write(&relay->session, &record->output);
	if (!call && !serves_rdma(relay))
		anyv_session_finish(&relay->session);
}

static void on_failure(struct anyv_rpc *rpc, const char *reason)
{
	anyv_session_fail(&relay_of(rpc)->session, "%s", reason);
}

static int prepare(struct anyv_session *session, const struct rdma_conn_param *peer,
		   struct rdma_conn_param *param)
{
	static const struct anyv_rpc_ops ops = { on_message, on_progress, on_failure };
	struct relay *relay = (struct relay *)session;

	relay->rpc = (struct anyv_rpc){ .role = peer ? &anyv_rpc_server : &anyv_rpc_client,
					.ops = &ops,
					.conn = &session->conn,
					.credits = ANYV_RPC_MOST_CREDITS,
					.limit = ANYV_RPC_USUAL_LIMIT };
	return anyv_rpc_open(&relay->rpc, param);
}

static void start(struct anyv_session *session, const struct rdma_conn_param *peer)
{
	struct relay *relay = (struct relay *)session;

	anyv_rpc_start(&relay->rpc, peer);
	anyv_session_read(session, relay->mark, MARK, on_mark);
}

static void release(struct anyv_session *session)
{
	anyv_rpc_close(&((struct relay *)session)->rpc);
}

static const struct anyv_bridge_role role = { sizeof(struct relay), ANYV_RPC_CAP, prepare, start,
					      release };

const struct anyv_bridge_protocol anyv_bridge_nfs = { "nfs", 2049, 20049, &role, &role };
