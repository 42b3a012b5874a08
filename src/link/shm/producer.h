/* Writing to a peer's ring. Calls that take a producer are made between entering and leaving it. */
#pragma once

#include "base/proc.h"
#include "device/qp.h"
#include "link/shm/peer.h"

/* With the loop lock for shard 0, and inside that one for the others. */
void anyv_producer_open(struct anyv_peer *peer, unsigned shard, struct anyv_ring *ring);

/* Shows the consumer that this thread is using its memory. Hold the producer's lock. */
static inline void anyv_producer_announce(struct anyv_producer *producer, uint32_t target)
{
	struct anyv_ring *ring = producer->ring;

	/* First, so that any cancelling of this stay shows as a change. */
	producer->cancels = anyv_acquire(&ring->cancels) & ~1U;
	anyv_store(&ring->thread, anyv_proc_thread());
	anyv_store(&ring->target, target);
	anyv_release(&ring->in_flight, ++producer->in_flight);
	/* Pairs with anyv_quiesce(): the owner sees this, or we see what it has withdrawn. */
	anyv_full_fence();
}

/* False if the producer does not lead to that member. `target` is as in the ring. Until it leaves,
 * the thread waits for nothing but a chunk that the peer is copying. */
static inline bool anyv_producer_enter(struct anyv_producer *producer, anyv_member member,
				       uint32_t target)
{
	anyv_lock(&producer->lock);
	if (anyv_unlikely(producer->member != member)) {
		anyv_unlock(&producer->lock);
		return false;
	}
	anyv_producer_announce(producer, target);
	return true;
}

static inline void anyv_producer_leave(struct anyv_producer *producer)
{
	anyv_release(&producer->ring->in_flight, ++producer->in_flight);
	anyv_unlock(&producer->lock);
}

/* Enters the ring that carries all traffic for that QP of the member. NULL if it is not ready. */
struct anyv_producer *anyv_producer_enter_for(anyv_member member, uint32_t qpn);

/* The offset of a peer's QP, whatever its state; or 0. */
static inline uint32_t anyv_producer_find_qp(const struct anyv_producer *producer, uint32_t qpn)
{
	return anyv_acquire(&producer->arena->qps[qpn % ANYV_QPN_INDEXES]);
}

/* The same as an address, or NULL. */
static inline struct anyv_shared_qp *anyv_producer_qp_at(const struct anyv_producer *producer,
							 uint32_t offset)
{
	return anyv_peer_arena_at(&producer->peer->arena, offset, sizeof(struct anyv_shared_qp));
}

/* The peer's QP that is connected to this one, or NULL. */
const struct anyv_shared_qp *anyv_producer_find_peer_of(const struct anyv_producer *producer,
							const struct anyv_qp *qp);

/* Where the next entry's lines start. They do not wrap. */
static inline uint16_t anyv_producer_place(const struct anyv_producer *producer, uint32_t lines)
{
	uint16_t line = producer->produced_line;

	return line % ANYV_RING_LINES + lines <= ANYV_RING_LINES
		       ? line
		       : (uint16_t)anyv_align_up(line, ANYV_RING_LINES);
}

/* Those lines, to be filled before the entry is begun. There is room for them. */
static inline char *anyv_producer_lines(const struct anyv_producer *producer, uint32_t lines)
{
	return producer->ring->lines[anyv_producer_place(producer, lines) % ANYV_RING_LINES];
}

static inline bool anyv_producer_fits(const struct anyv_producer *producer, uint32_t lines)
{
	return producer->produced - producer->reclaimed < ANYV_RING_ENTRIES &&
	       (!lines || (uint16_t)(anyv_producer_place(producer, lines) + lines -
				     producer->reclaimed_line) <= ANYV_RING_LINES);
}

/* Looks at how far the consumer has come, which costs a cache miss, and then whether that fits. */
bool anyv_producer_reclaim(struct anyv_producer *producer, uint32_t lines);

/* Wakes the peer's library thread for what has been published, unless it is awake. */
void anyv_producer_doorbell(struct anyv_producer *producer);

