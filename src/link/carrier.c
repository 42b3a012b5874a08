#include "link/carrier.h"

#include "base/settings.h"
#include "fabric/groups.h"
#include "link/ethernet.h"
#include "link/host.h"
#include "link/parking.h"
#include "link/roce/wire.h"
#include "link/shm/poll.h"
#include "link/tap/tap.h"
#include "link/xrc/shadow.h"

#include <stdio.h>

enum { WIRE_BATCHES = 64 };

/* Or a stream that has once fallen back on packets would never leave them. */
bool anyv_carrier_prefers_direct(const struct anyv_qp *qp, const struct anyv_send *send)
{
	const struct anyv_route *route = &anyv_endpoint_of(qp)->route;
	const struct anyv_ways *ways = &anyv_local()->ways;
	unsigned traits = anyv_send_traits(send);

	if (route->kind != ANYV_ROUTE_LOCAL || qp->verbs.qp_type == IBV_QPT_XRC_SEND ||
	    (traits & ANYV_NEEDS_OWNER) || ways->only_packets ||
	    anyv_is_tapped_with(route->member, ANYV_TAP_INDIRECT) ||
	    ((traits & (ANYV_READS | ANYV_ATOMIC)) && anyv_direct_of(qp)->exceeds_resources))
		return false;
	if ((traits & ANYV_SENDS) && send->length <= ways->longest_message)
		return true;
	return anyv_peer_is_ready(route->member) &&
	       anyv_load(&anyv_peer_of(route->member)->can_copy) &&
	       (!(traits & ANYV_ATOMIC) || anyv_settings()->memory == ANYV_MEMORY_MAPPED);
}

static bool is_request(const struct anyv_packet *packet)
{
	return !(anyv_opcode_traits(packet->opcode) & (ANYV_IS_RESPONSE | ANYV_IS_CNP));
}

static bool send_to_member(struct anyv_qp *qp, anyv_member member, const struct anyv_path *path,
			   const struct anyv_packet *packet, const struct anyv_spans *payload)
{
	struct anyv_endpoint *endpoint = anyv_endpoint_of(qp);
	struct anyv_ring_position *put = is_request(packet) ? &endpoint->request : NULL;
	bool sent = anyv_member_alive(member);

	if (sent && anyv_is_tapped(ANYV_TAP_PACKETS)) {
		sent = anyv_tap_send((struct anyv_route){ ANYV_ROUTE_LOCAL, member },
				     path ? path : &qp->path, packet, payload);
		if (sent && put)
			anyv_ring_note_end(member, packet->dest_qpn, put);
	} else if (sent) {
		sent = anyv_ring_put_packet(member, 0, path ? path : &qp->path, path, packet,
					    payload, put);
	}
	if (!put)
		return sent || anyv_peer_is_lost(member);
	endpoint->awaits_room = !sent && anyv_endpoint_wait_for(endpoint, member);
	return !endpoint->awaits_room;
}

static void send_on_wire(const struct anyv_path *path, const struct anyv_packet *packet,
			 const struct anyv_spans *payload)
{
	unsigned count = payload ? payload->count : 0;
	struct iovec iovecs[ANYV_MAX_SGE];

	if (anyv_is_tapped(ANYV_TAP_PACKETS)) {
		anyv_tap_send((struct anyv_route){ ANYV_ROUTE_WIRE, ANYV_WIRE }, path, packet,
			      payload);
		return;
	}
	for (unsigned i = 0; i < count; i++)
		iovecs[i] = (struct iovec){ anyv_pointer(payload->at[i].address),
					    payload->at[i].length };
	anyv_wire_send(path, packet, iovecs, count);
}

/* A packet waits until all can take it, so that none gets it twice. */
static bool waits_for_group(struct anyv_qp *qp, const struct anyv_path *path,
			    const struct anyv_packet *packet)
{
	union ibv_gid group = anyv_group_canonical(&path->dgid);
	bool waits = false;

	for (anyv_member member = 0; (member = anyv_group_next(&group, member));)
		waits |= !anyv_ring_can_take(member, packet) &&
			 anyv_endpoint_wait_for(anyv_endpoint_of(qp), member);
	return waits;
}

/* False for a frame that has gone everywhere but onto its interface. */
static bool send_to_group(struct anyv_qp *qp, const struct anyv_path *path,
			  const struct anyv_packet *packet, const struct anyv_spans *payload)
{
	union ibv_gid group = anyv_group_canonical(&path->dgid);

	if (anyv_is_tapped(ANYV_TAP_PACKETS))
		return anyv_tap_send(anyv_endpoint_of(qp)->route, path, packet, payload);
	for (anyv_member member = 0; (member = anyv_group_next(&group, member));)
		send_to_member(qp, member, path, packet, payload);
	if (packet->opcode == ANYV_OPCODE_FRAME)
		return anyv_ethernet_send(packet, anyv_pointer(payload->at[0].address));
	if (anyv_settings()->net[0])
		send_on_wire(path, packet, payload);
	return true;
}

static ANYV_OUT_OF_LINE bool send_frame(struct anyv_qp *qp, const struct anyv_spans *payload)
{
	static uint8_t frame[ANYV_MAX_FRAME]; /* under the loop lock */
	const struct anyv_path path = { .dgid = anyv_frame_group };
	struct anyv_endpoint *endpoint = anyv_endpoint_of(qp);
	struct anyv_packet packet;
	bool sent;

	if (!anyv_ethernet_frame(qp, payload, frame, &packet))
		sent = true;
	else if (endpoint->awaits_room)
		sent = anyv_ethernet_send(&packet, frame);
	else if (waits_for_group(qp, &path, &packet))
		return false;
	else
		sent = send_to_group(qp, &path, &packet, ANYV_SPANS_OF(frame, packet.length));
	endpoint->awaits_room = !sent;
	if (!sent)
		anyv_park(endpoint, ANYV_BLOCKED);
	return sent;
}

