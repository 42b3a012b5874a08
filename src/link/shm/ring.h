/* A ring carries entries from one process to one shard of another. It lies in the consumer's arena,
 * and has one producer and one consumer. A payload that does not fit its entry lies in `lines`, so
 * the word where the next stamp will appear never holds stale bytes, and nobody has to clear it. */
#pragma once

#include "device/path.h"
#include "device/shared.h"
#include "transport/packet.h"

#include <sys/uio.h>

#define ANYV_RING_ENTRIES 1024U
#define ANYV_RING_LINES 4096U
#define ANYV_RING_IOVECS (ANYV_MAX_SGE + 1U)

enum anyv_entry_type {
	ANYV_ENTRY_MESSAGE, /* completes a receive that the producer has claimed */
	ANYV_ENTRY_HOLD,    /* gives such a receive to its QP, before a copy into it begins */
	ANYV_ENTRY_RMA,
	ANYV_ENTRY_ASSIST,
	ANYV_ENTRY_PACKET,
};

enum anyv_entry_flag {
	ANYV_ENTRY_IN_LINES = 1 << 0,
	ANYV_ENTRY_PREFACE = 1 << 1,
	ANYV_ENTRY_FROM_WIRE = 1 << 2, /* a stray that another member hands over */
	ANYV_ENTRY_IN_PLACE = 1 << 3,  /* the payload has been copied, and the receive is held */
	ANYV_ENTRY_IS_WRITE = 1 << 4,
	ANYV_ENTRY_IMMEDIATE = 1 << 5,
	ANYV_ENTRY_SOLICITED = 1 << 6,
	ANYV_ENTRY_DATAGRAM = 1 << 7,
	ANYV_ENTRY_STREAMED = ANYV_ENTRY_IN_PLACE, /* of a request: several are queued before it */
};

/* Comes before the payload in the lines. */
struct anyv_preface {
	ANYV_OWN_LINE struct anyv_path path;
	uint64_t timestamp;
	uint32_t src_qpn;
};

#define ANYV_SHORT_MESSAGE 32U
#define ANYV_INDEX_BITS 16

struct anyv_message_entry {
	uint32_t qpn, epoch, length;
	__be32 immediate;
	uint64_t place; /* where the payload goes, if that is one piece, or 0; above the receive's
			   index */
	char payload[ANYV_SHORT_MESSAGE];
};

/* One compare-and-swap from QUEUED decides who has the request. */
enum anyv_rma_state {
	ANYV_RMA_QUEUED,
	ANYV_RMA_RETURNED,  /* withdrawn or declined: the requester has it again */
	ANYV_RMA_CLAIMED,   /* the target has it */
	ANYV_RMA_COMMITTED, /* it has its result, and the target's program may see the effect */
	ANYV_RMA_DONE,
};

struct anyv_rma_entry {
	_Atomic uint8_t state;
	bool pinned; /* the producer has yet to collect the result */
	uint8_t opcode;
	uint32_t qpn, epoch, psn, rkey, length;
	uint64_t address;
	__be32 immediate;
	uint32_t packets; /* of the whole request, of which this may be the end */
	union {
		char payload[16];
		uint64_t operands[2]; /* an atomic's result replaces the first */
	};
};

/* The requester takes chunks from the front and the target from the back. */
struct anyv_chunks {
	_Alignas(4) uint8_t front;
	uint8_t back;
	uint16_t held; /* the target is copying chunk `back`; clearing this releases the bytes */
};

struct anyv_assist_entry {
	_Atomic struct anyv_chunks chunks;
	uint32_t cancels; /* the ring's, when the requester made its checks */
	uint64_t requester_address, target_address;
	uint32_t length, chunk_size;
	int cpu; /* the requester's */
	bool to_target;
};

struct anyv_entry {
	ANYV_OWN_LINE atomic_uint stamp; /* its position plus one; releases the rest */
	uint8_t type, flags;
	uint16_t line; /* where its lines start, or would. It rises, and wraps */
	union {
		struct anyv_message_entry message;
		struct anyv_rma_entry rma;
		struct anyv_assist_entry assist;
		struct anyv_packet packet;
	};
};

struct anyv_ring {
	/* Rises by one as the producer enters and leaves, so it is odd while that may be using the
	 * consumer's memory. It releases the next two. */
	ANYV_OWN_LINE atomic_uint in_flight;
	atomic_int thread;  /* as the producer's /proc numbers it */
	atomic_uint target; /* the offset of the one QP whose queues it may write to; or 0 */
	/* The producer's side of a copy by system call. The consumer can empty it. */
	struct iovec iovecs[ANYV_RING_IOVECS];
	/* The rest is the consumer's. `cancels` is odd while it empties the iovecs. */
	ANYV_OWN_LINE atomic_uint cancels;
	atomic_bool polled;		 /* so the producer need not set the ready bit */
	atomic_uint shards[ANYV_SHARDS]; /* in the ring of shard 0: the offsets of the others */
	ANYV_OWN_LINE atomic_uint consumed;
	_Alignas(4096) struct anyv_entry entries[ANYV_RING_ENTRIES];
	char lines[ANYV_RING_LINES][ANYV_CACHE_LINE];
};

_Static_assert(sizeof(struct anyv_entry) == ANYV_CACHE_LINE, "a short message is one cache line");
_Static_assert(sizeof(struct anyv_ring) <= ANYV_RING_SIZE, "rings do not overlap");

static inline struct anyv_entry *anyv_ring_entry(struct anyv_ring *ring, uint32_t position)
{
	struct anyv_entry *entry = &ring->entries[position % ANYV_RING_ENTRIES];

	/* Or gcc works the address out again for each field. */
	__asm__("" : "+r"(entry));
	return entry;
}

static inline char *anyv_ring_lines(struct anyv_ring *ring, const struct anyv_entry *entry)
{
	return ring->lines[entry->line % ANYV_RING_LINES];
}

static inline char *anyv_rma_payload(struct anyv_ring *ring, struct anyv_entry *entry)
{
	return entry->flags & ANYV_ENTRY_IN_LINES ? anyv_ring_lines(ring, entry)
						  : entry->rma.payload;
}

static inline uint32_t anyv_lines_for(bool preface, uint32_t payload)
{
	return preface + (payload + ANYV_CACHE_LINE - 1) / ANYV_CACHE_LINE;
}

static inline uint64_t anyv_message_place(uint64_t address, uint32_t index)
{
	return (address >> (64 - ANYV_INDEX_BITS) ? 0 : address << ANYV_INDEX_BITS) |
	       (uint16_t)index;
}

static inline uint64_t anyv_ready_bit(anyv_member producer)
{
	return 1ULL << (anyv_member_slot(producer) / (ANYV_SLOTS / 64));
}
