/* What the fence shares with others that must wait for a peer to finish a copy. */
#pragma once

#include "base/timer.h"
#include "link/shm/peer.h"

/* For where /proc cannot show that a peer is stopped. */
#define ANYV_ASSUME_STOPPED_AFTER (2 * ANYV_SECOND)

/* Whether its last thread has ended. Hold its lock or the loop lock. A cancellation point. */
bool anyv_peer_is_gone(const struct anyv_peer *peer);

/* Waits for the requests that it has in flight, unless it is gone or stopped. Hold the loop lock.
 */
void anyv_peer_outwait(struct anyv_peer *peer);
