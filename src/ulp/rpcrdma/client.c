/* The client. Each call opens at most two type 2 windows: one for the server to read, over the
 * call, and one for it to write, over the reply's buffer:
 *
 *	| headroom | write chunk | reply chunk |
 *
 * The rest of the reply is then moved around the write chunk's data, which stays where it is. */
#include "observe/log.h"
#include "ulp/rpcrdma/nfs.h"
#include "ulp/rpcrdma/role.h"

#include <errno.h>

enum { READABLE, WRITABLE, WINDOWS };
enum { RECORD_MARK = 4, SYSTEM_ERR = 5, LONGEST_HEADER = ANYV_RPC_BARE_HEADER + 24 + 24 + 20 };

struct call {
	struct anyv_rpc_call base; /* its request is the invalidations' */
	struct anyv_request sent;
	struct anyv_buffer *message, *reply;
	struct ibv_mw *windows[WINDOWS];
	uint32_t keys[WINDOWS];
	bool open[WINDOWS];
	unsigned awaited; /* of the SEND, the answer and the invalidations */
	bool answered;
	enum anyv_nfs_reply layout;
	uint32_t write_room, reply_room; /* the chunks' lengths; 0 for one that is not offered */
	uint32_t written, credits;
	int error;
};

static uint8_t *write_chunk(const struct call *call)
{
	return call->reply->data + ANYV_RPC_HEADROOM;
}

/* An inline reply is copied here too. */
static uint8_t *reply_chunk(const struct call *call)
{
	return write_chunk(call) + call->write_room;
}

static void make_error_reply(struct call *call)
{
	const uint32_t words[] = { call->base.xid, ANYV_RPC_REPLY, 0, 0, 0, SYSTEM_ERR };
	uint8_t *to = anyv_rpc_bytes(call->reply);

	for (size_t i = 0; i < ANYV_COUNT(words); i++)
		to = anyv_xdr_put(to, words[i]);
	call->reply->length = sizeof(words);
}

static bool restore_item(struct call *call)
{
	struct anyv_buffer *reply = call->reply;
	const uint8_t *reduced = reply_chunk(call);
	uint8_t *data = write_chunk(call);
	struct anyv_rpc_item item;
	uint32_t padded;

	/* Some servers count the padding as written. */
	if (!anyv_nfs_read_reply(call->layout, reduced, reply->length, true, &item, 1) ||
	    anyv_xdr_padded(item.length) != anyv_xdr_padded(call->written) ||
	    item.length > call->written || item.at > ANYV_RPC_HEADROOM - RECORD_MARK)
		return false;
	padded = (uint32_t)anyv_xdr_padded(item.length);
	memcpy(data - item.at, reduced, item.at);
	memset(data + item.length, 0, padded - item.length);
	memmove(data + padded, reduced + item.at, reply->length - item.at);
	reply->offset = ANYV_RPC_HEADROOM - item.at;
	reply->length += padded;
	return true;
}

/* The reply is read only once the server can no longer change it. */
static void step(struct call *call)
{
	struct anyv_rpc *rpc = call->base.rpc;
	struct anyv_buffer *reply = call->reply;

	if (--call->awaited)
		return;
	reply->offset = (uint32_t)(reply_chunk(call) - reply->data);
	if (call->error)
		make_error_reply(call);
	else if (call->written && !restore_item(call))
		anyv_rpc_fail(
			rpc,
			"the server wrote %u bytes for XID %#x, and its reply has no such result",
			call->written, call->base.xid);
	anyv_rpc_release(rpc, call->message);
	anyv_rpc_call_give(&call->base);
	anyv_rpc_answered(rpc, call->credits, rpc->credits);
	anyv_rpc_deliver(rpc, reply, call->base.xid, ANYV_RPC_REPLY, call->error);
	anyv_rpc_progress(rpc);
}

static void on_sent(struct anyv_request *request, const struct ibv_wc *wc)
{
	struct call *call = ANYV_CONTAINER(request, struct call, sent);

	anyv_rpc_sent(call->base.rpc, NULL, wc);
	step(call);
}

/* A QP that has failed closes its windows as well, so the reply stands. */
static void on_invalidated(struct anyv_request *request, const struct ibv_wc *wc)
{
	struct call *call = ANYV_CONTAINER(request, struct call, base.request);

	anyv_rpc_succeeded(call->base.rpc, wc);
	step(call);
}

/* Returns false if `invalidated` is not one of this call's. */
static bool close_windows(struct call *call, uint32_t invalidated)
{
	for (int i = 0; i < WINDOWS; i++) {
		struct ibv_send_wr request = { .wr_id = (uintptr_t)&call->base.request,
					       .opcode = IBV_WR_LOCAL_INV,
					       .send_flags = IBV_SEND_SIGNALED,
					       .invalidate_rkey = call->keys[i] };

		if (call->open[i] && call->keys[i] == invalidated) {
			invalidated = 0;
		} else if (call->open[i]) {
			call->awaited++;
			anyv_rpc_post(call->base.rpc, &request);
		}
		call->open[i] = false;
	}
	return !invalidated;
}

