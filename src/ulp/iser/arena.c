#include "ulp/iser/arena.h"

static size_t granules_for(size_t length)
{
	return (length + ANYV_ARENA_GRANULE - 1) / ANYV_ARENA_GRANULE;
}

int anyv_iser_arena_open(struct anyv_iser_arena *arena, struct ibv_pd *pd)
{
	return anyv_buffers_open(&arena->memory, pd, 1, ANYV_ARENA_SIZE,
				 IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE, NULL, NULL);
}

void anyv_iser_arena_close(struct anyv_iser_arena *arena)
{
	anyv_buffers_close(&arena->memory);
}

uint8_t *anyv_iser_arena_take(struct anyv_iser_arena *arena, size_t length)
{
	static const uint8_t vacant[ANYV_ARENA_GRANULES];
	uint8_t *run = memmem(arena->taken, sizeof(arena->taken), vacant, granules_for(length));

	if (!run)
		return NULL;
	memset(run, 1, granules_for(length));
	return arena->memory.all->data + (run - arena->taken) * ANYV_ARENA_GRANULE;
}

void anyv_iser_arena_give(struct anyv_iser_arena *arena, const uint8_t *run, size_t length)
{
	memset(arena->taken + (run - arena->memory.all->data) / ANYV_ARENA_GRANULE, 0,
	       granules_for(length));
}
