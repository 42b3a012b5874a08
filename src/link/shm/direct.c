#include "link/shm/direct.h"

#include "base/settings.h"
#include "link/shm/chain.h"
#include "link/shm/offer.h"
#include "link/shm/target.h"

struct operation {
	struct anyv_qp *qp;
	const struct anyv_send *send;
	unsigned traits, remote_access;
	uint32_t length;
	bool datagram;
	bool prefers_lane; /* though it is longer than ANYV_LANE_MAX_PAYLOAD */
	struct anyv_peer *peer;
	struct anyv_shared_qp *target;
	uint32_t epoch;
	struct anyv_spans *local, *remote;
};

/* Whether the target would accept the first packet of this request. */
static bool find_target(struct operation *operation)
{
	const struct anyv_qp *qp = operation->qp;
	const struct anyv_send *send = operation->send;
	struct anyv_shared_qp *target = anyv_peer_find_qp(
		operation->peer, operation->datagram ? send->datagram.qpn : qp->attr.dest_qp_num);
	unsigned needed = operation->remote_access;

	operation->target = target;
	if (!target || anyv_acquire(&operation->peer->arena->barred) ||
	    !(operation->epoch = anyv_acquire(&target->open)) ||
	    target->type != qp->verbs.qp_type ||
	    !anyv_pkeys_match(anyv_load(&target->pkey), qp->pkey))
		return false;
	if (operation->datagram)
		return anyv_load(&target->qkey) == send->datagram.qkey &&
		       target->lid == send->datagram.path.dlid &&
		       operation->length <= anyv_qp_mtu(qp);
	return target->dest_qpn == qp->verbs.qp_num && target->lid == qp->path.dlid &&
	       (anyv_load(&target->access) & needed) == needed &&
	       (target->mtu == anyv_qp_mtu(qp) ||
		operation->length <= ANYV_MIN(target->mtu, anyv_qp_mtu(qp))) &&
	       anyv_target_expects(target, operation->epoch, qp);
}

static bool advance_psn(const struct operation *operation)
{
	const struct anyv_qp *qp = operation->qp;
	uint32_t packets = anyv_packet_count(operation->length, qp->attr.path_mtu);

	if (!operation->datagram)
		return anyv_target_advance(operation->target, operation->epoch, qp, packets);
	qp->transport->requester.next_psn += packets;
	return true;
}

/* Records what find_target() has checked, unless the connection needs more than plan.c does. */
static ANYV_OUT_OF_LINE void make_plan(struct anyv_qp *qp, struct anyv_peer *peer,
				       struct anyv_shared_qp *target, uint32_t epoch)
{
	struct anyv_arena *arena = peer->arena;
	struct anyv_shared_cq *cq = anyv_arena_at(arena, target->cq);
	uint16_t pkey = anyv_load(&target->pkey);

	if (target->mtu != anyv_qp_mtu(qp) || cq->timestamps || anyv_settings()->check ||
	    !anyv_pkeys_match(pkey, qp->pkey))
		return;
	qp->plan = (struct anyv_plan){ .member = anyv_load(&peer->ready),
				       .epoch = epoch,
				       .offset = (uint32_t)((char *)target - (char *)arena),
				       .pkey = pkey,
				       .sends_by = peer,
				       .listing = &arena->qps[target->qpn % ANYV_QPN_INDEXES],
				       .target = target,
				       .rq = anyv_arena_at(arena, target->rq),
				       .cq = cq };
}

static bool resolve_remote(struct operation *operation)
{
	const struct anyv_send *send = operation->send;
	struct anyv_access access = { operation->peer->arena, operation->target->pd,
				      operation->target->qpn,
				      ANYV_KEY_VALID | ANYV_KEY_DIRECT | operation->remote_access };
	struct ibv_sge range = { send->remote.address, operation->length, send->remote.rkey };

	operation->remote->count = operation->length != 0;
	return !operation->length || !anyv_span_resolve(operation->remote->at, &access, &range);
}

