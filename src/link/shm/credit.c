#include "link/shm/credit.h"

#include "base/timer.h"
#include "link/shm/outbox.h"

/* Time pays one part in INCOME_SHARE, which is therefore the most that errands can cost. */
enum { INCOME_SHARE = 128 };
/* Rough costs of a system call. Only the fixed part is measured. */
enum { FIRST_CALL_COST = 1000, BYTES_PER_NS = 10, PIECES_PER_CALL_COST = 4 };

#define MOST_FROM_INCOME ((int64_t)(20 * ANYV_US))
#define MOST_CREDIT ((int64_t)(2 * ANYV_MS))
/* To both sides: a doorbell, and a thread that takes a core from the target's program. */
#define SUMMONS_COST ((int64_t)(40 * ANYV_US))
#define RUN_WORTH_A_SUMMONS (150 * ANYV_US)
#define LONGEST_GAP_IN_RUN (10 * ANYV_US)

uint64_t anyv_credit_call_cost(const struct anyv_peer *peer, uint32_t length, unsigned pieces)
{
	uint64_t call = peer->offers.call_cost ? peer->offers.call_cost : FIRST_CALL_COST;

	return call + (pieces - 1) * call / PIECES_PER_CALL_COST + length / BYTES_PER_NS;
}

/* A call that was interrupted moves the average no more than one that took twice as long. */
void anyv_credit_note_call(struct anyv_peer *peer, uint32_t length, uint64_t took)
{
	uint64_t usual = anyv_credit_call_cost(peer, 0, 1), copying = length / BYTES_PER_NS;

	if (took > copying)
		peer->offers.call_cost =
			(uint32_t)((7 * usual + ANYV_MIN(took - copying, 2 * usual)) / 8);
}

static void take_income(struct anyv_offers *offers, uint64_t now)
{
	int64_t income = (int64_t)(now / INCOME_SHARE - offers->last_look / INCOME_SHARE);

	offers->last_look = now;
	if (offers->credit < MOST_FROM_INCOME)
		offers->credit = ANYV_MIN(offers->credit + income, MOST_FROM_INCOME);
}

/* How long copies will have followed each other closely, once this one is done. */
static uint64_t extend_run(struct anyv_offers *offers, uint64_t cost, uint64_t now)
{
	if (now > offers->run_ends)
		offers->run_began = now;
	offers->run_ends = now + 3 * cost + LONGEST_GAP_IN_RUN;
	return now + cost - offers->run_began;
}

static void summon(struct anyv_peer *peer)
{
	atomic_compare_exchange_strong(&peer->arena->attendance, &(unsigned){ ANYV_ABSENT },
				       ANYV_SUMMONED);
	anyv_outbox_ring(peer);
	peer->offers.credit -= SUMMONS_COST;
}

bool anyv_credit_allows(struct anyv_peer *peer, uint64_t cost, uint64_t *now)
{
	struct anyv_offers *offers = &peer->offers;
	bool present = anyv_load(&peer->arena->attendance) == ANYV_PRESENT;
	uint64_t run = extend_run(offers, cost, *now);

	take_income(offers, *now);
	/* A thread that has come gets the chance to repay its summons. */
	if (offers->credit <= (present ? -2 * SUMMONS_COST : 0))
		return false;
	if (!offers->missed)
		return true;
	if (!present && run > RUN_WORTH_A_SUMMONS) {
		summon(peer);
		offers->run_began = *now = anyv_now();
		return true;
	}
	/* A target that has not even seen the last errand is not looking. */
	return anyv_outbox_is_consumed(peer, offers->missed_until);
}

void anyv_credit_settle(struct anyv_peer *peer, bool served, int64_t saved)
{
	struct anyv_offers *offers = &peer->offers;

	offers->missed = !served;
	offers->missed_until = peer->produced.slots;
	offers->credit = ANYV_MAX(ANYV_MIN(offers->credit + saved, MOST_CREDIT), -MOST_CREDIT);
}
