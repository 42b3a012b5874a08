#include "link/tap/tap.h"

#include "device/health.h"
#include "device/interfaces.h"
#include "device/multicast.h"
#include "fabric/groups.h"
#include "link/dispatch.h"
#include "link/ethernet.h"
#include "link/relay.h"
#include "link/roce/wire.h"
#include "link/tap/recorder.h"
#include "observe/rules.h"
#include "transport/linger.h"

#include <stdlib.h>

#define FULL_RING_PAUSE ANYV_MS

enum { MAX_HELD = 16384 };

struct passage {
	bool inbound;
	struct anyv_route route; /* inbound, its member is the sender */
	anyv_member via;
	struct anyv_path path;
	struct anyv_packet packet;
	const void *payload;
};

struct held {
	struct anyv_node node;
	struct passage passage;
	uint64_t due;
	bool until_overtaken;
	bool awaits_interface; /* a frame that has gone everywhere else */
	char payload[];
};

static void release_due(struct anyv_timer *timer);

static struct anyv_tap *tap(void)
{
	return &anyv_link()->tap;
}

static bool is_management(const struct anyv_packet *packet)
{
	return packet->dest_qpn == ANYV_GSI_QPN && packet->length == ANYV_MAD_SIZE;
}

static const union ibv_gid *own_gid(const struct passage *passage)
{
	return passage->inbound ? &passage->path.dgid : &passage->path.sgid;
}

/* NULL for a packet to a group, whose QPs may be on any port, and for one to nothing here. */
static const struct anyv_phys_port *port_of(const struct passage *passage)
{
	const struct anyv_qp *qp =
		anyv_qp_find(passage->inbound ? passage->packet.dest_qpn : passage->packet.src_qpn);

	return qp ? qp->port : anyv_phys_port_with(own_gid(passage));
}

static uint32_t ports_of(const struct passage *passage)
{
	const struct anyv_phys_port *port = port_of(passage);
	uint32_t ports = 0;
	unsigned count;
	struct anyv_qp *const *members = anyv_multicast_members(&passage->path.dgid, &count);

	if (port)
		return anyv_phys_port_bit(port);
	while (count--)
		ports |= anyv_qp_port_bit(members[count]);
	if (passage->packet.opcode == ANYV_OPCODE_FRAME)
		ports = anyv_flow_rule_ports();
	return ports ? ports : 1;
}

bool anyv_tap_cuts_off(const struct anyv_phys_port *port, const union ibv_gid *address,
		       uint32_t length)
{
	return anyv_load(&port->down) || anyv_interfaces_drop(port, address, length);
}

static bool is_cut_off(const struct passage *passage)
{
	const struct anyv_phys_port *port = port_of(passage);
	/* A frame is held to the interface's own MTU, in link/ethernet.c. */
	uint32_t length = passage->packet.opcode == ANYV_OPCODE_FRAME ? 0 : passage->packet.length;

	if (port)
		return anyv_tap_cuts_off(port, own_gid(passage), length);
	anyv_for_each_phys_port (any)
		if (!anyv_tap_cuts_off(any, own_gid(passage), length))
			return false;
	return true;
}

/* Management datagrams queue by themselves. */
static bool has_room(const struct passage *passage)
{
	return passage->route.kind != ANYV_ROUTE_LOCAL || passage->packet.src_qpn == ANYV_GSI_QPN ||
	       anyv_ring_can_take(passage->route.member, &passage->packet);
}

static void put_in_ring(anyv_member member, const struct passage *passage)
{
	anyv_ring_put_packet(member, 0, &passage->path, &passage->path, &passage->packet,
			     ANYV_SPANS_OF(passage->payload, passage->packet.length), NULL);
}

/* It is recorded first, or its answer could precede it in the file. False for a frame that has gone
 * everywhere but onto its interface. */
static bool emit(const struct passage *passage)
{
	const struct anyv_packet *packet = &passage->packet;
	union ibv_gid group = anyv_group_canonical(&passage->path.dgid);

	if (anyv_is_tapped(ANYV_TAP_CAPTURE))
		anyv_record(&passage->path, packet, passage->payload);
	if (passage->route.kind == ANYV_ROUTE_LOCAL) {
		if (packet->src_qpn == ANYV_GSI_QPN)
			anyv_relay_management(passage->route.member, &passage->path, packet,
					      passage->payload);
		else
			put_in_ring(passage->route.member, passage);
		return true;
	}
	if (passage->route.kind == ANYV_ROUTE_GROUP)
		for (anyv_member member = 0; (member = anyv_group_next(&group, member));)
			put_in_ring(member, passage);
	if (packet->opcode == ANYV_OPCODE_FRAME)
		return anyv_ethernet_send(packet, passage->payload);
	anyv_wire_send(&passage->path, packet,
		       &(struct iovec){ (void *)passage->payload, packet->length }, 1);
	anyv_wire_flush();
	return true;
}

