/* An errand is a copy that a requester offers to its target, in a slot of the lane. It is cut into
 * chunks: the requester takes them from the front and the target from the back, so whatever the
 * target leaves, the requester does at once. The requester keeps its mark up until no chunk is
 * left, and has made every check.
 *
 * A short errand is one chunk, carried by the lane, and spares the requester its system call. In a
 * long one both sides make system calls, on two cores. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>
#include <sys/uio.h>

#define ANYV_ERRAND_BYTES 32U

struct anyv_errand_state {
	_Alignas(4) uint8_t front; /* chunks from here to `back` are free */
	uint8_t back;
	bool held;   /* the target is copying chunk `back`; clearing this releases the bytes */
	bool closed; /* the target must start no system call */
};

struct anyv_errand {
	_Atomic struct anyv_errand_state state;
	uint32_t mark;
	uint64_t address; /* in the target */
	uint32_t length;
	union {
		uint16_t cpu; /* of a long errand's requester */
		/* A short errand for several places lists them, as spans, ahead of its bytes. */
		uint16_t listed;
	};
	bool to_target, is_long;
	union {
		char bytes[ANYV_ERRAND_BYTES]; /* a short errand that has no record */
		struct {
			uint64_t requester_address;
			uint32_t chunk_size;
			/* The target's, for its system call. The requester can empty the iovec. */
			atomic_int thread;
			struct iovec iovec;
		};
	};
};

/* Whether a process's library thread is waiting for errands. */
enum anyv_attendance { ANYV_ABSENT, ANYV_SUMMONED, ANYV_PRESENT };

/* What a requester knows of a target. Times are in nanoseconds. */
struct anyv_offers {
	int64_t credit; /* time that errands have saved, less what they have cost */
	uint64_t last_look, run_began, run_ends;
	uint32_t call_cost; /* of a system call that copies next to nothing */
	uint8_t calls;
	bool missed; /* the last errand, which ends at `missed_until`, was not served */
	uint32_t missed_until;
	/* Writes that the target holds and has not finished: their QP, and its PSN word before
	 * them. Several take one PSN each. */
	uint32_t overdue_qpn, overdue_count, overdue_until;
	uint32_t overdue_owner; /* the epoch of the QP that posted them, once it has parked */
	uint64_t overdue_expected, overdue_since;
};
