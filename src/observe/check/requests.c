/* The requests that a program has posted and not yet seen complete. */
#include "observe/check/shadow.h"

#include <stdlib.h>

struct anyv_checked_request *anyv_request_add(struct anyv_shadow *queue, bool is_send,
					      uint64_t wr_id, const struct ibv_sge *list, int count)
{
	struct anyv_checked_request *request =
		calloc(1, sizeof(*request) + (size_t)count * sizeof(request->pieces[0]));

	if (!request)
		return NULL;
	request->queue = queue;
	request->is_send = is_send;
	request->wr_id = wr_id;
	request->posted = anyv_stack_here();
	request->count = (unsigned)count;
	for (int i = 0; i < count; i++) {
		request->pieces[i].request = request;
		anyv_piece_follow(&request->pieces[i], &list[i]);
	}
	anyv_list_append(is_send ? &queue->queues.sends : &queue->queues.receives, &request->node);
	queue->queues.send_count += is_send;
	return request;
}

void anyv_request_drop(struct anyv_checked_request *request)
{
	struct anyv_queues *queues = &request->queue->queues;

	for (unsigned i = 0; i < request->count; i++)
		anyv_piece_leave(&request->pieces[i]);
	anyv_list_remove(request->is_send ? &queues->sends : &queues->receives, &request->node);
	anyv_list_remove(&anyv_checker()->fetches, &request->fetch.node);
	queues->send_count -= request->is_send;
	queues->signalled_count -= request->signalled;
	if (request->owed_to)
		request->owed_to->cq.owed--;
	free(request);
}

static void drop_all(struct anyv_list *requests)
{
	anyv_list_for_each (node, requests)
		anyv_request_drop(ANYV_CONTAINER(node, struct anyv_checked_request, node));
}

void anyv_queues_purge(struct anyv_shadow *qp)
{
	drop_all(&qp->queues.sends);
	drop_all(&qp->queues.receives);
	/* Nothing says which of the shared receives went with it. */
	if (qp->queues.srq)
		drop_all(&qp->queues.srq->queues.receives);
}

void anyv_queues_open(struct anyv_shadow *qp, const struct ibv_qp_init_attr_ex *attr)
{
	struct anyv_queues *queues = &qp->queues;

	if (attr->qp_type == IBV_QPT_XRC_RECV)
		return;
	anyv_shadow_number(qp, ((const struct ibv_qp *)qp->handle)->qp_num);
	queues->signals_all = attr->sq_sig_all;
	queues->is_datagram = attr->qp_type == IBV_QPT_UD;
	queues->max_send_wr = attr->cap.max_send_wr;
	queues->send_cq = anyv_shadow_of(attr->send_cq);
	if (attr->qp_type == IBV_QPT_XRC_SEND)
		return;
	queues->srq = anyv_shadow_of(attr->srq);
	queues->recv_cq = anyv_shadow_of(attr->recv_cq);
	if (!queues->srq)
		return;
	anyv_list_append(&queues->srq->queues.users, &queues->user);
	queues->srq->queues.is_datagram |= queues->is_datagram;
}

void anyv_queues_close(struct anyv_shadow *queue)
{
	struct anyv_queues *queues = &queue->queues;

	anyv_queues_purge(queue);
	if (queues->srq)
		anyv_list_remove(&queues->srq->queues.users, &queues->user);
	for (struct anyv_node *node; (node = anyv_list_pop(&queues->users));)
		ANYV_CONTAINER(node, struct anyv_queues, user)->srq = NULL;
}

void anyv_check_polling(struct ibv_cq *cq)
{
	struct anyv_shadow *shadow;

	anyv_check_lock();
	shadow = anyv_shadow_of(cq);
	if (shadow)
		anyv_capacity_find_overrun(shadow);
	anyv_memory_scan(4);
	anyv_check_unlock();
}

static void complete(struct anyv_shadow *qp, const struct ibv_cq *cq, const struct ibv_wc *wc)
{
	const struct ibv_qp *verbs = qp->handle;
	struct anyv_shadow *receiver = qp->queues.srq ? qp->queues.srq : qp;

	if (wc->status == IBV_WC_SUCCESS && (wc->opcode & IBV_WC_RECV))
		anyv_receives_complete(receiver, wc);
	else if (wc->status == IBV_WC_SUCCESS)
		anyv_sends_complete(qp, wc);
	/* A failure has no opcode. It ends every send before it, and flushes those after it. */
	else if ((cq != verbs->recv_cq || !anyv_receives_complete(receiver, wc)) &&
		 cq == verbs->send_cq)
		drop_all(&qp->queues.sends);
}

void anyv_check_completion(struct ibv_cq *cq, const struct ibv_wc *wc)
{
	struct anyv_shadow *qp;

	anyv_check_lock();
	qp = anyv_shadow_numbered(ANYV_OBJECT_QP, wc->qp_num);
	if (qp)
		complete(qp, cq, wc);
	anyv_check_unlock();
}
