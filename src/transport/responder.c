/* Checks and executes the requests of a connected peer. */
#include "device/matching.h"
#include "device/traffic.h"
#include "observe/check/check.h"
#include "transport/linger.h"
#include "transport/roles.h"

#include <inttypes.h>

#define HALF_PSN_SPACE 0x800000U

/* A request being served. Each step returns false once the packet has been dealt with otherwise. */
struct request {
	struct anyv_qp *qp;
	struct anyv_responder *responder;
	const struct anyv_packet *packet;
	const void *payload;
	uint32_t traits;
	uint32_t psns; /* that it takes */
};

static void send_fatal_nak(struct anyv_qp *qp, uint32_t psn, enum anyv_syndrome syndrome,
			   enum anyv_cause cause)
{
	/* The answer was put by before a store that has failed. */
	if ((anyv_load(&qp->shared->parting) & ANYV_PSN_MASK) == psn)
		anyv_store(&qp->shared->parting, 0);
	qp->transport->responder.message = 0;
	if (syndrome == ANYV_NAK_ACCESS)
		anyv_qp_count(qp, ANYV_INCIDENT_DENIAL);
	if (!anyv_qp_is_reliable(qp))
		return;
	anyv_responder_acknowledge(qp, (uint8_t)syndrome, psn);
	qp->transport->responder.cause = (uint8_t)cause;
}

void anyv_responder_refuse(struct anyv_qp *qp, uint32_t psn, enum anyv_syndrome syndrome,
			   enum anyv_cause cause)
{
	qp->transport->responder.refused = true;
	anyv_cause_explain(cause, ANYV_RECEIVING, qp->verbs.qp_num,
			   "refused a request from QP %#08x", qp->attr.dest_qp_num);
	send_fatal_nak(qp, psn, syndrome, cause);
	if (!anyv_qp_is_reliable(qp))
		return;
	anyv_qp_fail(qp);
	anyv_qp_raise(qp,
		      syndrome == ANYV_NAK_ACCESS ? IBV_EVENT_QP_ACCESS_ERR : IBV_EVENT_QP_REQ_ERR);
}

static bool refuse(const struct request *request, enum anyv_syndrome syndrome,
		   enum anyv_cause cause)
{
	anyv_responder_refuse(request->qp, request->packet->psn, syndrome, cause);
	return false;
}

static bool refuse_as_malformed(const struct request *request)
{
	const struct anyv_packet *packet = request->packet;

	return refuse(request, ANYV_NAK_INVALID_REQUEST,
		      anyv_because(ANYV_CAUSE_MALFORMED,
				   "a packet has opcode %#x and %u bytes, and path_mtu is %u",
				   packet->opcode, packet->length, anyv_qp_mtu(request->qp)));
}

static bool check_form(const struct request *request)
{
	uint32_t traits = request->traits, length = request->packet->length,
		 mtu = anyv_qp_mtu(request->qp);
	uint32_t continues = traits & ANYV_STARTS ? 0 : traits & (ANYV_IS_SEND | ANYV_IS_WRITE);

	if (request->responder->message != continues || length > mtu ||
	    (!(traits & ANYV_ENDS) && length != mtu))
		return refuse_as_malformed(request);
	return true;
}

static bool choose_srq(const struct request *request)
{
	struct anyv_qp *qp = request->qp;
	struct anyv_srq *srq = anyv_srq_find(request->packet->srqn);

	if (!srq || srq->xrcd->domain != qp->domain ||
	    (!(request->traits & ANYV_STARTS) && srq != qp->intake.srq))
		return refuse(request, ANYV_NAK_INVALID_REQUEST,
			      anyv_because(ANYV_CAUSE_XRC_SRQ, "remote_srqn is %#08x",
					   request->packet->srqn));
	qp->intake = (struct anyv_intake){ &srq->rq, srq, srq->cq, srq->verbs.pd->handle };
	return true;
}

static uint32_t domain_of(const struct anyv_qp *qp)
{
	return qp->domain ? qp->intake.pd : qp->shared->pd;
}

