/* What a protocol's module sees of `anyverbs bridge`. A session joins one TCP stream and one RDMA
 * connection; the module translates between them. Everything runs on one thread, and no callback
 * runs inside the call that asks for it.
 *
 * Back-pressure is the module's choice not to read the stream, or not to post a receive, until it
 * has room. The core holds no message of its own. */
#pragma once

#include "ulp/bridge/stream.h"
#include "ulp/reactor/buffers.h"
#include "ulp/reactor/connection.h"

struct anyv_session;

/* One direction of a protocol. */
struct anyv_bridge_role {
	/* Of the module's state, which starts with a struct anyv_session and is zeroed. */
	size_t size;
	struct ibv_qp_cap cap;
	/* The QP and conn.pd exist: register memory, post receives and set the private data. `peer`
	 * has the REQ's parameters, or is NULL where we dial. Returns 0 or -errno. */
	int (*prepare)(struct anyv_session *session, const struct rdma_conn_param *peer,
		       struct rdma_conn_param *param);
	/* Make the first anyv_session_read() here. Where we dial, the connection is established and
	 * `peer` has the REP's parameters. Where we accept, it follows prepare() at once, with the
	 * REQ's: what you write to the stream waits until the server has been reached. */
	void (*start)(struct anyv_session *session, const struct rdma_conn_param *peer);
	/* The last call, even if prepare() failed or never ran. Every RDMA request has been called
	 * back; reads and outputs that are still pending never will be. Free what you made. */
	void (*release)(struct anyv_session *session);
};

struct anyv_bridge_protocol {
	const char *name;
	uint16_t tcp_port, rdma_port;		    /* for a URL that has none */
	const struct anyv_bridge_role *rdma_server; /* --listen rdma:// --to tcp:// */
	const struct anyv_bridge_role *rdma_client; /* --listen tcp:// --to rdma:// */
};

extern const struct anyv_bridge_protocol anyv_bridge_nfs, anyv_bridge_iser, anyv_bridge_9p;

enum { ANYV_ADDRESS_TEXT = 64 };

/* Embed it in your own request and set `done`, which may be NULL. */
struct anyv_post {
	/* Runs only if the whole chain succeeded and the session is not closed. */
	void (*done)(struct anyv_post *post);

	struct anyv_request request;
	struct anyv_session *session;
};

enum anyv_session_state {
	ANYV_SESSION_OPEN,
	ANYV_SESSION_DRAINING, /* takes no new requests, and ends once those begun have finished */
	ANYV_SESSION_ENDING,   /* ends once what was written and posted has gone */
	ANYV_SESSION_CLOSED,   /* waits for release(); reads, writes and posts do nothing */
};

struct anyv_session {
	struct anyv_conn conn; /* for its pd, queue, cap and reactor */
	enum anyv_session_state state;
	bool farewell; /* set it once the protocol has said goodbye: a close is then no fault */
	char local[ANYV_ADDRESS_TEXT]; /* where the client reached us, as ADDRESS:PORT */

	/* The rest is the core's. */
	struct anyv_bridge *bridge;
	struct anyv_stream stream;
	void (*filled)(struct anyv_session *session);
	const struct rdma_conn_param *request;
	uint32_t in_flight, posts;
	bool explained, is_probed;
	struct anyv_task settle;
	struct anyv_alarm patience;
	struct anyv_node node;
	char client[ANYV_ADDRESS_TEXT];
};

/* Reads exactly `length` bytes of the stream, which may be 0, into `to`, or discards them if it is
 * NULL; then calls `filled`. One read at a time. Small reads share a system call, and the kernel
 * copies the bulk of a large one straight to `to`. */
void anyv_session_read(struct anyv_session *session, void *to, size_t length,
		       void (*filled)(struct anyv_session *session));

/* Queues an output (see stream.h). Those of one batch of callbacks leave in one system call. */
void anyv_session_write(struct anyv_session *session, struct anyv_output *output);

/* Posts a chain of sends, reads and writes, whose wr_ids are 0, and signals the last. A failure
 * closes the session. An orderly end waits for all that was posted this way. `post` must stay until
 * `done` or release(); the chain need not. */
void anyv_session_post(struct anyv_session *session, struct anyv_post *post,
		       struct ibv_send_wr *chain);

/* For a module that posts by itself: an orderly end waits until each hold has been let go. */
void anyv_session_hold(struct anyv_session *session);
void anyv_session_let_go(struct anyv_session *session);

/* Posts a buffer as a receive. A failure closes the session. */
void anyv_session_receive(struct anyv_session *session, const struct anyv_buffers *pool,
			  struct anyv_buffer *buffer);

/* Call it first in a receive's callback. False if there is nothing to act on: the session is
 * closed, or the receive failed, which closes it. */
bool anyv_session_received(struct anyv_session *session, const struct ibv_wc *wc);

/* Counts a client's request as in flight. False while draining: drop the request unanswered, and
 * the client sends it again on its next connection. */
bool anyv_session_begin(struct anyv_session *session);
/* Its reply has been given to anyv_session_write() or anyv_session_post(), or there is none. */
void anyv_session_finish(struct anyv_session *session);

/* Logs the reason and closes both sides. Only the first reason counts. The session's memory stays
 * until release(), which runs later. */
__attribute__((format(printf, 2, 3))) void anyv_session_fail(struct anyv_session *session,
							     const char *format, ...);
