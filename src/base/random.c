#include "base/random.h"

#include "base/loop.h"

#include <sys/random.h>

uint32_t anyv_random(void)
{
	/* Requests of up to 256 bytes are never cut short. */
	static uint32_t pool[64], generation;
	static size_t left;

	if (!left || generation != anyv_fork_generation) {
		(void)!getrandom(pool, sizeof(pool), 0);
		generation = anyv_fork_generation;
		left = ANYV_COUNT(pool);
	}
	return pool[--left];
}
