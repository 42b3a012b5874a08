/* The receiver's end of one lane. Hold the loop lock and no QP's, unless a call says otherwise. For
 * a side lane, its track's lock will do in place of the loop lock. */
#pragma once

#include "device/cq.h"
#include "link/shm/peer.h"

struct anyv_reader {
	/* Moves on once the slot is delivered, for those who look without a lock. */
	ANYV_OWN_LINE atomic_uint next;
	uint32_t bytes;
	struct anyv_lane *lane; /* set before anyone looks, and the same from then on */
	struct anyv_peer *peer;
	struct anyv_reader *main;      /* NULL unless this is a side lane */
	struct anyv_reader *next_side; /* from the main lane, through all of that sender's */
	bool stalled;		       /* a fence left it behind, at the mark that was defused */
	/* The inbox's, in a main lane. */
	bool listed;
	uint32_t next_at_sweep;
	uint32_t mark_at_sweep; /* a sender still at this mark may not know to set the ready bit */
};

enum anyv_drained {
	ANYV_DRAINED_NOTHING,
	ANYV_DRAINED_ALL,
	ANYV_DRAINED_BUDGET,
	ANYV_DRAINED_TO_OBSTACLE, /* the next slot needs the loop lock, or waits for the main lane
				   */
};

/* NULL while the lane is empty. Takes no lock. */
static inline struct anyv_slot *anyv_reader_next_slot(const struct anyv_reader *reader)
{
	uint32_t next = anyv_acquire(&reader->next);
	struct anyv_slot *slot = &reader->lane->slots[next % ANYV_LANE_SLOTS];

	/* Or gcc works the address out again for each field. */
	__asm__("" : "+r"(slot));
	return anyv_acquire(&slot->stamp) == next + 1 ? slot : NULL;
}

/* Delivers up to `budget` slots of a main lane. True if it may have more.
 *
 * A slot in a side lane says how many the main lane had carried before it, and waits for those.
 * Each slot of the main lane in turn lets all go first that no longer wait. */
bool anyv_reader_drain(struct anyv_reader *main, unsigned budget);
enum anyv_drained anyv_reader_drain_side(struct anyv_reader *side, unsigned budget);

/* Delivers up to `most` messages for `cq` from the front of the lane, with their completions going
 * to `wc`. Stops at any slot that needs draining. */
uint32_t anyv_reader_hand_over(struct anyv_reader *reader, struct anyv_cq *cq, struct ibv_wc *wc,
			       uint32_t most);

/* Makes a free reader that of a side lane. */
void anyv_reader_attach(struct anyv_reader *side, struct anyv_reader *main);

/* Delivers what a dead sender left, clears its lanes and frees the readers of the side lanes. True
 * if it died in mid-request. */
bool anyv_reader_close(struct anyv_reader *main);
