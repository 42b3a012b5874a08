#include "device/receive.h"

#include "device/address.h"
#include "device/traffic.h"
#include "device/upcalls.h"
#include "observe/stage.h"

#include <inttypes.h>
#include <valgrind/memcheck.h>

/* The receive is free before its completion shows, so that a poller can post again at once. Gives
 * its wr_id. */
static uint64_t release(struct anyv_qp *qp, struct anyv_receive *receive)
{
	uint64_t wr_id = receive->wr_id;

	qp->held = NULL;
	anyv_rq_release(qp->intake.rq, receive);
	return wr_id;
}

static struct anyv_cqe *begin_completion(struct anyv_qp *qp, struct anyv_receive *receive)
{
	uint64_t wr_id = release(qp, receive);
	struct anyv_cqe *entry = anyv_cq_begin(qp->intake.cq);

	entry->wc.wr_id = wr_id;
	entry->wc.qp_num = qp->verbs.qp_num;
	return entry;
}

static ANYV_COLD void complete_in_error(struct anyv_qp *qp, struct anyv_receive *receive,
					enum ibv_wc_status status, enum anyv_cause cause,
					unsigned kind)
{
	struct anyv_cqe *entry = begin_completion(qp, receive);

	entry->wc.status = status;
	entry->wc.vendor_err = cause;
	anyv_cq_commit(qp->intake.cq, entry, kind);
}

/* Hold the queue's lock, which once the QP has settled stands in for the loop lock. */
static ANYV_COLD void flush_posted(struct anyv_qp *qp)
{
	for (struct anyv_receive *receive; (receive = anyv_rq_oldest(&qp->rq));)
		complete_in_error(qp, receive, IBV_WC_WR_FLUSH_ERR, ANYV_FINE,
				  ANYV_COMPLETION_PLAIN);
}

static ANYV_COLD int refuse_post(const struct anyv_qp *qp)
{
	if (anyv_is_inherited(&qp->object))
		return anyv_refuse_inherited("QP");
	if (qp->intake.rq != &qp->rq)
		return anyv_fail(
			EINVAL,
			"post_recv: QP %#08x has no receive queue of its own; post to its SRQ",
			qp->verbs.qp_num);
	return anyv_fail(EINVAL, "post_recv: QP %#08x is in RESET; it must first reach INIT",
			 qp->verbs.qp_num);
}

int anyv_receive_post(struct anyv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr)
{
	int error = 0;

	if (anyv_is_inherited(&qp->object) ||
	    anyv_unlikely(!qp->rq.shared || anyv_qp_state(qp) == IBV_QPS_RESET)) {
		*bad_wr = wr;
		return refuse_post(qp);
	}
	anyv_lock(&qp->rq.lock);
	while (wr && !(error = anyv_rq_post(&qp->rq, wr)))
		wr = wr->next;
	if (anyv_unlikely(qp->settled))
		flush_posted(qp);
	anyv_unlock(&qp->rq.lock);
	if (error)
		*bad_wr = wr;
	return error;
}

struct anyv_receive *anyv_receive_take(struct anyv_qp *qp)
{
	const struct anyv_rq *rq = qp->intake.rq;
	struct anyv_shared_rq *shared = rq->shared;
	const struct anyv_rq_view view = { shared, rq->receives, rq->order, rq->mask, rq->stride };
	struct anyv_claim claim;

	do {
		if (!anyv_rq_peek(&view, &claim))
			return NULL;
	} while (!anyv_rq_claim(shared, &claim));
	if (anyv_claim_crosses_limit(shared, &claim))
		anyv_srq_limit_reached(qp->intake.srq);
	return anyv_rq_redeem(qp->intake.rq, claim.index);
}

struct anyv_receive *anyv_receive_redeem(struct anyv_qp *qp, uint32_t index)
{
	/* Its sender was reset in mid-message. It has some of those bytes, so it takes no other. */
	if (anyv_unlikely(qp->held))
		complete_in_error(qp, qp->held, IBV_WC_WR_FLUSH_ERR, ANYV_FINE,
				  ANYV_COMPLETION_PLAIN);
	return anyv_rq_redeem(qp->intake.rq, index);
}

static void fail_with_status(struct anyv_qp *qp, struct anyv_receive *receive,
			     enum ibv_wc_status status, enum anyv_cause cause, unsigned kind)
{
	anyv_cause_explain(cause, ANYV_RECEIVING, qp->verbs.qp_num,
			   "the receive with wr_id %" PRIu64 " failed with %s", receive->wr_id,
			   anyv_status_name(status));
	qp->receive_failed = true;
	anyv_lock(&qp->lock);
	anyv_stage_reach(ANYV_STAGE_FAILED);
	anyv_qp_count(qp, ANYV_INCIDENT_RECEIVE_ERROR);
	if (status == IBV_WC_LOC_LEN_ERR)
		anyv_qp_count(qp, ANYV_INCIDENT_TOO_SHORT);
	anyv_qp_enter_error(qp);
	complete_in_error(qp, receive, status, cause, kind);
	anyv_sq_flush(qp);
	anyv_unlock(&qp->lock);
}