/* Immediate data takes a receive, which then reports the fault in place of an event. */
static bool deny(const struct request *request, enum anyv_cause cause)
{
	struct anyv_qp *qp = request->qp;

	if (!(request->traits & ANYV_HAS_IMM) || !anyv_qp_is_reliable(qp) ||
	    !(qp->held || (qp->held = anyv_receive_take(qp))))
		return refuse(request, ANYV_NAK_ACCESS, cause);
	request->responder->refused = true;
	anyv_receive_deny(qp, qp->held, cause);
	send_fatal_nak(qp, request->packet->psn, ANYV_NAK_ACCESS, cause);
	return false;
}

static bool admit(const struct request *request, const struct ibv_sge *range, unsigned needed,
		  struct anyv_span *span)
{
	const struct anyv_qp *qp = request->qp;
	struct anyv_access access = { anyv_own_arena(), domain_of(qp), qp->verbs.qp_num,
				      ANYV_KEY_VALID | needed };
	enum anyv_cause cause = anyv_responder_admit(qp->shared, &access,
						     request->traits & ANYV_IS_ATOMIC, range, span);

	if (cause == ANYV_CAUSE_QP_ACCESS)
		anyv_because(cause, "qp_access_flags is %#x, without %#x", qp->attr.qp_access_flags,
			     needed);
	else if (cause == ANYV_CAUSE_ALIGNMENT)
		anyv_because(cause, "remote_addr is %#" PRIx64, range->addr);
	else
		return !cause || deny(request, cause);
	return refuse(request, ANYV_NAK_INVALID_REQUEST, cause);
}

static bool is_matched(const struct request *request)
{
	return anyv_unlikely(request->qp->matching) && (request->traits & ANYV_IS_SEND);
}

static struct anyv_receive *take_receive(const struct request *request)
{
	if (is_matched(request))
		return anyv_matching_take(request->qp, request->payload, request->packet->length,
					  request->traits & ANYV_ENDS);
	return anyv_receive_take(request->qp);
}

static bool survives_rules(const struct request *request)
{
	enum ibv_wc_status status = anyv_receive_meet_rules(request->qp, request->qp->held);

	if (status)
		send_fatal_nak(request->qp, request->packet->psn,
			       status == IBV_WC_LOC_LEN_ERR ? ANYV_NAK_INVALID_REQUEST
							    : ANYV_NAK_OPERATION,
			       ANYV_CAUSE_INJECTED);
	return !status;
}

static bool hold_receive(const struct request *request)
{
	struct anyv_qp *qp = request->qp;

	if (qp->held)
		return true;
	qp->held = take_receive(request);
	if (qp->held)
		return !anyv_rules_have(ANYV_RULES_RECEIVE) || survives_rules(request);
	anyv_qp_count(qp, ANYV_INCIDENT_NO_RECEIVE);
	if (anyv_qp_is_reliable(qp)) {
		anyv_responder_acknowledge(qp, ANYV_RNR_NAK | qp->attr.min_rnr_timer,
					   request->packet->psn);
		request->responder->awaiting_resend = true;
	} else {
		anyv_detail("QP %#08x dropped a message: no receive is posted", qp->verbs.qp_num);
		request->responder->message = 0;
	}
	return false;
}

static void complete_receive(const struct request *request)
{
	const struct anyv_packet *packet = request->packet;
	struct anyv_arrival arrival = {
		.opcode = request->traits & ANYV_IS_SEND ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM,
		.wc_flags = (request->traits & ANYV_HAS_IMM ? IBV_WC_WITH_IMM : 0U) |
			    (request->traits & ANYV_HAS_IETH ? IBV_WC_WITH_INV : 0U),
		.kind = packet->flags & ANYV_SOLICITED ? ANYV_COMPLETION_SOLICITED : 0,
		.length = request->responder->offset + packet->length,
		.src_qpn = request->qp->attr.dest_qp_num,
		.immediate = request->traits & ANYV_HAS_IETH ? packet->rkey : packet->immediate,
	};

	if (is_matched(request))
		anyv_matching_complete(request->qp, &arrival);
	else
		anyv_receive_complete(request->qp, request->qp->held, &arrival);
}

