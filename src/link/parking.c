#include "link/parking.h"

#include "link/acks.h"
#include "link/progress.h"
#include "link/relay.h"

/* Each try takes cache lines from the peer just when it is working to catch up. */
#define POLL_INTERVAL (2 * ANYV_US)
#define FIRST_DELAY (50 * ANYV_US)
#define DELAY_WHILE_POLLED ANYV_MS

enum { MAX_DOUBLINGS = 8, QPS_PER_TURN = 256 };

static void remind(struct anyv_timer *timer);

static struct parking {
	struct anyv_lock lock;
	struct anyv_list endpoints;
	unsigned count;
	atomic_bool wanted;
	bool reminding;
	unsigned fruitless; /* reminders since anything moved */
	_Atomic uint64_t next_poll;
} parking;

static struct anyv_timer reminder = { .fire = remind };

static void want_retry(void)
{
	uint64_t delay = FIRST_DELAY << parking.fruitless;

	anyv_store(&parking.wanted, true);
	if (parking.reminding)
		return;
	parking.reminding = true;
	anyv_timer_start(&reminder, anyv_now() + (anyv_progress_is_polled()
							  ? ANYV_MAX(delay, DELAY_WHILE_POLLED)
							  : delay));
}

void anyv_park(struct anyv_endpoint *endpoint)
{
	anyv_lock(&parking.lock);
	parking.count += !endpoint->parked.linked;
	anyv_list_append(&parking.endpoints, &endpoint->parked);
	want_retry();
	anyv_unlock(&parking.lock);
}

void anyv_unpark(struct anyv_endpoint *endpoint)
{
	anyv_lock(&parking.lock);
	parking.count -= endpoint->parked.linked;
	anyv_list_remove(&parking.endpoints, &endpoint->parked);
	anyv_unlock(&parking.lock);
}

void anyv_parking_remind(void)
{
	anyv_lock(&parking.lock);
	want_retry();
	anyv_unlock(&parking.lock);
}

bool anyv_parking_is_wanted(void)
{
	return anyv_load(&parking.wanted);
}

bool anyv_parking_is_due(void)
{
	uint64_t now;

	if (anyv_likely(!anyv_parking_is_wanted()))
		return false;
	now = anyv_now();
	anyv_progress_note_poll(now);
	if (now < anyv_load(&parking.next_poll))
		return false;
	anyv_store(&parking.next_poll, now + POLL_INTERVAL);
	return true;
}

/* Returns whether the QP moved. */
static bool resume(struct anyv_qp *qp)
{
	const struct anyv_requester *requester = &qp->transport->requester;
	uint32_t before;
	bool moved;

	anyv_lock(&qp->lock);
	before = qp->sq.done + requester->send_psn;
	anyv_requester_resume(qp);
	moved = before != qp->sq.done + requester->send_psn;
	anyv_unlock(&qp->lock);
	return moved;
}

void anyv_parked_resume(void)
{
	bool moved;

	anyv_store(&parking.wanted, false);
	moved = anyv_relay_flush();
	moved |= anyv_acks_send_owed();
	anyv_lock(&parking.lock);
	for (unsigned turns = ANYV_MIN(parking.count, QPS_PER_TURN); turns && parking.count;
	     turns--) {
		struct anyv_node *node = anyv_list_pop(&parking.endpoints);

		parking.count--;
		anyv_unlock(&parking.lock);
		moved |= resume(ANYV_CONTAINER(node, struct anyv_endpoint, parked)->transport.qp);
		anyv_lock(&parking.lock);
	}
	if (moved)
		parking.fruitless = 0;
	if (parking.count)
		want_retry();
	anyv_unlock(&parking.lock);
}

static void remind(struct anyv_timer *timer)
{
	(void)timer;
	anyv_lock(&parking.lock);
	parking.fruitless = ANYV_MIN(parking.fruitless + 1, MAX_DOUBLINGS);
	anyv_unlock(&parking.lock);
	anyv_parked_resume();
	anyv_lock(&parking.lock);
	parking.reminding = false;
	if (anyv_load(&parking.wanted))
		want_retry();
	else
		parking.fruitless = 0;
	anyv_unlock(&parking.lock);
}

void anyv_parking_forget(void)
{
	memset(&parking, 0, sizeof(parking));
}
