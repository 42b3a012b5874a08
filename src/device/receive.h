/* A QP's receives, from posting to completion. Hold the loop lock for every call but posting.
 * To deliver or hand over a message that has a destination, the lock of the CQ's track will do. */
#pragma once

#include "device/qp.h"
#include "observe/rules.h"

/* What a receive completion says of its message. */
struct anyv_arrival {
	enum ibv_wc_opcode opcode;
	unsigned wc_flags;
	unsigned kind; /* enum anyv_completion_kind */
	uint32_t length;
	uint32_t src_qpn;
	__be32 immediate; /* or the key that it invalidated */
	uint64_t timestamp;
	void *destination; /* where the sender has found that the payload goes; or NULL */
	const struct anyv_path *path; /* of a datagram; otherwise NULL */
};

int anyv_receive_post(struct anyv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr);

/* Claims the next receive of the QP's intake. NULL if there is none. */
struct anyv_receive *anyv_receive_take(struct anyv_qp *qp);

/* Counts a receive that a message has just taken. If a rule fails it, it has completed with the
 * status returned, and the QP has failed. */
enum ibv_wc_status anyv_receive_meet_rules(struct anyv_qp *qp, struct anyv_receive *receive);

/* Copies part of a message in. On failure the receive has completed in error, and the QP failed. */
enum anyv_cause anyv_receive_fill(struct anyv_qp *qp, struct anyv_receive *receive, uint32_t offset,
				  const void *data, uint32_t length, unsigned kind);

void anyv_receive_complete(struct anyv_qp *qp, struct anyv_receive *receive,
			   const struct anyv_arrival *arrival);

/* Fills and completes the receive with a whole message. `data` is NULL if it is in place already.
 */
void anyv_receive_deliver(struct anyv_qp *qp, struct anyv_receive *receive,
			  const struct anyv_arrival *arrival, const void *data);

/* The same for a peer's message with a destination, on the receive that it claimed; but the
 * completion goes to `wc` and not into the CQ. False, with nothing done, if it must go there. */
bool anyv_receive_hand_over(struct anyv_qp *qp, uint32_t index, const struct anyv_arrival *arrival,
			    const void *data, struct ibv_wc *wc);

/* For a QP that peers can no longer reach: completes its receives in error, or drops them. */
void anyv_receives_flush(struct anyv_qp *qp);
void anyv_receives_discard(struct anyv_qp *qp);
