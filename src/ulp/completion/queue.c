/* A QP's requests. The wr_id that the device sees is the address of a slot, which knows what an
 * error completion does not say, and which earlier requests a completion retires. */
#include "ulp/completion/engine.h"

#include <errno.h>
#include <rdma/rdma_cma.h>
#include <stdlib.h>

enum { LONGEST_CHAIN = 16, LONGEST_UNSIGNALLED_RUN = 64 };
/* The wr_id of a receive on an SRQ is its request's address, plus this. */
enum { SHARED_RECEIVE = 1 };

struct slot {
	struct anyv_queue *queue;
	struct anyv_request *request;
	enum ibv_wc_opcode opcode;
	bool signalled, awaited;
};

struct ring {
	struct slot *slots;
	uint32_t size, oldest, used;
	struct anyv_engine_cq *cq;
};

/* A send that waits for room, with its own copy of what the caller may reuse. */
struct held_send {
	struct anyv_node node;
	struct ibv_send_wr wr;
	struct ibv_sge list[]; /* and then any inline bytes */
};

struct anyv_queue {
	struct anyv_engine *engine;
	struct ibv_qp *qp;
	struct rdma_cm_id *id;
	struct ring sends, receives;
	struct anyv_list backlog;
	uint32_t signal_interval, unsignalled;
	int error; /* once set, nothing more is posted */
	bool closing;
	struct anyv_request *last;
	struct anyv_node node;
};

static struct slot *ring_push(struct ring *ring)
{
	uint32_t index = ring->oldest + ring->used++;

	return &ring->slots[index < ring->size ? index : index - ring->size];
}

static struct slot *ring_pop(struct ring *ring)
{
	struct slot *slot = &ring->slots[ring->oldest];

	ring->oldest = ring->oldest + 1 < ring->size ? ring->oldest + 1 : 0;
	ring->used--;
	return slot;
}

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

static void fail(struct anyv_queue *queue, int error)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_ERR };

	if (queue->error)
		return;
	queue->error = error;
	ibv_modify_qp(queue->qp, &attr, IBV_QP_STATE);
}

static enum ibv_wc_opcode completion_opcode(enum ibv_wr_opcode opcode)
{
	static const enum ibv_wc_opcode all_but_sends[] = {
		[IBV_WR_RDMA_WRITE] = IBV_WC_RDMA_WRITE,
		[IBV_WR_RDMA_WRITE_WITH_IMM] = IBV_WC_RDMA_WRITE,
		[IBV_WR_RDMA_READ] = IBV_WC_RDMA_READ,
		[IBV_WR_ATOMIC_CMP_AND_SWP] = IBV_WC_COMP_SWAP,
		[IBV_WR_ATOMIC_FETCH_AND_ADD] = IBV_WC_FETCH_ADD,
		[IBV_WR_LOCAL_INV] = IBV_WC_LOCAL_INV,
		[IBV_WR_BIND_MW] = IBV_WC_BIND_MW,
		[IBV_WR_ATOMIC_WRITE] = IBV_WC_ATOMIC_WRITE,
	};

	return opcode < ANYV_COUNT(all_but_sends) ? all_but_sends[opcode] : IBV_WC_SEND;
}

/* Gives `wr` a slot, and rewrites it for the device. */
static void enlist(struct anyv_queue *queue, struct ibv_send_wr *wr)
{
	struct ring *ring = &queue->sends;
	struct slot *slot = ring_push(ring);
	bool asked = wr->send_flags & IBV_SEND_SIGNALED;
	bool signalled = asked || ++queue->unsignalled >= queue->signal_interval;

	/* A full ring thus always holds an awaited request, which moves the backlog on. */
	*slot = (struct slot){ queue, anyv_pointer(wr->wr_id), completion_opcode(wr->opcode),
			       signalled, asked || (signalled && ring->used > ring->size / 2) };
	wr->wr_id = (uintptr_t)slot;
	if (signalled) {
		wr->send_flags |= IBV_SEND_SIGNALED;
		queue->unsignalled = 0;
	}
	ring->cq->signalled += slot->signalled;
	ring->cq->awaited += slot->awaited;
}

