/* What becomes of the messages that reach a QP on a tag matching SRQ. Such a QP never opens to
 * peers, so they all come as packets. Hold the loop lock unless a call says otherwise. */
#pragma once

#include "device/receive.h"

/* For a new QP. If it has no send queue, the device takes one for rendezvous. */
int anyv_matching_open(struct anyv_qp *qp);
void anyv_matching_close(struct anyv_qp *qp);

/* Claims the receive for a message that starts with this packet. NULL if it must come again. */
struct anyv_receive *anyv_matching_take(struct anyv_qp *qp, const void *payload, uint32_t length,
					bool whole);

/* As anyv_receive_fill() and anyv_receive_complete(), for the receive that the QP holds. The second
 * may leave requests in the send queue for the caller to start. */
enum anyv_cause anyv_matching_fill(struct anyv_qp *qp, uint32_t offset, const void *data,
				   uint32_t length);
void anyv_matching_complete(struct anyv_qp *qp, struct anyv_arrival *arrival);

/* The message in progress will never complete. */
void anyv_matching_abandon(struct anyv_qp *qp);

/* A request of the device's own has ended. Hold only the QP's lock. */
void anyv_rendezvous_finish(struct anyv_qp *qp, const struct anyv_send *send,
			    enum ibv_wc_status status, enum anyv_cause cause);
