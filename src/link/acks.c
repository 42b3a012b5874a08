#include "link/acks.h"

#include "link/parking.h"
#include "link/progress.h"
#include "link/roce/wire.h"
#include "link/tap/tap.h"
#include "transport/carrier.h"

#define DEFERRED (1ULL << 63)

static struct anyv_list owing, deferring;
static struct anyv_qp *answered; /* only during a batch */

void anyv_carrier_reply_soon(struct anyv_qp *qp)
{
	anyv_list_append(&owing, &anyv_endpoint_of(qp)->owing);
	anyv_store(&qp->shared->answering, true);
}

/* One is enough, since a QP's answers come together. */
bool anyv_carrier_run_soon(struct anyv_qp *qp)
{
	if (!answered && anyv_endpoint_of(qp)->route.kind == ANYV_ROUTE_WIRE)
		answered = qp;
	return answered == qp;
}

static void run_answered(void)
{
	struct anyv_qp *qp = answered;

	answered = NULL;
	anyv_lock(&qp->lock);
	anyv_requester_run(qp);
	anyv_unlock(&qp->lock);
}

static void stop_owing(struct anyv_endpoint *endpoint)
{
	if (endpoint->owing.linked)
		anyv_release(&endpoint->transport.qp->shared->answering, false);
	anyv_list_remove(&owing, &endpoint->owing);
}

/* Only while the library thread naps: its waking bounds the delay if the program goes quiet. */
static bool defer(struct anyv_endpoint *endpoint)
{
	struct anyv_packet ack;

	if (endpoint->route.kind != ANYV_ROUTE_WIRE || anyv_is_tapped(ANYV_TAP_PACKETS) ||
	    !anyv_progress_is_napping() || !atomic_exchange(&endpoint->converses, false) ||
	    !anyv_responder_take_ack(endpoint->transport.qp, &ack))
		return false;
	anyv_store(&endpoint->deferred_ack, DEFERRED | (uint64_t)ack.msn << 32 | ack.psn);
	anyv_list_append(&deferring, &endpoint->deferring);
	return true;
}

bool anyv_acks_send_owed(void)
{
	bool any = owing.first;

	anyv_list_for_each (node, &owing) {
		struct anyv_endpoint *endpoint = ANYV_CONTAINER(node, struct anyv_endpoint, owing);

		if (defer(endpoint) || anyv_responder_reply(endpoint->transport.qp))
			stop_owing(endpoint);
	}
	if (answered)
		run_answered();
	if (owing.first)
		anyv_parking_remind();
	return any;
}

bool anyv_acks_take_deferred(struct anyv_endpoint *endpoint, struct anyv_packet *ack)
{
	uint64_t deferred = anyv_load(&endpoint->deferred_ack);

	if (!deferred || !(deferred = atomic_exchange(&endpoint->deferred_ack, 0)))
		return false;
	*ack = anyv_packet_for(endpoint->transport.qp, ANYV_ACKNOWLEDGE, (uint32_t)deferred);
	ack->syndrome = ANYV_ACK_NO_CREDITS;
	ack->msn = (deferred >> 32) & ANYV_PSN_MASK;
	return true;
}

void anyv_acks_append_deferred(struct anyv_endpoint *endpoint)
{
	struct anyv_packet ack;

	if (anyv_acks_take_deferred(endpoint, &ack))
		anyv_wire_send(&endpoint->transport.qp->path, &ack, NULL, 0);
}

/* With the QP's lock, or a request that is being posted could overtake the acknowledgement. */
void anyv_acks_send_deferred(void)
{
	if (!deferring.first)
		return;
	for (struct anyv_node *node; (node = anyv_list_pop(&deferring));) {
		struct anyv_endpoint *endpoint =
			ANYV_CONTAINER(node, struct anyv_endpoint, deferring);

		if (!anyv_load(&endpoint->deferred_ack))
			continue;
		anyv_lock(&endpoint->transport.qp->lock);
		anyv_acks_append_deferred(endpoint);
		anyv_unlock(&endpoint->transport.qp->lock);
	}
	anyv_wire_flush();
}

void anyv_acks_forget(struct anyv_endpoint *endpoint)
{
	stop_owing(endpoint);
	anyv_list_remove(&deferring, &endpoint->deferring);
	anyv_store(&endpoint->deferred_ack, 0);
}

void anyv_acks_forget_all(void)
{
	owing = deferring = (struct anyv_list){ 0 };
}

/* The program has seen these messages arrive, so their sender must too. */
__attribute__((destructor)) static void acknowledge_at_exit(void)
{
	if (!anyv_member_self() || !anyv_loop_lock_at_exit())
		return;
	/* No QP's lock: exit() may have interrupted this thread's own post. */
	anyv_list_for_each (node, &deferring)
		anyv_acks_append_deferred(ANYV_CONTAINER(node, struct anyv_endpoint, deferring));
	anyv_wire_flush();
	anyv_loop_unlock();
}
