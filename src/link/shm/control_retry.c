/* Handshakes that fail with a living member are tried again, for as long as it lives. */
#include "link/shm/control.h"

#include "base/settings.h"
#include "base/timer.h"
#include "link/parking.h"

#define RETRY_INTERVAL (50 * ANYV_MS)
enum { RETRIES_BEFORE_CUT_OFF = 10 };

/* By slot. With the loop lock, but for reading `cut_off`. */
static struct setback {
	anyv_member member;
	unsigned retries;
	int error; /* 0 while the last retry is under way, as it stays if the member is stopped */
	_Atomic anyv_member cut_off;
} setbacks[ANYV_SLOTS];

bool anyv_control_is_cut_off(anyv_member member)
{
	return anyv_load(&setbacks[anyv_member_slot(member)].cut_off) == member;
}

static void forget_setback(struct setback *setback)
{
	setback->member = 0;
	setback->retries = 0;
	anyv_store(&setback->cut_off, 0);
}

static void cut_off(struct setback *setback)
{
	anyv_explain("cannot reach a process of the fabric %s: %s", anyv_settings()->fabric,
		     setback->error == ENOENT ? "its socket has been deleted"
		     : setback->error == ECONNRESET || setback->error == ECONNREFUSED
			     ? "it or this one is short of descriptors or memory"
			     : strerror(setback->error));
	anyv_store(&setback->cut_off, setback->member);
	anyv_parked_resume();
}

/* The other side may believe that all is well, and be waiting for this one to hear it. */
static void retry_handshakes(struct anyv_timer *timer)
{
	(void)timer;
	for (struct setback *setback = setbacks; setback < setbacks + ANYV_SLOTS; setback++) {
		anyv_member member = setback->member;

		if (!anyv_member_alive(member)) {
			forget_setback(setback);
			continue;
		}
		if (!setback->error)
			continue;
		if (++setback->retries == RETRIES_BEFORE_CUT_OFF)
			cut_off(setback);
		if (anyv_control_is_cut_off(member))
			anyv_gsi_member_died(member);
		setback->error = 0;
		anyv_peer_connect(member);
	}
}

void anyv_control_note_setback(anyv_member member, int error)
{
	static struct anyv_timer retry = { .fire = retry_handshakes };
	struct setback *setback = &setbacks[anyv_member_slot(member)];

	if (setback->member != member)
		forget_setback(setback);
	setback->member = member;
	setback->error = error;
	if (!retry.deadline)
		anyv_timer_start(&retry, anyv_now() + RETRY_INTERVAL);
}

void anyv_control_note_success(anyv_member member)
{
	forget_setback(&setbacks[anyv_member_slot(member)]);
}

void anyv_control_forget_setbacks(void)
{
	memset(setbacks, 0, sizeof(setbacks));
}