static bool serve_send(const struct request *request)
{
	const struct anyv_packet *packet = request->packet;
	struct anyv_qp *qp = request->qp;
	enum anyv_cause cause;

	if (!hold_receive(request))
		return false;
	if (request->responder->offset > ANYV_MAX_MESSAGE - packet->length)
		return refuse_as_malformed(request);
	if (is_matched(request))
		cause = anyv_matching_fill(qp, request->responder->offset, request->payload,
					   packet->length);
	else
		cause = anyv_receive_fill(qp, qp->held, request->responder->offset,
					  request->payload, packet->length, 0);
	if (cause) {
		send_fatal_nak(qp, packet->psn,
			       cause == ANYV_CAUSE_RECEIVE_TOO_SHORT ? ANYV_NAK_INVALID_REQUEST
								     : ANYV_NAK_OPERATION,
			       cause);
		return false;
	}
	if ((request->traits & ANYV_HAS_IETH) &&
	    (cause = anyv_window_invalidate(packet->rkey, domain_of(qp), qp->verbs.qp_num)))
		return refuse(request, ANYV_NAK_ACCESS, cause);
	if (request->traits & ANYV_ENDS) {
		anyv_responder_put_by(qp, ANYV_ACKNOWLEDGE, packet->psn);
		complete_receive(request);
	}
	return true;
}

static bool serve_write(const struct request *request)
{
	const struct anyv_packet *packet = request->packet;
	struct anyv_responder *responder = request->responder;
	bool ends = request->traits & ANYV_ENDS;
	struct anyv_spans target;
	enum anyv_cause cause;
	struct ibv_sge piece;
	uint32_t left;

	target.count = 1; /* an initialiser would clear the whole list, for every packet */
	if (request->traits & ANYV_STARTS) {
		responder->write =
			(struct ibv_sge){ packet->address, packet->dma_length, packet->rkey };
		if (!ends && !admit(request, &responder->write, IBV_ACCESS_REMOTE_WRITE, target.at))
			return false;
	}
	left = responder->write.length - responder->offset;
	if (ends ? packet->length != left : packet->length >= left)
		return refuse_as_malformed(request);
	piece = (struct ibv_sge){ responder->write.addr + responder->offset, packet->length,
				  responder->write.lkey };
	if (!admit(request, &piece, IBV_ACCESS_REMOTE_WRITE, target.at) ||
	    ((request->traits & ANYV_HAS_IMM) && !hold_receive(request)))
		return false;
	if (anyv_likely(!anyv_checking) ||
	    !anyv_linger_write(request->qp, packet, request->payload)) {
		if (ends)
			anyv_responder_put_by(request->qp, ANYV_ACKNOWLEDGE, packet->psn);
		cause = anyv_spans_scatter(&target, request->payload, ends);
		if (anyv_unlikely(cause))
			return deny(request, cause);
	}
	if (!(request->traits & ANYV_HAS_IMM))
		return true;
	/* The receive's completion says that all is there. */
	if (anyv_unlikely(responder->withheld) && !anyv_linger_finish(request->qp))
		return false;
	complete_receive(request);
	return true;
}

static bool serve_read(struct request *request)
{
	const struct anyv_packet *packet = request->packet;
	struct ibv_sge range = { packet->address, packet->dma_length, packet->rkey };
	struct anyv_resource *resource;
	struct anyv_span source;

	if (packet->dma_length > ANYV_MAX_MESSAGE)
		return refuse_as_malformed(request);
	if (!admit(request, &range, IBV_ACCESS_REMOTE_READ, &source))
		return false;
	request->psns = anyv_packet_count(packet->dma_length, request->qp->attr.path_mtu);
	resource = anyv_resource_take(request->qp, packet, request->psns);
	if (!resource)
		return false;
	resource->address = packet->address;
	resource->length = packet->dma_length;
	resource->rkey = packet->rkey;
	resource->pd = domain_of(request->qp);
	if (anyv_unlikely(anyv_checking))
		anyv_linger_read(request->qp);
	return true;
}

struct served_atomic {
	const struct request *request;
	uint64_t operand, *answer;
};