ANYV_COLD void anyv_receive_deny(struct anyv_qp *qp, struct anyv_receive *receive,
				 enum anyv_cause cause)
{
	fail_with_status(qp, receive, IBV_WC_LOC_ACCESS_ERR, cause, ANYV_COMPLETION_PLAIN);
}

ANYV_COLD enum ibv_wc_status anyv_receive_meet_rules(struct anyv_qp *qp,
						     struct anyv_receive *receive)
{
	enum ibv_wc_status status = anyv_rules_fail_work(ANYV_FAULT_RECEIVE, anyv_qp_port_bit(qp),
							 qp->verbs.qp_num, true);

	if (status)
		fail_with_status(qp, receive, status,
				 anyv_because(ANYV_CAUSE_INJECTED, "a completion rule chose it"),
				 ANYV_COMPLETION_PLAIN);
	return status;
}

static ANYV_COLD void fail_receive(struct anyv_qp *qp, struct anyv_receive *receive,
				   enum anyv_cause cause, uint64_t needed, unsigned kind)
{
	enum ibv_wc_status status = IBV_WC_LOC_PROT_ERR;

	if (cause == ANYV_CAUSE_RECEIVE_TOO_SHORT) {
		uint64_t room = 0;

		for (unsigned i = 0; i < receive->num_sge; i++)
			room += receive->sges[i].length;
		anyv_because(cause,
			     "its length is %" PRIu64 ", and the message needs %" PRIu64 " or more",
			     room, needed);
		status = IBV_WC_LOC_LEN_ERR;
	}
	fail_with_status(qp, receive, status, cause, kind);
}

static ANYV_ALWAYS_INLINE enum anyv_cause resolve(const struct anyv_qp *qp,
						  const struct anyv_receive *receive,
						  uint32_t offset, uint32_t length,
						  struct anyv_spans *spans)
{
	struct anyv_access access = { anyv_own_arena(), qp->intake.pd, 0, ANYV_LOCAL_WRITE };

	return anyv_spans_resolve(spans, &access, receive->sges, receive->num_sge, offset, length);
}

enum anyv_cause anyv_receive_fill(struct anyv_qp *qp, struct anyv_receive *receive, uint32_t offset,
				  const void *data, uint32_t length, unsigned kind)
{
	struct anyv_spans spans;
	enum anyv_cause cause = resolve(qp, receive, offset, length, &spans);

	if (anyv_unlikely(cause || (cause = anyv_spans_scatter(&spans, data, false))))
		fail_receive(qp, receive, cause, (uint64_t)offset + length, kind);
	return cause;
}

/* A message may answer a request that has yet to be completed: its poster is still in its post, or
 * it was queued. On an adapter the acknowledgement comes before the answer. */
static bool may_precede_request(const struct anyv_qp *qp)
{
	return qp->send_cq == qp->intake.cq &&
	       anyv_unlikely(anyv_acquire(&qp->lock.state.held) || anyv_load(&qp->sq.has_queued));
}

static ANYV_OUT_OF_LINE void let_requests_finish(struct anyv_qp *qp)
{
	anyv_lock(&qp->lock);
	if (qp->sq.queued)
		anyv_up.collect(qp);
	anyv_unlock(&qp->lock);
}

/* `wc` is zeroed. */
static void record_arrival(struct anyv_qp *qp, const struct anyv_arrival *arrival,
			   struct ibv_wc *wc)
{
	const struct anyv_path *path = arrival->path;

	wc->opcode = arrival->opcode;
	wc->wc_flags = arrival->wc_flags;
	wc->byte_len = arrival->length;
	wc->src_qp = arrival->src_qpn;
	wc->pkey_index = qp->attr.pkey_index;
	if (arrival->wc_flags & (IBV_WC_WITH_IMM | IBV_WC_WITH_INV))
		wc->imm_data = arrival->immediate;
	wc->slid = path ? path->slid : qp->path.dlid;
	wc->sl = path ? anyv_path_reported_sl(path) : qp->path.sl;
	if (path) {
		wc->byte_len += (uint32_t)sizeof(struct ibv_grh);
		wc->wc_flags |= path->global ? IBV_WC_GRH : 0;
	}
	qp->counts->receives++;
	qp->counts->receive_bytes += arrival->length;
}

static void hand_over(struct anyv_qp *qp, struct anyv_cq *cq, struct anyv_receive *receive,
		      const struct anyv_arrival *arrival)
{
	*arrival->wc = (struct ibv_wc){ .wr_id = release(qp, receive), .qp_num = qp->verbs.qp_num };
	record_arrival(qp, arrival, arrival->wc);
	anyv_store(&cq->shared->handed_over, anyv_load(&cq->shared->handed_over) + 1);
}