static void admit(const struct passage *passage)
{
	if (anyv_is_tapped(ANYV_TAP_CAPTURE) && !anyv_sender_records(passage->via, &passage->path))
		anyv_record(&passage->path, &passage->packet, passage->payload);
	anyv_dispatch(passage->route.member, &passage->path, &passage->packet, passage->payload);
}

static void release_by(uint64_t due)
{
	anyv_timer_call(&tap()->release, release_due, due);
}

/* What cannot be held is lost, as in a full switch. */
static void hold(const struct passage *passage, uint64_t delay, bool until_overtaken)
{
	struct held *held = tap()->held_count < MAX_HELD
				    ? malloc(sizeof(*held) + passage->packet.length)
				    : NULL;

	if (!held)
		return;
	*held = (struct held){ .passage = *passage,
			       .due = anyv_now() + delay,
			       .until_overtaken = until_overtaken };
	held->passage.payload = memcpy(held->payload, passage->payload, passage->packet.length);
	anyv_list_append(&tap()->held, &held->node);
	tap()->held_count++;
	tap()->overtakable += until_overtaken;
	release_by(held->due);
}

static void note_overtaking(const struct passage *passage)
{
	for (struct anyv_node *node = tap()->held.first; node && tap()->overtakable;
	     node = node->next) {
		struct held *held = ANYV_CONTAINER(node, struct held, node);

		if (held->until_overtaken &&
		    held->passage.packet.dest_qpn == passage->packet.dest_qpn) {
			held->due = anyv_now();
			release_by(held->due);
		}
	}
}

/* Returns how many copies of the packet go on now. */
static unsigned judge(struct passage *passage, const anyv_rule_digests met)
{
	struct anyv_packet *packet = &passage->packet;
	struct anyv_verdict verdict =
		anyv_rules_judge_packet(ports_of(passage), packet->src_qpn, packet->dest_qpn, met);
	unsigned copies = verdict.drop ? 0 : 1U + verdict.duplicate;

	packet->flags |= verdict.corrupt ? ANYV_CORRUPT : 0;
	for (; copies && verdict.delay && !tap()->exiting; copies--)
		hold(passage, verdict.delay, verdict.reorder);
	if (copies)
		note_overtaking(passage);
	return copies;
}

/* False if it has to wait for room. */
static bool release(struct held *held)
{
	const struct passage *passage = &held->passage;
	anyv_member member = passage->route.member;
	bool gone = member && !anyv_member_alive(member);

	/* A sender's death has been reported to the connection manager, as its last word. */
	if (is_cut_off(passage) || (gone && (!passage->inbound || is_management(&passage->packet))))
		return true;
	if (passage->inbound) {
		admit(passage);
		return true;
	}
	if (held->awaits_interface)
		return anyv_ethernet_send(&passage->packet, passage->payload);
	if (!has_room(passage))
		return false;
	held->awaits_interface = !emit(passage);
	return !held->awaits_interface;
}

/* Only this takes packets off the list. */
static void release_due(struct anyv_timer *timer)
{
	uint64_t now = anyv_now(), next = UINT64_MAX;
	const struct anyv_route *full = NULL;

	(void)timer;
	anyv_list_for_each (node, &tap()->held) {
		struct held *held = ANYV_CONTAINER(node, struct held, node);
		const struct passage *passage = &held->passage;

		if (tap()->exiting ? passage->inbound : held->due > now) {
			next = ANYV_MIN(next, held->due);
		} else if ((full && !passage->inbound && passage->route.member == full->member) ||
			   !release(held)) {
			full = &passage->route;
			next = ANYV_MIN(next, now + FULL_RING_PAUSE);
		} else {
			anyv_list_remove(&tap()->held, node);
			tap()->held_count--;
			tap()->overtakable -= held->until_overtaken;
			free(held);
		}
	}
	if (next != UINT64_MAX && !tap()->exiting)
		release_by(next);
	anyv_dispatch_batch_done();
}

/* A packet that is on its way arrives though its sender has ended. */
__attribute__((destructor)) static void release_at_exit(void)
{
	if (!anyv_is_tapped(ANYV_TAP_FAULTS) || !anyv_loop_lock_anywhere())
		return;
	tap()->exiting = true;
	release_due(NULL);
	anyv_loop_unlock();
}

/* If a rule rejects the request, makes the answer. A repeated request has the fate of the first. */
static bool rejects(const struct passage *request, const anyv_rule_digests met,
		    struct passage *answer, uint8_t mad[ANYV_MAD_SIZE])
{
	struct anyv_fate *fates = tap()->fates, *fate = fates;
	uint64_t id;