/* The answer is put by first, so each try takes effect only if the word still gives that answer. */
static ANYV_SHIELDED void apply_atomic(_Atomic uint64_t *word, void *context)
{
	const struct served_atomic *atomic = context;
	const struct anyv_packet *packet = atomic->request->packet;
	enum anyv_operation operation = packet->opcode & ANYV_OPERATION_MASK;
	struct anyv_qp *qp = atomic->request->qp;
	uint64_t found = anyv_load(word);

	do {
		anyv_store(&qp->shared->parting_value, found);
		anyv_responder_put_by(qp,
				      operation == ANYV_ATOMIC_WRITE ? ANYV_READ_RESPONSE_ONLY
								     : ANYV_ATOMIC_ACKNOWLEDGE,
				      packet->psn);
	} while (!atomic_compare_exchange_strong(
		word, &found,
		anyv_atomic_result(operation, found, atomic->operand, packet->compare)));
	*atomic->answer = found;
}

static bool serve_atomic(const struct request *request)
{
	const struct anyv_packet *packet = request->packet;
	unsigned operation = packet->opcode & ANYV_OPERATION_MASK;
	unsigned needed =
		operation == ANYV_ATOMIC_WRITE ? IBV_ACCESS_REMOTE_WRITE : IBV_ACCESS_REMOTE_ATOMIC;
	struct ibv_sge range = { packet->address, sizeof(uint64_t), packet->rkey };
	struct anyv_resource *resource;
	uint64_t operand = packet->operand;
	enum anyv_cause cause;
	struct anyv_span word;

	if (operation == ANYV_ATOMIC_WRITE) {
		if (packet->length != sizeof(operand) || packet->dma_length != sizeof(operand))
			return refuse_as_malformed(request);
		memcpy(&operand, request->payload, sizeof(operand));
	}
	if (!admit(request, &range, needed, &word))
		return false;
	resource = anyv_resource_take(request->qp, packet, 1);
	if (!resource)
		return false;
	if (anyv_unlikely(anyv_checking) && anyv_linger_takes_atomic(packet))
		cause = anyv_linger_atomic(request->qp, packet, resource, &word);
	else
		cause = anyv_span_operate(
			&word, apply_atomic,
			&(struct served_atomic){ request, operand, &resource->address });
	if (anyv_likely(!cause))
		return true;
	resource->pending = false;
	return refuse(request, ANYV_NAK_ACCESS, cause);
}

static bool serve(struct request *request)
{
	if (anyv_unlikely(request->packet->flags & ANYV_PROVOKING))
		return refuse(request,
			      request->traits & ANYV_IS_WRITE ? ANYV_NAK_ACCESS
							      : ANYV_NAK_INVALID_REQUEST,
			      anyv_because(ANYV_CAUSE_INJECTED,
					   "a completion rule of its sender chose it"));
	if (!check_form(request) || (request->qp->domain && !choose_srq(request)))
		return false;
	if (request->traits & ANYV_STARTS)
		request->responder->offset = 0;
	if (request->traits & ANYV_IS_SEND)
		return serve_send(request);
	if (request->traits & ANYV_IS_WRITE)
		return serve_write(request);
	return request->traits & ANYV_IS_READ ? serve_read(request) : serve_atomic(request);
}

/* Whether the packet is the one to serve now. The others are answered or dropped here. */
static bool check_sequence(const struct request *request, uint32_t expected)
{
	uint32_t ahead = (request->packet->psn - expected) & ANYV_PSN_MASK;
	struct anyv_responder *responder = request->responder;
	struct anyv_qp *qp = request->qp;

	if (!anyv_qp_is_reliable(qp)) {
		/* A gap costs the message that it falls in, and any first packet starts afresh. */
		if (ahead || (request->traits & ANYV_STARTS))
			responder->message = 0;
		return responder->message || (request->traits & ANYV_STARTS);
	}
	if (ahead)
		anyv_qp_count(qp, ahead < HALF_PSN_SPACE ? ANYV_INCIDENT_OUT_OF_SEQUENCE
							 : ANYV_INCIDENT_DUPLICATE);
	if (!ahead) {
		responder->awaiting_resend = false;
	} else if (ahead < HALF_PSN_SPACE) {
		if (!responder->awaiting_resend)
			anyv_responder_acknowledge(qp, ANYV_NAK_SEQUENCE, expected);
		responder->awaiting_resend = true;
	} else if (request->traits & (ANYV_IS_READ | ANYV_IS_ATOMIC)) {
		anyv_resource_repeat(qp, request->packet);
	} else if (!responder->ack_due) {
		anyv_responder_acknowledge(qp, ANYV_ACK_NO_CREDITS, expected - 1);
	}
	return !ahead;
}

