/* Every call that goes up the table of layers. core/upcalls.c fills it in; a simulation fills it in
 * otherwise. Each needs the loop lock unless it says what it needs instead. */
#pragma once

#include "device/cause.h"
#include "fabric/member.h"

#include <stdio.h>

struct anyv_cq;
struct anyv_identity;
struct anyv_packet;
struct anyv_path;
struct anyv_phys_port;
struct anyv_qp;
struct anyv_send;
struct anyv_spans;

enum anyv_outcome {
	ANYV_DONE,
	ANYV_PARKED,	  /* the link will come back to the QP */
	ANYV_USE_PACKETS, /* the oldest request is for the requester, with the loop lock */
};

extern const struct anyv_upcalls {
	/* From the device to the link. */

	/* Starts the library thread, joins the fabric and listens. The arena is open. */
	int (*join)(void);
	int (*attach)(struct anyv_qp *qp);
	void (*detach)(struct anyv_qp *qp);
	/* Refuses a destination that cannot be reached, and sets the hop limit of its route. It
	 * lets go of the loop lock while it waits, so hold no other. `verb` names the caller. */
	int (*resolve)(const char *verb, struct anyv_path *path);
	/* Its addresses, its MTU or its state may have changed. */
	void (*port_changed)(const struct anyv_identity *identity);
	/* Sees a modification just made, with the QP's lock held too. `mask` says what changed. */
	void (*modified)(struct anyv_qp *qp, enum ibv_qp_state before, int mask);
	int (*join_group)(const union ibv_gid *group);
	void (*leave_group)(const union ibv_gid *group);
	/* The port is to get a flow rule. */
	int (*listen_for_frames)(const struct anyv_phys_port *port);

	/* Whether no peer acts any more on what was withdrawn from the arena before the first of a
	 * series of calls. `grace` is 0 for that one, and is passed on to the rest. */
	bool (*quiesce)(uint64_t *grace);
	/* Whether a stopped peer that was left behind in mid-request may yet store to that block of
	 * the arena; with NULL, whether there is such a peer. */
	bool (*stalled_may_touch)(const void *block);
	/* Delivers all that peers have left, and sends the answers that are owed and the requests
	 * that are queued. No QP's lock. */
	void (*drain)(void);
	/* Has peers drop their mappings of regions that have gone. */
	void (*recall_mappings)(void);

	/* For a receiving XRC QP: takes back the requests that other processes serve for it; passes
	 * an event to the handles that they have; and closes such a handle of ours. */
	void (*recall_requests)(struct anyv_qp *qp);
	void (*share_event)(const struct anyv_qp *qp, enum ibv_event_type event);
	void (*close_remote)(const struct anyv_qp *handle);

	/* With the QP's lock alone. The first carries out what it can without packets, on a QP in
	 * RTS that has none in flight. The second completes those of the `queued` requests that are
	 * done; the third then gives up on the rest. */
	enum anyv_outcome (*direct)(struct anyv_qp *qp);
	void (*collect)(struct anyv_qp *qp);
	void (*abandon)(struct anyv_qp *qp);
	/* With both locks: starts on the send queue by any way. The second sends the `queued`
	 * requests another way, if the target does not take them at once. */
	void (*kick)(struct anyv_qp *qp);
	void (*hasten)(struct anyv_qp *qp);

	/* With no lock. Lets completions arrive until there are `wanted`. While the CQ is empty
	 * they may go straight to `wc`, unless that is NULL; it returns how many did. */
	uint32_t (*poll)(struct anyv_cq *cq, struct ibv_wc *wc, uint32_t wanted);
	/* The program has armed the CQ, and can no longer be relied on to poll. */
	void (*expect_sleep)(struct anyv_cq *cq);
	/* Gives a local peer a moment to answer, so that the first request finds the way open. */
	void (*await_peer)(struct anyv_qp *qp);

	/* From the transport to the link. */

	/* Whether the request is worth holding back for a direct try, while packets are in flight.
	 */
	bool (*prefers_direct)(const struct anyv_qp *qp, const struct anyv_send *send);
	/* `path` is a datagram's, or NULL. The payload is plain memory, borrowed until the flush.
	 * False means no room; for a request the QP is then parked. A packet that cannot arrive
	 * counts as sent. */
	bool (*send)(struct anyv_qp *qp, const struct anyv_path *path,
		     const struct anyv_packet *packet, const struct anyv_spans *payload);
	void (*flush)(void);
	/* The link may keep an ANYV_ORIGINAL packet's room until it is known to have arrived: until
	 * the first is called with a later PSN. The second says that no such call will come. */
	void (*acknowledged)(const struct anyv_qp *qp, uint32_t psn);
	void (*stop_awaiting)(const struct anyv_qp *qp);
	/* The responder owes something. The link calls anyv_responder_reply() after this batch of
	 * packets, and again until that returns true. */
	void (*reply_soon)(struct anyv_qp *qp);
	/* An answer has come for a requester that is held up. True if the link will call
	 * anyv_requester_resume() after this batch, which may bring more room, or news of a loss.
	 */
	bool (*run_soon)(struct anyv_qp *qp);
	/* Whether packets can be lost or reordered on the way. */
	bool (*is_lossy)(const struct anyv_qp *qp);
	/* Whether the last request is waiting for a living peer: to make room for it, to read it,
	 * or to send the answer. Once it is not, the second brings what answer there is, before a
	 * time-out is believed. That one needs the QP unlocked. */
	bool (*in_transit)(const struct anyv_qp *qp);
	void (*catch_up)(struct anyv_qp *qp);
	/* Whether a peer on the wire may have been without a core since that time. */
	bool (*may_lack_core)(const struct anyv_qp *qp, uint64_t since);
	/* The likeliest reason why nothing answers, recorded with anyv_because(). */
	enum anyv_cause (*blame)(const struct anyv_qp *qp);

	/* From the link to the connection manager. */

	/* A death is reported after that member's last datagram, for every member that this process
	 * has sent to or heard from. */
	void (*mad_received)(anyv_member from, const struct anyv_path *path, const uint8_t *mad);
	void (*member_died)(anyv_member member);
	/* For faults. If `request` asks for a connection, the first writes the answer of a listener
	 * that rejects it, and returns what tells it from other requests; otherwise 0. */
	uint64_t (*rejection)(const uint8_t *request, uint8_t *rejection);
	/* The devices of that set of ports are about to fail. */
	void (*devices_dying)(uint32_t ports);
	/* Writes a struct anyv_restrack for each of the process's objects, CM ids among them. */
	void (*restrack)(FILE *out);
} anyv_up;
