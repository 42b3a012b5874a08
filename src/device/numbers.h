/* QP and SRQ numbers: this member's slot above a random index. Hold the loop lock. */
#pragma once

#include "base/loop.h"
#include "device/shared.h"

struct anyv_numbers {
	const char *what;
	unsigned limit, used;
	uint32_t generation; /* a forked child starts with none */
	void **objects;
};

static inline uint32_t anyv_number_index(uint32_t number)
{
	return number & (ANYV_QPN_INDEXES - 1);
}

int anyv_number_take(struct anyv_numbers *numbers, void *object, uint32_t *number);
void anyv_number_free(struct anyv_numbers *numbers, uint32_t number);

static inline void *anyv_number_find(const struct anyv_numbers *numbers, uint32_t number)
{
	if (!numbers->objects || numbers->generation != anyv_fork_generation ||
	    number >> ANYV_QPN_INDEX_BITS != anyv_member_slot(anyv_member_self()))
		return NULL;
	return numbers->objects[anyv_number_index(number)];
}
