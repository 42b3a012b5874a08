/* Moves bytes between this process and a peer: through a mapping where there is one, and otherwise
 * with a system call. Every call is made inside anyv_peer_enter(), on a peer that can_copy. */
#pragma once

#include "link/shm/peer.h"
#include "transport/carrier.h"

/* A fence waits for one step at most. */
#define ANYV_MAX_STEP (4U << 20)

/* The kernel puts no barrier between the pieces of one call. */
#ifdef __x86_64__
#define ANYV_PIECES_LAND_IN_ORDER true
#else
#define ANYV_PIECES_LAND_IN_ORDER false
#endif

enum anyv_direction { ANYV_FROM_PEER, ANYV_TO_PEER };

/* Bytes that are contiguous on both sides. */
struct anyv_stretch {
	uint64_t local, remote;
	uint32_t length;
	bool to_peer;
	bool last; /* it ends its message */
};

/* The two lists are equally long. `target` is NULL for a send. This may publish a slot, and leaves
 * room for another. After ANYV_PARKED, ask anyv_offer_is_overdue(). ANYV_USE_PACKETS after part of
 * the copy is harmless: the last word goes last, and only once. */
enum anyv_outcome anyv_peer_copy(struct anyv_peer *peer, const struct anyv_shared_qp *target,
				 enum anyv_direction direction, const struct anyv_spans *local,
				 const struct anyv_spans *remote);

/* The same, but a short copy is not offered to the peer. */
enum anyv_outcome anyv_copy_spans(struct anyv_peer *peer, const struct anyv_shared_qp *target,
				  enum anyv_direction direction, const struct anyv_spans *local,
				  const struct anyv_spans *remote);

/* By system call, and without the peer's help. */
enum anyv_outcome anyv_copy_stretch(struct anyv_peer *peer, struct anyv_stretch stretch);

/* Where the span is in this process, if all of it is mapped; or NULL. */
void *anyv_peer_reach(struct anyv_peer *peer, const struct anyv_span *remote, bool for_writing);

/* The rest is for system calls on the lane's iovecs. */

/* The kernel takes the pieces in turn, so a piece of its own puts the last word last. Returns the
 * new count, which may be one more. */
unsigned anyv_split_last_word(struct iovec *iovecs, unsigned count);

/* Ask between writing the iovecs and making the call. */
bool anyv_peer_may_be_called(const struct anyv_peer *peer);

/* A defusing that was meant for the previous mark may land on this one's iovecs. */
bool anyv_lane_was_emptied(const struct anyv_lane *lane, unsigned count);
