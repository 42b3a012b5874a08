/* The link layer's part of a QP: where its packets go, and what it is waiting for. */
#pragma once

#include "link/gsi.h"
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
	struct anyv_route route;
	union ibv_gid route_gid;
	bool awaits_room;    /* its last request packet did not fit the lane */
	bool request_unread; /* it may be; the lane's position after it follows */
	uint32_t after_request;
	uint32_t streak; /* unreliable messages that found a receive */
	uint64_t pacing_since;
	struct anyv_node parked; /* with the parking lock */
	/* With the loop lock. */
	bool uses_wire;
	struct anyv_delegation *delegation; /* once an XRC request has named an SRQ elsewhere */
	struct anyv_node owing, deferring;
	/* An acknowledgement that waits to ride with the next request; whoever takes it sends it.
	 */
	_Atomic uint64_t deferred_ack;
	atomic_bool converses; /* it has sent a request since it last acknowledged alone */
};

static inline struct anyv_endpoint *anyv_endpoint_of(const struct anyv_qp *qp)
{
	return ANYV_CONTAINER(qp->transport, struct anyv_endpoint, transport);
}

/* The fabric is looked at before the wire. */
struct anyv_route anyv_route_find(const struct anyv_path *path, uint32_t qpn);

/* Whether the GID is one of this process's own. */
bool anyv_gid_is_here(const union ibv_gid *gid);

/* Whether a poll of a CQ should poll the wire too. */
extern atomic_uint anyv_wire_users;
