#include "link/shm/medium.h"

#include "base/timer.h"

/* A cycle of turns. Each way has a warm-up, which takes the page faults and fills the lane. */
enum { WARM_UP = 16, TRIAL = 16, WAY = WARM_UP + TRIAL, CYCLE = 1024 };

static bool is_timed(const struct anyv_medium *medium)
{
	return medium->turn < 2 * WAY && medium->turn % WAY >= WARM_UP;
}

bool anyv_medium_begin(struct anyv_medium *medium)
{
	if (is_timed(medium) && !medium->began)
		medium->began = anyv_now();
	if (medium->turn < 2 * WAY)
		return medium->turn >= WAY;
	/* The lane must win by a quarter, since the receiver's copy is yet to come. */
	return 5 * medium->in_lane.time * medium->in_place.bytes <
	       4 * medium->in_place.time * medium->in_lane.bytes;
}

void anyv_medium_end(struct anyv_medium *medium, uint32_t length, enum anyv_outcome outcome)
{
	/* Waiting for room is part of what the lane costs. */
	if (outcome == ANYV_PARKED)
		return;
	if (outcome == ANYV_DONE && is_timed(medium)) {
		struct anyv_trial *trial =
			medium->turn < WAY ? &medium->in_place : &medium->in_lane;

		trial->time += ANYV_MIN(anyv_now() - medium->began, ANYV_SECOND);
		trial->bytes += length;
	}
	medium->began = 0;
	if (outcome == ANYV_DONE && ++medium->turn == CYCLE)
		*medium = (struct anyv_medium){ 0 };
}