bool anyv_receive_hand_over(struct anyv_qp *qp, struct anyv_cq *cq, uint32_t index,
			    const struct anyv_arrival *arrival, const void *data)
{
	struct anyv_receive *receive;

	if (qp->intake.cq != cq || qp->held || qp->receive_failed || may_precede_request(qp) ||
	    !anyv_cq_can_be_bypassed(cq) || !(receive = anyv_rq_redeem(qp->intake.rq, index)))
		return false;
	anyv_copy_bytes(arrival->destination, data, arrival->length);
	hand_over(qp, cq, receive, arrival);
	return true;
}

bool anyv_receive_complete(struct anyv_qp *qp, struct anyv_receive *receive,
			   const struct anyv_arrival *arrival)
{
	struct anyv_cq *cq = qp->intake.cq;
	struct anyv_cqe *entry;

	/* In this order, so that what a poster has just completed is seen in the CQ. */
	if (may_precede_request(qp))
		let_requests_finish(qp);
	if (arrival->wc && anyv_cq_can_be_bypassed(cq)) {
		hand_over(qp, cq, receive, arrival);
		return true;
	}
	entry = begin_completion(qp, receive);
	record_arrival(qp, arrival, &entry->wc);
	entry->timestamp = arrival->timestamp;
	anyv_cq_commit(cq, entry, arrival->kind);
	return false;
}

static ANYV_OUT_OF_LINE bool fill_datagram(struct anyv_qp *qp, struct anyv_receive *receive,
					   const struct anyv_arrival *arrival, const void *data)
{
	struct anyv_spans spans;
	struct ibv_grh grh;
	enum anyv_cause cause =
		resolve(qp, receive, 0, (uint32_t)sizeof(grh) + arrival->length, &spans);

	if (cause) {
		fail_receive(qp, receive, cause, sizeof(grh) + arrival->length, arrival->kind);
		return false;
	}
	anyv_path_to_grh(arrival->path, arrival->length, &grh);
	return !(arrival->path->global &&
		 anyv_receive_fill(qp, receive, 0, &grh, sizeof(grh), arrival->kind)) &&
	       !anyv_receive_fill(qp, receive, sizeof(grh), data, arrival->length, arrival->kind);
}

/* Valgrind cannot see what a peer wrote. */
static ANYV_OUT_OF_LINE void mark_defined(struct anyv_qp *qp, const struct anyv_receive *receive,
					  uint32_t length)
{
	struct anyv_spans spans;

	if (!RUNNING_ON_VALGRIND || resolve(qp, receive, 0, length, &spans))
		return;
	for (unsigned i = 0; i < spans.count; i++)
		VALGRIND_MAKE_MEM_DEFINED_IF_ADDRESSABLE(spans.at[i].address, spans.at[i].length);
}

bool anyv_receive_deliver(struct anyv_qp *qp, struct anyv_receive *receive,
			  const struct anyv_arrival *arrival, const void *data)
{
	if (anyv_unlikely(qp->receive_failed)) {
		complete_in_error(qp, receive, IBV_WC_WR_FLUSH_ERR, ANYV_FINE, arrival->kind);
		return false;
	}
	if (arrival->destination) {
		anyv_copy_bytes(arrival->destination, data, arrival->length);
	} else if (!data) {
		if (arrival->opcode == IBV_WC_RECV)
			mark_defined(qp, receive, arrival->length);
	} else if (arrival->path ? !fill_datagram(qp, receive, arrival, data)
				 : anyv_receive_fill(qp, receive, 0, data, arrival->length,
						     arrival->kind) != ANYV_FINE) {
		return false;
	}
	return anyv_receive_complete(qp, receive, arrival);
}

void anyv_receive_frame(struct anyv_qp *qp, struct anyv_receive *receive,
			const struct anyv_arrival *arrival, const void *frame, uint32_t tag)
{
	struct anyv_cqe *entry;

	if (anyv_receive_fill(qp, receive, 0, frame, arrival->length, arrival->kind))
		return;
	entry = begin_completion(qp, receive);
	record_arrival(qp, arrival, &entry->wc);
	entry->flow_tag = tag;
	anyv_cq_commit(qp->intake.cq, entry, arrival->kind);
}

void anyv_receives_flush(struct anyv_qp *qp)
{
	if (qp->held)
		complete_in_error(qp, qp->held, IBV_WC_WR_FLUSH_ERR, ANYV_FINE,
				  ANYV_COMPLETION_PLAIN);
	anyv_lock(&qp->rq.lock);
	if (qp->rq.shared)
		flush_posted(qp);
	qp->settled = true;
	anyv_unlock(&qp->rq.lock);
}

void anyv_receives_discard(struct anyv_qp *qp)
{
	if (qp->held)
		anyv_rq_release(qp->intake.rq, qp->held);
	qp->held = NULL;
	qp->receive_failed = false;
	anyv_lock(&qp->rq.lock);
	qp->settled = false;
	anyv_store(&qp->rq.completed, qp->rq.tail);
	anyv_unlock(&qp->rq.lock);
	if (qp->rq.shared)
		anyv_rq_recover(&qp->rq, 0);
}
