/* What a process shows its peers. Everything here lies in its arena, a sparse memfd that each peer
 * maps, and refers to other parts by offset. Changing a layout changes ANYV_FABRIC_VERSION.
 *
 * A peer reads these only while it is inside its producer, and an owner takes nothing away without
 * quiescing. So what a peer has seen to be valid stays so until it leaves. */
#pragma once

#include "base/state.h"
#include "device/device.h"
#include "fabric/member.h"

/* An arena is the tables, then the heap, and in its last quarter the first ring from each peer. */
#define ANYV_LARGEST_ARENA (1U << 30)
#define ANYV_SMALLEST_ARENA (32U << 20)
#define ANYV_HEAP_OFFSET (17U << 20)
#define ANYV_RING_SIZE (384U << 10)
#define ANYV_QPN_INDEXES (1U << ANYV_QPN_INDEX_BITS)

/* They share a word with enum ibv_access_flags. */
enum anyv_key_flag {
	ANYV_KEY_MAY_SHRINK = 1 << 22, /* guarded, as any process could shorten its file */
	ANYV_KEY_POSTABLE = 1 << 23,   /* send requests may use it; it goes before the rest */
	ANYV_KEY_VALID = 1 << 24,
	ANYV_KEY_DIRECT = 1 << 25, /* plain memory, which a peer may use without the owner's help */
	ANYV_KEY_REGION = 1 << 26, /* not a window, so it serves as an lkey */
	ANYV_KEY_NULL = 1 << 27,
	ANYV_KEY_SHAREABLE = 1 << 28, /* some of it lies in a sealed memfd, for peers to map */
	ANYV_KEY_GUARDED = 1 << 30,   /* its pages may have gone, so only the kernel touches them */
};

struct anyv_shared_key {
	ANYV_OWN_LINE atomic_uint access; /* releases the rest */
	uint32_t key;
	uint32_t pd;
	uint32_t qpn;	    /* the one QP that a type 2 window admits; otherwise 0 */
	uint32_t region;    /* the slot of the region underneath, which may be this one */
	atomic_uint serial; /* tells one registration in this slot from the next */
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

#define ANYV_NO_REVISION UINT32_MAX

struct anyv_shared_qp {
	/* While peers may act without the owner: a revision that is new with each modification, and
	 * releases the rest. Otherwise 0. */
	atomic_uint open;
	uint32_t pd, receive_pd; /* an SRQ has a domain of its own */
	uint32_t rq, cq;
	_Atomic uint16_t lid;
	uint8_t type;
	_Atomic uint8_t shard;
	atomic_uint epoch; /* tells one connection from the next */
	_Atomic anyv_member peer;
	atomic_uint dest_qpn, mtu, access, qkey;
	_Atomic uint16_t pkey, dlid, max_reads;
	_Atomic uint8_t port;  /* see anyv_port_index() */
	_Atomic uint64_t gids; /* anyv_path_digest() of what it hears; 0 for datagrams */
	/* See anyv_psn_word(). Whoever executes a request advances it. */
	ANYV_OWN_LINE _Atomic uint64_t expected;
	atomic_bool answering; /* it has read a request whose answer is not yet in the ring */
	/* The answer to the last request that came in packets, put by before the program can see
	 * its effect and end: an operation above a PSN, or 0; and an atomic's result. */
	atomic_uint parting;
	_Atomic uint64_t parting_value;
};

static inline uint64_t anyv_psn_word(uint32_t epoch, uint32_t psn)
{
	return (uint64_t)epoch << 32 | (psn & 0xffffffU);
}

enum anyv_bar {
	ANYV_TAPPED = 1, /* the owner wants to see every packet */
	ANYV_PAUSED = 2, /* is added for each pause */
};

struct anyv_arena {
	atomic_uint barred; /* unless it is 0, nobody may take the direct path to or from here */
	uint32_t key_inverse, size;
	/* Nonzero, and new each time, while the library thread waits for a doorbell. */
	ANYV_OWN_LINE atomic_uint asleep;
	atomic_bool wants_assist;
	struct {
		/* A bit for each eight rings, set by the producer of one that is not being polled.
		 */
		ANYV_OWN_LINE _Atomic uint64_t ready;
		ANYV_OWN_LINE atomic_uint beats; /* polls that found nothing */
	} shards[ANYV_SHARDS];
	ANYV_OWN_LINE atomic_uint
		rings[ANYV_SLOTS]; /* by the producer's slot; set before the hello */
	ANYV_OWN_LINE atomic_uint qps[ANYV_QPN_INDEXES];
	struct anyv_shared_key keys[ANYV_MAX_KEYS];
};

_Static_assert(sizeof(struct anyv_arena) <= ANYV_HEAP_OFFSET, "the heap follows the tables");
_Static_assert(ANYV_LARGEST_ARENA / 4 / ANYV_RING_SIZE >= ANYV_SLOTS, "any member can be heard");