	if (!anyv_is_tapped(ANYV_TAP_REJECTS) || !is_management(&request->packet) ||
	    (!request->inbound && request->packet.src_qpn != ANYV_GSI_QPN) ||
	    !(id = anyv_up.rejection(request->payload, mad)))
		return false;
	while (fate < fates + ANYV_COUNT(tap()->fates) && fate->request != id)
		fate++;
	if (fate == fates + ANYV_COUNT(tap()->fates)) {
		fate = &fates[tap()->fate_count++ % ANYV_COUNT(tap()->fates)];
		*fate = (struct anyv_fate){ id, anyv_rules_reject(ports_of(request), met) };
	}
	*answer = *request;
	answer->inbound = !request->inbound;
	answer->path = anyv_path_reversed(&request->path);
	answer->packet.src_qpn = ANYV_GSI_QPN;
	answer->payload = mad;
	return fate->rejected;
}

bool anyv_tap_send(struct anyv_route route, const struct anyv_path *path,
		   const struct anyv_packet *packet, const struct anyv_spans *payload)
{
	static uint8_t bytes[ANYV_MAX_FRAME]; /* under the loop lock */
	uint8_t mad[ANYV_MAD_SIZE];
	struct passage passage = { .route = route,
				   .path = *path,
				   .packet = *packet,
				   .payload = bytes },
		       answer;
	bool taken;

	if (is_cut_off(&passage))
		return true;
	if (payload)
		anyv_spans_gather(payload, bytes);
	taken = has_room(&passage);
	if (rejects(&passage, NULL, &answer, mad))
		hold(&answer, 0, false);
	else
		for (unsigned copies = taken ? judge(&passage, NULL) : 0;
		     copies && has_room(&passage); copies--)
			taken &= emit(&passage);
	return taken;
}

/* A sender with no tap of its own leaves a connected packet's addresses out. */
static struct anyv_path path_to(uint32_t qpn)
{
	const struct anyv_qp *qp = anyv_qp_find(qpn);

	return qp ? anyv_path_reversed(&qp->path) : (struct anyv_path){ 0 };
}

ANYV_COLD void anyv_tap_receive(anyv_member from, anyv_member via, const struct anyv_path *path,
				const struct anyv_packet *packet, const void *payload)
{
	const _Atomic uint32_t *met =
		via ? anyv_fabric_table()->taps[anyv_member_slot(via)].rules : NULL;
	struct passage passage = { true,    { from ? ANYV_ROUTE_LOCAL : ANYV_ROUTE_WIRE, from },
				   via,	    path ? *path : path_to(packet->dest_qpn),
				   *packet, payload },
		       answer;
	uint8_t mad[ANYV_MAD_SIZE];
	unsigned copies;

	if (is_cut_off(&passage))
		return;
	copies = judge(&passage, met);
	if (copies && !(passage.packet.flags & ANYV_CORRUPT) &&
	    rejects(&passage, met, &answer, mad)) {
		if (anyv_is_tapped(ANYV_TAP_CAPTURE) && !anyv_sender_records(via, &passage.path))
			anyv_record(&passage.path, packet, payload);
		emit(&answer);
		copies = 0;
	}
	while (copies--)
		admit(&passage);
}

void anyv_tap_update(void)
{
	struct anyv_tap_notice *notice =
		&anyv_fabric_table()->taps[anyv_member_slot(anyv_member_self())];
	unsigned down = anyv_ports_down();
	unsigned flags =
		(anyv_rules_have(ANYV_RULES_PACKET) ? ANYV_TAP_FAULTS : 0U) |
		((down & ~(unsigned)ANYV_DOWN_LINK) || anyv_interfaces_are_faked() ? ANYV_TAP_OUTAGE
										   : 0U) |
		(down & ANYV_DOWN_LINK ? ANYV_TAP_LINK_DOWN : 0U) |
		(anyv_recorder_file() ? ANYV_TAP_CAPTURE : 0U) |
		(anyv_rules_have(ANYV_RULES_RECEIVE) ? ANYV_TAP_RECEIVES : 0U) |
		(anyv_rules_have(ANYV_RULES_SEND) ? ANYV_TAP_SENDS : 0U) |
		(anyv_linger_needs_packets() ? ANYV_TAP_LINGERS : 0U) |
		(anyv_rules_have(ANYV_RULES_REJECT) ? ANYV_TAP_REJECTS : 0U);

	anyv_rules_publish(notice->rules);
	notice->capture = anyv_recorder_file();
	atomic_store(&notice->flags, flags);
	atomic_store(&anyv_link()->taps, flags);
	if (flags & ANYV_TAP_INDIRECT)
		atomic_fetch_or(&anyv_own_arena()->barred, ANYV_TAPPED);
	else
		atomic_fetch_and(&anyv_own_arena()->barred, ~(unsigned)ANYV_TAPPED);
}