/* Returns NULL, or what is wrong. */
static const char *take_reply(struct call *call, const struct anyv_rpc_arrival *arrival)
{
	const struct anyv_rpc_header *header = &arrival->header;
	uint64_t replied = anyv_rpc_chunk_length(header, header->reply);
	uint64_t written =
		header->write_count ? anyv_rpc_chunk_length(header, header->writes[0]) : 0;

	if (header->reads.count || header->write_count > 1)
		return "it has chunks that the call did not offer";
	if (written > call->write_room || replied > call->reply_room)
		return "it claims more bytes than a chunk holds";
	if ((header->type == ANYV_RDMA_NOMSG) != (replied != 0))
		return "bytes in the reply chunk go with RDMA_NOMSG, and only with that";
	call->written = (uint32_t)written;
	call->reply->length = replied ? (uint32_t)replied : arrival->length;
	if (!replied)
		memcpy(reply_chunk(call), arrival->body, arrival->length);
	return NULL;
}

static void take_error(struct call *call, uint32_t error)
{
	const char *reason = error == ANYV_ERR_VERS
				     ? "it does not speak version 1"
				     : "ERR_CHUNK; the call or its reply may be too long";

	call->error = error == ANYV_ERR_VERS ? -EPROTONOSUPPORT : -EMSGSIZE;
	anyv_explain_cause(reason, "RPC-over-RDMA: the server refused the call with XID %#x: %s",
			   call->base.xid, reason);
}

static const char *take_answer(struct anyv_rpc *rpc, const struct anyv_rpc_arrival *arrival)
{
	const struct anyv_rpc_header *header = &arrival->header;
	struct call *call = (void *)anyv_rpc_call_find(rpc, header->xid);
	const char *flaw = NULL;

	if (!call || call->answered)
		return "it answers no call in flight";
	if (header->type == ANYV_RDMA_ERROR)
		take_error(call, header->error);
	else
		flaw = take_reply(call, arrival);
	if (flaw)
		return flaw;
	if (!close_windows(call, arrival->invalidated))
		return "it invalidates another call's key";
	call->answered = true;
	call->credits = header->credits;
	step(call);
	return NULL;
}

static bool arrive(struct anyv_rpc *rpc, const struct anyv_rpc_arrival *arrival)
{
	const char *flaw = arrival->flaw;

	if (!flaw && arrival->header.version != ANYV_RPC_VERSION)
		flaw = "its version is not 1";
	if (!flaw && anyv_rpc_is_backward(arrival, ANYV_RPC_CALL))
		return anyv_rpc_receive_backward(rpc, arrival);
	if (!flaw)
		flaw = take_answer(rpc, arrival);
	if (flaw)
		anyv_rpc_fail(rpc, "the server's message with XID %#x is malformed: %s",
			      arrival->header.xid, flaw);
	return true;
}

static struct ibv_send_wr bind_request(struct call *call, int window, const uint8_t *start,
				       uint32_t length)
{
	struct anyv_rpc *rpc = call->base.rpc;
	struct ibv_mw_bind_info range = { rpc->outgoing.region, (uintptr_t)start, length,
					  IBV_ACCESS_REMOTE_READ };

	if (window == WRITABLE) {
		range.mr = rpc->incoming.region;
		range.mw_access_flags = IBV_ACCESS_REMOTE_WRITE;
	}
	call->open[window] = true;
	/* 0 stands for no key. */
	do
		call->keys[window] = ibv_inc_rkey(call->keys[window]);
	while (!call->keys[window]);
	return (struct ibv_send_wr){ .wr_id = (uintptr_t)&rpc->bystander,
				     .opcode = IBV_WR_BIND_MW,
				     .bind_mw = { call->windows[window], call->keys[window],
						  range } };
}

static void size_reply_chunks(struct call *call, const struct anyv_nfs_call *nfs)
{
	const struct anyv_rpc *rpc = call->base.rpc;
	uint32_t room = rpc->terms.reply_limit - LONGEST_HEADER;
	uint64_t result = anyv_xdr_padded(nfs->result);

	call->write_room = call->reply_room = 0;
	if (nfs->rest + result <= room)
		return;
	if (result && result <= rpc->limit - ANYV_RPC_INLINE &&
	    nfs->before <= ANYV_RPC_HEADROOM - RECORD_MARK)
		call->write_room = (uint32_t)result;
	if (!call->write_room || nfs->rest > room)
		call->reply_room = rpc->limit - call->write_room;
}

static void offer_reply_chunks(const struct call *call, struct anyv_rpc_header *header)
{
	struct anyv_rpc_segment segment = { 0, call->keys[WRITABLE], call->write_room,
					    (uintptr_t)write_chunk(call) };

	if (call->write_room)
		anyv_rpc_header_add(header, &header->writes[header->write_count++], segment);
	segment.length = call->reply_room;
	segment.offset = (uintptr_t)reply_chunk(call);
	header->has_reply = call->reply_room;
	if (call->reply_room)
		anyv_rpc_header_add(header, &header->reply, segment);
}

