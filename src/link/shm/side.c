#include "link/shm/side.h"

static struct anyv_peer sides[ANYV_SLOTS][ANYV_TRACKS];

static struct anyv_peer *sides_of(const struct anyv_peer *peer)
{
	return sides[peer - anyv_peers];
}

static void attach(struct anyv_peer *side, anyv_member member, unsigned track)
{
	struct anyv_peer *peer = anyv_peer_enter(member);
	uint32_t offset;

	if (!peer)
		return;
	offset = anyv_acquire(&peer->lane->sides[track]);
	if (offset && offset <= ANYV_ARENA_SIZE - ANYV_LANE_SIZE) {
		side->arena = peer->arena;
		side->lane = anyv_arena_at(peer->arena, offset);
		side->main = peer;
		anyv_store(&side->ready, member);
		peer->open_sides |= 1U << track;
	}
	anyv_peer_leave(peer);
}

ANYV_COLD struct anyv_peer *anyv_side_open(anyv_member member, unsigned track)
{
	struct anyv_peer *side = &sides_of(anyv_peer_of(member))[track];
	bool is_open;

	anyv_lock(&side->lock);
	if (anyv_load(&side->ready) != member)
		attach(side, member, track);
	is_open = anyv_load(&side->ready) == member;
	anyv_unlock(&side->lock);
	return is_open ? side : NULL;
}

/* Without their locks. A message sent before this call shows in the bounds unless it is delivered,
 * and one sent during it has no order with the caller's request. */
ANYV_OUT_OF_LINE bool anyv_sides_would_be_overtaken(const struct anyv_peer *peer, uint64_t address,
						    uint32_t length)
{
	for (unsigned left = peer->open_sides; left; left &= left - 1) {
		const struct anyv_peer *side = &sides_of(peer)[__builtin_ctz(left)];
		struct anyv_lane_position consumed;

		if (!anyv_peer_may_fill(side, address, length))
			continue;
		consumed = anyv_acquire(&side->lane->consumed);
		if (consumed.slots != anyv_load(&side->published))
			return true;
	}
	return false;
}

void anyv_sides_close(struct anyv_peer *peer)
{
	/* No side opens after this. */
	anyv_lock(&peer->lock);
	anyv_store(&peer->ready, 0);
	anyv_unlock(&peer->lock);
	for (unsigned left = peer->open_sides; left; left &= left - 1) {
		struct anyv_peer *side = &sides_of(peer)[__builtin_ctz(left)];

		anyv_lock(&side->lock);
		anyv_peer_clear(side);
		anyv_unlock(&side->lock);
	}
}

void anyv_sides_forget(const struct anyv_peer *peer)
{
	memset(sides_of(peer), 0, sizeof(sides[0]));
}