static bool would_overtake(const struct operation *operation)
{
	for (unsigned i = 0; i < operation->remote->count; i++)
		if (anyv_outbox_would_overtake(operation->peer, &operation->remote->at[i]))
			return true;
	return false;
}

static enum anyv_outcome copy(const struct operation *operation)
{
	const struct anyv_shared_qp *target =
		operation->traits & ANYV_SENDS ? NULL : operation->target;
	enum anyv_outcome outcome;

	if (!operation->length)
		return ANYV_DONE;
	/* First, since packets would store such a write again. */
	if (anyv_unlikely(operation->peer->offers.overdue_qpn) &&
	    anyv_offer_is_overdue(operation->peer, target, operation->qp->epoch, &outcome))
		return outcome;
	if (!operation->peer->can_copy || would_overtake(operation))
		return ANYV_USE_PACKETS;
	anyv_store(&operation->peer->lane->copying_for,
		   anyv_copy_tag(operation->peer->mark, operation->target->qpn));
	return anyv_peer_copy(operation->peer, target,
			      operation->traits & ANYV_READS ? ANYV_FROM_PEER : ANYV_TO_PEER,
			      operation->local, operation->remote);
}

static enum anyv_outcome apply_atomic(const struct operation *operation)
{
	const struct anyv_send *send = operation->send;
	const struct anyv_span *span = operation->remote->at;
	uint64_t value = 0;
	void *word;

	if (operation->length != sizeof(value) ||
	    (send->remote.address | span->address) % sizeof(value) || !operation->peer->can_copy ||
	    would_overtake(operation) || !(word = anyv_peer_reach(operation->peer, span, true)))
		return ANYV_USE_PACKETS;
	if (send->opcode == IBV_WR_ATOMIC_WRITE) {
		anyv_spans_gather(operation->local, &value);
		anyv_atomic_apply(word, ANYV_ATOMIC_WRITE, value, 0);
		return ANYV_DONE;
	}
	if (send->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
		value = anyv_atomic_apply(word, ANYV_FETCH_ADD, send->remote.compare_add, 0);
	else
		value = anyv_atomic_apply(word, ANYV_COMPARE_SWAP, send->remote.swap,
					  send->remote.compare_add);
	anyv_spans_scatter(operation->local, &value, true);
	return ANYV_DONE;
}

static enum anyv_outcome access_memory(struct operation *operation)
{
	enum anyv_outcome outcome;