/* What the server is to read: nothing, the item, or the whole call. */
static struct anyv_rpc_item choose_read_chunk(const struct call *call, struct anyv_rpc_item item)
{
	uint32_t room = call->base.rpc->terms.send_limit - LONGEST_HEADER;
	uint32_t length = call->message->length;

	if (length <= room)
		return (struct anyv_rpc_item){ length, 0 };
	if (length - anyv_xdr_padded(item.length) <= room)
		return item;
	return (struct anyv_rpc_item){ 0, length };
}

static void post_call(struct call *call, struct anyv_rpc_item read)
{
	struct anyv_rpc *rpc = call->base.rpc;
	const uint8_t *message = anyv_rpc_bytes(call->message);
	uint32_t after = read.at + (uint32_t)anyv_xdr_padded(read.length);
	struct ibv_send_wr requests[WINDOWS + 1], *last = requests;
	struct anyv_rpc_header *header = &rpc->scratch->header;
	struct ibv_sge sge;
	uint8_t *end;

	anyv_rpc_header_start(header, call->base.xid, rpc->credits,
			      read.at ? ANYV_RDMA_MSG : ANYV_RDMA_NOMSG);
	if (read.length) {
		*last++ = bind_request(call, READABLE, message + read.at, read.length);
		anyv_rpc_header_add(header, &header->reads,
				    (struct anyv_rpc_segment){ read.at, call->keys[READABLE],
							       read.length,
							       (uintptr_t)message + read.at });
	}
	if (call->write_room || call->reply_room) {
		*last++ = bind_request(call, WRITABLE, write_chunk(call),
				       call->write_room + call->reply_room);
		offer_reply_chunks(call, header);
	}
	end = mempcpy(anyv_rpc_header_encode(header, call->message->data), message, read.at);
	end = mempcpy(end, message + after, call->message->length - after);
	*last = anyv_rpc_send_request(rpc, call->message, end, &sge);
	last->wr_id = (uintptr_t)&call->sent;
	for (; last > requests; last--)
		last[-1].next = last;
	anyv_rpc_post(rpc, requests);
}

static bool launch(struct anyv_rpc *rpc, struct anyv_buffer *message)
{
	struct anyv_nfs_call nfs;
	struct call *call;

	if (!rpc->incoming.available)
		return false;
	call = (void *)anyv_rpc_call_take(rpc, anyv_rpc_xid(message));
	anyv_list_append(&rpc->busy_calls, &call->base.node);
	anyv_nfs_read_call(anyv_rpc_bytes(message), message->length, &nfs);
	call->message = message;
	call->reply = anyv_buffer_take(&rpc->incoming);
	call->layout = nfs.reply;
	call->awaited = 2;
	call->answered = false;
	call->error = 0;
	size_reply_chunks(call, &nfs);
	post_call(call, choose_read_chunk(call, nfs.argument));
	return true;
}

/* A server may drop the repeat of a call that it is still working on, and with it a credit. */
static bool is_repeat(const struct anyv_rpc *rpc, uint32_t xid)
{
	anyv_list_for_each (node, &rpc->queued)
		if (anyv_rpc_xid(ANYV_CONTAINER(node, struct anyv_buffer, node)) == xid)
			return true;
	return anyv_rpc_call_find(rpc, xid);
}

static bool send_message(struct anyv_rpc *rpc, struct anyv_buffer *message)
{
	if (!anyv_rpc_is_call(message))
		return anyv_rpc_send_backward(rpc, message);
	if (is_repeat(rpc, anyv_rpc_xid(message)))
		return false;
	anyv_rpc_enqueue(rpc, message);
	return true;
}

static int open_client(struct anyv_rpc *rpc)
{
	for (struct call *call = rpc->calls; call < (struct call *)rpc->calls + rpc->credits;
	     call++) {
		call->base.request.done = on_invalidated;
		call->sent.done = on_sent;
		for (int i = 0; i < WINDOWS; i++) {
			call->windows[i] = ibv_alloc_mw(rpc->conn->pd, IBV_MW_TYPE_2);
			if (!call->windows[i]) {
				int error = errno ? errno : EOPNOTSUPP;

				return anyv_fail(
					error,
					"RPC-over-RDMA: a client needs type 2 memory windows: %s",
					strerror(error));
			}
			call->keys[i] = call->windows[i]->rkey;
		}
	}
	return 0;
}

static void close_client(struct anyv_rpc *rpc)
{
	for (struct call *call = rpc->calls; call < (struct call *)rpc->calls + rpc->credits;
	     call++)
		for (int i = 0; i < WINDOWS && call->windows[i]; i++)
			ibv_dealloc_mw(call->windows[i]);
}

const struct anyv_rpc_role anyv_rpc_client = {
	.peer = "server",
	.call_size = sizeof(struct call),
	.open = open_client,
	.close = close_client,
	.arrive = arrive,
	.send = send_message,
	.launch = launch,
};
