/* What both ends do: buffers, receives, credits and the back channel. */
#include "ulp/rpcrdma/role.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

static struct anyv_buffer *first_buffer(const struct anyv_list *list)
{
	return list->first ? ANYV_CONTAINER(list->first, struct anyv_buffer, node) : NULL;
}

void anyv_rpc_fail(struct anyv_rpc *rpc, const char *format, ...)
{
	char reason[256];
	va_list arguments;

	if (rpc->failed)
		return;
	rpc->failed = true;
	va_start(arguments, format);
	vsnprintf(reason, sizeof(reason), format, arguments);
	va_end(arguments);
	anyv_conn_close(rpc->conn, -EPROTO);
	rpc->ops->failed(rpc, reason);
}

static bool is_closing(const struct anyv_rpc *rpc)
{
	return rpc->conn->state == ANYV_CONN_CLOSING;
}

bool anyv_rpc_succeeded(struct anyv_rpc *rpc, const struct ibv_wc *wc)
{
	if (wc->status == IBV_WC_WR_FLUSH_ERR)
		anyv_conn_close(rpc->conn, 0);
	else if (wc->status != IBV_WC_SUCCESS)
		anyv_rpc_fail(rpc, "a transfer with the %s failed: %s", rpc->role->peer,
			      ibv_wc_status_str(wc->status));
	return wc->status == IBV_WC_SUCCESS;
}

void anyv_rpc_post(struct anyv_rpc *rpc, const struct ibv_send_wr *chain)
{
	int error = anyv_queue_send(rpc->conn->queue, chain);

	if (error && !is_closing(rpc))
		anyv_rpc_fail(rpc, "cannot post to the %s: %s", rpc->role->peer, strerror(-error));
}

static void on_bystander(struct anyv_request *request, const struct ibv_wc *wc)
{
	anyv_rpc_succeeded(ANYV_CONTAINER(request, struct anyv_rpc, bystander), wc);
}

static void launch_queued(struct anyv_rpc *rpc)
{
	struct anyv_buffer *call;

	while ((call = first_buffer(&rpc->queued)) && rpc->in_flight < rpc->granted &&
	       !is_closing(rpc) && rpc->role->launch(rpc, call)) {
		anyv_list_remove(&rpc->queued, &call->node);
		rpc->queued_count--;
		rpc->in_flight++;
	}
}

static bool admit(struct anyv_rpc *rpc, const struct anyv_buffer *receive)
{
	struct anyv_xdr xdr = { .data = receive->data, .length = receive->length };
	struct anyv_rpc_arrival *arrival = &rpc->scratch->arrival;

	arrival->flaw = anyv_rpc_header_decode(&arrival->header, &xdr);
	arrival->body = xdr.data + xdr.at;
	arrival->length = xdr.length - xdr.at;
	arrival->invalidated = receive->offset;
	return rpc->role->arrive(rpc, arrival);
}

static void advance(struct anyv_rpc *rpc)
{
	struct anyv_buffer *receive;

	while ((receive = first_buffer(&rpc->arrivals)) && !rpc->failed && admit(rpc, receive)) {
		int error;

		anyv_list_remove(&rpc->arrivals, &receive->node);
		error = anyv_buffer_receive(&rpc->receives, receive, rpc->conn->queue);
		if (error && !is_closing(rpc))
			anyv_rpc_fail(rpc, "cannot post a receive: %s", strerror(-error));
	}
	launch_queued(rpc);
}

static void on_resume(struct anyv_task *task)
{
	advance(ANYV_CONTAINER(task, struct anyv_rpc, resume));
}

/* Serves what waits for a credit, a buffer or a call, once the callbacks at hand have returned. */
static void resume(struct anyv_rpc *rpc)
{
	if (rpc->arrivals.first || rpc->queued.first)
		anyv_task_defer(rpc->conn->reactor, &rpc->resume);
}

static void on_received(struct anyv_request *request, const struct ibv_wc *wc)
{
	struct anyv_buffer *receive = anyv_buffer_of(request);
	struct anyv_rpc *rpc = receive->owner;

	if (!anyv_rpc_succeeded(rpc, wc))
		return;
	receive->length = wc->byte_len;
	/* A receive starts at 0, which leaves its offset free to keep the key. */
	receive->offset = wc->wc_flags & IBV_WC_WITH_INV ? wc->invalidated_rkey : 0;
	anyv_list_append(&rpc->arrivals, &receive->node);
	advance(rpc);
}