/* What the device refuses keeps its slot until the queue is closed. */
static void post(struct anyv_queue *queue, struct ibv_send_wr *chain)
{
	struct anyv_engine_cq *cq = queue->sends.cq;
	struct ibv_send_wr *refused;
	/* Before posting, and not left to anyv_engine_arm(): another thread may be asleep already.
	 */
	int error = cq->awaited ? anyv_engine_arm_cq(queue->engine, cq) : 0;

	if (!error)
		error = -abs(ibv_post_send(queue->qp, chain, &refused));
	if (error)
		fail(queue, error);
}

static struct held_send *copy_send(const struct ibv_send_wr *wr)
{
	size_t count = (size_t)ANYV_MAX(wr->num_sge, 0), bytes = 0;
	bool inline_data = wr->send_flags & IBV_SEND_INLINE;
	struct held_send *held;
	char *data;

	for (size_t i = 0; inline_data && i < count; i++)
		bytes += wr->sg_list[i].length;
	held = malloc(sizeof(*held) + count * sizeof(held->list[0]) + bytes);
	if (!held)
		return NULL;
	*held = (struct held_send){ .wr = *wr };
	held->wr.next = NULL;
	held->wr.sg_list = held->list;
	data = (char *)(held->list + count);
	for (size_t i = 0; i < count; i++) {
		held->list[i] = wr->sg_list[i];
		if (inline_data) {
			held->list[i].addr = (uintptr_t)data;
			data = mempcpy(data, anyv_pointer(wr->sg_list[i].addr),
				       held->list[i].length);
		}
	}
	return held;
}

static void call_back(struct anyv_request *request, struct ibv_wc *wc)
{
	wc->wr_id = (uintptr_t)request;
	if (request)
		request->done(request, wc);
}

int anyv_queue_send(struct anyv_queue *queue, const struct ibv_send_wr *chain)
{
	struct ring *ring = &queue->sends;

	while (chain && !queue->error && !queue->backlog.first && ring->used < ring->size) {
		struct ibv_send_wr copies[LONGEST_CHAIN], *copy = copies;

		for (;; copy++) {
			*copy = *chain;
			chain = chain->next;
			enlist(queue, copy);
			if (!chain || ring->used == ring->size ||
			    copy == copies + LONGEST_CHAIN - 1)
				break;
			copy->next = copy + 1;
		}
		copy->next = NULL;
		post(queue, copies);
	}
	for (; chain; chain = chain->next) {
		struct held_send *held = copy_send(chain);

		if (!held) {
			fail(queue, -ENOMEM);
			return -ENOMEM;
		}
		anyv_list_append(&queue->backlog, &held->node);
	}
	return queue->error;
}

static struct held_send *pop_backlog(struct anyv_queue *queue)
{
	return ANYV_CONTAINER(anyv_list_pop(&queue->backlog), struct held_send, node);
}

static void post_backlog(struct anyv_queue *queue)
{
	while (queue->backlog.first && !queue->error && queue->sends.used < queue->sends.size) {
		struct held_send *held = pop_backlog(queue);

		enlist(queue, &held->wr);
		post(queue, &held->wr);
		free(held);
	}
}

int anyv_queue_reap(struct anyv_queue *queue)
{
	struct anyv_engine *engine = queue->engine;
	int count;

	if (engine->in_callback || !queue->sends.cq->signalled)
		return 0;
	engine->in_callback = true;
	count = anyv_engine_empty_cq(queue->sends.cq);
	anyv_engine_leave_callbacks(engine);
	return count;
}

int anyv_queue_receive(struct anyv_queue *queue, struct anyv_request *request,
		       const struct ibv_sge *list, int count)
{
	struct ibv_recv_wr wr = { .sg_list = (struct ibv_sge *)list, .num_sge = count }, *refused;
	struct ring *ring = &queue->receives;
	struct slot *slot;
	int error;

	if (queue->error)
		return queue->error;
	if (queue->qp->srq)
		return -EINVAL;
	if (ring->used == ring->size)
		return -ENOMEM;
	slot = ring_push(ring);
	*slot = (struct slot){ .queue = queue, .request = request, .opcode = IBV_WC_RECV };
	wr.wr_id = (uintptr_t)slot;
	error = ibv_post_recv(queue->qp, &wr, &refused);
	if (error)
		ring->used--;
	return -abs(error);
}

