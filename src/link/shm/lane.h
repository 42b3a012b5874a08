/* A lane carries everything from one process to another. It lies in the receiver's arena, at the
 * sender's slot, and has one producer and one consumer.
 *
 * Slots hold headers and short payloads, and a second ring longer ones. So the word where the next
 * stamp will appear never holds stale payload, and nobody has to clear it. */
#pragma once

#include "device/path.h"
#include "device/shared.h"
#include "link/shm/errand.h"
#include "transport/packet.h"

#include <sys/uio.h>

#define ANYV_LANE_SLOTS 1024U
#define ANYV_LANE_BYTES (256U << 10)
#define ANYV_LANE_IOVECS (ANYV_MAX_SGE + 1U)
#define ANYV_SHORT_PAYLOAD 24

/* Up to here, copying twice always beats one system call. */
#define ANYV_LANE_MAX_PAYLOAD (16U << 10)

enum anyv_slot_flag {
	ANYV_SLOT_PACKET = 1 << 0, /* otherwise a message whose receive the sender has claimed */
	ANYV_SLOT_PREFACE = 1 << 1,
	ANYV_SLOT_FROM_WIRE = 1 << 2, /* a stray that another member hands over */
	ANYV_SLOT_IN_PLACE = 1 << 3,  /* the payload is in the receiver's buffer already */
	ANYV_SLOT_IS_WRITE = 1 << 4,
	ANYV_SLOT_IMMEDIATE = 1 << 5,
	ANYV_SLOT_SOLICITED = 1 << 6,
	ANYV_SLOT_DATAGRAM = 1 << 7,
	ANYV_SLOT_TIMED = 1 << 8,
	ANYV_SLOT_ERRAND = 1 << 9,
};

/* Comes before the payload in the second ring. */
struct anyv_preface {
	ANYV_OWN_LINE struct anyv_path path;
	uint64_t timestamp;
};

struct anyv_slot {
	ANYV_OWN_LINE atomic_uint stamp; /* its position plus one; releases the rest */
	uint16_t flags;
	uint16_t lines; /* that it takes in the second ring */
	union {
		struct anyv_packet packet;
		struct anyv_errand errand;
		struct {
			uint32_t qpn, epoch, index, length;
			union {
				uint32_t src_qpn; /* of a datagram */
				uint32_t after;	  /* in a side lane: slots of the main one */
			};
			__be32 immediate;
			uint64_t destination; /* checked by the sender, if it is one span; or 0 */
			char payload[ANYV_SHORT_PAYLOAD];
		} message;
	};
};

/* Both only ever rise, and wrap. */
struct anyv_lane_position {
	uint32_t slots, bytes;
};

struct anyv_lane {
	/* The sender's in-flight mark: it rises by one on entering and on leaving, so it is odd
	 * while the sender may be using the receiver's memory. */
	ANYV_OWN_LINE atomic_uint mark;
	atomic_int thread;
	_Atomic uint64_t copying_for; /* anyv_copy_tag() of its last copy */
	/* The sender's side of a copy by system call. The receiver can empty it. */
	struct iovec iovecs[ANYV_LANE_IOVECS];
	/* The receiver's, and seldom written. The sender reads them after raising its mark. */
	ANYV_OWN_LINE atomic_uint defused; /* a mark that must copy no more */
	atomic_bool polled;		   /* so the sender need not set the ready bit */
	atomic_uint sides[ANYV_TRACKS];	   /* the offsets of the side lanes on offer; see track.h */
	ANYV_OWN_LINE _Atomic struct anyv_lane_position consumed;
	_Alignas(4096) struct anyv_slot slots[ANYV_LANE_SLOTS];
	char bytes[ANYV_LANE_BYTES];
};

_Static_assert(sizeof(struct anyv_slot) == ANYV_CACHE_LINE, "a short message is one cache line");
_Static_assert(sizeof(struct anyv_lane) <= ANYV_LANE_SIZE, "lanes do not overlap");

static inline struct anyv_lane *anyv_lane_in(struct anyv_arena *arena, unsigned sender_slot)
{
	return anyv_arena_at(arena, ANYV_LANES_OFFSET + sender_slot * ANYV_LANE_SIZE);
}

static inline uint64_t anyv_copy_tag(uint32_t mark, uint32_t target_qpn)
{
	return (uint64_t)mark << 32 | target_qpn;
}

/* Where a record of `size` bytes starts, given where the last one ended. Records do not wrap. */
static inline uint32_t anyv_lane_place(uint32_t end_of_last, uint32_t size)
{
	if (end_of_last % ANYV_LANE_BYTES + size <= ANYV_LANE_BYTES)
		return end_of_last;
	return (uint32_t)anyv_align_up(end_of_last, ANYV_LANE_BYTES);
}

static inline uint64_t anyv_ready_bit(unsigned sender_slot)
{
	return 1ULL << (sender_slot / (ANYV_SLOTS / 64));
}
