/* A queue's life. */
#include "ulp/completion/queue.h"

#include <errno.h>
#include <rdma/rdma_cma.h>
#include <stdlib.h>

enum { LONGEST_UNSIGNALLED_RUN = 64 };

/* Devices round a queue's size up, and tools hold the CQ's size against that. */
static uint32_t ring_entries(const struct ring *ring)
{
	return anyv_power_of_two_above(ring->size);
}

static void free_queue(struct anyv_queue *queue)
{
	struct ring *rings[] = { &queue->sends, &queue->receives };

	for (size_t i = 0; i < ANYV_COUNT(rings); i++) {
		if (rings[i]->cq)
			anyv_engine_release(queue->engine, rings[i]->cq, ring_entries(rings[i]));
		free(rings[i]->slots);
	}
	free(queue);
}

static int reserve_cqs(struct anyv_queue *queue, unsigned flags)
{
	uint32_t sends = ring_entries(&queue->sends), receives = ring_entries(&queue->receives);
	bool exclusive = flags & ANYV_QUEUE_OWN_CQS, one = flags & ANYV_QUEUE_ONE_CQ;
	int error = anyv_engine_reserve(queue->engine, receives + (one ? sends : 0), true,
					exclusive, &queue->receives.cq);

	if (error || one) {
		queue->sends.cq = queue->receives.cq;
		return error;
	}
	return anyv_engine_reserve(queue->engine, sends, false, exclusive, &queue->sends.cq);
}

static int create_qp(struct anyv_queue *queue, struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	attr->send_cq = queue->sends.cq->cq;
	attr->recv_cq = queue->receives.cq->cq;
	attr->sq_sig_all = 0;
	if (attr->srq)
		attr->cap.max_recv_wr = 0;
	if (!queue->id)
		queue->qp = ibv_create_qp(pd, attr);
	else if (!rdma_create_qp(queue->id, pd, attr))
		queue->qp = queue->id->qp;
	attr->cap.max_send_wr = queue->sends.size;
	attr->cap.max_recv_wr = queue->receives.size;
	return queue->qp ? 0 : -errno;
}

int anyv_queue_create(struct anyv_engine *engine, struct ibv_pd *pd, struct rdma_cm_id *id,
		      struct ibv_qp_init_attr *attr, unsigned flags, struct anyv_queue **out)
{
	struct anyv_queue *queue;
	int error;

	if (flags & ~(unsigned)(ANYV_QUEUE_OWN_CQS | ANYV_QUEUE_ONE_CQ) ||
	    (attr->cap.max_send_wr | attr->cap.max_recv_wr) >> 29)
		return -EINVAL;
	queue = calloc(1, sizeof(*queue));
	if (!queue)
		return -ENOMEM;
	queue->engine = engine;
	queue->id = id;
	queue->sends.size = attr->cap.max_send_wr = ANYV_MAX(attr->cap.max_send_wr, 1);
	queue->receives.size = attr->cap.max_recv_wr = ANYV_MAX(attr->cap.max_recv_wr, 1);
	queue->signal_interval = ANYV_MIN(queue->sends.size / 4, LONGEST_UNSIGNALLED_RUN);
	queue->sends.slots = calloc(queue->sends.size, sizeof(struct slot));
	queue->receives.slots = calloc(attr->srq ? 1 : queue->receives.size, sizeof(struct slot));
	error = queue->sends.slots && queue->receives.slots ? reserve_cqs(queue, flags) : -ENOMEM;
	if (!error)
		error = create_qp(queue, pd, attr);
	if (error) {
		free_queue(queue);
		return error;
	}
	anyv_list_append(&engine->queues, &queue->node);
	*out = queue;
	return 0;
}

struct ibv_qp *anyv_queue_qp(const struct anyv_queue *queue)
{
	return queue->qp;
}

static void take_completions(struct anyv_queue *queue)
{
	anyv_engine_empty_cq(queue->sends.cq);
	anyv_engine_empty_cq(queue->receives.cq);
}

/* No marker is posted and waited for: that needs room, an address on UD, and a device that is
 * alive. */
static void drain(struct anyv_queue *queue)
{
	struct ibv_wc closed = { .wr_id = (uintptr_t)queue->last, .qp_num = queue->qp->qp_num };
	struct anyv_request *last = queue->last;

	/* Some devices discard a QP's completions along with it, and some keep them. */
	take_completions(queue);
	if (queue->id)
		rdma_destroy_qp(queue->id);
	else
		ibv_destroy_qp(queue->qp);
	queue->qp = NULL;
	take_completions(queue);
	anyv_queue_flush(queue, closed.qp_num);
	free_queue(queue);
	if (last)
		last->done(last, &closed);
}

static struct anyv_queue *pop_queue(struct anyv_list *list)
{
	return ANYV_CONTAINER(anyv_list_pop(list), struct anyv_queue, node);
}

void anyv_engine_leave_callbacks(struct anyv_engine *engine)
{
	while (engine->closing.first)
		drain(pop_queue(&engine->closing));
	engine->in_callback = false;
}

void anyv_queue_close(struct anyv_queue *queue, struct anyv_request *last)
{
	struct anyv_engine *engine = queue->engine;

	if (queue->closing)
		return;
	queue->closing = true;
	queue->last = last;
	anyv_queue_fail(queue, -ESHUTDOWN);
	anyv_list_remove(&engine->queues, &queue->node);
	anyv_list_append(&engine->closing, &queue->node);
	if (!engine->in_callback) {
		engine->in_callback = true;
		anyv_engine_leave_callbacks(engine);
	}
}

void anyv_engine_close_queues(struct anyv_engine *engine)
{
	while (engine->queues.first)
		anyv_queue_close(pop_queue(&engine->queues), NULL);
}
