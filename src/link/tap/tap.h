/* The tap: while a process has packet rules, a capture or a port that is down, all its traffic goes
 * as packets and through here. Hold the loop lock, except to ask whether it is there. */
#pragma once

#include "fabric/table.h"
#include "link/endpoint.h"

enum anyv_tap_flag {
	ANYV_TAP_FAULTS = 1 << 0,
	ANYV_TAP_OUTAGE = 1 << 1, /* by a fault: of the port, an address or the MTU */
	ANYV_TAP_CAPTURE = 1 << 2,
	ANYV_TAP_RECEIVES = 1 << 3, /* only a responder can fail a receive as an adapter does */
	ANYV_TAP_SENDS = 1 << 4,    /* requests meet the rules as they start in packets */
	ANYV_TAP_REJECTS = 1 << 5,
	ANYV_TAP_LINK_DOWN = 1 << 6,
	ANYV_TAP_LINGERS = 1 << 7, /* see transport/linger.h */
	ANYV_TAP_LOSSY = ANYV_TAP_FAULTS | ANYV_TAP_OUTAGE | ANYV_TAP_LINK_DOWN,
	ANYV_TAP_PACKETS = ANYV_TAP_LOSSY | ANYV_TAP_CAPTURE,
	ANYV_TAP_INDIRECT =
		ANYV_TAP_PACKETS | ANYV_TAP_RECEIVES | ANYV_TAP_SENDS | ANYV_TAP_LINGERS,
};

static inline bool anyv_is_tapped(unsigned flags)
{
	return anyv_unlikely(anyv_load(&anyv_link()->taps) & flags);
}

/* At this end, or at that member's. */
static inline bool anyv_is_tapped_with(anyv_member member, unsigned flags)
{
	return anyv_is_tapped(flags) ||
	       (member &&
		(anyv_load(&anyv_fabric_table()->taps[anyv_member_slot(member)].flags) & flags));
}

/* Takes a packet that leaves by a local, group or wire route. The payload may be NULL. False if the
 * ring of a local route is not ready or has no room, or if a frame has gone everywhere but onto its
 * interface. */
bool anyv_tap_send(struct anyv_route route, const struct anyv_path *path,
		   const struct anyv_packet *packet, const struct anyv_spans *payload);

/* Whether an outage stops a packet with that much payload, to or from that address of the port. */
bool anyv_tap_cuts_off(const struct anyv_phys_port *port, const union ibv_gid *address,
		       uint32_t length);

/* For the rest, hold no QP's lock. */

/* As anyv_arrive(). */
void anyv_tap_receive(anyv_member from, anyv_member via, const struct anyv_path *path,
		      const struct anyv_packet *packet, const void *payload);

/* Follows a change of the rules or of a port. */
void anyv_tap_update(void);
