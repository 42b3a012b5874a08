/* What QPs suffer when their CQ overruns, their SRQ goes, or a peer dies in mid-request. */
#include "device/link.h"
#include "device/qp.h"

void anyv_qp_fail_fatally(struct anyv_qp *qp)
{
	if (anyv_qp_state(qp) == IBV_QPS_RESET || anyv_qp_state(qp) == IBV_QPS_ERR)
		return;
	anyv_qp_fail(qp);
	anyv_qp_raise(qp, IBV_EVENT_QP_FATAL);
}

void anyv_qps_fail_using(const struct anyv_cq *cq)
{
	for_each_own_qp (qp)
		if (qp->send_cq == cq || qp->intake.cq == cq)
			anyv_qp_fail_fatally(qp);
}

void anyv_qps_forget_srq(const struct anyv_srq *srq)
{
	for_each_own_qp (qp) {
		if (qp->intake.srq != srq)
			continue;
		if (qp->held)
			anyv_qp_fail_fatally(qp);
		qp->held = NULL;
		qp->intake = (struct anyv_intake){ 0 };
	}
}

static void recover_again(struct anyv_timer *timer)
{
	(void)timer;
	anyv_qps_recover();
}

static void recover_receives(void)
{
	static struct anyv_timer later = { .fire = recover_again };

	/* A stalled peer's claim looks abandoned, but it will be used. */
	if (anyv_link_has_stalled_peer()) {
		anyv_timer_start(&later, anyv_now() + ANYV_SECOND);
		return;
	}
	for_each_own_qp (qp)
		if (qp->intake.rq == &qp->rq)
			anyv_rq_recover(&qp->rq, qp->held != NULL);
	anyv_srqs_recover();
}

void anyv_qps_recover(void)
{
	anyv_arena_bar(ANYV_PAUSED, true);
	anyv_link_fence();
	anyv_link_drain();
	recover_receives();
	anyv_cqs_recover();
	anyv_arena_bar(ANYV_PAUSED, false);
}
