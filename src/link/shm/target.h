/* The steps that a requester takes on its peer's QP, receive queue and CQ. All are made inside
 * anyv_peer_enter(), with the QP's lock. */
#pragma once

#include "device/rq.h"
#include "link/shm/outbox.h"
#include "transport/transport.h"

/* How far ahead cache lines are fetched that the other process had last. */
enum { ANYV_SLOTS_AHEAD = 4, ANYV_RECEIVES_AHEAD = 6, ANYV_LONGEST_PREFETCH = 1024 };

static inline uint64_t anyv_psn_word(uint32_t epoch, uint32_t psn)
{
	return (uint64_t)epoch << 32 | (psn & ANYV_PSN_MASK);
}

static inline bool anyv_target_expects(struct anyv_shared_qp *target, uint32_t epoch,
				       const struct anyv_qp *qp)
{
	return anyv_acquire(&target->expected) ==
	       anyv_psn_word(epoch, qp->transport->requester.next_psn);
}

/* Fails only if this process was stopped here while the target was reset. */
static inline bool anyv_target_advance(struct anyv_shared_qp *target, uint32_t epoch,
				       const struct anyv_qp *qp, uint32_t packets)
{
	struct anyv_requester *requester = &qp->transport->requester;
	uint32_t next = requester->next_psn + packets;
	uint64_t expected = anyv_psn_word(epoch, requester->next_psn);

	if (anyv_unlikely(!atomic_compare_exchange_strong(&target->expected, &expected,
							  anyv_psn_word(epoch, next))))
		return false;
	requester->next_psn = next;
	return true;
}

static inline bool anyv_target_has_room(struct anyv_shared_cq *cq)
{
	uint32_t reserved = anyv_load(&cq->reserved), room;

	if (anyv_likely((int32_t)(anyv_load(&cq->seen_room) - reserved) > 0))
		return true;
	room = anyv_shared_cq_room(cq);
	anyv_store(&cq->seen_room, room);
	return (int32_t)(room - reserved) > 0;
}

/* Gives back a receive that was claimed in vain. */
void anyv_target_unclaim(struct anyv_peer *peer, struct anyv_shared_rq *rq, uint64_t head);

/* Sends the completion event, if the CQ is armed. */
void anyv_target_announce(struct anyv_peer *peer, struct anyv_shared_cq *cq, bool solicited);

/* Only in a stream: a peer that answers each message also looks at the slot after it, and would
 * miss that line if we had taken it. And only posted receives, whose lines the owner is done with.
 */
static inline void anyv_target_prefetch(struct anyv_peer *peer, struct anyv_shared_rq *rq,
					const struct anyv_claim *claim, uint32_t record_size)
{
	if (anyv_unanswered++ >= ANYV_SLOTS_AHEAD) {
		uint32_t slot = peer->produced.slots + ANYV_SLOTS_AHEAD;
		uint32_t record = peer->produced.bytes + ANYV_SLOTS_AHEAD * record_size;

		__builtin_prefetch(&peer->lane->slots[slot % ANYV_LANE_SLOTS], 1);
		for (uint32_t at = 0; record_size <= ANYV_LONGEST_PREFETCH && at < record_size;
		     at += ANYV_CACHE_LINE)
			__builtin_prefetch(&peer->lane->bytes[(record + at) % ANYV_LANE_BYTES], 1);
	}
	if (!rq->order &&
	    anyv_load(&rq->seen_tail) - (uint32_t)claim->head > 2 * ANYV_RECEIVES_AHEAD)
		__builtin_prefetch(anyv_arena_at(
			peer->arena,
			rq->receives +
				((claim->index + ANYV_RECEIVES_AHEAD) & rq->mask) * rq->stride));
}