static void count_served(const struct request *request)
{
	uint32_t traits = request->traits;
	struct anyv_requests *kind =
		&request->qp->counts->served[traits & ANYV_IS_SEND    ? ANYV_REQUEST_SEND
					     : traits & ANYV_IS_WRITE ? ANYV_REQUEST_WRITE
					     : traits & ANYV_IS_READ  ? ANYV_REQUEST_READ
								      : ANYV_REQUEST_ATOMIC];

	kind->count += !!(traits & ANYV_STARTS);
	kind->more_packets += request->psns - !!(traits & ANYV_STARTS);
	kind->bytes += traits & ANYV_IS_READ	 ? request->packet->dma_length
		       : traits & ANYV_IS_ATOMIC ? sizeof(uint64_t)
						 : request->packet->length;
}

void anyv_responder_establish(struct anyv_qp *qp)
{
	qp->transport->responder.established = true;
	anyv_lock(&qp->lock);
	if (anyv_qp_state(qp) == IBV_QPS_RTR) {
		anyv_qp_raise(qp, IBV_EVENT_COMM_EST);
		anyv_qp_open_to_peers(qp);
	}
	anyv_unlock(&qp->lock);
}

/* The acknowledgement goes first, so that the peer's send completes before its FIN arrives. */
static void start_rendezvous(struct anyv_qp *qp)
{
	bool waiting;

	anyv_lock(&qp->lock);
	waiting = qp->sq.started != qp->sq.tail;
	anyv_unlock(&qp->lock);
	if (!waiting)
		return;
	anyv_responder_reply(qp);
	anyv_lock(&qp->lock);
	anyv_requester_run(qp);
	anyv_unlock(&qp->lock);
}

void anyv_responder_receive(struct anyv_qp *qp, const struct anyv_packet *packet,
			    const void *payload)
{
	struct anyv_responder *responder = &qp->transport->responder;
	struct request request = {
		qp, responder, packet, payload, anyv_opcode_traits(packet->opcode), 1
	};
	bool served;

	if (anyv_unlikely(responder->withheld) && !anyv_linger_finish(qp))
		return;
	if (!check_sequence(&request, (uint32_t)anyv_load(&qp->shared->expected)))
		return;
	if (!responder->established)
		anyv_responder_establish(qp);
	served = serve(&request);
	if (!served && anyv_qp_is_reliable(qp))
		return;
	/* Releases the effects to a peer that goes on directly from this PSN. It must not while a
	 * receive is held, as UC does for the next message when one was cut short. */
	anyv_release(&qp->shared->expected,
		     anyv_psn_word(qp->held ? 0 : qp->epoch, packet->psn + request.psns));
	if (!served)
		return;
	count_served(&request);
	responder->offset += packet->length;
	responder->message =
		request.traits & ANYV_ENDS ? 0 : request.traits & (ANYV_IS_SEND | ANYV_IS_WRITE);
	responder->msn += !responder->message;
	/* The program may close the QP as soon as it sees this, so the answers wait no longer. */
	if (anyv_unlikely(responder->silent_until) && !responder->message && !responder->withheld &&
	    !(request.traits & ANYV_IS_READ))
		responder->silent_until = 0;
	/* A response acknowledges what came before it, and goes at once, ahead of later writes. */
	if (request.traits & (ANYV_IS_READ | ANYV_IS_ATOMIC)) {
		responder->ack_due = false;
		if (!anyv_responder_reply(qp))
			anyv_up.reply_soon(qp);
	} else if (anyv_qp_is_reliable(qp) && ((packet->flags & ANYV_ACK_REQUEST) ||
					       responder->ack_due || !responder->message)) {
		anyv_responder_acknowledge(qp, ANYV_ACK_NO_CREDITS, packet->psn);
	}
	if (is_matched(&request) && qp->sq.serves_rendezvous)
		start_rendezvous(qp);
}
