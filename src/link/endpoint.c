#include "link/endpoint.h"

#include "base/lines.h"
#include "base/settings.h"
#include "fabric/groups.h"
#include "link/acks.h"
#include "link/ethernet.h"
#include "link/host.h"
#include "link/parking.h"

#include <stdlib.h>

#define HANDSHAKE_PATIENCE (200 * ANYV_MS)

/* A datagram QP serves many peers, so one that is stopped must not hold it for longer. */
#define DATAGRAM_PATIENCE ANYV_SECOND

static bool is_loopback(const union ibv_gid *gid)
{
	return anyv_gid_is_ipv4(gid) && gid->raw[12] == IN_LOOPBACKNET;
}

bool anyv_gid_is_here(const union ibv_gid *gid)
{
	return is_loopback(gid) || anyv_member_has_gid(anyv_member_self(), gid);
}

bool anyv_path_reaches(const struct anyv_path *path, anyv_member member,
		       const struct anyv_shared_qp *qp)
{
	uint32_t ports;

	if (path->slid)
		return anyv_load(&qp->lid) == path->dlid;
	ports = anyv_member_ports_with(member, &path->dgid);
	/* The first port has the rest of 127/8. */
	return (ports ? ports : 1) >> anyv_load(&qp->port) % ANYV_PORT_INDEXES & 1;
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

struct anyv_route anyv_endpoint_route(struct anyv_endpoint *endpoint, const struct anyv_path *path,
				      uint32_t qpn)
{
	struct anyv_route *route = &endpoint->route;

	if (path && (route->kind != ANYV_ROUTE_LOCAL ||
		     route->member != anyv_member_at(anyv_qpn_slot(qpn)) ||
		     !anyv_gid_equal(&path->dgid, &endpoint->route_gid))) {
		*route = anyv_route_find(path, qpn);
		endpoint->route_gid = path->dgid;
		endpoint->direct.target.producer = NULL;
	}
	return *route;
}

bool anyv_endpoint_wait_for(struct anyv_endpoint *endpoint, anyv_member member)
{
	uint64_t blocked_since = anyv_load(&anyv_peer_of(member)->blocked_since);

	if (anyv_peer_is_lost(member) ||
	    (anyv_qp_is_unconnected(endpoint->transport.qp) && blocked_since &&
	     anyv_now() - blocked_since > DATAGRAM_PATIENCE))
		return false;
	if (anyv_loop_held())
		anyv_peer_connect(member);
	anyv_park(endpoint, ANYV_BLOCKED);
	return true;
}

bool anyv_endpoint_awaits_reading(struct anyv_endpoint *endpoint)
{
	return anyv_ring_is_unread(endpoint->route.member, &endpoint->request);
}

/* Its arena stays mapped until it is reaped. */
static bool find_parting_answer(const struct anyv_qp *qp, anyv_member member,
				struct anyv_packet *answer)
{
	struct anyv_producer *producer = anyv_producer_enter_for(member, qp->attr.dest_qp_num);
	const struct anyv_shared_qp *target;
	uint32_t parting;

	if (!producer)
		return false;
	target = anyv_producer_find_peer_of(producer, qp);
	parting = target ? anyv_acquire(&target->parting) : 0;
	*answer = anyv_packet_for(qp, parting >> 24 & ANYV_OPERATION_MASK, parting);
	answer->syndrome = ANYV_ACK_NO_CREDITS;
	answer->operand = parting ? anyv_load(&target->parting_value) : 0;
	anyv_producer_leave(producer);
	return parting;
}

void anyv_endpoint_salvage(struct anyv_endpoint *endpoint)
{
	struct anyv_qp *qp = endpoint->transport.qp;
	struct anyv_packet answer;
	bool is_owed;

	anyv_lock(&qp->lock);
	anyv_queue_collect(qp, ANYV_AT_ONCE);
	is_owed = qp->sq.done != qp->sq.started && anyv_qp_is_reliable(qp) &&
		  find_parting_answer(qp, endpoint->route.member, &answer) &&
		  ((answer.psn - endpoint->transport.requester.unacked_psn) & ANYV_PSN_MASK) <
			  ANYV_PSN_MASK / 2;
	anyv_unlock(&qp->lock);
	if (is_owed)
		anyv_transport_receive(qp, NULL, &answer, "");
}

void anyv_endpoints_salvage(anyv_member member)
{
	for_each_own_qp (qp)
		if (qp->send_cq && anyv_qp_is_reliable(qp) &&
		    anyv_endpoint_of(qp)->route.member == member)
			anyv_endpoint_salvage(anyv_endpoint_of(qp));
}

static void set_uses_wire(struct anyv_endpoint *endpoint, bool uses_wire)
{
	unsigned *users = &anyv_link()->progress.wire_users;

	if (uses_wire && !endpoint->uses_wire && !(*users)++)
		atomic_fetch_or(&anyv_link()->attention, ANYV_USES_WIRE);
	else if (!uses_wire && endpoint->uses_wire && !--*users)
		atomic_fetch_and(&anyv_link()->attention, ~(unsigned)ANYV_USES_WIRE);
	endpoint->uses_wire = uses_wire;
}

int anyv_endpoint_attach(struct anyv_qp *qp)
{
	struct anyv_endpoint *endpoint = anyv_allocate_zeroed_lines(sizeof(*endpoint));
	int error = endpoint ? 0 : -ENOMEM;

	if (error || (anyv_qp_is_raw(qp) && (error = anyv_ethernet_attach()))) {
		free(endpoint);
		return error;
	}
	anyv_transport_open(&endpoint->transport, qp);
	return 0;
}

void anyv_endpoint_detach(struct anyv_qp *qp)
{
	struct anyv_endpoint *endpoint = anyv_endpoint_of(qp);

	if (!anyv_is_inherited(&qp->object))
		anyv_transport_close(&endpoint->transport);
	if (!anyv_is_inherited(&qp->object) && anyv_qp_is_raw(qp))
		anyv_ethernet_detach();
	free(endpoint->transport.responder.resources);
	free(endpoint->transport.responder.withheld);
	free(endpoint);
}

/* A connected QP has one ring for life, so nothing of it can overtake by another. A datagram QP is
 * reached through the first ring, which every member has. */
static void choose_shard(struct anyv_qp *qp, struct anyv_route route)
{
	struct anyv_cq *cq = qp->domain ? NULL : qp->intake.cq;
	unsigned shard = cq && route.kind == ANYV_ROUTE_LOCAL
				 ? anyv_peer_offer_ring(route.member, anyv_cq_home_shard(cq))
				 : 0;

	anyv_release(&qp->shared->shard, (uint8_t)shard);
	if (cq)
		atomic_fetch_or(&cq->shards, 1U << shard);
}

static void follow_path(struct anyv_endpoint *endpoint)
{
	struct anyv_qp *qp = endpoint->transport.qp;

	endpoint->route = anyv_route_find(&qp->path, qp->attr.dest_qp_num);
	if (endpoint->route.kind == ANYV_ROUTE_LOCAL)
		anyv_peer_connect(endpoint->route.member);
	anyv_store(&qp->shared->peer, endpoint->route.member);
	set_uses_wire(endpoint, endpoint->route.kind == ANYV_ROUTE_WIRE);
	anyv_host_connect(qp,
			  endpoint->uses_wire && anyv_qp_is_reliable(qp) ? &qp->path.dgid : NULL);
}

void anyv_endpoint_modified(struct anyv_qp *qp, enum ibv_qp_state before, int mask)
{
	struct anyv_endpoint *endpoint = anyv_endpoint_of(qp);

	if (before == IBV_QPS_RTS && (endpoint->direct.copied || endpoint->direct.held))
		qp->sq.drain_to++;
	anyv_queue_collect(qp, ANYV_SETTLE);
	endpoint->direct.target.revision = ANYV_NO_REVISION;
	if (anyv_qp_state(qp) == IBV_QPS_RESET) {
		anyv_unpark(endpoint);
		anyv_acks_forget(endpoint);
		endpoint->direct = (struct anyv_direct){ 0 };
		endpoint->route = (struct anyv_route){ ANYV_ROUTE_NOWHERE, 0 };
		endpoint->awaits_room = false;
		endpoint->request.producer = NULL;
		set_uses_wire(endpoint, false);
		anyv_host_connect(qp, NULL);
	} else if (mask & IBV_QP_AV) {
		follow_path(endpoint);
	} else if (qp->verbs.qp_type == IBV_QPT_UD) {
		set_uses_wire(endpoint, anyv_settings()->net[0]);
	} else if (anyv_qp_is_raw(qp)) {
		endpoint->route.kind = ANYV_ROUTE_GROUP;
		endpoint->route_gid = anyv_frame_group;
	}
	if (before == IBV_QPS_INIT && anyv_qp_state(qp) == IBV_QPS_RTR)
		choose_shard(qp, endpoint->route);
	anyv_transport_modified(qp, before, mask);
}

static void await_member(anyv_member member)
{
	/* A peer that has already been slow to answer is not waited for with each further QP. */
	uint64_t since = anyv_load(&anyv_peer_of(member)->blocked_since);

	anyv_peer_await(member, (since ? since : anyv_now()) + HANDSHAKE_PATIENCE);
}

void anyv_endpoint_await_peer(struct anyv_qp *qp)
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