struct ibv_send_wr anyv_rpc_send_request(struct anyv_rpc *rpc, struct anyv_buffer *buffer,
					 const uint8_t *end, struct ibv_sge *sge)
{
	rpc->sends++;
	*sge = (struct ibv_sge){ (uintptr_t)buffer->data, (uint32_t)(end - buffer->data),
				 rpc->outgoing.region->lkey };
	return (struct ibv_send_wr){ .wr_id = (uintptr_t)&buffer->request,
				     .sg_list = sge,
				     .num_sge = 1,
				     .opcode = IBV_WR_SEND,
				     .send_flags = IBV_SEND_SIGNALED };
}

void anyv_rpc_progress(struct anyv_rpc *rpc)
{
	if (rpc->ops->progress)
		rpc->ops->progress(rpc);
}

void anyv_rpc_sent(struct anyv_rpc *rpc, struct anyv_buffer *buffer, const struct ibv_wc *wc)
{
	anyv_rpc_succeeded(rpc, wc);
	rpc->sends--;
	if (buffer)
		anyv_rpc_release(rpc, buffer);
	anyv_rpc_progress(rpc);
}

static void on_sent(struct anyv_request *request, const struct ibv_wc *wc)
{
	struct anyv_buffer *buffer = anyv_buffer_of(request);

	anyv_rpc_sent(buffer->owner, buffer, wc);
}

void anyv_rpc_enqueue(struct anyv_rpc *rpc, struct anyv_buffer *call)
{
	anyv_list_append(&rpc->queued, &call->node);
	rpc->queued_count++;
	launch_queued(rpc);
}

void anyv_rpc_answered(struct anyv_rpc *rpc, uint32_t credits, uint32_t most)
{
	rpc->in_flight--;
	/* A grant of none is forbidden, and would stop the connection for good. */
	rpc->granted = ANYV_MIN(ANYV_MAX(credits, 1), most);
	resume(rpc);
}

static struct anyv_rpc_call *call_of(struct anyv_node *node)
{
	return ANYV_CONTAINER(node, struct anyv_rpc_call, node);
}

struct anyv_rpc_call *anyv_rpc_call_take(struct anyv_rpc *rpc, uint32_t xid)
{
	struct anyv_node *node = rpc->idle_calls.last;

	if (!node)
		return NULL;
	anyv_list_remove(&rpc->idle_calls, node);
	call_of(node)->xid = xid;
	return call_of(node);
}

struct anyv_rpc_call *anyv_rpc_call_find(const struct anyv_rpc *rpc, uint32_t xid)
{
	anyv_list_for_each (node, &rpc->busy_calls)
		if (call_of(node)->xid == xid)
			return call_of(node);
	return NULL;
}

void anyv_rpc_call_give(struct anyv_rpc_call *call)
{
	anyv_list_remove(&call->rpc->busy_calls, &call->node);
	anyv_list_append(&call->rpc->idle_calls, &call->node);
	resume(call->rpc);
}

void anyv_rpc_deliver(struct anyv_rpc *rpc, struct anyv_buffer *message, uint32_t xid,
		      uint32_t direction, int error)
{
	if (message->length < ANYV_RPC_SHORTEST || anyv_rpc_xid(message) != xid ||
	    anyv_xdr_peek(anyv_rpc_bytes(message), 1) != direction)
		anyv_rpc_fail(rpc, "the %s's message with XID %#x holds no RPC %s with that XID",
			      rpc->role->peer, xid, direction == ANYV_RPC_CALL ? "call" : "reply");
	if (!rpc->failed)
		rpc->ops->receive(rpc, message, error);
}

bool anyv_rpc_is_backward(const struct anyv_rpc_arrival *arrival, uint32_t direction)
{
	const struct anyv_rpc_header *header = &arrival->header;

	return header->type == ANYV_RDMA_MSG && !header->reads.count && !header->write_count &&
	       !header->has_reply && arrival->length >= ANYV_RPC_SHORTEST &&
	       anyv_xdr_peek(arrival->body, 1) == direction;
}

bool anyv_rpc_receive_backward(struct anyv_rpc *rpc, const struct anyv_rpc_arrival *arrival)
{
	struct anyv_buffer *message = anyv_buffer_take(&rpc->incoming);

	if (!message)
		return false;
	message->offset = ANYV_RPC_HEADROOM;
	message->length = arrival->length;
	memcpy(anyv_rpc_bytes(message), arrival->body, arrival->length);
	anyv_rpc_deliver(rpc, message, arrival->header.xid, anyv_xdr_peek(arrival->body, 1), 0);
	return true;
}

