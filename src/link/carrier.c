/* Sends a QP's work by its route: directly, through a lane, or on the wire. */
#include "transport/carrier.h"

#include "base/settings.h"
#include "device/link.h"
#include "fabric/groups.h"
#include "link/acks.h"
#include "link/parking.h"
#include "link/progress.h"
#include "link/roce/wire.h"
#include "link/shm/control.h"
#include "link/shm/direct.h"
#include "link/shm/outbox.h"
#include "link/tap/tap.h"
#include "link/xrc/shadow.h"

#include <stdio.h>

/* A datagram QP serves many peers, so one that is stopped must not hold it for longer. */
#define DATAGRAM_PATIENCE ANYV_SECOND

/* A link paces an unreliable sender, and programs count on it: here nothing would. So a sender that
 * has been streaming into a deep queue gives the receiver this long to post more before it drops.
 */
#define PACING_PATIENCE (50 * ANYV_MS)
enum { PACING_STREAK = 16, PACING_DEPTH = 16 };

static ANYV_THREAD_LOCAL bool wire_unflushed;

static struct anyv_route route_of(struct anyv_endpoint *endpoint, const struct anyv_path *path,
				  uint32_t qpn)
{
	struct anyv_route *route = &endpoint->route;

	if (path && (route->kind != ANYV_ROUTE_LOCAL ||
		     route->member != anyv_member_at(anyv_qpn_slot(qpn)) ||
		     !anyv_gid_equal(&path->dgid, &endpoint->route_gid))) {
		*route = anyv_route_find(path, qpn);
		endpoint->route_gid = path->dgid;
	}
	return *route;
}

static bool is_lost(anyv_member member)
{
	return !anyv_member_alive(member) || anyv_control_is_cut_off(member);
}

/* For a peer that is not ready or has no room. False if the request is to be dropped instead. */
static bool wait_for(struct anyv_qp *qp, anyv_member member)
{
	uint64_t blocked_since = anyv_load(&anyv_peer_of(member)->blocked_since);

	if (is_lost(member))
		return false;
	if (qp->verbs.qp_type == IBV_QPT_UD && blocked_since &&
	    anyv_now() - blocked_since > DATAGRAM_PATIENCE)
		return false;
	if (anyv_loop_held())
		anyv_peer_connect(member);
	else
		qp->wants_loop |= !anyv_peer_is_ready(member);
	anyv_park(anyv_endpoint_of(qp));
	return true;
}

static bool keep_pace(struct anyv_endpoint *endpoint, const struct anyv_shortage *shortage)
{
	uint64_t now = anyv_now();

	if (!endpoint->pacing_since)
		endpoint->pacing_since = now;
	if (endpoint->streak >= PACING_STREAK && shortage->depth >= PACING_DEPTH &&
	    now - endpoint->pacing_since < PACING_PATIENCE) {
		anyv_park(endpoint);
		return true;
	}
	endpoint->streak = 0;
	endpoint->pacing_since = 0;
	anyv_detail("QP %#08x sent a message that was dropped: its target has no receive posted",
		    endpoint->transport.qp->verbs.qp_num);
	return false;
}

bool anyv_carrier_prefers_direct(const struct anyv_qp *qp, const struct anyv_send *send)
{
	const struct anyv_route *route = &anyv_endpoint_of(qp)->route;
	unsigned traits = anyv_send_traits(send);

	if (qp->verbs.qp_type == IBV_QPT_UD)
		return true;
	if (route->kind != ANYV_ROUTE_LOCAL || qp->verbs.qp_type == IBV_QPT_XRC_SEND ||
	    send->opcode == IBV_WR_SEND_WITH_INV)
		return false;
	if (qp->sq.done == qp->sq.started)
		return true;
	if (anyv_is_tapped_with(route->member, ANYV_TAP_INDIRECT))
		return false;
	if ((traits & ANYV_SENDS) && send->length <= ANYV_LANE_MAX_PAYLOAD)
		return true;
	return anyv_peer_is_ready(route->member) && anyv_peer_of(route->member)->can_copy &&
	       (!(traits & ANYV_ATOMIC) || anyv_settings()->memory == ANYV_MEMORY_MAPPED);
}

static ANYV_ALWAYS_INLINE enum anyv_outcome
execute(struct anyv_qp *qp, const struct anyv_send *send, struct anyv_shortage *shortage)
{
	struct anyv_endpoint *endpoint = anyv_endpoint_of(qp);
	bool datagram = qp->verbs.qp_type == IBV_QPT_UD;
	struct anyv_route route =
		datagram ? route_of(endpoint, &send->datagram.path, send->datagram.qpn)
			 : endpoint->route;
	enum anyv_outcome outcome;

	if (route.kind != ANYV_ROUTE_LOCAL)
		return ANYV_USE_PACKETS;
	outcome = anyv_direct_execute(qp, send, route.member, shortage);
	if (outcome == ANYV_DONE) {
		endpoint->streak += endpoint->streak < PACING_STREAK;
		endpoint->pacing_since = 0;
	}
	return outcome;
}

