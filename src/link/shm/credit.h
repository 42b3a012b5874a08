/* When to offer errands. An errand wins time where the target has a core to spare, and loses some
 * where it has not, so a requester keeps an account with each target and offers while in credit.
 * Time alone brings in a little, which bounds the loss and pays for trying again.
 * Calls are made inside anyv_peer_enter(). */
#pragma once

#include "link/shm/peer.h"

/* Counts a copy that would `cost` a system call, and says whether to offer it. In a long run of
 * copies that nobody serves, this summons the target's library thread, and moves `now` on. */
bool anyv_credit_allows(struct anyv_peer *peer, uint64_t cost, uint64_t *now);

/* For the errand just published. `saved` is negative for a loss. */
void anyv_credit_settle(struct anyv_peer *peer, bool served, int64_t saved);

/* How long a system call would take to copy that much, to so many places; and how long one took. */
uint64_t anyv_credit_call_cost(const struct anyv_peer *peer, uint32_t length, unsigned pieces);
void anyv_credit_note_call(struct anyv_peer *peer, uint32_t length, uint64_t took);