static void explain_lost_datagram(const struct anyv_qp *qp, const struct anyv_path *path)
{
	if (!path->slid && !anyv_gid_is_here(&path->dgid) && !anyv_gid_is_multicast(&path->dgid))
		anyv_explain(
			"QP %#08x sent a datagram to %s, which is not in this fabric; another machine needs --net",
			qp->verbs.qp_num, anyv_gid_text(&path->dgid).text);
}

bool anyv_carrier_send(struct anyv_qp *qp, const struct anyv_path *path,
		       const struct anyv_packet *packet, const struct anyv_spans *payload)
{
	struct anyv_endpoint *endpoint = anyv_endpoint_of(qp);
	struct anyv_route route = anyv_endpoint_route(endpoint, path, packet->dest_qpn);

	switch (route.kind) {
	case ANYV_ROUTE_LOCAL:
		return send_to_member(qp, route.member, path, packet, payload);
	case ANYV_ROUTE_OWNER:
		return anyv_shadow_send(qp, packet, payload);
	case ANYV_ROUTE_GROUP:
		if (anyv_qp_is_raw(qp))
			return send_frame(qp, payload);
		return !path || (!waits_for_group(qp, path, packet) &&
				 send_to_group(qp, path, packet, payload));
	case ANYV_ROUTE_WIRE:
		send_on_wire(path ? path : &qp->path, packet, payload);
		return true;
	default:
		if (path)
			explain_lost_datagram(qp, path);
		return true;
	}
}

void anyv_carrier_acknowledged(const struct anyv_qp *qp, uint32_t psn)
{
	anyv_wire_acknowledged(qp->verbs.qp_num, psn);
}

void anyv_carrier_stop_awaiting(const struct anyv_qp *qp)
{
	anyv_wire_stop_awaiting(qp->verbs.qp_num);
}

bool anyv_carrier_is_lossy(const struct anyv_qp *qp)
{
	const struct anyv_route *route = &anyv_endpoint_of(qp)->route;

	return route->kind == ANYV_ROUTE_WIRE || anyv_is_tapped_with(route->member, ANYV_TAP_LOSSY);
}

static bool is_being_answered(const struct anyv_qp *qp, anyv_member member)
{
	struct anyv_producer *producer = anyv_producer_enter_for(member, qp->attr.dest_qp_num);
	const struct anyv_shared_qp *target;
	bool answering;

	if (!producer)
		return false;
	target = anyv_producer_find_peer_of(producer, qp);
	answering = target && anyv_acquire(&target->answering);
	anyv_producer_leave(producer);
	return answering;
}

/* In the order in which a request goes through these stages, so that it cannot slip between. */
bool anyv_carrier_in_transit(const struct anyv_qp *qp)
{
	struct anyv_endpoint *endpoint = anyv_endpoint_of(qp);

	return anyv_member_alive(endpoint->route.member) &&
	       (endpoint->awaits_room || anyv_endpoint_awaits_reading(endpoint) ||
		is_being_answered(qp, endpoint->route.member));
}

void anyv_carrier_catch_up(struct anyv_qp *qp)
{
	struct anyv_endpoint *endpoint = anyv_endpoint_of(qp);
	bool has_ended = endpoint->route.kind == ANYV_ROUTE_LOCAL &&
			 !anyv_member_alive(endpoint->route.member);

	for (unsigned batch = 0; batch < WIRE_BATCHES && anyv_wire_poll(); batch++)
		continue;
	anyv_rings_drain();
	if (has_ended)
		anyv_endpoint_salvage(endpoint);
	if (endpoint->transport.requester.retries || !qp->attr.retry_cnt)
		anyv_host_ping(qp);
}

enum anyv_cause anyv_carrier_blame(const struct anyv_qp *qp)
{
	const struct anyv_route *route = &anyv_endpoint_of(qp)->route;
	char peer[INET6_ADDRSTRLEN], what[160];
	enum anyv_cause cause = ANYV_CAUSE_NO_ANSWER;

	if (qp->path.slid)
		(void)snprintf(peer, sizeof(peer), "dlid %u", qp->path.dlid);
	else
		(void)snprintf(peer, sizeof(peer), "%s", anyv_gid_text(&qp->path.dgid).text);
	(void)snprintf(what, sizeof(what),
		       "dest_qp_num %#08x at %s gave no answer, with timeout %u and retry_cnt %u",
		       qp->attr.dest_qp_num, peer, qp->attr.timeout, qp->attr.retry_cnt);
	if (route->kind != ANYV_ROUTE_WIRE && !anyv_member_alive(route->member))
		cause = ANYV_CAUSE_PEER_DEAD;
	else if (anyv_is_tapped_with(route->member, ANYV_TAP_OUTAGE))
		cause = ANYV_CAUSE_INJECTED;
	else if (anyv_is_tapped_with(route->member, ANYV_TAP_LINK_DOWN) ||
		 (route->kind == ANYV_ROUTE_WIRE && !anyv_gid_is_here(&qp->path.sgid)))
		cause = ANYV_CAUSE_PORT;
	else if (route->kind == ANYV_ROUTE_WIRE)
		return anyv_host_blame(qp, what);
	return anyv_because(cause, "%s", what);
}
