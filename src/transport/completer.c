/* The requester's handling of acknowledgements and responses. */
#include "device/traffic.h"
#include "transport/roles.h"

#include <inttypes.h>

static struct anyv_send *oldest(const struct anyv_qp *qp)
{
	return anyv_sq_at(&qp->sq, qp->sq.done);
}

/* Counts `packets` of the oldest request as answered. */
static void progress(struct anyv_qp *qp, uint32_t packets)
{
	struct anyv_requester *requester = &qp->transport->requester;
	const struct anyv_send *send = oldest(qp);
	uint64_t now = anyv_now();

	requester->unacked_psn += packets;
	requester->retries = requester->rnr_retries = requester->probes = 0;
	requester->rewound = requester->out_of_sequence = false;
	requester->rnr_until = 0;
	anyv_flow_acknowledged(qp, packets, now);
	anyv_requester_restart_clock(qp, now);
	if (requester->unacked_psn == send->first_psn + send->packets)
		anyv_sq_complete(qp);
	/* An answer to an earlier attempt has overtaken the resending. */
	if ((int32_t)(requester->unacked_psn - requester->send_psn) > 0)
		anyv_requester_rewind(qp);
}

/* Acknowledges everything before `psn`. False if that would pass over data that has not come. */
static bool acknowledge_before(struct anyv_qp *qp, uint32_t psn)
{
	const struct anyv_requester *requester = &qp->transport->requester;

	while (requester->unacked_psn != psn) {
		const struct anyv_send *send = oldest(qp);

		if (anyv_expects_data(send))
			return false;
		progress(qp, ANYV_MIN(psn - requester->unacked_psn,
				      send->first_psn + send->packets - requester->unacked_psn));
	}
	return true;
}

static void resend_after_loss(struct anyv_qp *qp)
{
	struct anyv_requester *requester = &qp->transport->requester;
	uint64_t now = anyv_now();

	requester->flow.congestion->heard_at = requester->flow.congestion->lost_at = now;
	if (requester->rewound)
		return;
	/* The loss of a probe costs as little as the probe did. */
	if (!requester->probes || !qp->attr.retry_cnt) {
		if (requester->retries++ >= qp->attr.retry_cnt) {
			anyv_sq_fail(qp, IBV_WC_RETRY_EXC_ERR,
				     anyv_because(ANYV_CAUSE_LOSS,
						  "retry_cnt is %u, and a packet was lost",
						  qp->attr.retry_cnt));
			return;
		}
		anyv_requester_restart_clock(qp, now);
	}
	requester->rewound = true;
	anyv_flow_congested(qp);
	anyv_requester_rewind(qp);
}

static void fail_as_refused(struct anyv_qp *qp, const struct anyv_packet *nak)
{
	const struct anyv_send *send = oldest(qp);
	enum anyv_cause cause =
		nak->cause && nak->cause < ANYV_CAUSE_COUNT ? nak->cause : ANYV_CAUSE_REMOTE;
	enum ibv_wc_status status = nak->syndrome == ANYV_NAK_INVALID_REQUEST
					    ? IBV_WC_REM_INV_REQ_ERR
				    : nak->syndrome == ANYV_NAK_ACCESS	  ? IBV_WC_REM_ACCESS_ERR
				    : nak->syndrome == ANYV_NAK_OPERATION ? IBV_WC_REM_OP_ERR
									  : IBV_WC_BAD_RESP_ERR;

	if (anyv_send_traits(send) & ANYV_SENDS)
		anyv_because(cause, "its length is %" PRIu64 ", and the receive of QP %#08x failed",
			     send->length, qp->attr.dest_qp_num);
	else
		anyv_because(cause,
			     "rkey is %#x, remote_addr %#" PRIx64 " and length %" PRIu64
			     ", at QP %#08x",
			     send->remote.rkey, send->remote.address, send->length,
			     qp->attr.dest_qp_num);
	anyv_sq_fail(qp, status, cause);
}

