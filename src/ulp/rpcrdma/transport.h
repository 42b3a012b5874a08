/* RPC-over-RDMA on one connection, as its client or its server. Both take and give whole RPC
 * messages, as a stream would carry them; chunks and credits stay inside. Calls from the server and
 * their replies are the back channel (RFC 8167).
 *
 * What fits the peer's inline limit goes in the SEND. NFS's WRITE and READ data go in a read or
 * write chunk; any other long call is a read chunk at position zero, and a long reply the reply
 * chunk. The back channel is inline only.
 *
 * A message lies in a buffer at `offset`, for `length` bytes, with room before it for a record
 * mark. Only failed() ever runs inside one of these calls. */
#pragma once

#include "ulp/reactor/buffers.h"
#include "ulp/reactor/connection.h"
#include "ulp/rpcrdma/header.h"

enum {
	ANYV_RPC_MOST_CREDITS = 32,
	ANYV_RPC_BACK_CREDITS = 4,
	ANYV_RPC_MOST_BUFFERS = ANYV_RPC_MOST_CREDITS + ANYV_RPC_BACK_CREDITS,
	ANYV_RPC_LEAST_LIMIT = 2 * ANYV_RPC_INLINE,
	/* 1 MiB is the most that an NFS client of Linux reads or writes at once. */
	ANYV_RPC_USUAL_LIMIT = (1024 + 64) * 1024,
};

/* For the connection's `cap`. */
#define ANYV_RPC_CAP \
	{ \
		.max_send_wr = 128, .max_recv_wr = ANYV_RPC_MOST_BUFFERS, .max_send_sge = 1, \
		.max_recv_sge = 1 \
	}

struct anyv_rpc;

struct anyv_rpc_ops {
	/* The buffer is yours until anyv_rpc_release(). If the server's transport refused a call,
	 * `error` is -EMSGSIZE or -EPROTONOSUPPORT and the message is a reply of SYSTEM_ERR. */
	void (*receive)(struct anyv_rpc *rpc, struct anyv_buffer *message, int error);
	/* A SEND has completed, or anyv_rpc_take() has a buffer again. May be NULL. */
	void (*progress)(struct anyv_rpc *rpc);
	/* Once at most. The connection is closing. */
	void (*failed)(struct anyv_rpc *rpc, const char *reason);
};

extern const struct anyv_rpc_role anyv_rpc_client, anyv_rpc_server;

/* Zero it and set the first group. */
struct anyv_rpc {
	const struct anyv_rpc_role *role;
	const struct anyv_rpc_ops *ops;
	struct anyv_conn *conn;
	uint32_t credits; /* the most calls in flight */
	uint32_t limit;	  /* the longest message; a multiple of 4 */

	uint32_t sends; /* posted and not complete; yours to read */

	struct anyv_buffers receives, incoming, outgoing;
	struct anyv_list arrivals; /* receives that wait for a buffer or a call */
	struct anyv_list queued;   /* our calls that wait for a credit */
	uint32_t queued_count;
	uint32_t granted, in_flight; /* of our own calls */
	void *calls;
	struct anyv_rpc_scratch *scratch;
	struct anyv_list idle_calls, busy_calls;
	struct anyv_rpc_terms terms;
	uint8_t private_data[ANYV_RPC_TERMS];
	struct anyv_request bystander; /* of a request that matters only if it fails */
	struct anyv_task resume;
	const char *flaw; /* in the message for which the server is about to close */
	bool failed;
};

/* From the connection's prepare(). */
int anyv_rpc_open(struct anyv_rpc *rpc, struct rdma_conn_param *param);
/* With the peer's parameters, before the first message. */
void anyv_rpc_start(struct anyv_rpc *rpc, const struct rdma_conn_param *peer);
/* From the connection's closed(), even if it was never opened. Every buffer goes with it. */
void anyv_rpc_close(struct anyv_rpc *rpc);

static inline uint8_t *anyv_rpc_bytes(const struct anyv_buffer *message)
{
	return message->data + message->offset;
}

static inline uint32_t anyv_rpc_xid(const struct anyv_buffer *message)
{
	return anyv_xdr_peek(anyv_rpc_bytes(message), 0);
}

static inline bool anyv_rpc_is_call(const struct anyv_buffer *message)
{
	return anyv_xdr_peek(anyv_rpc_bytes(message), 1) == ANYV_RPC_CALL;
}

/* An empty message with room for `limit` bytes, or NULL. */
struct anyv_buffer *anyv_rpc_take(struct anyv_rpc *rpc);
/* Takes the buffer back. Returns false if it drops the message: a reply to no call, a client's call
 * whose XID is still in flight, or one that made the connection fail. */
bool anyv_rpc_send(struct anyv_rpc *rpc, struct anyv_buffer *message);
/* Gives back a message that was received, or one that was taken and will not be sent. */
void anyv_rpc_release(struct anyv_rpc *rpc, struct anyv_buffer *message);
/* The server will not answer this call, which costs the client a credit until it reconnects. */
void anyv_rpc_abandon(struct anyv_rpc *rpc, uint32_t xid);
