/* How long to spin before sleeping: for about as long as the last short waits have lasted. */
#pragma once

#include "base/util.h"

/* A wake-up costs 5 to 10 us on each side, so longer waits gain little from spinning. */
#define ANYV_LONGEST_SPIN 100000ULL

struct anyv_spin {
	uint64_t nanoseconds;
};

/* `waited` is the whole wait, asleep or not. */
static inline void anyv_spin_learn(struct anyv_spin *spin, uint64_t waited)
{
	if (waited > ANYV_LONGEST_SPIN)
		spin->nanoseconds /= 2;
	else if (2 * waited > spin->nanoseconds)
		spin->nanoseconds = ANYV_MIN(2 * waited, ANYV_LONGEST_SPIN);
}
