/* Moves bytes between this process and a peer: through a mapping where there is one, and otherwise
 * with a system call. Every call is made inside anyv_peer_enter(), on a peer that can_copy. */
#pragma once

#include "link/shm/peer.h"
#include "transport/carrier.h"

enum anyv_direction { ANYV_FROM_PEER, ANYV_TO_PEER };

/* The two lists are equally long. ANYV_USE_PACKETS after part of the copy is harmless: the last
 * word goes last, and only once. */
enum anyv_outcome anyv_peer_copy(struct anyv_peer *peer, enum anyv_direction direction,
				 const struct anyv_spans *local, const struct anyv_spans *remote);

/* Where the span is in this process, if all of it is mapped; or NULL. */
void *anyv_peer_reach(struct anyv_peer *peer, const struct anyv_span *remote, bool for_writing);