	if (!resolve_remote(operation))
		return ANYV_USE_PACKETS;
	outcome = operation->traits & ANYV_ATOMIC ? apply_atomic(operation) : copy(operation);
	return outcome == ANYV_DONE && !advance_psn(operation) ? ANYV_USE_PACKETS : outcome;
}

static bool resolve_receive(struct operation *operation, const struct anyv_claim *claim)
{
	struct anyv_access access = { operation->peer->arena, operation->target->receive_pd, 0,
				      ANYV_LOCAL_WRITE | ANYV_KEY_DIRECT };
	unsigned count = anyv_claim_num_sge(claim);
	struct ibv_sge sges[ANYV_MAX_SGE];

	for (unsigned i = 0; i < count; i++)
		sges[i] = anyv_claim_sge(claim, i);
	return !anyv_spans_resolve(operation->remote, &access, sges, count, 0, operation->length);
}

/* A datagram's receive is checked on delivery, since its sender learns nothing of a failure. */
static enum anyv_outcome claim_receive(struct operation *operation, struct anyv_shared_rq *rq,
				       struct anyv_claim *claim)
{
	do {
		if (!anyv_rq_peek(operation->peer->arena, rq, claim))
			return ANYV_NOT_READY;
		if (anyv_claim_crosses_limit(rq, claim) ||
		    ((operation->traits & ANYV_SENDS) && !operation->datagram &&
		     !resolve_receive(operation, claim)))
			return ANYV_USE_PACKETS;
	} while (!anyv_rq_claim(rq, claim));
	return ANYV_DONE;
}

static void publish(const struct operation *operation, uint32_t index, unsigned flags,
		    uint32_t size)
{
	const struct anyv_send *send = operation->send;
	struct anyv_peer *peer = operation->peer;
	struct anyv_slot *slot = anyv_outbox_slot(peer);
	char *payload = size ? anyv_outbox_record(peer, size) : slot->message.payload;

	if (flags & ANYV_SLOT_PREFACE) {
		struct anyv_preface *preface = (void *)payload;

		if (operation->datagram)
			preface->path = send->datagram.path;
		preface->timestamp = flags & ANYV_SLOT_TIMED ? anyv_now() : 0;
		payload += sizeof(*preface);
	}
	if (!(flags & ANYV_SLOT_IN_PLACE)) {
		for (unsigned i = 0; i < operation->remote->count; i++)
			anyv_outbox_note_undelivered(peer, &operation->remote->at[i],
						     peer->produced.slots + 1);
		anyv_spans_gather(operation->local, payload);
	}
	slot->message.qpn = operation->target->qpn;
	slot->message.epoch = operation->epoch;
	slot->message.index = index;
	slot->message.length = operation->length;
	slot->message.src_qpn = operation->qp->verbs.qp_num;
	slot->message.immediate = send->immediate;
	slot->message.destination = operation->remote->count == 1 && !(flags & ANYV_SLOT_IN_PLACE)
					    ? operation->remote->at[0].address
					    : 0;
	anyv_outbox_publish(peer, flags, size);
}

static unsigned slot_flags(const struct operation *operation, const struct anyv_shared_cq *cq)
{
	unsigned flags = 0;

	if (operation->datagram)
		flags |= ANYV_SLOT_DATAGRAM | ANYV_SLOT_PREFACE;
	if (cq->timestamps)
		flags |= ANYV_SLOT_TIMED | ANYV_SLOT_PREFACE;
	if (operation->traits & ANYV_WRITES)
		flags |= ANYV_SLOT_IS_WRITE | ANYV_SLOT_IN_PLACE;
	if (operation->length > ANYV_LANE_MAX_PAYLOAD && !operation->prefers_lane)
		flags |= ANYV_SLOT_IN_PLACE;
	if (operation->traits & ANYV_WITH_IMMEDIATE)
		flags |= ANYV_SLOT_IMMEDIATE;
	if (operation->send->flags & IBV_SEND_SOLICITED)
		flags |= ANYV_SLOT_SOLICITED;
	return flags;
}

static enum anyv_outcome use_receive(struct operation *operation, struct anyv_shortage *shortage)
{
	struct anyv_peer *peer = operation->peer;
	struct anyv_shared_rq *rq = anyv_arena_at(peer->arena, operation->target->rq);
	struct anyv_shared_cq *cq = anyv_arena_at(peer->arena, operation->target->cq);
	unsigned flags = slot_flags(operation, cq);
	uint32_t carried = flags & ANYV_SLOT_IN_PLACE ? 0 : operation->length, size = 0;
	struct anyv_claim claim;
	enum anyv_outcome outcome;