bool anyv_link_execute(struct anyv_qp *qp, const struct anyv_send *send)
{
	struct anyv_shortage shortage;

	return !anyv_is_tapped(~0U) && execute(qp, send, &shortage) == ANYV_DONE;
}

void anyv_link_kick(struct anyv_qp *qp)
{
	anyv_requester_run(qp);
	anyv_progress_note_post();
}

static bool is_request_unread(struct anyv_endpoint *endpoint)
{
	anyv_member member = endpoint->route.member;
	struct anyv_peer *peer = endpoint->request_unread && anyv_member_alive(member)
					 ? anyv_peer_enter(member)
					 : NULL;

	endpoint->request_unread = peer && !anyv_outbox_is_consumed(peer, endpoint->after_request);
	if (peer)
		anyv_peer_leave(peer);
	return endpoint->request_unread;
}

enum anyv_outcome anyv_carrier_direct(struct anyv_qp *qp, const struct anyv_send *send,
				      uint8_t *rnr_timer)
{
	struct anyv_endpoint *endpoint = anyv_endpoint_of(qp);
	struct anyv_shortage shortage = { 0 };
	enum anyv_outcome outcome =
		anyv_is_tapped(ANYV_TAP_INDIRECT) ? ANYV_USE_PACKETS : execute(qp, send, &shortage);

	if (outcome == ANYV_PARKED)
		return wait_for(qp, endpoint->route.member) ? ANYV_PARKED : ANYV_USE_PACKETS;
	if (outcome == ANYV_NOT_READY && !anyv_qp_is_reliable(qp))
		return keep_pace(endpoint, &shortage) ? ANYV_PARKED : ANYV_DONE;
	if (outcome == ANYV_NOT_READY) {
		*rnr_timer = shortage.rnr_timer;
		anyv_park(endpoint);
	}
	/* UC has no acknowledgement to wait for, and would otherwise never leave the packets. */
	if (outcome == ANYV_USE_PACKETS && qp->verbs.qp_type == IBV_QPT_UC &&
	    !anyv_is_tapped_with(endpoint->route.member, ANYV_TAP_INDIRECT) &&
	    is_request_unread(endpoint)) {
		anyv_park(endpoint);
		return ANYV_PARKED;
	}
	return outcome == ANYV_REMOTE_FAULT && !anyv_qp_is_reliable(qp) ? ANYV_DONE : outcome;
}

static bool is_request(const struct anyv_packet *packet)
{
	return !(anyv_opcode_traits(packet->opcode) & (ANYV_IS_RESPONSE | ANYV_IS_CNP));
}

static bool send_to_member(struct anyv_qp *qp, anyv_member member, const struct anyv_path *path,
			   const struct anyv_packet *packet, const struct anyv_spans *payload)
{
	struct anyv_endpoint *endpoint = anyv_endpoint_of(qp);
	bool tapped = anyv_is_tapped(ANYV_TAP_PACKETS), alive = anyv_member_alive(member);
	bool sent = tapped && alive &&
		    anyv_tap_send((struct anyv_route){ ANYV_ROUTE_LOCAL, member },
				  path ? path : &qp->path, packet, payload);
	struct anyv_peer *peer = alive ? anyv_peer_enter(member) : NULL;

	if (peer) {
		if (!tapped)
			sent = !anyv_peer_has_port(peer, path ? path : &qp->path,
						   packet->dest_qpn) ||
			       anyv_outbox_put_packet(peer, 0, path, packet, payload);
		if (sent && is_request(packet)) {
			endpoint->request_unread = true;
			endpoint->after_request = peer->produced.slots;
		}
		anyv_peer_leave(peer);
	}
	if (!is_request(packet))
		return sent || is_lost(member);
	endpoint->awaits_room = !sent && wait_for(qp, member);
	return !endpoint->awaits_room;
}

/* A request takes the QP's deferred acknowledgement along. */
static void send_on_wire(struct anyv_endpoint *endpoint, const struct anyv_path *path,
			 const struct anyv_packet *packet, const struct anyv_spans *payload)
{
	unsigned pieces = payload ? payload->count : 0;
	bool request = is_request(packet);
	struct iovec iovecs[ANYV_MAX_SGE];
	struct anyv_packet ack;

	if (request)
		anyv_store(&endpoint->converses, true);
	if (anyv_is_tapped(ANYV_TAP_PACKETS)) {
		anyv_tap_send((struct anyv_route){ ANYV_ROUTE_WIRE, ANYV_WIRE }, path, packet,
			      payload);
		return;
	}
	if (payload)
		anyv_spans_to_iovecs(payload, iovecs);
	if (request && anyv_acks_take_deferred(endpoint, &ack))
		anyv_wire_send_with_ack(path, packet, iovecs, pieces, &ack);
	else
		anyv_wire_send(path, packet, iovecs, pieces);
	wire_unflushed = true;
}

