/* Turns the send queue into direct operations and packets. */
#include "device/allowance.h"
#include "device/traffic.h"
#include "observe/rules.h"
#include "transport/roles.h"

#include <inttypes.h>

enum {
	ACK_INTERVAL = 60,	 /* four of the wire's datagrams, at the largest MTU */
	CLEAR_PATH_WINDOW = 128, /* a path that loses much never gets this far */
	PROBE_PACKETS = 4,
};

static enum anyv_operation segment_operation(const struct anyv_send *send, bool first, bool last)
{
	unsigned base = anyv_send_traits(send) & ANYV_SENDS ? ANYV_SEND_FIRST : ANYV_WRITE_FIRST;

	if (!last)
		return base + (first ? ANYV_SEND_FIRST : ANYV_SEND_MIDDLE);
	if (send->opcode == IBV_WR_SEND_WITH_INV)
		return first ? ANYV_SEND_ONLY_INV : ANYV_SEND_LAST_INV;
	if (anyv_send_traits(send) & ANYV_WITH_IMMEDIATE)
		return base + (first ? ANYV_SEND_ONLY_IMM : ANYV_SEND_LAST_IMM);
	return base + (first ? ANYV_SEND_ONLY : ANYV_SEND_LAST);
}

static enum anyv_operation operation_of(const struct anyv_send *send, uint32_t psn)
{
	uint32_t index = psn - send->first_psn;

	if (send->opcode == IBV_WR_RDMA_READ)
		return ANYV_READ_REQUEST;
	if (send->opcode == IBV_WR_ATOMIC_WRITE)
		return ANYV_ATOMIC_WRITE;
	return anyv_send_traits(send) & ANYV_ATOMIC
		       ? anyv_atomic_operation(send->opcode)
		       : segment_operation(send, !index, index + 1 == send->packets);
}

/* Completes the packet of `send` that has `psn`. Returns how many PSNs it takes. */
static uint32_t build_packet(const struct anyv_qp *qp, const struct anyv_send *send, uint32_t psn,
			     struct anyv_packet *packet)
{
	uint32_t index = psn - send->first_psn, mtu = anyv_qp_mtu(qp), psns = 1;
	uint32_t offset = index * mtu, left = (uint32_t)send->length - offset;
	uint32_t chunk = qp->transport->requester.read_chunk;
	bool last = index + 1 == send->packets;

	switch (send->opcode) {
	case IBV_WR_RDMA_READ:
		psns = ANYV_MIN(chunk - index % chunk, send->packets - index);
		packet->dma_length = ANYV_MIN(left, psns * mtu);
		break;
	case IBV_WR_ATOMIC_CMP_AND_SWP:
	case IBV_WR_ATOMIC_FETCH_AND_ADD:
		packet->compare = send->remote.compare_add;
		packet->operand = anyv_send_operand(send);
		break;
	default:
		packet->length = ANYV_MIN(left, mtu);
		packet->dma_length = left;
		packet->immediate =
			anyv_send_traits(send) & ANYV_WITH_IMMEDIATE ? send->immediate : 0;
		if (last && (send->flags & IBV_SEND_SOLICITED) &&
		    (anyv_send_traits(send) & (ANYV_SENDS | ANYV_WITH_IMMEDIATE)))
			packet->flags |= ANYV_SOLICITED;
	}
	if (qp->verbs.qp_type == IBV_QPT_UD) {
		packet->dest_qpn = send->datagram.qpn;
		packet->qkey = send->datagram.qkey;
	} else {
		packet->srqn = send->srqn & ANYV_QPN_MASK;
		packet->address = send->remote.address + offset;
		packet->rkey = send->opcode == IBV_WR_SEND_WITH_INV ? send->invalidate_key
								    : send->remote.rkey;
	}
	return psns;
}

/* In packets. Rings lose nothing, and hold the sender up by themselves. */
static uint32_t window_of(const struct anyv_qp *qp)
{
	return anyv_up.is_lossy(qp)
		       ? anyv_congestion_window(qp->transport->requester.flow.congestion)
		       : UINT32_MAX;
}

/* Suits the size of READ requests to the window. False if earlier ones must be answered first. */
static bool fit_read_chunk(struct anyv_qp *qp)
{
	struct anyv_requester *requester = &qp->transport->requester;
	uint32_t window = window_of(qp), chunk = requester->read_chunk;
	uint32_t wanted = window >= ANYV_READ_CHUNK / 2 ? ANYV_READ_CHUNK
							: anyv_power_of_two_above(window + 1) / 2;

	if (requester->unacked_psn != requester->high_psn)
		return requester->send_psn != requester->high_psn ||
		       (wanted <= 2 * chunk && chunk <= 2 * wanted);
	requester->read_chunk = (uint8_t)wanted;
	return true;
}

