/* The completion engine: a callback for each work request, on any verbs device. anyv_engine(3) is
 * the manual. Link with `pkg-config --libs anyverbs-engine`.
 *
 * Calls that can fail return -errno. An engine and its queues belong to one thread at a time. */
#ifndef ANYVERBS_ENGINE_H
#define ANYVERBS_ENGINE_H

#include <infiniband/verbs.h>

#ifdef __cplusplus
extern "C" {
#endif

struct anyv_engine;
struct anyv_queue;
struct rdma_cm_id;

/* Embed it in your own request. `done` runs exactly once for each posting, never inside the call
 * that posts, and may post, close queues and free the request. wc->opcode is right on errors too.
 */
struct anyv_request {
	void (*done)(struct anyv_request *request, const struct ibv_wc *wc);
};

/* What anyv_engine_wait() does while nothing completes. */
enum anyv_engine_mode {
	ANYV_ENGINE_DIRECT,   /* spins; there is no descriptor */
	ANYV_ENGINE_EVENTS,   /* sleeps */
	ANYV_ENGINE_ADAPTIVE, /* spins for as long as that has lately paid off, then sleeps */
};

int anyv_engine_create(struct ibv_context *context, enum anyv_engine_mode mode,
		       struct anyv_engine **engine);

/* Stops its thread and closes its queues. Not from a callback, nor with the lock. */
void anyv_engine_destroy(struct anyv_engine *engine);

/* Takes up to `budget` completions, from the CQs in turn, and returns how many. */
int anyv_engine_poll(struct anyv_engine *engine, int budget);

/* For an event loop. Arms the CQs, then polls as above. If that returns 0, the next completion that
 * matters makes anyv_engine_fd() readable; otherwise call it again before you sleep. */
int anyv_engine_arm(struct anyv_engine *engine, int budget);
int anyv_engine_fd(const struct anyv_engine *engine);

/* Polls until something completes. Returns 0 after `timeout_ms` (-1: never), or -EINTR. */
int anyv_engine_wait(struct anyv_engine *engine, int budget, int timeout_ms);

/* Gives the engine a thread that waits. Callbacks run on it with the lock, which is recursive and
 * which every other thread must hold from now on to use the engine or its queues. */
int anyv_engine_start(struct anyv_engine *engine);
void anyv_engine_lock(struct anyv_engine *engine);
void anyv_engine_unlock(struct anyv_engine *engine);

enum anyv_queue_flags {
	ANYV_QUEUE_OWN_CQS =
		1 << 0, /* no other queue uses them, so ibv_modify_cq is yours to call */
	ANYV_QUEUE_ONE_CQ = 1 << 1, /* sends complete on the receive CQ */
};

/* Makes a QP, on `id` unless that is NULL. The engine chooses the CQs and the signalling, and
 * updates attr->cap. With an SRQ, cap.max_recv_wr is the most receives that the SRQ holds. */
int anyv_queue_create(struct anyv_engine *engine, struct ibv_pd *pd, struct rdma_cm_id *id,
		      struct ibv_qp_init_attr *attr, unsigned flags, struct anyv_queue **queue);
struct ibv_qp *anyv_queue_qp(const struct anyv_queue *queue);

/* Posts a chain. Each wr_id is the address of a request, or 0. What the send queue has no room for
 * waits inside the engine. IBV_SEND_SIGNALED asks for a prompt callback, which wakes a sleeper.
 * Other requests are retired by a later one: at most a quarter of the queue's depth lags behind.
 * After an error the QP has failed, and closing it calls the requests back all the same;
 * only -ENOMEM, for want of memory to wait in, drops the rest of the chain. */
int anyv_queue_send(struct anyv_queue *queue, const struct ibv_send_wr *chain);

/* Takes this queue's send completions now. Does nothing inside a callback. */
int anyv_queue_reap(struct anyv_queue *queue);

/* After an error there is no callback. */
int anyv_queue_receive(struct anyv_queue *queue, struct anyv_request *request,
		       const struct ibv_sge *list, int count);

/* For an SRQ whose QPs are all queues. Receives that no QP has consumed are never called back. */
int anyv_srq_receive(struct ibv_srq *srq, struct anyv_request *request, const struct ibv_sge *list,
		     int count);

/* Drains and destroys the QP: calls back every request, then `last` (if not NULL), and frees the
 * queue. It polls, so other queues' callbacks may run. Inside a callback it takes effect before the
 * poll returns. */
void anyv_queue_close(struct anyv_queue *queue, struct anyv_request *last);

#ifdef __cplusplus
}
#endif

#endif
