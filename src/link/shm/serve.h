/* The target's side of errands. Whoever reads the lane serves them: the program inside ibv_poll_cq,
 * or the library thread. */
#pragma once

#include "link/shm/peer.h"

/* Hold the loop lock, which keeps a fence from passing meanwhile. `record` has `size` bytes. */
void anyv_errand_serve(const struct anyv_peer *requester, struct anyv_errand *errand, char *record,
		       uint32_t size);

/* For the library thread, without the lock. If it has been summoned it waits for errands for a
 * moment and returns true; it must then come back without sleeping. */
bool anyv_errands_attend(void);
