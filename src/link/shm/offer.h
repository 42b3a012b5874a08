/* The requester's side of errands. Calls are made inside anyv_peer_enter(). Each does the whole
 * copy, with the target's help or without. ANYV_PARKED means that the target was held up with the
 * last bytes of a write, which cannot be taken back from it. */
#pragma once

#include "link/shm/copy.h"

#define ANYV_LONGEST_SHORT_ERRAND (8U << 10)
#define ANYV_SHORTEST_LONG_ERRAND (48U << 10)

enum anyv_outcome anyv_offer_short(struct anyv_peer *peer, const struct anyv_shared_qp *target,
				   enum anyv_direction direction, const struct anyv_spans *local,
				   const struct anyv_spans *remote);

/* Whether the target's next request is such a write. If so, `outcome` is how it stands. */
bool anyv_offer_is_overdue(struct anyv_peer *peer, const struct anyv_shared_qp *target,
			   enum anyv_outcome *outcome);

/* `stretch` is at most ANYV_MAX_STEP long. */
enum anyv_outcome anyv_offer_long(struct anyv_peer *peer, const struct anyv_shared_qp *target,
				  struct anyv_stretch stretch);
