#include "link/xrc/shadow.h"

#include "link/relay.h"

#include <stdlib.h>

#define RETRY_DELAY (100 * ANYV_US)

enum { MAX_BACKLOG = 64 };

struct shadow {
	struct anyv_node node, owing;
	struct anyv_qp *qp;
	anyv_member owner;
	uint32_t epoch; /* the owner's, which a QP in error would forget */
	uint32_t served;
};

static void report_again(struct anyv_timer *timer)
{
	(void)timer;
	anyv_shadows_report();
}

static struct shadow *find(anyv_member owner, uint32_t qpn)
{
	anyv_list_for_each (node, &anyv_link()->xrc.shadows[qpn % ANYV_SHADOW_BUCKETS]) {
		struct shadow *shadow = ANYV_CONTAINER(node, struct shadow, node);

		if (shadow->owner == owner && shadow->qp->verbs.qp_num == qpn)
			return shadow;
	}
	return NULL;
}

static struct shadow *create(anyv_member owner, const struct anyv_xrc_note *note)
{
	struct shadow *shadow = calloc(1, sizeof(*shadow));

	if (!shadow || anyv_qp_create_shadow(note->qpn, note->domain, &shadow->qp)) {
		free(shadow);
		return NULL;
	}
	shadow->owner = owner;
	shadow->epoch = note->epoch;
	anyv_endpoint_of(shadow->qp)->route = (struct anyv_route){ ANYV_ROUTE_OWNER, owner };
	anyv_list_append(&anyv_link()->xrc.shadows[note->qpn % ANYV_SHADOW_BUCKETS], &shadow->node);
	return shadow;
}

/* A receive that it holds for half a message is flushed. */
static void destroy(struct shadow *shadow)
{
	anyv_list_remove(&anyv_link()->xrc.shadows[shadow->qp->verbs.qp_num % ANYV_SHADOW_BUCKETS],
			 &shadow->node);
	anyv_list_remove(&anyv_link()->xrc.owing, &shadow->owing);
	anyv_qp_settle(shadow->qp);
	anyv_qp_release(shadow->qp);
	free(shadow);
}

static void serve(struct shadow *shadow, const struct anyv_xrc_note *note, const void *payload)
{
	struct anyv_qp *qp = shadow->qp;

	qp->attr.path_mtu = ANYV_MIN(note->request.path_mtu, IBV_MTU_4096);
	qp->attr.max_dest_rd_atomic = note->request.max_dest_rd_atomic;
	qp->attr.min_rnr_timer = note->request.min_rnr_timer;
	qp->attr.dest_qp_num = note->request.dest_qpn;
	qp->attr.qp_access_flags = note->request.access;
	qp->pkey = note->request.pkey;
	qp->path.dlid = note->request.dlid;
	qp->path.sl = note->request.sl;
	anyv_store(&qp->shared->port, note->request.port % ANYV_PORT_INDEXES);
	anyv_qp_publish(qp);
	if (note->request.takes_over)
		anyv_sequence_adopt(qp, &note->request.sequence);
	anyv_transport_receive(qp, NULL, &note->request.packet, payload);
	shadow->served = note->serial;
	anyv_list_append(&anyv_link()->xrc.owing, &shadow->owing);
}

void anyv_shadow_hear(anyv_member from, const struct anyv_xrc_note *note, const void *payload)
{
	struct shadow *shadow = find(from, note->qpn);

	if (shadow && (note->kind == ANYV_NOTE_RECALL || shadow->epoch != note->epoch)) {
		destroy(shadow);
		shadow = NULL;
	}
	if (note->kind == ANYV_NOTE_REQUEST && (shadow || (shadow = create(from, note))))
		serve(shadow, note, payload);
}

bool anyv_shadow_send(struct anyv_qp *qp, const struct anyv_packet *packet,
		      const struct anyv_spans *payload)
{
	anyv_member owner = anyv_endpoint_of(qp)->route.member;
	struct anyv_xrc_note note = { .kind = ANYV_NOTE_REPLY,
				      .qpn = qp->verbs.qp_num,
				      .epoch = find(owner, qp->verbs.qp_num)->epoch,
				      .request.packet = *packet };
	static char bytes[ANYV_MAX_PAYLOAD]; /* under the loop lock */

	if (anyv_relay_backlog(owner) >= MAX_BACKLOG)
		return false;
	if (payload)
		anyv_spans_gather(payload, bytes);
	anyv_note_send(owner, &note, bytes, packet->length);
	return true;
}

static bool report(const struct shadow *shadow)
{
	const struct anyv_qp *qp = shadow->qp;
	const struct anyv_responder *responder = &qp->transport->responder;
	struct anyv_xrc_note note = {
		.kind = ANYV_NOTE_REPORT,
		.qpn = qp->verbs.qp_num,
		.epoch = shadow->epoch,
		.serial = shadow->served,
		.report = { .sequence = anyv_sequence_of(qp),
			    .in_mid_message = responder->message,
			    .failed = !anyv_qp_receives(qp),
			    .raises = !qp->receive_failed,
			    .event = responder->syndrome == ANYV_NAK_ACCESS
					     ? IBV_EVENT_QP_ACCESS_ERR
				     : responder->syndrome == ANYV_NAK_INVALID_REQUEST
					     ? IBV_EVENT_QP_REQ_ERR
					     : IBV_EVENT_QP_FATAL },
	};

	return anyv_note_send(shadow->owner, &note, NULL, 0) != -ENOMEM;
}

void anyv_shadows_report(void)
{
	anyv_list_for_each (node, &anyv_link()->xrc.owing) {
		struct shadow *shadow = ANYV_CONTAINER(node, struct shadow, owing);

		if (anyv_responder_reply(shadow->qp) && report(shadow))
			anyv_list_remove(&anyv_link()->xrc.owing, node);
	}
	if (anyv_link()->xrc.owing.first)
		anyv_timer_call(&anyv_link()->xrc.reporter, report_again, anyv_now() + RETRY_DELAY);
}

void anyv_shadows_member_died(anyv_member member)
{
	for (unsigned bucket = 0; bucket < ANYV_SHADOW_BUCKETS; bucket++)
		anyv_list_for_each (node, &anyv_link()->xrc.shadows[bucket])
			if (ANYV_CONTAINER(node, struct shadow, node)->owner == member)
				destroy(ANYV_CONTAINER(node, struct shadow, node));
}
