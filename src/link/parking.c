#include "link/parking.h"

#include "link/acks.h"
#include "link/progress.h"
#include "link/relay.h"

#define FIRST_DELAY (50 * ANYV_US)
#define DELAY_WHILE_POLLED ANYV_MS

/* Each try at a blocked QP takes cache lines from the peer just when it is working to catch up. */
enum { POLLS_PER_ROUND = 64 };
enum { MAX_DOUBLINGS = 8, QPS_PER_TURN = 256 };

static struct anyv_parking *parking(void)
{
	return &anyv_link()->parking;
}

/* The resuming itself is done without the loop lock, which a long copy must not hold. */
static void remind(struct anyv_timer *timer)
{
	(void)timer;
	parking()->reminded = true;
}

static void remind_of(unsigned list)
{
	uint64_t delay = FIRST_DELAY << anyv_load(&parking()->fruitless);

	if (list != ANYV_BLOCKED)
		delay = DELAY_WHILE_POLLED;
	else if (anyv_progress_is_polled())
		delay = ANYV_MAX(delay, DELAY_WHILE_POLLED);
	anyv_timer_call(&parking()->reminder, remind, anyv_now() + delay);
}

/* Only the library thread lowers a list's bit, so that a stream of requests need not write to the
 * word that every poll reads. Hold the list's lock. */
static void call_attention(unsigned list)
{
	bool is_new = !(anyv_load(&anyv_link()->attention) & 1U << list);

	if (is_new)
		atomic_fetch_or(&anyv_link()->attention, 1U << list);
	if (is_new || list == ANYV_BLOCKED)
		remind_of(list);
}

static ANYV_OUT_OF_LINE void move_to(struct anyv_endpoint *endpoint, unsigned list)
{
	struct anyv_parked *parked = &parking()->lists[list];

	anyv_unpark(endpoint);
	endpoint->parked_in = parked;
	anyv_lock(&parked->lock);
	anyv_list_append(&parked->endpoints, &endpoint->parked);
	anyv_store(&parked->count, anyv_load(&parked->count) + 1);
	call_attention(list);
	anyv_unlock(&parked->lock);
}

void anyv_park(struct anyv_endpoint *endpoint, unsigned list)
{
	endpoint->waits = true;
	if (endpoint->parked_in != &parking()->lists[list])
		move_to(endpoint, list);
}

void anyv_unpark(struct anyv_endpoint *endpoint)
{
	struct anyv_parked *parked = endpoint->parked_in;

	if (!parked)
		return;
	endpoint->parked_in = NULL;
	anyv_lock(&parked->lock);
	anyv_list_remove(&parked->endpoints, &endpoint->parked);
	anyv_store(&parked->count, anyv_load(&parked->count) - 1);
	anyv_unlock(&parked->lock);
}

void anyv_parking_remind(void)
{
	struct anyv_parked *blocked = &parking()->lists[ANYV_BLOCKED];

	anyv_lock(&blocked->lock);
	anyv_store(&parking()->has_chores, true);
	call_attention(ANYV_BLOCKED);
	anyv_unlock(&blocked->lock);
}

static void note_movement(void)
{
	if (anyv_load(&parking()->fruitless))
		anyv_store(&parking()->fruitless, 0);
}

/* False if the QP cannot go on without the loop lock. Hold its own. */
static bool resume(struct anyv_endpoint *endpoint, enum anyv_haste haste)
{
	struct anyv_qp *qp = endpoint->transport.qp;
	uint32_t before = qp->sq.done + endpoint->transport.requester.send_psn;
	bool went_on = true;

	endpoint->waits = false;
	anyv_queue_collect(qp, haste);
	if (anyv_loop_held())
		anyv_sq_go_on(qp);
	else if (qp->sq.done + qp->sq.queued != qp->sq.tail || anyv_qp_state(qp) != IBV_QPS_RTS)
		went_on = anyv_sq_go_direct(qp);
	if (qp->sq.queued)
		anyv_park(endpoint, anyv_waits_for_entries(qp->send_cq));
	else if (!went_on)
		anyv_park(endpoint, ANYV_BLOCKED);
	else if (!endpoint->waits)
		anyv_unpark(endpoint);
	if (before != qp->sq.done + endpoint->transport.requester.send_psn)
		note_movement();
	return went_on;
}

/* The same for a list. A QP's lock, taken while it is listed, keeps it from being destroyed; one
 * that is taken already has a thread at work on it. */
