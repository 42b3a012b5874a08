#include "link/shm/medium.h"

#include "base/timer.h"

/* A cycle of turns. Each way has a warm-up, which takes the page faults and fills the lane. */
enum { WARM_UP = 16, TRIAL = 48, WAY = WARM_UP + TRIAL, CYCLE = 2048 };

/* So that one interruption does not decide a trial. */
#define LONGEST_SAMPLE (50 * ANYV_US)

/* A receiver that keeps one send waiting so long has no core, or is not polling. The trial then
 * ends, and the next is put off, since each such wait may last a time slice. */
#define HOPELESS_WAIT ANYV_MS
enum { HOPELESS_CYCLE = 8 * CYCLE };

bool anyv_medium_begin(struct anyv_medium *medium)
{
	if (medium->turn < 2 * WAY) {
		if (!medium->began)
			medium->began = anyv_now();
		return medium->turn >= WAY;
	}
	/* The lane must win by a quarter, since the receiver's copy is yet to come. */
	return !medium->hopeless && 5 * medium->in_lane.time * medium->in_place.bytes <
					    4 * medium->in_place.time * medium->in_lane.bytes;
}

static void judge(struct anyv_medium *medium, uint32_t length)
{
	struct anyv_trial *trial = medium->turn < WAY ? &medium->in_place : &medium->in_lane;
	uint64_t took = anyv_now() - medium->began;

	if (trial == &medium->in_lane && took > HOPELESS_WAIT) {
		medium->hopeless = true;
		medium->turn = 2 * WAY;
	} else if (medium->turn % WAY >= WARM_UP) {
		trial->time += ANYV_MIN(took, LONGEST_SAMPLE);
		trial->bytes += length;
	}
}

void anyv_medium_end(struct anyv_medium *medium, uint32_t length, enum anyv_outcome outcome)
{
	/* Waiting for room is part of what the lane costs. */
	if (outcome == ANYV_PARKED)
		return;
	if (outcome == ANYV_DONE && medium->began)
		judge(medium, length);
	medium->began = 0;
	if (outcome == ANYV_DONE && ++medium->turn == (medium->hopeless ? HOPELESS_CYCLE : CYCLE))
		*medium = (struct anyv_medium){ 0 };
}