bool anyv_rpc_send_backward(struct anyv_rpc *rpc, struct anyv_buffer *message)
{
	uint32_t room = rpc->terms.send_limit - ANYV_RPC_BARE_HEADER;
	struct anyv_rpc_header *header = &rpc->scratch->header;
	struct ibv_send_wr send;
	struct ibv_sge sge;
	uint8_t *end;

	if (message->length > room) {
		anyv_rpc_fail(rpc, "a message of the back channel has %u bytes; the %s takes %u",
			      message->length, rpc->role->peer, room);
		return false;
	}
	anyv_rpc_header_start(header, anyv_rpc_xid(message), ANYV_RPC_BACK_CREDITS, ANYV_RDMA_MSG);
	end = anyv_rpc_header_encode(header, message->data);
	end = mempcpy(end, anyv_rpc_bytes(message), message->length);
	send = anyv_rpc_send_request(rpc, message, end, &sge);
	anyv_rpc_post(rpc, &send);
	return true;
}

struct anyv_buffer *anyv_rpc_take(struct anyv_rpc *rpc)
{
	struct anyv_buffer *message = anyv_buffer_take(&rpc->outgoing);

	if (message) {
		message->request.done = on_sent;
		message->offset = ANYV_RPC_HEADROOM;
		message->length = 0;
	}
	return message;
}

bool anyv_rpc_send(struct anyv_rpc *rpc, struct anyv_buffer *message)
{
	if (message->length < ANYV_RPC_SHORTEST || message->length % 4 ||
	    anyv_xdr_peek(anyv_rpc_bytes(message), 1) > ANYV_RPC_REPLY)
		anyv_rpc_fail(rpc, "a message of %u bytes for the %s is no RPC call or reply",
			      message->length, rpc->role->peer);
	if (!is_closing(rpc) && rpc->role->send(rpc, message))
		return true;
	anyv_rpc_release(rpc, message);
	return false;
}

void anyv_rpc_release(struct anyv_rpc *rpc, struct anyv_buffer *message)
{
	/* Only outgoing buffers are ever posted with their own request. */
	anyv_buffer_give(message->request.done ? &rpc->outgoing : &rpc->incoming, message);
	resume(rpc);
}

void anyv_rpc_abandon(struct anyv_rpc *rpc, uint32_t xid)
{
	struct anyv_rpc_call *call = anyv_rpc_call_find(rpc, xid);

	if (call)
		anyv_rpc_call_give(call);
}

int anyv_rpc_open(struct anyv_rpc *rpc, struct rdma_conn_param *param)
{
	uint32_t count = rpc->credits + ANYV_RPC_BACK_CREDITS,
		 size = ANYV_RPC_HEADROOM + rpc->limit;
	unsigned access = rpc->role == &anyv_rpc_client ? IBV_ACCESS_MW_BIND : 0;
	struct ibv_pd *pd = rpc->conn->pd;
	int error;

	rpc->granted = 1;
	rpc->bystander.done = on_bystander;
	rpc->resume.run = on_resume;
	anyv_rpc_terms_encode(rpc->private_data);
	param->private_data = rpc->private_data;
	param->private_data_len = sizeof(rpc->private_data);
	/* Only the server reads. */
	if (rpc->role == &anyv_rpc_client)
		param->initiator_depth = 0;

	rpc->calls = calloc(rpc->credits, rpc->role->call_size);
	if (!rpc->calls)
		return -ENOMEM;
	for (uint32_t i = 0; i < rpc->credits; i++) {
		struct anyv_rpc_call *call =
			(void *)((char *)rpc->calls + i * rpc->role->call_size);

		call->rpc = rpc;
		anyv_rpc_call_give(call);
	}
	rpc->scratch = malloc(sizeof(*rpc->scratch));
	if (!rpc->scratch)
		return -ENOMEM;
	error = anyv_buffers_open(&rpc->receives, pd, count, ANYV_RPC_INLINE, 0, rpc, on_received);
	if (!error)
		error = anyv_buffers_open(&rpc->incoming, pd, count, size, access, rpc, NULL);
	if (!error)
		error = anyv_buffers_open(&rpc->outgoing, pd, count, size, access, rpc, on_sent);
	if (!error && rpc->role->open)
		error = rpc->role->open(rpc);
	return error ? error : anyv_buffers_receive_all(&rpc->receives, rpc->conn->queue);
}

void anyv_rpc_start(struct anyv_rpc *rpc, const struct rdma_conn_param *peer)
{
	rpc->terms = anyv_rpc_terms_decode(peer->private_data, peer->private_data_len);
}

void anyv_rpc_close(struct anyv_rpc *rpc)
{
	if (!rpc->calls)
		return;
	anyv_task_cancel(rpc->conn->reactor, &rpc->resume);
	if (rpc->role->close)
		rpc->role->close(rpc);
	anyv_buffers_close(&rpc->receives);
	anyv_buffers_close(&rpc->incoming);
	anyv_buffers_close(&rpc->outgoing);
	free(rpc->scratch);
	free(rpc->calls);
	rpc->calls = NULL;
}
