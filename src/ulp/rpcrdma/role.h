/* What transport.c shares with client.c and server.c. */
#pragma once

#include "ulp/rpcrdma/chunks.h"
#include "ulp/rpcrdma/transport.h"

/* An outgoing buffer has the SEND before the message. An incoming one leaves as much free. */
enum { ANYV_RPC_HEADROOM = ANYV_RPC_INLINE };

/* A role's own record of a call starts with this. */
struct anyv_rpc_call {
	struct anyv_request request;
	struct anyv_rpc *rpc;
	struct anyv_node node;
	uint32_t xid;
};

struct anyv_rpc_arrival {
	const char *flaw;    /* of the header */
	const uint8_t *body; /* what follows the header */
	uint32_t length;
	uint32_t invalidated; /* the key, or 0 */
	struct anyv_rpc_header header;
};

/* Too large for the stack of a program's thread. A message may be sent while one arrives. */
struct anyv_rpc_scratch {
	struct anyv_rpc_arrival arrival;
	struct anyv_rpc_header header; /* of the message that is being sent */
	struct anyv_rpc_pieces pieces; /* a call's are done with before it is delivered */
};

struct anyv_rpc_role {
	const char *peer;
	size_t call_size;
	int (*open)(struct anyv_rpc *rpc);
	void (*close)(struct anyv_rpc *rpc);
	/* Returns false to be asked again, once a buffer or a call is free. */
	bool (*arrive)(struct anyv_rpc *rpc, const struct anyv_rpc_arrival *arrival);
	bool (*send)(struct anyv_rpc *rpc, struct anyv_buffer *message);
	/* Sends a queued call, for which there is a credit; or returns false to be asked again. */
	bool (*launch)(struct anyv_rpc *rpc, struct anyv_buffer *message);
};

__attribute__((format(printf, 2, 3))) void anyv_rpc_fail(struct anyv_rpc *rpc, const char *format,
							 ...);
/* Closes the connection if the request failed. */
bool anyv_rpc_succeeded(struct anyv_rpc *rpc, const struct ibv_wc *wc);
void anyv_rpc_post(struct anyv_rpc *rpc, const struct ibv_send_wr *chain);

/* A signalled SEND of the outgoing buffer's bytes up to `end`. Its completion gives the
 * buffer back, unless you put your own request in its place and call anyv_rpc_sent() from that. */
struct ibv_send_wr anyv_rpc_send_request(struct anyv_rpc *rpc, struct anyv_buffer *buffer,
					 const uint8_t *end, struct ibv_sge *sge);
/* `buffer` is NULL if the server may still read it. */
void anyv_rpc_sent(struct anyv_rpc *rpc, struct anyv_buffer *buffer, const struct ibv_wc *wc);
void anyv_rpc_progress(struct anyv_rpc *rpc);

void anyv_rpc_enqueue(struct anyv_rpc *rpc, struct anyv_buffer *call);
/* One of our calls has its answer, which grants `credits`. */
void anyv_rpc_answered(struct anyv_rpc *rpc, uint32_t credits, uint32_t most);

/* NULL if all are busy. */
struct anyv_rpc_call *anyv_rpc_call_take(struct anyv_rpc *rpc, uint32_t xid);
/* The oldest in `busy_calls`, or NULL. */
struct anyv_rpc_call *anyv_rpc_call_find(const struct anyv_rpc *rpc, uint32_t xid);
void anyv_rpc_call_give(struct anyv_rpc_call *call);

/* A message of the back channel has no chunks, and goes the other way. */
bool anyv_rpc_is_backward(const struct anyv_rpc_arrival *arrival, uint32_t direction);
/* Returns false if there is no buffer yet. */
bool anyv_rpc_receive_backward(struct anyv_rpc *rpc, const struct anyv_rpc_arrival *arrival);
bool anyv_rpc_send_backward(struct anyv_rpc *rpc, struct anyv_buffer *message);

/* Hands the message over, if it is what its transport header said. */
void anyv_rpc_deliver(struct anyv_rpc *rpc, struct anyv_buffer *message, uint32_t xid,
		      uint32_t direction, int error);
