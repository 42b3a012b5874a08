#include "link/dispatch.h"

#include "base/settings.h"
#include "device/multicast.h"
#include "device/upcalls.h"
#include "link/acks.h"
#include "link/ethernet.h"
#include "link/progress.h"
#include "link/relay.h"
#include "link/roce/counters.h"
#include "link/tap/tap.h"
#include "link/xrc/delegation.h"
#include "link/xrc/handles.h"
#include "link/xrc/shadow.h"

static bool is_datagram(const struct anyv_packet *packet)
{
	return (packet->opcode & ANYV_SERVICE_MASK) == ANYV_UD;
}

static void deliver(struct anyv_qp *qp, anyv_member from, const struct anyv_path *path,
		    const struct anyv_packet *packet, const void *payload)
{
	if (!anyv_transport_receive(qp, path, packet, payload) && from == ANYV_WIRE && path)
		anyv_wire_drop(ANYV_WIRE_UNAUTHORISED, &path->sgid, "its QP refused it");
}

static bool hears_group(const struct anyv_qp *qp, anyv_member from, const struct anyv_path *path,
			const struct anyv_packet *packet)
{
	if (from == ANYV_WIRE)
		return path->net == qp->port->identity.net;
	return packet->src_qpn != qp->verbs.qp_num ||
	       !(qp->create_flags & IBV_QP_CREATE_BLOCK_SELF_MCAST_LB);
}

static void dispatch_to_group(anyv_member from, const struct anyv_path *path,
			      const struct anyv_packet *packet, const void *payload)
{
	unsigned count;
	struct anyv_qp *const *qps = anyv_multicast_members(&path->dgid, &count);

	for (unsigned i = 0; i < count; i++)
		if (hears_group(qps[i], from, path, packet) &&
		    !anyv_tap_cuts_off(qps[i]->port, &path->dgid, packet->length))
			deliver(qps[i], from, path, packet, payload);
}

/* A datagram QP hears what comes to its port. A connected one hears only its peer, and only by the
 * route that it has to it. */
static bool hears(const struct anyv_qp *qp, anyv_member from, const struct anyv_path *path,
		  const struct anyv_packet *packet)
{
	const struct anyv_route *route = &anyv_endpoint_of(qp)->route;

	if (qp->verbs.qp_type == IBV_QPT_UD)
		return !path || anyv_path_reaches(path, anyv_member_self(), qp->shared);
	if (from != ANYV_WIRE)
		return route->member == from && packet->src_qpn == qp->attr.dest_qp_num;
	return route->kind == ANYV_ROUTE_WIRE && path &&
	       anyv_gid_equal(&path->sgid, &qp->path.dgid) &&
	       anyv_gid_equal(&path->dgid, &qp->path.sgid);
}

static void drop(anyv_member from, const struct anyv_path *path, const struct anyv_packet *packet)
{
	if (from == ANYV_WIRE && path)
		anyv_wire_drop(ANYV_WIRE_MISADDRESSED, &path->sgid,
			       "its QP does not exist, or is not connected to the sender");
	else
		anyv_detail(
			"dropped a packet from QP %#08x: QP %#08x does not exist, or is not connected to it",
			packet->src_qpn, packet->dest_qpn);
}

void anyv_dispatch(anyv_member from, const struct anyv_path *path, const struct anyv_packet *packet,
		   const void *payload)
{
	uint32_t traits = anyv_opcode_traits(packet->opcode);
	struct anyv_qp *qp = anyv_qp_find(packet->dest_qpn);

	if (anyv_unlikely(packet->flags & ANYV_CORRUPT)) {
		anyv_wire_drop(ANYV_WIRE_BAD_ICRC, path ? &path->sgid : &(union ibv_gid){ 0 },
			       "its ICRC is wrong");
		return;
	}
	/* More is about to follow these, and a local sender waits for its answer. */
	anyv_progress_note_traffic(
		!(traits & (ANYV_IS_RESPONSE | ANYV_IS_CNP)) &&
		(!(traits & ANYV_ENDS) ||
		 (from != ANYV_WIRE && (traits & (ANYV_IS_READ | ANYV_IS_ATOMIC)))));
	/* A sibling that listens hands over strays for any member. */
	if (from == ANYV_WIRE && !anyv_settings()->net[0])
		qp = NULL;
	if (qp && anyv_unlikely(qp->domain) && hears(qp, from, path, packet))
		anyv_delegation_receive(qp, packet, payload);
	else if (qp && hears(qp, from, path, packet))
		deliver(qp, from, path, packet, payload);
	else if (packet->opcode == ANYV_OPCODE_FRAME)
		anyv_ethernet_receive(from, packet, payload);
	else if (packet->dest_qpn == ANYV_MULTICAST_QPN && path && is_datagram(packet))
		dispatch_to_group(from, path, packet, payload);
	else if (packet->dest_qpn == ANYV_GSI_QPN && path && is_datagram(packet) &&
		 packet->qkey == ANYV_GSI_QKEY && packet->length == ANYV_MAD_SIZE)
		anyv_up.mad_received(from, path, payload);
	else if (packet->dest_qpn == ANYV_NOTE_QPN && from != ANYV_WIRE)
		anyv_note_received(from, payload, packet->length);
	else
		drop(from, path, packet);
}

void anyv_arrive(anyv_member from, anyv_member via, const struct anyv_path *path,
		 const struct anyv_packet *packet, const void *payload)
{
	/* Notes are between processes, and cross no link. */
	if (anyv_is_tapped(ANYV_TAP_PACKETS | ANYV_TAP_REJECTS) &&
	    (from == ANYV_WIRE || packet->dest_qpn != ANYV_NOTE_QPN))
		anyv_tap_receive(from, via, path, packet, payload);
	else
		anyv_dispatch(from, path, packet, payload);
}

ANYV_OUT_OF_LINE void anyv_dispatch_batch_done(void)
{
	anyv_acks_send_owed();
	anyv_shadows_report();
}

void anyv_dispatch_member_died(anyv_member member)
{
	anyv_shadows_member_died(member);
	anyv_handles_member_died(member);
	anyv_up.member_died(member);
}

void anyv_arrive_from_wire(const struct anyv_path *path, const struct anyv_packet *packet,
			   const void *payload)
{
	anyv_member owner = anyv_member_at(anyv_qpn_slot(packet->dest_qpn));

	if (!owner || owner == anyv_member_self() || !anyv_member_has_gid(owner, &path->dgid))
		anyv_arrive(ANYV_WIRE, ANYV_WIRE, path, packet, payload);
	else if (anyv_relay_stray(owner, path, packet, payload))
		anyv_wire_drop(ANYV_WIRE_UNSERVED, &path->sgid,
			       "its QP's process is not taking packets");
}