static void take_nak(struct anyv_qp *qp, const struct anyv_packet *nak)
{
	struct anyv_requester *requester = &qp->transport->requester;

	if (nak->syndrome == ANYV_NAK_SEQUENCE) {
		anyv_qp_count(qp, ANYV_INCIDENT_SEQUENCE_NAK);
		resend_after_loss(qp);
	} else if ((nak->syndrome & ANYV_SYNDROME_KIND) != ANYV_RNR_NAK) {
		fail_as_refused(qp, nak);
	} else if (!requester->rnr_until) {
		requester->retries = requester->probes = 0;
		requester->rewound = false;
		requester->flow.congestion->heard_at = anyv_now();
		anyv_requester_rewind(qp);
		anyv_requester_await_receive(qp, nak->syndrome & ~ANYV_SYNDROME_KIND & 0x1f);
	}
}

static void take_data(struct anyv_qp *qp, const struct anyv_packet *packet, const void *payload)
{
	struct anyv_requester *requester = &qp->transport->requester;
	const struct anyv_send *send = oldest(qp);
	uint32_t index = requester->unacked_psn - send->first_psn, offset = index * anyv_qp_mtu(qp);
	bool fills = anyv_send_traits(send) & ANYV_FILLS_BUFFER;
	bool atomic = anyv_opcode_traits(packet->opcode) & ANYV_IS_ATOMIC;
	uint32_t length = fills ? ANYV_MIN((uint32_t)send->length - offset, anyv_qp_mtu(qp)) : 0;
	struct anyv_spans spans;
	enum anyv_cause cause;

	if (!anyv_expects_data(send) || atomic != (fills && send->opcode != IBV_WR_RDMA_READ) ||
	    (!atomic && packet->length != length)) {
		anyv_because(ANYV_CAUSE_MALFORMED,
			     "the response has opcode %#x and %u bytes, where %u are due",
			     packet->opcode, packet->length, length);
		anyv_sq_fail(qp, IBV_WC_BAD_RESP_ERR, ANYV_CAUSE_MALFORMED);
		return;
	}
	cause = anyv_send_resolve(qp, send, offset, length, &spans);
	if (!cause && fills)
		cause = anyv_spans_scatter(&spans, atomic ? &packet->operand : payload,
					   index + 1 == send->packets);
	if (cause) {
		anyv_sq_fail(qp, IBV_WC_LOC_PROT_ERR, cause);
		return;
	}
	if (requester->reads &&
	    (index + 1 == send->packets || (index + 1) % requester->read_chunk == 0))
		requester->reads--;
	progress(qp, 1);
}

void anyv_requester_receive(struct anyv_qp *qp, const struct anyv_packet *packet,
			    const void *payload)
{
	struct anyv_requester *requester = &qp->transport->requester;
	uint32_t distance = (packet->psn - requester->unacked_psn) & ANYV_PSN_MASK;
	uint32_t psn = requester->unacked_psn + distance;
	bool bare = (packet->opcode & ANYV_OPERATION_MASK) == ANYV_ACKNOWLEDGE;
	bool positive = bare && (packet->syndrome & ANYV_SYNDROME_KIND) == ANYV_ACK;

	if (qp->sq.done == qp->sq.started)
		return;
	if (distance >= requester->high_psn - requester->unacked_psn) {
		/* Usually a late duplicate. If nothing else ever comes, it tells why. */
		if (bare && !anyv_up.is_lossy(qp)) {
			requester->out_of_sequence = true;
			requester->peer_psn = (packet->psn + positive) & ANYV_PSN_MASK;
		}
		return;
	}
	bool in_order = acknowledge_before(qp, psn + positive);

	anyv_up.acknowledged(qp, requester->unacked_psn);
	if (!in_order)
		resend_after_loss(qp);
	else if (!bare)
		take_data(qp, packet, payload);
	else if (!positive)
		take_nak(qp, packet);
}