/* Whether a reliable packet fits the window. If so, decides whether it asks for an answer. */
static bool admit(struct anyv_qp *qp, const struct anyv_send *send, struct anyv_packet *packet,
		  uint32_t psns)
{
	struct anyv_requester *requester = &qp->transport->requester;
	struct anyv_flow *flow = &requester->flow;
	uint32_t window = window_of(qp), in_flight = requester->send_psn - requester->unacked_psn;
	bool lossy = window != UINT32_MAX, probing = requester->probes;
	bool is_full = lossy && !probing && !anyv_flow_has_room(flow, psns);

	if (in_flight && in_flight + psns > (lossy && probing ? ANYV_MIN(window, PROBE_PACKETS)
							      : ANYV_MAX_WINDOW))
		return false;
	if (anyv_expects_data(send) && requester->reads >= ANYV_MAX(qp->attr.max_rd_atomic, 1))
		return false;
	/* One more goes if nothing else would draw an answer, and so free its part of the window.
	 */
	if (is_full && !(in_flight && in_flight <= requester->unasked)) {
		anyv_flow_await_turn(flow);
		return false;
	}
	/* Two packets of any full window ask. Asking at its edge as well would split each burst in
	 * two, round after round, so that is only for the end of a turn. Every probe asks, so that
	 * whichever gets through shows progress. */
	if (requester->send_psn + psns == send->first_psn + send->packets || is_full || probing ||
	    requester->unasked + 1U >= ANYV_MIN(ACK_INTERVAL, window / 2) ||
	    anyv_expects_data(send) ||
	    (lossy && anyv_flow_has_rivals(flow) && flow->congestion->in_flight + psns >= window))
		packet->flags |= ANYV_ACK_REQUEST;
	if (requester->send_psn == requester->high_psn && window >= CLEAR_PATH_WINDOW)
		packet->flags |= ANYV_ORIGINAL;
	return true;
}

static void note_sent(struct anyv_qp *qp, const struct anyv_packet *packet, uint32_t psns)
{
	struct anyv_requester *requester = &qp->transport->requester;
	uint32_t psn = requester->send_psn;
	bool asks = packet->flags & ANYV_ACK_REQUEST;

	requester->send_psn += psns;
	if (!anyv_qp_is_reliable(qp))
		return;
	requester->unasked = asks ? 0 : requester->unasked + 1;
	anyv_flow_sent(qp, psn);

	bool is_new = (int32_t)(requester->send_psn - requester->high_psn) > 0;
	bool first = psn == requester->unacked_psn && !requester->probes;
	bool timed = is_new && asks && !requester->flow.timed_at;
	uint64_t now = first || timed ? anyv_now() : 0;

	if (timed) {
		requester->flow.timed_psn = psn;
		requester->flow.timed_at = now;
		requester->flow.backoff = requester->flow.congestion->backoff;
	}
	if (first)
		anyv_requester_restart_clock(qp, now);
	else if (timed && requester->flow.congestion->backoff)
		anyv_requester_schedule_probe(qp, now);
	if (is_new)
		requester->high_psn = requester->send_psn;
	else
		anyv_qp_count(qp, ANYV_INCIDENT_RETRANSMIT);
}

/* Sends one packet. False if it must wait. */
static bool transmit(struct anyv_qp *qp)
{
	struct anyv_requester *requester = &qp->transport->requester;
	uint32_t position = qp->sq.started - requester->unsent;
	const struct anyv_send *send = anyv_sq_at(&qp->sq, position);
	uint32_t offset = (requester->send_psn - send->first_psn) * anyv_qp_mtu(qp), psns;
	struct anyv_packet packet =
		anyv_packet_for(qp, operation_of(send, requester->send_psn), requester->send_psn);
	struct anyv_spans payload;
	enum anyv_cause cause;

	if (send->opcode == IBV_WR_RDMA_READ && send->packets > 1 && !fit_read_chunk(qp))
		return false;
	psns = build_packet(qp, send, requester->send_psn, &packet);
	if (anyv_qp_is_reliable(qp) && !admit(qp, send, &packet, psns))
		return false;
	if (anyv_expects_data(send) && requester->reads)
		packet.reads_ahead = anyv_sq_count_reads(&qp->sq, position - qp->sq.done);
	cause = anyv_send_resolve(qp, send, offset, packet.length, &payload);
	if (cause || (cause = anyv_spans_make_plain(&payload, packet.length))) {
		anyv_up.flush();
		if (position == qp->sq.done)
			anyv_sq_fail(qp, IBV_WC_LOC_PROT_ERR, cause);
		return false;
	}
	if (!anyv_up.send(qp, qp->verbs.qp_type == IBV_QPT_UD ? &send->datagram.path : NULL,
			  &packet, &payload))
		return false;
	note_sent(qp, &packet, psns);
	requester->reads += anyv_expects_data(send);
	if (requester->send_psn != send->first_psn + send->packets)
		return true;
	requester->unsent--;
	if (!anyv_qp_is_reliable(qp)) {
		anyv_up.flush();
		anyv_sq_complete(qp);
	}
	return true;
}