int anyv_srq_receive(struct ibv_srq *srq, struct anyv_request *request, const struct ibv_sge *list,
		     int count)
{
	struct ibv_recv_wr wr = { (uintptr_t)request + SHARED_RECEIVE, NULL, (struct ibv_sge *)list,
				  count };
	struct ibv_recv_wr *refused;

	return -abs(ibv_post_srq_recv(srq, &wr, &refused));
}

/* Frees the oldest slot before its callback, which may fill it again. */
static void retire(struct ring *ring, struct ibv_wc *wc)
{
	struct slot *slot = ring_pop(ring);

	ring->cq->signalled -= slot->signalled;
	ring->cq->awaited -= slot->awaited;
	if (wc->status != IBV_WC_SUCCESS || slot->opcode != IBV_WC_RECV)
		wc->opcode = slot->opcode;
	call_back(slot->request, wc);
}

void anyv_queue_complete(struct ibv_wc *wc)
{
	struct slot *slot = anyv_pointer(wc->wr_id);
	struct anyv_queue *queue;

	if (wc->wr_id & SHARED_RECEIVE) {
		if (wc->status != IBV_WC_SUCCESS)
			wc->opcode = IBV_WC_RECV;
		call_back(anyv_pointer(wc->wr_id - SHARED_RECEIVE), wc);
		return;
	}
	queue = slot->queue;
	if (slot->opcode == IBV_WC_RECV) {
		retire(&queue->receives, wc);
		return;
	}
	/* A request that fails always completes, so those that have not done so succeeded. Some
	 * devices flush only signalled ones, though. */
	while (&queue->sends.slots[queue->sends.oldest] != slot) {
		struct ibv_wc implied = { .qp_num = wc->qp_num };

		if (wc->status == IBV_WC_WR_FLUSH_ERR)
			implied.status = IBV_WC_WR_FLUSH_ERR;
		retire(&queue->sends, &implied);
	}
	retire(&queue->sends, wc);
	post_backlog(queue);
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
	const struct ibv_wc flushed = { .status = IBV_WC_WR_FLUSH_ERR,
					.qp_num = queue->qp->qp_num };
	struct ibv_wc wc;

	/* Some devices discard a QP's completions along with it, and some keep them. */
	take_completions(queue);
	if (queue->id)
		rdma_destroy_qp(queue->id);
	else
		ibv_destroy_qp(queue->qp);
	queue->qp = NULL;
	take_completions(queue);
	while (queue->sends.used || queue->receives.used || queue->backlog.first) {
		wc = flushed;
		if (queue->sends.used || queue->receives.used) {
			retire(queue->sends.used ? &queue->sends : &queue->receives, &wc);
		} else {
			struct held_send *held = pop_backlog(queue);

			wc.opcode = completion_opcode(held->wr.opcode);
			call_back(anyv_pointer(held->wr.wr_id), &wc);
			free(held);
		}
	}
}

void anyv_engine_leave_callbacks(struct anyv_engine *engine)
{
	while (engine->closing.first) {
		struct anyv_queue *queue =
			ANYV_CONTAINER(anyv_list_pop(&engine->closing), struct anyv_queue, node);
		struct ibv_wc wc = { .qp_num = queue->qp->qp_num };
		struct anyv_request *last = queue->last;

		drain(queue);
		free_queue(queue);
		call_back(last, &wc);
	}
	engine->in_callback = false;
}

void anyv_queue_close(struct anyv_queue *queue, struct anyv_request *last)
{
	struct anyv_engine *engine = queue->engine;

	if (queue->closing)
		return;
	queue->closing = true;
	queue->last = last;
	fail(queue, -ESHUTDOWN);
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
		anyv_queue_close(ANYV_CONTAINER(engine->queues.first, struct anyv_queue, node),
				 NULL);
}
