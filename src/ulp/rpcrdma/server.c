/* The server: it reads a call's chunks, and writes its reply's. */
#include "observe/log.h"
#include "ulp/rpcrdma/role.h"

enum { LONGEST_CHAIN = 16 };

struct call {
	struct anyv_rpc_call base;
	struct anyv_buffer *message; /* while it is being read */
	enum anyv_nfs_reply reply;
	struct anyv_rpc_header header;
};

/* Requests on their way to the queue. The latest is always here, so that it can be marked. */
struct chain {
	struct anyv_rpc *rpc;
	unsigned count;
	struct ibv_send_wr requests[LONGEST_CHAIN];
	struct ibv_sge sges[LONGEST_CHAIN];
};

static void post_chain(struct chain *chain)
{
	for (unsigned i = 1; i < chain->count; i++)
		chain->requests[i - 1].next = &chain->requests[i];
	anyv_rpc_post(chain->rpc, chain->requests);
	chain->count = 0;
}

static unsigned extend(struct chain *chain)
{
	if (chain->count == LONGEST_CHAIN)
		post_chain(chain);
	return chain->count++;
}

static void add_transfer(struct chain *chain, enum ibv_wr_opcode opcode, const uint8_t *message,
			 uint32_t lkey, const struct anyv_rpc_piece *piece)
{
	unsigned i = extend(chain);

	chain->sges[i] = (struct ibv_sge){ (uintptr_t)message + piece->at, piece->length, lkey };
	chain->requests[i] = (struct ibv_send_wr){ .wr_id = (uintptr_t)&chain->rpc->bystander,
						   .sg_list = &chain->sges[i],
						   .num_sge = 1,
						   .opcode = opcode,
						   .wr.rdma = { piece->offset, piece->handle } };
}

static void send_error(struct anyv_rpc *rpc, struct anyv_buffer *buffer, uint32_t xid,
		       enum anyv_rpc_error error)
{
	struct anyv_rpc_header *header = &rpc->scratch->header;
	struct ibv_send_wr send;
	struct ibv_sge sge;

	anyv_rpc_header_start(header, xid, rpc->credits, ANYV_RDMA_ERROR);
	header->error = error;
	send = anyv_rpc_send_request(rpc, buffer, anyv_rpc_header_encode(header, buffer->data),
				     &sge);
	anyv_rpc_post(rpc, &send);
}

static void explain_refusal(uint32_t xid, const char *reason)
{
	anyv_explain_cause(reason, "RPC-over-RDMA: refusing the call with XID %#x: %s", xid,
			   reason);
}

/* The client hears of a malformed header before the connection closes. */
static void on_last_word(struct anyv_request *request, const struct ibv_wc *wc)
{
	struct anyv_buffer *buffer = anyv_buffer_of(request);
	struct anyv_rpc *rpc = buffer->owner;

	anyv_rpc_fail(rpc, "a message from the client is malformed: %s", rpc->flaw);
	anyv_rpc_sent(rpc, buffer, wc);
}

static bool refuse(struct anyv_rpc *rpc, const struct anyv_rpc_arrival *arrival,
		   enum anyv_rpc_error error, const char *reason)
{
	struct anyv_buffer *buffer = anyv_rpc_take(rpc);

	if (!buffer)
		return false;
	if (arrival->flaw) {
		rpc->flaw = reason;
		buffer->request.done = on_last_word;
	} else {
		explain_refusal(arrival->header.xid, reason);
	}
	send_error(rpc, buffer, arrival->header.xid, error);
	return true;
}

static void deliver(struct call *call)
{
	struct anyv_rpc *rpc = call->base.rpc;
	struct anyv_nfs_call nfs = { .reply = ANYV_NFS_OPAQUE };

	if (call->header.write_count)
		anyv_nfs_read_call(anyv_rpc_bytes(call->message), call->message->length, &nfs);
	call->reply = nfs.reply;
	anyv_list_append(&rpc->busy_calls, &call->base.node);
	anyv_rpc_deliver(rpc, call->message, call->base.xid, ANYV_RPC_CALL, 0);
}

static void on_read(struct anyv_request *request, const struct ibv_wc *wc)
{
	struct call *call = ANYV_CONTAINER(request, struct call, base.request);

	if (anyv_rpc_succeeded(call->base.rpc, wc))
		deliver(call);
}

static void gather(struct call *call, const uint8_t *sent, const struct anyv_rpc_pieces *pieces)
{
	struct anyv_rpc *rpc = call->base.rpc;
	uint8_t *message = anyv_rpc_bytes(call->message);
	struct chain chain;

	chain.rpc = rpc;
	chain.count = 0;
	for (uint32_t i = 0; i < pieces->count; i++) {
		const struct anyv_rpc_piece *piece = &pieces->all[i];

		if (piece->place == ANYV_RPC_IN_CLIENT)
			add_transfer(&chain, IBV_WR_RDMA_READ, message, rpc->incoming.region->lkey,
				     piece);
		else if (piece->place == ANYV_RPC_IN_SEND)
			memcpy(message + piece->at, sent + piece->offset, piece->length);
		else
			memset(message + piece->at, 0, piece->length);
	}
	if (!chain.count) {
		deliver(call);
		return;
	}
	call->base.request.done = on_read;
	chain.requests[chain.count - 1].wr_id = (uintptr_t)&call->base.request;
	chain.requests[chain.count - 1].send_flags = IBV_SEND_SIGNALED;
	post_chain(&chain);
}

