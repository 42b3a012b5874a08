/* How many packets a requester may have in flight on a lossy path, and how long answers take.
 * The window doubles each round trip up to a threshold, then grows by steps, and shrinks once for
 * each round trip that shows loss or a congestion mark. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define ANYV_MAX_WINDOW 512

struct anyv_congestion {
	uint32_t window, threshold, credit;
	uint32_t recovery_psn; /* it does not shrink again until this is acknowledged */
	bool recovering, timing;
	uint32_t timed_psn;
	uint64_t timed_at, round_trip;
	uint64_t
		wary_until; /* until then, silence is more likely loss than a peer without a core */
};

void anyv_congestion_start(struct anyv_congestion *congestion);

/* A packet that asks for an answer has gone out for the first time. */
void anyv_congestion_sent(struct anyv_congestion *congestion, uint32_t psn, uint64_t now);

void anyv_congestion_acked(struct anyv_congestion *congestion, uint32_t packets,
			   uint32_t unacked_psn, uint64_t now);

/* A congestion mark. */
void anyv_congestion_signalled(struct anyv_congestion *congestion, uint32_t high_psn);

/* A loss that later packets revealed. */
void anyv_congestion_lost(struct anyv_congestion *congestion, uint32_t high_psn, uint64_t now);

/* Silence. */
void anyv_congestion_stalled(struct anyv_congestion *congestion, uint32_t high_psn);

/* How long to wait before the next unprompted resend, after `probes` of them. */
uint64_t anyv_congestion_probe_delay(const struct anyv_congestion *congestion, unsigned probes,
				     uint64_t now);
