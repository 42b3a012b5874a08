/* A queue's requests, from posting to callback. */
#include "ulp/completion/queue.h"

#include <errno.h>
#include <stdlib.h>

enum { LONGEST_CHAIN = 16 };
/* The wr_id of a receive on an SRQ is its request's address, plus this. */
enum { SHARED_RECEIVE = 1 };

/* A send that waits for room, with its own copy of what the caller may reuse. */
struct held_send {
	struct anyv_node node;
	struct ibv_send_wr wr;
	struct ibv_sge list[]; /* and then any inline bytes */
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

void anyv_queue_fail(struct anyv_queue *queue, int error)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_ERR };

	if (queue->error)
		return;
	queue->error = error;
	if (queue->qp->state != IBV_QPS_RESET) /* which has no way there, and runs nothing */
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
		anyv_queue_fail(queue, error);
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
			anyv_queue_fail(queue, -ENOMEM);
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

void anyv_queue_flush(struct anyv_queue *queue, uint32_t qp_num)
{
	for (;;) {
		struct ibv_wc wc = { .status = IBV_WC_WR_FLUSH_ERR, .qp_num = qp_num };

		if (queue->sends.used) {
			retire(&queue->sends, &wc);
		} else if (queue->backlog.first) {
			struct held_send *held = pop_backlog(queue);

			wc.opcode = completion_opcode(held->wr.opcode);
			call_back(anyv_pointer(held->wr.wr_id), &wc);
			free(held);
		} else if (queue->receives.used) {
			retire(&queue->receives, &wc);
		} else {
			return;
		}
	}
}