static bool take_call(struct anyv_rpc *rpc, const struct anyv_rpc_arrival *arrival)
{
	const struct anyv_rpc_header *header = &arrival->header;
	struct anyv_rpc_pieces *pieces = &rpc->scratch->pieces;
	const char *obstacle = anyv_rpc_split_call(header, arrival->length, rpc->limit, pieces);
	struct call *call;

	if (obstacle)
		return refuse(rpc, arrival, ANYV_ERR_CHUNK, obstacle);
	if (!rpc->incoming.available || !(call = (void *)anyv_rpc_call_take(rpc, header->xid)))
		return false;
	memcpy(&call->header, header,
	       offsetof(struct anyv_rpc_header, segments) +
		       header->segment_count * sizeof(header->segments[0]));
	call->message = anyv_buffer_take(&rpc->incoming);
	call->message->offset = ANYV_RPC_HEADROOM;
	call->message->length = pieces->length;
	gather(call, arrival->body, pieces);
	return true;
}

/* A reply or an error, on the back channel. */
static bool take_answer(struct anyv_rpc *rpc, const struct anyv_rpc_arrival *arrival)
{
	if (!rpc->in_flight)
		return true;
	if (arrival->header.type == ANYV_RDMA_ERROR)
		anyv_explain("RPC-over-RDMA: the client refused the callback with XID %#x",
			     arrival->header.xid);
	else if (!anyv_rpc_receive_backward(rpc, arrival))
		return false;
	anyv_rpc_answered(rpc, arrival->header.credits, ANYV_RPC_BACK_CREDITS);
	return true;
}

static bool arrive(struct anyv_rpc *rpc, const struct anyv_rpc_arrival *arrival)
{
	if (rpc->flaw || rpc->conn->state == ANYV_CONN_CLOSING)
		return true;
	if (arrival->flaw)
		return refuse(rpc, arrival, ANYV_ERR_CHUNK, arrival->flaw);
	if (arrival->header.version != ANYV_RPC_VERSION)
		return refuse(rpc, arrival, ANYV_ERR_VERS, "its version is not 1");
	if (arrival->header.type == ANYV_RDMA_ERROR ||
	    anyv_rpc_is_backward(arrival, ANYV_RPC_REPLY))
		return take_answer(rpc, arrival);
	return take_call(rpc, arrival);
}

/* A client may share a key between calls, as Linux does for padding, if it offers several. */
static bool has_one_key(const struct anyv_rpc_header *header)
{
	for (uint32_t i = 1; i < header->segment_count; i++)
		if (header->segments[i].handle != header->segments[0].handle)
			return false;
	return header->segment_count;
}

static void scatter(struct call *call, struct anyv_buffer *reply,
		    const struct anyv_rpc_pieces *pieces)
{
	struct anyv_rpc *rpc = call->base.rpc;
	const uint8_t *message = anyv_rpc_bytes(reply);
	uint8_t *body = anyv_rpc_header_encode(&call->header, reply->data);
	struct chain chain;
	unsigned last;

	chain.rpc = rpc;
	chain.count = 0;
	for (uint32_t i = 0; i < pieces->count; i++) {
		const struct anyv_rpc_piece *piece = &pieces->all[i];

		if (piece->place == ANYV_RPC_IN_CLIENT)
			add_transfer(&chain, IBV_WR_RDMA_WRITE, message, rpc->outgoing.region->lkey,
				     piece);
		else
			memcpy(body + piece->offset, message + piece->at, piece->length);
	}
	last = extend(&chain);
	chain.requests[last] =
		anyv_rpc_send_request(rpc, reply, body + pieces->length, &chain.sges[last]);
	if (rpc->terms.invalidates && has_one_key(&call->header)) {
		chain.requests[last].opcode = IBV_WR_SEND_WITH_INV;
		chain.requests[last].invalidate_rkey = call->header.segments[0].handle;
	}
	post_chain(&chain);
}

static bool send_reply(struct anyv_rpc *rpc, struct anyv_buffer *reply)
{
	struct call *call = (void *)anyv_rpc_call_find(rpc, anyv_rpc_xid(reply));
	struct anyv_rpc_item items[ANYV_RPC_WRITE_CHUNKS];
	struct anyv_rpc_pieces *pieces = &rpc->scratch->pieces;
	const char *obstacle;
	uint32_t count;

	if (!call)
		return false;
	count = anyv_nfs_read_reply(call->reply, anyv_rpc_bytes(reply), reply->length, false, items,
				    call->header.write_count);
	call->header.credits = rpc->credits;
	obstacle = anyv_rpc_split_reply(&call->header, reply->length, items, count,
					rpc->terms.send_limit, pieces);
	if (obstacle) {
		explain_refusal(call->base.xid, obstacle);
		send_error(rpc, reply, call->base.xid, ANYV_ERR_CHUNK);
	} else {
		scatter(call, reply, pieces);
	}
	anyv_rpc_call_give(&call->base);
	return true;
}

static bool send_message(struct anyv_rpc *rpc, struct anyv_buffer *message)
{
	if (!anyv_rpc_is_call(message))
		return send_reply(rpc, message);
	/* More would take the buffers that replies need. */
	if (rpc->queued_count == rpc->credits) {
		anyv_rpc_fail(rpc, "the client leaves %u callbacks unanswered",
			      rpc->queued_count + rpc->in_flight);
		return false;
	}
	anyv_rpc_enqueue(rpc, message);
	return true;
}

const struct anyv_rpc_role anyv_rpc_server = {
	.peer = "client",
	.call_size = sizeof(struct call),
	.arrive = arrive,
	.send = send_message,
	.launch = anyv_rpc_send_backward,
};
