/* The direct path: the requester does the responder's work too, inside its post call.
 * It handles success and a missing receive. Whatever else it meets, it leaves to packets, so that
 * errors and events have one implementation. */
#pragma once

#include "link/shm/peer.h"
#include "transport/carrier.h"

/* What the path learnt of a responder that has no receive. */
struct anyv_shortage {
	uint8_t rnr_timer;
	uint32_t depth; /* of its queue */
};

/* Hold the QP's lock. ANYV_PARKED means that the peer is not ready, its lane is full or it is
 * late with an errand; parking the QP is left to the caller. */
enum anyv_outcome anyv_direct_execute(struct anyv_qp *qp, const struct anyv_send *send,
				      anyv_member member, struct anyv_shortage *shortage);

/* A peer's QP, whatever its state; or NULL. Inside anyv_peer_enter(). */
static inline struct anyv_shared_qp *anyv_peer_find_qp(const struct anyv_peer *peer, uint32_t qpn)
{
	uint32_t offset = anyv_acquire(&peer->arena->qps[qpn % ANYV_QPN_INDEXES]);

	return offset ? anyv_arena_at(peer->arena, offset) : NULL;
}

/* A packet for the wrong LID never arrives. Inside anyv_peer_enter(). */
static inline bool anyv_peer_has_port(const struct anyv_peer *peer, const struct anyv_path *path,
				      uint32_t qpn)
{
	const struct anyv_shared_qp *target = path->slid ? anyv_peer_find_qp(peer, qpn) : NULL;

	return !target || qpn == ANYV_MULTICAST_QPN || target->lid == path->dlid;
}