	if ((flags & ANYV_SLOT_PREFACE) || carried > ANYV_SHORT_PAYLOAD)
		size = anyv_record_size(flags & ANYV_SLOT_PREFACE, carried);
	operation->remote->count = 0;
	if ((operation->traits & ANYV_WRITES) && !resolve_remote(operation))
		return ANYV_USE_PACKETS;
	if (!anyv_outbox_has_room(peer, size))
		return ANYV_PARKED;
	outcome = claim_receive(operation, rq, &claim);
	if (outcome != ANYV_DONE) {
		*shortage = (struct anyv_shortage){ anyv_load(&operation->target->min_rnr_timer),
						    rq->mask + 1 };
		return outcome;
	}
	if (!anyv_target_has_room(cq))
		outcome = ANYV_USE_PACKETS;
	else if (flags & ANYV_SLOT_IN_PLACE)
		outcome = copy(operation);
	if (outcome != ANYV_DONE || !advance_psn(operation)) {
		anyv_target_unclaim(peer, rq, claim.head);
		return outcome == ANYV_DONE ? ANYV_USE_PACKETS : outcome;
	}
	atomic_fetch_add_explicit(&cq->reserved, 1, memory_order_relaxed);
	publish(operation, claim.index, flags, size);
	anyv_target_prefetch(peer, rq, &claim, size);
	if (cq->channel)
		anyv_target_announce(peer, cq, flags & ANYV_SLOT_SOLICITED);
	return ANYV_DONE;
}

static enum anyv_outcome send_or_notify(struct operation *operation, struct anyv_shortage *shortage)
{
	struct anyv_medium *medium = &operation->peer->medium;
	bool is_medium = (operation->traits & ANYV_SENDS) &&
			 operation->length > ANYV_LANE_MAX_PAYLOAD &&
			 operation->length <= ANYV_LONGEST_MEDIUM_SEND;
	enum anyv_outcome outcome;

	operation->prefers_lane = is_medium && anyv_medium_begin(medium);
	outcome = use_receive(operation, shortage);
	if (is_medium)
		anyv_medium_end(medium, operation->length, outcome);
	return outcome;
}

ANYV_OUT_OF_LINE ANYV_FLATTEN enum anyv_outcome anyv_direct_execute(struct anyv_qp *qp,
								    const struct anyv_send *send,
								    anyv_member member,
								    struct anyv_shortage *shortage)
{
	enum anyv_outcome outcome;
	struct anyv_spans local, remote;
	unsigned chained = 0;
	struct operation operation = { .qp = qp,
				       .send = send,
				       .traits = anyv_send_traits(send),
				       .remote_access = anyv_send_kinds[send->opcode].remote_access,
				       .length = (uint32_t)send->length,
				       .datagram = qp->verbs.qp_type == IBV_QPT_UD,
				       .local = &local,
				       .remote = &remote };

	if (send->length > ANYV_MAX_MESSAGE || (operation.traits & ANYV_LOCAL) ||
	    send->opcode == IBV_WR_SEND_WITH_INV ||
	    anyv_send_resolve(qp, send, 0, operation.length, &local) || !anyv_member_alive(member))
		return ANYV_USE_PACKETS;
	operation.peer = anyv_peer_enter(member);
	if (!operation.peer)
		return ANYV_PARKED;
	if (!find_target(&operation))
		outcome = ANYV_USE_PACKETS;
	else if (operation.traits & (ANYV_SENDS | ANYV_WITH_IMMEDIATE))
		outcome = send_or_notify(&operation, shortage);
	else if (qp->sq.tail - qp->sq.done > 1 &&
		 (chained = anyv_chain_execute(qp, operation.peer, operation.target,
					       operation.epoch)))
		outcome = ANYV_DONE;
	else
		outcome = access_memory(&operation);
	if (outcome == ANYV_PARKED && !operation.peer->offers.overdue_owner &&
	    operation.peer->offers.overdue_qpn == operation.target->qpn)
		operation.peer->offers.overdue_owner = qp->epoch;
	if (outcome == ANYV_DONE && qp->verbs.qp_type == IBV_QPT_RC &&
	    (qp->plan.epoch != operation.epoch ||
	     qp->plan.pkey != anyv_load(&operation.target->pkey)))
		make_plan(qp, operation.peer, operation.target, operation.epoch);
	anyv_peer_leave(operation.peer);
	/* The caller completes one request, which is then the last of the chain. */
	for (; chained > 1; chained--)
		anyv_sq_complete(qp);
	return outcome;
}
