#include "link/acks.h"

#include "link/parking.h"
#include "link/roce/endpoint.h"
#include "link/shm/poll.h"

#include <unistd.h>

static struct anyv_acks *acks(void)
{
	return &anyv_link()->acks;
}

void anyv_acks_reply_soon(struct anyv_qp *qp)
{
	anyv_list_append(&acks()->owing, &anyv_endpoint_of(qp)->owing);
	anyv_store(&qp->shared->answering, true);
}

/* One is enough, since a QP's answers come together. */
bool anyv_acks_run_soon(struct anyv_qp *qp)
{
	if (!acks()->answered && anyv_endpoint_of(qp)->route.kind == ANYV_ROUTE_WIRE)
		acks()->answered = qp;
	return acks()->answered == qp;
}

static void run_answered(void)
{
	struct anyv_qp *qp = acks()->answered;

	acks()->answered = NULL;
	anyv_requester_resume(qp);
}

void anyv_acks_forget(struct anyv_endpoint *endpoint)
{
	if (endpoint->owing.linked)
		anyv_release(&endpoint->transport.qp->shared->answering, false);
	anyv_list_remove(&acks()->owing, &endpoint->owing);
}

bool anyv_acks_send_owed(void)
{
	bool any = acks()->owing.first;

	anyv_list_for_each (node, &acks()->owing) {
		struct anyv_endpoint *endpoint = ANYV_CONTAINER(node, struct anyv_endpoint, owing);

		if (anyv_responder_reply(endpoint->transport.qp))
			anyv_acks_forget(endpoint);
	}
	if (acks()->answered)
		run_answered();
	if (acks()->owing.first)
		anyv_parking_remind();
	return any;
}

/* Whoever is in the middle of a batch answers it before giving up the lock. A signal handler that
 * has interrupted the library can only wait for that. */
__attribute__((destructor)) void anyv_acks_await_last(void)
{
	bool serves = anyv_local() && !anyv_inner_locks;

	if (!(serves || anyv_wire_is_open()) || getpid() != anyv_process.base->pid ||
	    !anyv_loop_lock_anywhere())
		return;
	if (serves)
		anyv_rings_serve_last();
	anyv_loop_unlock();
}