/* Sends the event for a message that has been published, if its CQ is armed for that. `flags` are
 * its entry's. */
void anyv_producer_notify(struct anyv_producer *producer, struct anyv_shared_cq *cq,
			  unsigned flags);

/* Notes that the ring is full, and has the peer empty it. Returns false. */
bool anyv_producer_block(struct anyv_producer *producer);

static inline bool anyv_producer_finds_room(struct anyv_producer *producer, uint32_t lines)
{
	return anyv_likely(anyv_producer_fits(producer, lines)) ||
	       anyv_producer_reclaim(producer, lines);
}

/* The same for a request that has no other way. */
static inline bool anyv_producer_has_room(struct anyv_producer *producer, uint32_t lines)
{
	return anyv_producer_finds_room(producer, lines) || anyv_producer_block(producer);
}

/* Lends the next entry, for which there is room. */
static inline struct anyv_entry *anyv_producer_begin(struct anyv_producer *producer,
						     enum anyv_entry_type type, unsigned flags,
						     uint32_t lines)
{
	struct anyv_entry *entry = anyv_ring_entry(producer->ring, producer->produced);
	uint16_t line = lines ? anyv_producer_place(producer, lines) : producer->produced_line;

	entry->type = (uint8_t)type;
	entry->flags = (uint8_t)(flags | (lines ? ANYV_ENTRY_IN_LINES : 0));
	entry->line = line;
	producer->produced_line = (uint16_t)(line + lines);
	return entry;
}

static inline void anyv_producer_publish(struct anyv_producer *producer, struct anyv_entry *entry)
{
	anyv_release(&entry->stamp, ++producer->produced);
	if (anyv_unlikely(!anyv_load(&producer->ring->polled)))
		atomic_fetch_or(&producer->arena->shards[producer->shard].ready,
				anyv_ready_bit(anyv_member_self()));
}

/* Whether the consumer has dealt with the entries before `position`. */
static inline bool anyv_producer_is_consumed(const struct anyv_producer *producer,
					     uint32_t position)
{
	/* Counted back from the newest entry, so that an ancient position cannot seem recent. */
	return producer->produced - position >=
	       producer->produced - anyv_acquire(&producer->ring->consumed);
}

/* The next message may be bound for these bytes. It counts once it sets `undelivered_until`. */
static inline void anyv_producer_note_undelivered(struct anyv_producer *producer, uint64_t address,
						  uint32_t length)
{
	uint64_t end = anyv_load(&producer->undelivered_end);

	if (anyv_unlikely(!end) || anyv_unlikely(address < anyv_load(&producer->undelivered_start)))
		anyv_release(&producer->undelivered_start, address);
	if (address + length > end)
		anyv_release(&producer->undelivered_end, address + length);
}

/* Whether a SEND that has completed, in a ring of one of these shards, may have yet to reach some
 * of these bytes. If so the peer is woken to deliver it. */
bool anyv_producer_would_overtake(struct anyv_producer *producer, unsigned shards,
				  const struct anyv_span *span);

/* The rest enters and leaves by itself. */

/* Whether the member is ready, and has room for that packet. */
bool anyv_ring_can_take(anyv_member member, const struct anyv_packet *packet);

/* Where a packet was put. */
struct anyv_ring_position {
	struct anyv_producer *producer;
	uint32_t after;
};

/* Publishes a packet and rings the doorbell; false if the member is not ready or has no room.
 * A packet whose `address` has the wrong LID or GIDs never arrives. `path` travels with it. Those
 * two, `payload` and `put` may be NULL. */
bool anyv_ring_put_packet(anyv_member member, unsigned flags, const struct anyv_path *address,
			  const struct anyv_path *path, const struct anyv_packet *packet,
			  const struct anyv_spans *payload, struct anyv_ring_position *put);

/* The same position for the last packet that was put for that QP of the member. */
void anyv_ring_note_end(anyv_member member, uint32_t qpn, struct anyv_ring_position *put);

/* Whether a living member has yet to read that packet. */
bool anyv_ring_is_unread(anyv_member member, struct anyv_ring_position *put);
