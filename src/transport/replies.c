/* What the responder sends: READ and atomic responses in order, then one acknowledgement. */
#include "transport/linger.h"
#include "transport/roles.h"

#include <stdlib.h>

void anyv_responder_acknowledge(struct anyv_qp *qp, uint8_t syndrome, uint32_t psn)
{
	struct anyv_responder *responder = &qp->transport->responder;

	responder->ack_due = true;
	responder->syndrome = syndrome;
	responder->cause = 0;
	responder->ack_psn = psn;
	anyv_up.reply_soon(qp);
}

static struct anyv_resource *resource_at(const struct anyv_responder *responder, uint32_t position)
{
	return &responder->resources[position & (responder->depth - 1)];
}

struct anyv_resource *anyv_resource_take(struct anyv_qp *qp, const struct anyv_packet *request,
					 uint32_t packets)
{
	struct anyv_responder *responder = &qp->transport->responder;
	uint32_t allowed = qp->attr.max_dest_rd_atomic;
	struct anyv_resource *resource;

	if (responder->depth < allowed) {
		free(responder->resources);
		responder->resources = calloc(anyv_power_of_two_above(allowed), sizeof(*resource));
		responder->depth = responder->resources ? anyv_power_of_two_above(allowed) : 0;
		responder->serving = responder->taken;
		/* As if the request were lost: it will come again. */
		if (!responder->resources)
			return NULL;
	}
	resource = anyv_responder_has_resources(qp->shared, request->reads_ahead + 1)
			   ? resource_at(responder, responder->taken)
			   : NULL;
	if (!resource || (resource->pending && !resource->repeated)) {
		anyv_responder_refuse(
			qp, request->psn, ANYV_NAK_INVALID_REQUEST,
			anyv_because(ANYV_CAUSE_READ_DEPTH, "max_dest_rd_atomic is %u", allowed));
		return NULL;
	}
	*resource = (struct anyv_resource){ .first_psn = request->psn,
					    .packets = packets,
					    .operation = request->opcode & ANYV_OPERATION_MASK,
					    .pending = true,
					    .psn = request->psn,
					    .msn = responder->msn + 1 };
	if (++responder->taken - responder->serving > responder->depth)
		responder->serving++;
	return resource;
}

/* A repeated READ may start part-way, and reads memory again. A repeated atomic does nothing. */
void anyv_resource_repeat(struct anyv_qp *qp, const struct anyv_packet *request)
{
	struct anyv_responder *responder = &qp->transport->responder;

	for (uint32_t age = 1; age <= responder->depth; age++) {
		struct anyv_resource *resource = resource_at(responder, responder->taken - age);
		uint32_t skipped = (request->psn - resource->first_psn) & ANYV_PSN_MASK;

		if (skipped >= resource->packets ||
		    resource->operation != (request->opcode & ANYV_OPERATION_MASK))
			continue;
		if (resource->operation == ANYV_READ_REQUEST) {
			if (anyv_packet_count(request->dma_length, qp->attr.path_mtu) >
			    resource->packets - skipped)
				return;
			resource->address = request->address;
			resource->length = request->dma_length;
			resource->rkey = request->rkey;
		}
		resource->psn = request->psn;
		resource->pending = resource->repeated = true;
		resource->started = false;
		if (age > responder->taken - responder->serving)
			responder->serving = responder->taken - age;
		anyv_up.reply_soon(qp);
		return;
	}
}

static struct anyv_packet response(const struct anyv_qp *qp, enum anyv_operation operation,
				   uint32_t psn, uint32_t msn)
{
	struct anyv_packet packet = anyv_packet_for(qp, operation, psn);

	packet.syndrome = ANYV_ACK_NO_CREDITS;
	packet.msn = msn & ANYV_PSN_MASK;
	return packet;
}

/* The key is checked for each packet, since it may have gone while the answer waited. */
static bool resolve_next(struct anyv_qp *qp, struct anyv_resource *resource, uint32_t length,
			 struct anyv_spans *source)
{
	struct anyv_access access = { anyv_own_arena(), resource->pd, qp->verbs.qp_num,
				      ANYV_KEY_VALID | IBV_ACCESS_REMOTE_READ };
	struct ibv_sge range = { resource->address, length, resource->rkey };
	enum anyv_cause cause = anyv_spans_resolve(source, &access, &range, 1, 0, length);

	if (!cause)
		cause = anyv_spans_make_plain(source, length);
	/* A duplicate may be stale, and the program entitled to have dropped the key. */
	if (cause && !resource->repeated)
		anyv_responder_refuse(qp, resource->psn, ANYV_NAK_ACCESS, cause);
	return !cause;
}

/* Sends one packet of the answer. False if there is no room. */
static bool answer(struct anyv_qp *qp, struct anyv_resource *resource)
{
	uint32_t length = ANYV_MIN(resource->length, anyv_qp_mtu(qp));
	bool last = length == resource->length;
	enum anyv_operation operation =
		resource->started ? (last ? ANYV_READ_RESPONSE_LAST : ANYV_READ_RESPONSE_MIDDLE)
				  : (last ? ANYV_READ_RESPONSE_ONLY : ANYV_READ_RESPONSE_FIRST);
	struct anyv_packet packet;
	struct anyv_spans source;

	if (resource->operation == ANYV_COMPARE_SWAP || resource->operation == ANYV_FETCH_ADD)
		operation = ANYV_ATOMIC_ACKNOWLEDGE;
	packet = response(qp, operation, resource->psn, resource->msn);
	packet.operand = operation == ANYV_ATOMIC_ACKNOWLEDGE ? resource->address : 0;
	packet.length = length;
	if (!resolve_next(qp, resource, length, &source)) {
		resource->pending = false;
		return true;
	}
	if (!anyv_up.send(qp, NULL, &packet, &source))
		return false;
	resource->address += length;
	resource->length -= length;
	resource->psn++;
	resource->started = true;
	resource->pending = !last;
	return true;
}

static bool owes_fatal_nak(const struct anyv_responder *responder)
{
	return responder->ack_due && responder->syndrome > ANYV_NAK_SEQUENCE;
}

static bool send_answers(struct anyv_qp *qp)
{
	struct anyv_responder *responder = &qp->transport->responder;

	for (unsigned budget = ANYV_READ_CHUNK; responder->serving != responder->taken;) {
		struct anyv_resource *resource = resource_at(responder, responder->serving);

		if (!resource->pending)
			responder->serving++;
		else if (!budget-- || !answer(qp, resource))
			return false;
	}
	return true;
}

bool anyv_responder_reply(struct anyv_qp *qp)
{
	struct anyv_responder *responder = &qp->transport->responder;
	bool done;

	if (anyv_unlikely(responder->silent_until) && !anyv_linger_is_over(qp))
		return false;
	/* A QP in error reads no more memory, except for the requests ahead of the one it refused.
	 */
	done = !(anyv_qp_receives(qp) || owes_fatal_nak(responder)) || send_answers(qp);

	if (done && responder->ack_due) {
		struct anyv_packet packet =
			response(qp, ANYV_ACKNOWLEDGE, responder->ack_psn, responder->msn);

		packet.syndrome = responder->syndrome;
		packet.cause = responder->cause;
		done = anyv_up.send(qp, NULL, &packet, NULL);
		responder->ack_due = !done;
	}
	anyv_up.flush();
	return done;
}