static bool execute_locally(struct anyv_qp *qp, const struct anyv_send *send)
{
	enum anyv_cause cause = send->opcode == IBV_WR_BIND_MW
					? anyv_window_bind(&send->bind, qp->pd, qp->verbs.qp_num)
					: anyv_window_invalidate(send->invalidate_key, qp->pd, 0);

	if (cause)
		anyv_sq_fail(qp, IBV_WC_MW_BIND_ERR, cause);
	else
		anyv_sq_complete(qp);
	return !cause;
}

/* Finds what would fail the request at this end, before any of it is sent. */
static enum anyv_cause vet(const struct anyv_qp *qp, const struct anyv_send *send)
{
	uint64_t most = qp->verbs.qp_type == IBV_QPT_UD ? anyv_qp_mtu(qp) : qp->sq.max_message;
	struct anyv_spans spans;

	if (send->length > most) {
		if (most == qp->sq.max_message && most < ANYV_MAX_MESSAGE)
			(void)anyv_allow(qp->verbs.context, ANYV_LIMIT_MESSAGE,
					 "post_send: the length", send->length);
		return anyv_because(ANYV_CAUSE_MESSAGE_TOO_LONG,
				    "its length is %" PRIu64 ", above %" PRIu64, send->length,
				    most);
	}
	if ((anyv_send_traits(send) & ANYV_ATOMIC) && send->length != sizeof(uint64_t))
		return anyv_because(ANYV_CAUSE_ATOMIC_LENGTH, "its length is %" PRIu64,
				    send->length);
	/* A buffer that the answer fills is looked at only when that comes. */
	if (anyv_send_traits(send) & ANYV_FILLS_BUFFER)
		return ANYV_FINE;
	return anyv_send_resolve(qp, send, 0, (uint32_t)send->length, &spans);
}

/* Completes the next request, or gives it its PSNs. False if it must wait. */
static bool start_next(struct anyv_qp *qp)
{
	struct anyv_requester *requester = &qp->transport->requester;
	bool idle = qp->sq.done == qp->sq.started;
	struct anyv_send *send;
	enum anyv_cause cause;

	if (qp->sq.started == anyv_qp_send_limit(qp) || anyv_sq_go_direct(qp) ||
	    !anyv_qp_may_send(qp))
		return false;
	send = anyv_sq_at(&qp->sq, qp->sq.started);
	if (anyv_rules_have(ANYV_RULES_SEND) && anyv_requester_meet_rules(qp, send))
		return false;
	if (anyv_send_traits(send) & ANYV_LOCAL)
		return idle && execute_locally(qp, send);
	if ((send->flags & IBV_SEND_FENCE) && requester->reads)
		return false;
	if (!idle && anyv_up.prefers_direct(qp, send))
		return false;
	cause = vet(qp, send);
	if (cause) {
		bool length =
			cause == ANYV_CAUSE_MESSAGE_TOO_LONG || cause == ANYV_CAUSE_ATOMIC_LENGTH;

		if (idle)
			anyv_sq_fail(qp, length ? IBV_WC_LOC_LEN_ERR : IBV_WC_LOC_PROT_ERR, cause);
		return false;
	}
	if (idle)
		requester->unacked_psn = requester->send_psn = requester->high_psn =
			requester->next_psn;
	send->first_psn = requester->next_psn;
	send->packets = anyv_packet_count(send->length, qp->attr.path_mtu);
	requester->next_psn += send->packets;
	requester->unsent++;
	qp->sq.started++;
	return true;
}

void anyv_requester_run(struct anyv_qp *qp)
{
	struct anyv_requester *requester = &qp->transport->requester;

	if (anyv_qp_is_reliable(qp))
		anyv_flow_recount(qp);
	if (!anyv_qp_sends(qp) || requester->rnr_until)
		return;
	while (requester->unsent ? transmit(qp) : start_next(qp))
		continue;
	anyv_up.flush();
	anyv_requester_watch(qp);
	if (anyv_qp_state(qp) == IBV_QPS_SQD && !anyv_qp_is_draining(qp) &&
	    qp->attr.en_sqd_async_notify) {
		qp->attr.en_sqd_async_notify = 0;
		anyv_qp_raise(qp, IBV_EVENT_SQ_DRAINED);
	}
}

void anyv_requester_resume(struct anyv_qp *qp)
{
	anyv_lock(&qp->lock);
	anyv_requester_run(qp);
	anyv_unlock(&qp->lock);
	anyv_congestion_give_turns(qp->transport->requester.flow.congestion);
}

void anyv_requester_rewind(struct anyv_qp *qp)
{
	struct anyv_requester *requester = &qp->transport->requester;

	requester->send_psn = requester->unacked_psn;
	requester->unsent = qp->sq.started - qp->sq.done;
	requester->reads = requester->unasked = 0;
	/* An answer would not tell which attempt it is for. */
	requester->flow.timed_at = 0;
}
