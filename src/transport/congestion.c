#include "transport/congestion.h"

#include "base/timer.h"
#include "base/util.h"

enum { FIRST_WINDOW = 32, MIN_WINDOW = 4, MAX_PROBE_DOUBLINGS = 10 };

#define MIN_PROBE_DELAY (2 * ANYV_MS)
#define MIN_WARY_PROBE_DELAY (250 * ANYV_US)
#define WARINESS (100 * ANYV_MS)
#define FIRST_ROUND_TRIP (5 * ANYV_MS)

void anyv_congestion_start(struct anyv_congestion *congestion)
{
	*congestion =
		(struct anyv_congestion){ .window = FIRST_WINDOW, .threshold = ANYV_MAX_WINDOW };
}

void anyv_congestion_sent(struct anyv_congestion *congestion, uint32_t psn, uint64_t now)
{
	if (congestion->timing)
		return;
	congestion->timing = true;
	congestion->timed_psn = psn;
	congestion->timed_at = now;
}

void anyv_congestion_acked(struct anyv_congestion *congestion, uint32_t packets,
			   uint32_t unacked_psn, uint64_t now)
{
	/* A sample that spans a resend is too long, which errs towards patience. */
	if (congestion->timing && (int32_t)(unacked_psn - congestion->timed_psn) > 0) {
		uint64_t sample = now - congestion->timed_at;

		congestion->round_trip =
			congestion->round_trip ? (7 * congestion->round_trip + sample) / 8 : sample;
		congestion->timing = false;
	}
	if ((int32_t)(unacked_psn - congestion->recovery_psn) >= 0)
		congestion->recovering = false;
	if (congestion->window < congestion->threshold) {
		congestion->window = ANYV_MIN(congestion->window + packets, congestion->threshold);
		return;
	}
	congestion->credit += packets;
	if (congestion->credit >= congestion->window) {
		congestion->credit = 0;
		congestion->window = ANYV_MIN(congestion->window + 2, ANYV_MAX_WINDOW);
	}
}

void anyv_congestion_signalled(struct anyv_congestion *congestion, uint32_t high_psn)
{
	congestion->timing = false;
	if (congestion->recovering)
		return;
	congestion->recovering = true;
	congestion->recovery_psn = high_psn;
	congestion->window = congestion->threshold =
		ANYV_MAX(congestion->window * 5 / 8, MIN_WINDOW);
}

void anyv_congestion_lost(struct anyv_congestion *congestion, uint32_t high_psn, uint64_t now)
{
	anyv_congestion_signalled(congestion, high_psn);
	congestion->wary_until = now + WARINESS;
}

void anyv_congestion_stalled(struct anyv_congestion *congestion, uint32_t high_psn)
{
	anyv_congestion_signalled(congestion, high_psn);
	congestion->window = MIN_WINDOW;
}

uint64_t anyv_congestion_probe_delay(const struct anyv_congestion *congestion, unsigned probes,
				     uint64_t now)
{
	uint64_t round_trip = congestion->round_trip ? congestion->round_trip : FIRST_ROUND_TRIP;
	uint64_t least = now < congestion->wary_until ? MIN_WARY_PROBE_DELAY : MIN_PROBE_DELAY;

	return ANYV_MAX(4 * round_trip, least) << ANYV_MIN(probes, MAX_PROBE_DOUBLINGS);
}