/* Waits until all can take it, so that none gets it twice. */
static bool send_to_group(struct anyv_qp *qp, const struct anyv_path *path,
			  const struct anyv_packet *packet, const struct anyv_spans *payload)
{
	union ibv_gid group = anyv_group_canonical(&path->dgid);
	bool waits = false;

	for (anyv_member member = 0; (member = anyv_group_next(&group, member));)
		waits |= !anyv_outbox_can_take(member, packet->length) && wait_for(qp, member);
	if (waits)
		return false;
	if (anyv_is_tapped(ANYV_TAP_PACKETS))
		return anyv_tap_send(anyv_endpoint_of(qp)->route, path, packet, payload);
	for (anyv_member member = 0; (member = anyv_group_next(&group, member));)
		send_to_member(qp, member, path, packet, payload);
	if (anyv_settings()->net[0])
		send_on_wire(anyv_endpoint_of(qp), path, packet, payload);
	return true;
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
	struct anyv_route route = route_of(endpoint, path, packet->dest_qpn);

	switch (route.kind) {
	case ANYV_ROUTE_LOCAL:
		return send_to_member(qp, route.member, path, packet, payload);
	case ANYV_ROUTE_OWNER:
		return anyv_shadow_send(qp, packet, payload);
	case ANYV_ROUTE_GROUP:
		return !path || send_to_group(qp, path, packet, payload);
	case ANYV_ROUTE_WIRE:
		send_on_wire(endpoint, path ? path : &qp->path, packet, payload);
		return true;
	default:
		if (path)
			explain_lost_datagram(qp, path);
		return true;
	}
}

void anyv_carrier_flush(struct anyv_qp *qp)
{
	int cancel_state;

	if (!wire_unflushed)
		return;
	wire_unflushed = false;
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	/* Last, where a shorter packet can share the segmented send of those before it. */
	anyv_acks_append_deferred(anyv_endpoint_of(qp));
	anyv_wire_flush();
	pthread_setcancelstate(cancel_state, NULL);
}

void anyv_carrier_acknowledged(const struct anyv_qp *qp, uint32_t psn)
{
	anyv_wire_acknowledged(qp->verbs.qp_num, psn);
}

void anyv_carrier_lost_track(const struct anyv_qp *qp)
{
	anyv_wire_lost_track(qp->verbs.qp_num);
}

bool anyv_carrier_is_lossy(const struct anyv_qp *qp)
{
	const struct anyv_route *route = &anyv_endpoint_of(qp)->route;

	return route->kind == ANYV_ROUTE_WIRE || anyv_is_tapped_with(route->member, ANYV_TAP_LOSSY);
}

static bool is_being_answered(const struct anyv_qp *qp, anyv_member member)
{
	struct anyv_peer *peer = anyv_peer_enter(member);
	const struct anyv_shared_qp *target;
	bool answering;

	if (!peer)
		return false;
	target = anyv_peer_find_qp(peer, qp->attr.dest_qp_num);
	answering =
		target && target->dest_qpn == qp->verbs.qp_num && anyv_acquire(&target->answering);
	anyv_peer_leave(peer);
	return answering;
}

/* In the order in which a request goes through these stages, so that it cannot slip between. */
bool anyv_carrier_in_transit(const struct anyv_qp *qp)
{
	struct anyv_endpoint *endpoint = anyv_endpoint_of(qp);

	return anyv_member_alive(endpoint->route.member) &&
	       (endpoint->awaits_room || is_request_unread(endpoint) ||
		is_being_answered(qp, endpoint->route.member));
}

enum anyv_cause anyv_carrier_blame(const struct anyv_qp *qp)
{
	const struct anyv_route *route = &anyv_endpoint_of(qp)->route;
	bool gone = route->kind != ANYV_ROUTE_WIRE && !anyv_member_alive(route->member);
	char peer[INET6_ADDRSTRLEN];

	if (qp->path.slid)
		(void)snprintf(peer, sizeof(peer), "dlid %u", qp->path.dlid);
	else
		(void)snprintf(peer, sizeof(peer), "%s", anyv_gid_text(&qp->path.dgid).text);
	return anyv_because(
		gone							 ? ANYV_CAUSE_PEER_DEAD
		: anyv_is_tapped_with(route->member, ANYV_TAP_PORT_DOWN) ? ANYV_CAUSE_INJECTED
									 : ANYV_CAUSE_NO_ANSWER,
		"dest_qp_num %#08x at %s gave no answer, with timeout %u and retry_cnt %u",
		qp->attr.dest_qp_num, peer, qp->attr.timeout, qp->attr.retry_cnt);
}