static bool resume_list(unsigned list, enum anyv_haste haste)
{
	struct anyv_parked *parked = &parking()->lists[list];
	unsigned most = haste == ANYV_SETTLE ? UINT_MAX : QPS_PER_TURN;
	bool went_on = true;

	for (unsigned turns = ANYV_MIN(anyv_load(&parked->count), most); turns; turns--) {
		struct anyv_endpoint *endpoint = NULL;
		struct anyv_node *node;

		anyv_lock(&parked->lock);
		node = anyv_list_pop(&parked->endpoints);
		if (node) {
			anyv_list_append(&parked->endpoints, node);
			endpoint = ANYV_CONTAINER(node, struct anyv_endpoint, parked);
			endpoint = anyv_try_lock(&endpoint->transport.qp->lock) ? endpoint : NULL;
		}
		anyv_unlock(&parked->lock);
		if (!endpoint)
			continue;
		went_on &= resume(endpoint, haste);
		anyv_unlock(&endpoint->transport.qp->lock);
	}
	return went_on;
}

static ANYV_OUT_OF_LINE void resume_with_loop(void)
{
	anyv_loop_lock();
	if (atomic_exchange(&parking()->has_chores, false)) {
		bool moved = anyv_relay_flush();

		if (anyv_acks_send_owed() || moved)
			note_movement();
	}
	resume_list(ANYV_BLOCKED, ANYV_LOOK);
	anyv_loop_unlock();
}

static ANYV_OUT_OF_LINE void resume_lists(unsigned lists, enum anyv_haste haste)
{
	bool went_on = !(lists & 1U << ANYV_BLOCKED) || !anyv_load(&parking()->has_chores);

	anyv_for_each_bit (list, lists)
		went_on &= resume_list(list, haste);
	if (!went_on)
		resume_with_loop();
}

static unsigned waiting_lists(void)
{
	return anyv_load(&anyv_link()->attention) & ANYV_LISTS;
}

void anyv_parking_poll(const struct anyv_cq *cq)
{
	static ANYV_THREAD_LOCAL unsigned polls;
	unsigned list = anyv_waits_for_entries(cq);
	struct anyv_parked *own = &parking()->lists[list];

	if (anyv_load(&own->count)) {
		anyv_store(&own->looks, anyv_load(&own->looks) + 1);
		resume_lists(1U << list, ANYV_LOOK);
	}
	/* The program may be waiting here for the answer to a request on another CQ. */
	if (++polls % POLLS_PER_ROUND == 0) {
		anyv_progress_note_poll(anyv_now());
		anyv_store(&parking()->lists[ANYV_BLOCKED].looks, POLLS_PER_ROUND);
		resume_lists(waiting_lists(), ANYV_LOOK);
	}
}

void anyv_parking_settle(const struct anyv_cq *cq)
{
	unsigned list = anyv_waits_for_entries(cq);

	if (anyv_load(&parking()->lists[list].count))
		resume_lists(1U << list, ANYV_SETTLE);
}

void anyv_parking_hasten(void)
{
	resume_lists(waiting_lists() & ~(1U << ANYV_BLOCKED), ANYV_SETTLE);
}

/* A list that the program looks at is left to it: this thread may have taken the target's core. */
static void serve_reminder(unsigned list)
{
	struct anyv_parked *parked = &parking()->lists[list];

	if (atomic_exchange(&parked->looks, 0) < POLLS_PER_ROUND)
		resume_lists(1U << list, ANYV_OVERDUE);
	anyv_lock(&parked->lock);
	if (anyv_load(&parked->count) ||
	    (list == ANYV_BLOCKED && anyv_load(&parking()->has_chores)))
		remind_of(list);
	else
		atomic_fetch_and(&anyv_link()->attention, ~(1U << list));
	anyv_unlock(&parked->lock);
}

void anyv_parking_serve(void)
{
	unsigned lists = waiting_lists(), fruitless = anyv_load(&parking()->fruitless);

	if (!parking()->reminded) {
		if (!anyv_progress_is_napping())
			resume_lists(lists & 1U << ANYV_BLOCKED, ANYV_LOOK);
		return;
	}
	parking()->reminded = false;
	anyv_store(&parking()->fruitless,
		   lists & 1U << ANYV_BLOCKED ? ANYV_MIN(fruitless + 1, MAX_DOUBLINGS) : 0);
	anyv_for_each_bit (list, lists)
		serve_reminder(list);
	if (!(waiting_lists() & 1U << ANYV_BLOCKED))
		note_movement();
}
