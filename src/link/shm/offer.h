/* The requester's side of errands. Calls are made inside anyv_peer_enter(), and do the whole
 * copy, with the target's help or without. ANYV_PARKED means that the target was stopped with the
 * last bytes of a write, which cannot be taken back from it. */
#pragma once

#include "link/shm/copy.h"

#define ANYV_LONGEST_SHORT_ERRAND (8U << 10)
#define ANYV_SHORTEST_LONG_ERRAND (48U << 10)

/* A target that serves a short errand faults if the memory has gone, where a system call only
 * fails. So a region gets none until its owner has been asked for it, after many uses. */
static inline bool anyv_may_offer_short(const struct anyv_peer *peer,
					const struct anyv_span *remote)
{
	return anyv_load(&peer->arena->keys[remote->region % ANYV_MAX_KEYS].access) &
	       ANYV_KEY_UNMAPPABLE;
}

enum anyv_outcome anyv_offer_short(struct anyv_peer *peer, const struct anyv_shared_qp *target,
				   enum anyv_direction direction, const struct anyv_spans *local,
				   const struct anyv_spans *remote);

/* For requests that are one span at each end, and one packet. If the target does not serve them,
 * this copies nothing and returns ANYV_USE_PACKETS. */
enum anyv_outcome anyv_offer_chain(struct anyv_peer *peer, const struct anyv_shared_qp *target,
				   bool writes, const struct anyv_spans *local,
				   const struct anyv_spans *remote);

/* Whether the target's next request is a write that was parked so. If so, `outcome` is how it
 * stands. */
bool anyv_offer_is_overdue(struct anyv_peer *peer, const struct anyv_shared_qp *target,
			   uint32_t own_epoch, enum anyv_outcome *outcome);

/* `stretch` is at most ANYV_MAX_STEP long. */
enum anyv_outcome anyv_offer_long(struct anyv_peer *peer, const struct anyv_shared_qp *target,
				  struct anyv_stretch stretch);
