/* The sender's end of side lanes; see track.h. Each is a struct anyv_peer of its own, with a lock
 * and a mark, that serves only for writing to its lane. Its lock comes before its `main` peer's. */
#pragma once

#include "link/shm/peer.h"

/* The side lane that the member offers for a track, or NULL. Hold no peer's lock. The result may be
 * entered at any later time, with anyv_peer_enter_at(). */
struct anyv_peer *anyv_side_open(anyv_member member, unsigned track);

/* As anyv_outbox_would_overtake(), for the peer's side lanes. */
bool anyv_sides_would_be_overtaken(const struct anyv_peer *peer, uint64_t address, uint32_t length);

/* Before a peer is released, which then is no longer ready. Hold the loop lock and no other. */
void anyv_sides_close(struct anyv_peer *peer);

/* In a forked child. */
void anyv_sides_forget(const struct anyv_peer *peer);
