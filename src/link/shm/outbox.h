/* Writing to a peer's lane. Calls that take the peer are made between anyv_peer_enter() and
 * anyv_peer_leave(). */
#pragma once

#include "link/shm/side.h"

static inline uint32_t anyv_record_size(bool preface, uint32_t payload)
{
	return (uint32_t)anyv_align_up((preface ? sizeof(struct anyv_preface) : 0) + payload,
				       ANYV_CACHE_LINE);
}

static inline bool anyv_outbox_fits(const struct anyv_peer *peer, uint32_t size)
{
	return peer->produced.slots - peer->seen_consumed.slots < ANYV_LANE_SLOTS &&
	       (!size ||
		anyv_lane_place(peer->produced.bytes, size) + size - peer->seen_consumed.bytes <=
			ANYV_LANE_BYTES);
}

/* Looks at how far the peer has come, which costs a cache miss. */
void anyv_outbox_refresh(struct anyv_peer *peer);

bool anyv_outbox_make_room(struct anyv_peer *peer, uint32_t size);

/* Whether there is room for a slot with a record of `size`. If not, the peer has been woken. */
static inline bool anyv_outbox_has_room(struct anyv_peer *peer, uint32_t size)
{
	return anyv_likely(anyv_outbox_fits(peer, size)) || anyv_outbox_make_room(peer, size);
}

/* Whether the member is ready, and has room for a packet with that much payload. */
bool anyv_outbox_can_take(anyv_member member, uint32_t length);

/* Whether the peer has dealt with the slots before `position`. */
bool anyv_outbox_is_consumed(struct anyv_peer *peer, uint32_t position);

/* Whether a slot that the peer has yet to scatter may be bound for some of these bytes. */
static inline bool anyv_outbox_would_overtake(struct anyv_peer *peer, const struct anyv_span *span)
{
	return (anyv_peer_may_fill(peer, span->address, span->length) &&
		!anyv_outbox_is_consumed(peer, peer->undelivered_until)) ||
	       (anyv_unlikely(peer->open_sides) &&
		anyv_sides_would_be_overtaken(peer, span->address, span->length));
}

/* The slot before `position` is bound for these bytes. */
static inline void anyv_outbox_note_undelivered(struct anyv_peer *peer,
						const struct anyv_span *span, uint32_t position)
{
	uint64_t end = anyv_load(&peer->undelivered_end);

	if (span->address < anyv_load(&peer->undelivered_start) || !end)
		anyv_release(&peer->undelivered_start, span->address);
	if (span->address + span->length > end)
		anyv_release(&peer->undelivered_end, span->address + span->length);
	peer->undelivered_until = position;
}

static inline struct anyv_slot *anyv_outbox_slot(const struct anyv_peer *peer)
{
	struct anyv_slot *slot = &peer->lane->slots[peer->produced.slots % ANYV_LANE_SLOTS];

	/* Or gcc works the address out again for each field. */
	__asm__("" : "+r"(slot));
	return slot;
}

static inline char *anyv_outbox_record(const struct anyv_peer *peer, uint32_t size)
{
	return &peer->lane->bytes[anyv_lane_place(peer->produced.bytes, size) % ANYV_LANE_BYTES];
}

/* `slot` is anyv_outbox_slot(). */
static inline void anyv_outbox_publish_at(struct anyv_peer *peer, struct anyv_slot *slot,
					  unsigned flags, uint32_t size)
{
	slot->flags = (uint16_t)flags;
	slot->lines = (uint16_t)(size / ANYV_CACHE_LINE);
	if (size)
		peer->produced.bytes = anyv_lane_place(peer->produced.bytes, size) + size;
	anyv_release(&slot->stamp, ++peer->produced.slots);
	if (anyv_unlikely(!anyv_load(&peer->lane->polled)))
		atomic_fetch_or(&peer->arena->ready,
				anyv_ready_bit(anyv_member_slot(anyv_member_self())));
	/* Last, so that a side slot never waits for a lane that the receiver would not look at. */
	anyv_release(&peer->published, peer->produced.slots);
}

static inline void anyv_outbox_publish(struct anyv_peer *peer, unsigned flags, uint32_t size)
{
	anyv_outbox_publish_at(peer, anyv_outbox_slot(peer), flags, size);
}

/* Wakes the peer's library thread for what has been published, unless it is awake. */
void anyv_outbox_ring(struct anyv_peer *peer);

/* Publishes a packet and rings. `path` may be NULL. False if there is no room. */
bool anyv_outbox_put_packet(struct anyv_peer *peer, unsigned flags, const struct anyv_path *path,
			    const struct anyv_packet *packet, const struct anyv_spans *payload);
