/* One registered region that an iSER target may read and write, lent out in runs of granules. The
 * lowest run that fits is taken, so a light load stays in a few warm pages. */
#pragma once

#include "ulp/reactor/buffers.h"

enum {
	ANYV_ARENA_GRANULE = 64 * 1024,
	ANYV_ARENA_GRANULES = 512,
	ANYV_ARENA_SIZE = ANYV_ARENA_GRANULE * ANYV_ARENA_GRANULES,
};

struct anyv_iser_arena {
	struct anyv_buffers memory; /* a pool of one */
	uint8_t taken[ANYV_ARENA_GRANULES];
};

int anyv_iser_arena_open(struct anyv_iser_arena *arena, struct ibv_pd *pd);
void anyv_iser_arena_close(struct anyv_iser_arena *arena);

/* `length` is 1 to ANYV_ARENA_SIZE. NULL if there is no room now. */
uint8_t *anyv_iser_arena_take(struct anyv_iser_arena *arena, size_t length);
void anyv_iser_arena_give(struct anyv_iser_arena *arena, const uint8_t *run, size_t length);
