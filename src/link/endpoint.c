#include "link/endpoint.h"

#include "base/lines.h"
#include "base/settings.h"
#include "device/link.h"
#include "fabric/groups.h"
#include "link/acks.h"
#include "link/parking.h"
#include "link/roce/wire.h"
#include "link/shm/peer.h"

#include <stdlib.h>

#define HANDSHAKE_PATIENCE (200 * ANYV_MS)

atomic_uint anyv_wire_users;

static bool is_loopback(const union ibv_gid *gid)
{
	return anyv_gid_is_ipv4(gid) && gid->raw[12] == IN_LOOPBACKNET;
}

bool anyv_gid_is_here(const union ibv_gid *gid)
{
	return is_loopback(gid) || anyv_member_has_gid(anyv_member_self(), gid);
}

ANYV_OUT_OF_LINE struct anyv_route anyv_route_find(const struct anyv_path *path, uint32_t qpn)
{
	anyv_member member = anyv_member_at(anyv_qpn_slot(qpn));
	bool infiniband = path->slid;

	if (path->global && anyv_gid_is_multicast(&path->dgid))
		return (struct anyv_route){ qpn == ANYV_MULTICAST_QPN ? ANYV_ROUTE_GROUP
								      : ANYV_ROUTE_NOWHERE,
					    0 };
	if (member &&
	    (infiniband || is_loopback(&path->dgid) || anyv_member_has_gid(member, &path->dgid)))
		return (struct anyv_route){ ANYV_ROUTE_LOCAL, member };
	if (!infiniband && anyv_settings()->net[0] && !anyv_gid_is_here(&path->dgid))
		return (struct anyv_route){ ANYV_ROUTE_WIRE, ANYV_WIRE };
	return (struct anyv_route){ ANYV_ROUTE_NOWHERE, 0 };
}

int anyv_link_check_route(const struct anyv_qp *qp, const struct anyv_path *path, uint32_t qpn)
{
	/* A missing QP on a port that exists shows only when nothing answers. */
	if (path->slid || anyv_route_find(path, qpn).kind != ANYV_ROUTE_NOWHERE ||
	    anyv_gid_is_here(&path->dgid))
		return 0;
	return anyv_fail(
		ENETUNREACH,
		"modify_qp: QP %#08x has ah_attr.grh.dgid %s, which is not in this fabric; another machine needs --net",
		qp->verbs.qp_num, anyv_gid_text(&path->dgid).text);
}

static void set_uses_wire(struct anyv_endpoint *endpoint, bool uses_wire)
{
	if (uses_wire && !endpoint->uses_wire)
		atomic_fetch_add(&anyv_wire_users, 1);
	else if (!uses_wire && endpoint->uses_wire)
		atomic_fetch_sub(&anyv_wire_users, 1);
	endpoint->uses_wire = uses_wire;
}

int anyv_link_attach(struct anyv_qp *qp)
{
	struct anyv_endpoint *endpoint = anyv_allocate_zeroed_lines(sizeof(*endpoint));

	if (!endpoint)
		return -ENOMEM;
	anyv_transport_open(&endpoint->transport, qp);
	return 0;
}

void anyv_link_detach(struct anyv_qp *qp)
{
	struct anyv_endpoint *endpoint = anyv_endpoint_of(qp);

	if (!anyv_is_inherited(&qp->object))
		anyv_transport_close(&endpoint->transport);
	else
		free(endpoint->transport.responder.resources);
	free(endpoint);
}

void anyv_link_modified(struct anyv_qp *qp, enum ibv_qp_state before, int mask)
{
	struct anyv_endpoint *endpoint = anyv_endpoint_of(qp);

	if (anyv_qp_state(qp) == IBV_QPS_RESET) {
		anyv_unpark(endpoint);
		anyv_acks_forget(endpoint);
		endpoint->route = (struct anyv_route){ ANYV_ROUTE_NOWHERE, 0 };
		endpoint->awaits_room = endpoint->request_unread = false;
		endpoint->streak = 0;
		set_uses_wire(endpoint, false);
	} else if (mask & IBV_QP_AV) {
		endpoint->route = anyv_route_find(&qp->path, qp->attr.dest_qp_num);
		if (endpoint->route.kind == ANYV_ROUTE_LOCAL)
			anyv_peer_connect(endpoint->route.member);
		set_uses_wire(endpoint, endpoint->route.kind == ANYV_ROUTE_WIRE);
	} else if (qp->verbs.qp_type == IBV_QPT_UD) {
		set_uses_wire(endpoint, anyv_settings()->net[0]);
	}
	anyv_transport_modified(qp, before, mask);
}

static void await_member(anyv_member member)
{
	/* A peer that has already been slow to answer is not waited for with each further QP. */
	uint64_t since = anyv_load(&anyv_peer_of(member)->blocked_since);

	anyv_peer_await(member, (since ? since : anyv_now()) + HANDSHAKE_PATIENCE);
}

void anyv_link_await_peer(struct anyv_qp *qp)
{
	struct anyv_route route;
	union ibv_gid group;

	if (qp->original || qp->owner)
		return;
	anyv_lock(&qp->lock);
	route = anyv_endpoint_of(qp)->route;
	group = anyv_group_canonical(&anyv_endpoint_of(qp)->route_gid);
	anyv_unlock(&qp->lock);
	if (route.kind != ANYV_ROUTE_GROUP)
		await_member(route.member);
	else
		for (anyv_member member = 0; (member = anyv_group_next(&group, member));)
			await_member(member);
}

int anyv_link_join_group(const union ibv_gid *group)
{
	return anyv_wire_join_group(group);
}

void anyv_link_leave_group(const union ibv_gid *group)
{
	anyv_wire_leave_group(group);
}
