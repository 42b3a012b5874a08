/* The link layer's part of a QP: where its requests go, and what it is waiting for. */
#pragma once

#include "link/gsi.h"
#include "link/shm/direct.h"
#include "transport/transport.h"

enum anyv_route_kind {
	ANYV_ROUTE_NOWHERE,
	ANYV_ROUTE_LOCAL,
	ANYV_ROUTE_WIRE,
	ANYV_ROUTE_GROUP,
	ANYV_ROUTE_OWNER, /* from a shadow to the process whose QP it stands for */
};

struct anyv_route {
	enum anyv_route_kind kind;
	anyv_member member; /* of a local or owner route; otherwise ANYV_WIRE */
};

struct anyv_endpoint {
	struct anyv_transport transport;
	/* With the QP's lock. A datagram QP remembers its last route, and the GID that it was for.
	 */
	struct anyv_direct direct;
	struct anyv_route route;
	union ibv_gid route_gid;
	bool awaits_room;		   /* its last request did not fit a ring or an interface */
	struct anyv_ring_position request; /* of the last one that did, while that may be unread */
	bool waits;			   /* it has parked since it was last resumed */
	struct anyv_parked *parked_in;
	struct anyv_node parked; /* with that list's lock */
	/* With the loop lock. */
	struct anyv_host *host; /* of a reliable QP on the wire */
	bool uses_wire;
	struct anyv_delegation *delegation; /* once an XRC request has named an SRQ elsewhere */
	struct anyv_node owing;
};

static inline struct anyv_endpoint *anyv_endpoint_of(const struct anyv_qp *qp)
{
	return ANYV_CONTAINER(qp->transport, struct anyv_endpoint, transport);
}

static inline struct anyv_direct *anyv_direct_of(const struct anyv_qp *qp)
{
	return &anyv_endpoint_of(qp)->direct;
}

/* The fabric is looked at before the wire. */
struct anyv_route anyv_route_find(const struct anyv_path *path, uint32_t qpn);

/* Whether a datagram that has reached the member is for the port of that QP of it. */
bool anyv_path_reaches(const struct anyv_path *path, anyv_member member,
		       const struct anyv_shared_qp *qp);

/* Whether the GID is one of this process's own. */
bool anyv_gid_is_here(const union ibv_gid *gid);

/* The next three need the QP's lock. */

/* `path` is a datagram's, or NULL. */
struct anyv_route anyv_endpoint_route(struct anyv_endpoint *endpoint, const struct anyv_path *path,
				      uint32_t qpn);

/* Parks the QP for a peer that is not ready or has no room. False if the request is to be dropped
 * instead. Only a caller with the loop lock starts a handshake. */
bool anyv_endpoint_wait_for(struct anyv_endpoint *endpoint, anyv_member member);

/* Whether a living peer has yet to read the QP's last request packet. */
bool anyv_endpoint_awaits_reading(struct anyv_endpoint *endpoint);

/* Takes the answers that a peer which has ended owed to this QP, or to all. Hold the loop lock, and
 * no QP's. What it left in the rings has been delivered. */
void anyv_endpoint_salvage(struct anyv_endpoint *endpoint);
void anyv_endpoints_salvage(anyv_member member);

/* As in struct anyv_upcalls. */
int anyv_endpoint_attach(struct anyv_qp *qp);
void anyv_endpoint_detach(struct anyv_qp *qp);
void anyv_endpoint_modified(struct anyv_qp *qp, enum ibv_qp_state before, int mask);
void anyv_endpoint_await_peer(struct anyv_qp *qp);
