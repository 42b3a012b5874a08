/* Writes, or reads, that follow each other in a send queue share one system call or errand. */
#pragma once

#include "link/shm/peer.h"

struct anyv_qp;

/* Carries out the oldest requests of the queue, advances the PSN, and returns how many there were.
 * 0 leaves the oldest to be tried alone, which is also how a failure gets its status. Inside
 * anyv_peer_enter(), once the target has been found to accept that request. */
unsigned anyv_chain_execute(struct anyv_qp *qp, struct anyv_peer *peer,
			    struct anyv_shared_qp *target, uint32_t epoch);
