/* What a process shows its peers. Everything here lies in its arena, a sparse memfd that each peer
 * maps, and refers to other parts by offset. Changing a layout changes ANYV_FABRIC_VERSION.
 *
 * A peer reads these only while it shows its in-flight mark, and an owner takes nothing away
 * without anyv_link_fence(). So what a peer has seen to be valid stays so until its mark clears. */
#pragma once

#include "base/lock.h"
#include "device/device.h"
#include "fabric/member.h"

#define ANYV_OWN_LINE _Alignas(ANYV_CACHE_LINE)

#define ANYV_ARENA_SIZE (1U << 30)
/* Anything that starts at a masked offset ends within the mapping. */
#define ANYV_ARENA_MAPPED_SIZE (ANYV_ARENA_SIZE + (1U << 16))
#define ANYV_LANES_OFFSET (32U << 20)
#define ANYV_LANE_SIZE (512U << 10)
#define ANYV_HEAP_OFFSET (ANYV_LANES_OFFSET + ANYV_SLOTS * ANYV_LANE_SIZE)
#define ANYV_TRACKS 16U /* see link/shm/track.h */
#define ANYV_QPN_INDEXES (1U << ANYV_QPN_INDEX_BITS)

/* They share a word with enum ibv_access_flags. */
enum anyv_key_flag {
	ANYV_KEY_VALID = 1 << 24,
	ANYV_KEY_DIRECT = 1 << 25, /* plain memory, which a peer may use without the owner's help */
	ANYV_KEY_REGION = 1 << 26, /* not a window, so it serves as an lkey */
	ANYV_KEY_NULL = 1 << 27,
	ANYV_KEY_SHAREABLE = 1 << 28,  /* known to lie in a memfd, at least in part */
	ANYV_KEY_UNMAPPABLE = 1 << 29, /* known not to */
	ANYV_KEY_GUARDED = 1 << 30,    /* for --check: its owner tries the pages before each use */
};

struct anyv_shared_key {
	ANYV_OWN_LINE atomic_uint access; /* releases the rest */
	uint32_t key;
	uint32_t pd;
	uint32_t qpn;	 /* the one QP that a type 2 window admits; otherwise 0 */
	uint32_t region; /* the slot of the region underneath, which may be this one */
	uint32_t serial; /* tells one registration in this slot from the next */
	uint64_t iova, length;
	uint64_t address; /* where `iova` is in the owner's memory */
};

struct anyv_receive {
	uint64_t wr_id;
	uint32_t position; /* in the queue's order */
	uint16_t num_sge;
	uint8_t state; /* the owner's business */
	struct ibv_sge sges[];
};

/* The owner posts at `tail`. Whoever delivers a message claims the receive at `head`. */
struct anyv_shared_rq {
	uint32_t mask, stride, receives;
	uint32_t order;	   /* an SRQ's ring of indexes; 0 where receives are used in turn */
	atomic_uint limit; /* an SRQ's armed limit */
	ANYV_OWN_LINE atomic_uint tail;
	/* The position is the low half. The owner raises the high half when it takes claims back.
	 */
	ANYV_OWN_LINE _Atomic uint64_t head;
	atomic_uint seen_tail; /* spares claimants the owner's cache line */
};

enum anyv_arming {
	ANYV_UNARMED,
	/* Plus the slot of a peer that has taken the arming and owes the event. The slot keeps one
	 * that is late in clearing its debt from clearing another's. */
	ANYV_NOTIFYING,
	ANYV_ARMED_SOLICITED = ANYV_NOTIFYING + ANYV_SLOTS,
	ANYV_ARMED_ALL,
};

struct anyv_shared_cq {
	uint32_t channel; /* names its FIFO; 0 without one */
	uint32_t token;	  /* what an event writes there */
	bool timestamps;
	atomic_bool moderated; /* the owner decides when to notify */
	_Atomic uint8_t track; /* counted from 1; 0 until it has one, which it then keeps */
	ANYV_OWN_LINE atomic_uint arming;
	/* Peers count the completions that they cause, and stop short of the room. */
	ANYV_OWN_LINE atomic_uint reserved;
	atomic_uint seen_room;
	ANYV_OWN_LINE atomic_uint room; /* written with the CQ's lock */
	atomic_uint handed_over;	/* completions that took no entry; by whoever delivers */
};

static inline uint32_t anyv_shared_cq_room(const struct anyv_shared_cq *cq)
{
	return anyv_load(&cq->room) + anyv_load(&cq->handed_over);
}

struct anyv_shared_qp {
	/* The QP's epoch while peers may act without the owner; otherwise 0. Releases the rest. */
	atomic_uint open;
	uint32_t qpn, dest_qpn, mtu;
	uint32_t pd, receive_pd; /* an SRQ has a domain of its own */
	uint32_t rq, cq;
	uint16_t lid;
	uint8_t type;
	atomic_uint access, qkey;
	_Atomic uint16_t pkey;
	_Atomic uint8_t min_rnr_timer;
	/* The epoch above the next PSN. Whoever executes a request advances it. */
	ANYV_OWN_LINE _Atomic uint64_t expected;
	atomic_bool answering; /* it has read a request whose answer is not yet in the lane */
};

enum anyv_bar {
	ANYV_PAUSED = 1 << 0,
	ANYV_TAPPED = 1 << 1, /* the owner wants to see every packet */
};

struct anyv_arena {
	atomic_uchar barred; /* peers must do nothing without the owner */
	uint32_t key_inverse;
	/* Nonzero, and new each time, while the library thread waits for a doorbell. */
	ANYV_OWN_LINE atomic_uint asleep;
	/* A bit for each eight lanes, set by the sender on a lane that is not being polled. */
	ANYV_OWN_LINE _Atomic uint64_t ready;
	ANYV_OWN_LINE atomic_uint attendance; /* enum anyv_attendance */
	ANYV_OWN_LINE atomic_uint qps[ANYV_QPN_INDEXES];
	struct anyv_shared_key keys[ANYV_MAX_KEYS];
};

_Static_assert(sizeof(struct anyv_arena) <= ANYV_LANES_OFFSET, "the lanes follow the tables");

static inline void *anyv_arena_at(struct anyv_arena *arena, uint32_t offset)
{
	return (char *)arena + (offset & (ANYV_ARENA_SIZE - 1));
}
