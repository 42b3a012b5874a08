/* What the transport asks of whatever carries its packets. The link layer defines these; a
 * simulation defines them otherwise. */
#pragma once

#include "device/qp.h"
#include "transport/packet.h"

enum anyv_outcome {
	ANYV_DONE,
	ANYV_USE_PACKETS, /* nothing lasting was done */
	ANYV_PARKED,	  /* the carrier will call anyv_requester_resume() */
	ANYV_NOT_READY,	  /* the responder has no receive; parked too */
	ANYV_LOCAL_FAULT, /* registered memory is not mapped */
	ANYV_REMOTE_FAULT,
};

/* Whether the request is worth holding back until those before it are done, for a direct try. */
bool anyv_carrier_prefers_direct(const struct anyv_qp *qp, const struct anyv_send *send);

/* Carries out a whole request without packets, and advances next_psn. Nothing is in flight.
 * With ANYV_NOT_READY it sets `rnr_timer`. */
enum anyv_outcome anyv_carrier_direct(struct anyv_qp *qp, const struct anyv_send *send,
				      uint8_t *rnr_timer);

/* `path` is a datagram's, or NULL. The payload is borrowed until the flush. False means no room;
 * for a request the QP is then parked. A packet that cannot arrive counts as sent. */
bool anyv_carrier_send(struct anyv_qp *qp, const struct anyv_path *path,
		       const struct anyv_packet *packet, const struct anyv_spans *payload);
void anyv_carrier_flush(struct anyv_qp *qp);

/* A carrier may keep an ANYV_ORIGINAL packet's room until it is known to have arrived: until the
 * first is called with a later PSN. The second says that none will come. */
void anyv_carrier_acknowledged(const struct anyv_qp *qp, uint32_t psn);
void anyv_carrier_lost_track(const struct anyv_qp *qp);

/* The responder owes something. The carrier calls anyv_responder_reply() after this batch of
 * packets, and again until that returns true. */
void anyv_carrier_reply_soon(struct anyv_qp *qp);

/* An answer has come for a requester that is held up. True if the carrier will call
 * anyv_requester_run() after this batch of packets, which may bring more room, or news of a loss.
 */
bool anyv_carrier_run_soon(struct anyv_qp *qp);

/* Whether packets can be lost or reordered on the way. */
bool anyv_carrier_is_lossy(const struct anyv_qp *qp);

/* Whether this QP's last request is waiting for a living peer: to make room for it, to read it, or
 * to send the answer. Once this is false, anyv_carrier_catch_up() brings what answer there is. */
bool anyv_carrier_in_transit(const struct anyv_qp *qp);

/* Delivers the packets that are waiting, before a time-out is believed. Hold no QP's lock. */
void anyv_carrier_catch_up(void);

/* The likeliest reason why nothing answers, recorded with anyv_because(). */
enum anyv_cause anyv_carrier_blame(const struct anyv_qp *qp);
