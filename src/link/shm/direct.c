#include "link/shm/direct.h"

#include "link/shm/control.h"
#include "link/shm/copy.h"
#include "link/shm/outbox.h"
#include "transport/transport.h"

#include <sys/syscall.h>

/* How far ahead cache lines are fetched that the other process had last. */
enum { SLOTS_AHEAD = 4, RECEIVES_AHEAD = 6 };

struct operation {
	struct anyv_qp *qp;
	const struct anyv_send *send;
	unsigned traits, remote_access;
	uint32_t length;
	bool datagram;
	struct anyv_peer *peer;
	struct anyv_shared_qp *target;
	uint32_t epoch;
	struct anyv_spans *local, *remote;
};

static uint64_t psn_word(const struct operation *operation, uint32_t psn)
{
	return (uint64_t)operation->epoch << 32 | (psn & ANYV_PSN_MASK);
}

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
	       anyv_acquire(&target->expected) ==
		       psn_word(operation, qp->transport->requester.next_psn);
}

/* Fails only if this process was stopped here while the target was reset. */
static bool advance_psn(const struct operation *operation)
{
	struct anyv_requester *requester = &operation->qp->transport->requester;
	uint32_t next = requester->next_psn +
			anyv_packet_count(operation->length, operation->qp->attr.path_mtu);
	uint64_t expected = psn_word(operation, requester->next_psn);

	if (!operation->datagram &&
	    !atomic_compare_exchange_strong(&operation->target->expected, &expected,
					    psn_word(operation, next)))
		return false;
	requester->next_psn = next;
	return true;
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

/* Whether a slot that the peer has yet to scatter may be bound for the same bytes. */
static bool would_overtake(const struct operation *operation)
{
	struct anyv_peer *peer = operation->peer;

	for (unsigned i = 0; i < operation->remote->count; i++) {
		const struct anyv_span *span = &operation->remote->at[i];

		if (span->address < peer->undelivered_end &&
		    span->address + span->length > peer->undelivered_start)
			return !anyv_outbox_is_consumed(peer, peer->undelivered_until);
	}
	return false;
}

static void note_undelivered(const struct operation *operation)
{
	struct anyv_peer *peer = operation->peer;

	for (unsigned i = 0; i < operation->remote->count; i++) {
		const struct anyv_span *span = &operation->remote->at[i];

		if (span->address < peer->undelivered_start || !peer->undelivered_end)
			peer->undelivered_start = span->address;
		peer->undelivered_end =
			ANYV_MAX(peer->undelivered_end, span->address + span->length);
	}
	peer->undelivered_until = peer->produced.slots + 1;
}

static enum anyv_outcome copy(const struct operation *operation)
{
	if (!operation->length)
		return ANYV_DONE;
	if (!operation->peer->can_copy || would_overtake(operation))
		return ANYV_USE_PACKETS;
	anyv_store(&operation->peer->lane->copying_for,
		   (uint64_t)operation->peer->mark << 32 | operation->target->qpn);
	return anyv_peer_copy(operation->peer,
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

static bool cq_has_room(struct anyv_shared_cq *cq)
{
	uint32_t reserved = anyv_load(&cq->reserved), room;

	if (anyv_likely((int32_t)(anyv_load(&cq->seen_room) - reserved) > 0))
		return true;
	room = anyv_load(&cq->room);
	anyv_store(&cq->seen_room, room);
	return (int32_t)(room - reserved) > 0;
}

/* A datagram's receive is checked on delivery, since its sender learns nothing of a failure. */
static enum anyv_outcome claim_receive(struct operation *operation, struct anyv_shared_rq *rq,
				       struct anyv_claim *claim)
{
	struct anyv_arena *arena = operation->peer->arena;
	struct anyv_access access = { arena, operation->target->receive_pd, 0,
				      ANYV_LOCAL_WRITE | ANYV_KEY_DIRECT };

	do {
		if (!anyv_rq_peek(arena, rq, claim))
			return ANYV_NOT_READY;
		if (anyv_claim_crosses_limit(rq, claim) ||
		    ((operation->traits & ANYV_SENDS) && !operation->datagram &&
		     anyv_spans_resolve(operation->remote, &access, claim->receive->sges,
					claim->receive->num_sge, 0, operation->length)))
			return ANYV_USE_PACKETS;
	} while (!anyv_rq_claim(rq, claim));
	return ANYV_DONE;
}

static void ask_for_recovery(struct anyv_peer *peer)
{
	anyv_control_send(peer, (struct anyv_control){ .type = ANYV_RECOVER }, -1);
}

static ANYV_OUT_OF_LINE void announce(struct anyv_peer *peer, struct anyv_shared_cq *cq,
				      bool solicited)
{
	uint32_t arming;

	/* Pairs with the fence in anyv_cq_arm(): the program sees the slot, or we see it armed. */
	anyv_full_fence();
	arming = anyv_load(&cq->arming);
	if (anyv_arming_covers(arming, solicited) && anyv_load(&cq->moderated)) {
		anyv_outbox_ring(peer);
		return;
	}
	do {
		if (!anyv_arming_covers(arming, solicited))
			return;
	} while (!atomic_compare_exchange_weak(&cq->arming, &arming, ANYV_NOTIFYING));
	if (peer->channel != cq->channel || peer->channel_fd < 0) {
		if (peer->channel_fd >= 0)
			syscall(SYS_close, peer->channel_fd);
		peer->channel = cq->channel;
		peer->channel_fd = anyv_channel_open(anyv_load(&peer->ready), cq->channel);
	}
	if (peer->channel_fd < 0) {
		ask_for_recovery(peer);
		return;
	}
	anyv_channel_signal(peer->channel_fd, cq->token);
	atomic_compare_exchange_strong(&cq->arming, &(uint32_t){ ANYV_NOTIFYING }, ANYV_UNARMED);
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
		note_undelivered(operation);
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

/* Only in a stream: a peer that answers each message also looks at the slot after it, and would
 * miss that line if we had taken it. And only posted receives, whose lines the owner is done with.
 */
static void prefetch(struct anyv_peer *peer, struct anyv_shared_rq *rq,
		     const struct anyv_claim *claim)
{
	uint32_t unanswered = anyv_load(&peer->unanswered);

	anyv_store(&peer->unanswered, unanswered + 1);
	if (unanswered >= SLOTS_AHEAD)
		__builtin_prefetch(
			&peer->lane->slots[(peer->produced.slots + SLOTS_AHEAD) % ANYV_LANE_SLOTS],
			1);
	if (!rq->order && anyv_load(&rq->seen_tail) - (uint32_t)claim->head > 2 * RECEIVES_AHEAD)
		__builtin_prefetch(anyv_arena_at(
			peer->arena,
			rq->receives + ((claim->index + RECEIVES_AHEAD) & rq->mask) * rq->stride));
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
	if (operation->length > ANYV_LANE_MAX_PAYLOAD)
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
	if (!cq_has_room(cq))
		outcome = ANYV_USE_PACKETS;
	else if (flags & ANYV_SLOT_IN_PLACE)
		outcome = copy(operation);
	if (outcome != ANYV_DONE || !advance_psn(operation)) {
		if (!anyv_rq_unclaim(rq, &claim))
			ask_for_recovery(peer);
		return outcome == ANYV_DONE ? ANYV_USE_PACKETS : outcome;
	}
	atomic_fetch_add_explicit(&cq->reserved, 1, memory_order_relaxed);
	publish(operation, claim.index, flags, size);
	prefetch(peer, rq, &claim);
	if (cq->channel)
		announce(peer, cq, flags & ANYV_SLOT_SOLICITED);
	return ANYV_DONE;
}

/* `opcode` and `datagram` repeat what the request and the QP say, so that they can be constants. */
static enum anyv_outcome execute(struct anyv_qp *qp, const struct anyv_send *send,
				 anyv_member member, struct anyv_shortage *shortage,
				 enum ibv_wr_opcode opcode, bool datagram)
{
	enum anyv_outcome outcome = ANYV_USE_PACKETS;
	struct anyv_spans local, remote;
	struct operation operation = { .qp = qp,
				       .send = send,
				       .traits = anyv_send_kinds[opcode].traits,
				       .remote_access = anyv_send_kinds[opcode].remote_access,
				       .length = (uint32_t)send->length,
				       .datagram = datagram,
				       .local = &local,
				       .remote = &remote };

	if (send->length > ANYV_MAX_MESSAGE || (operation.traits & ANYV_LOCAL) ||
	    opcode == IBV_WR_SEND_WITH_INV ||
	    anyv_send_resolve(qp, send, 0, operation.length, &local) || !anyv_member_alive(member))
		return ANYV_USE_PACKETS;
	operation.peer = anyv_peer_enter(member);
	if (!operation.peer)
		return ANYV_PARKED;
	if (find_target(&operation))
		outcome = operation.traits & (ANYV_SENDS | ANYV_WITH_IMMEDIATE)
				  ? use_receive(&operation, shortage)
				  : access_memory(&operation);
	anyv_peer_leave(operation.peer);
	return outcome;
}

/* The same code, compiled once more for each of the commonest requests. */
ANYV_OUT_OF_LINE ANYV_FLATTEN enum anyv_outcome anyv_direct_execute(struct anyv_qp *qp,
								    const struct anyv_send *send,
								    anyv_member member,
								    struct anyv_shortage *shortage)
{
	bool datagram = qp->verbs.qp_type == IBV_QPT_UD;

	if (send->opcode == IBV_WR_SEND && !datagram && send->num_sge == 1 &&
	    send->length - 1 < ANYV_SHORT_PAYLOAD)
		return execute(qp, send, member, shortage, IBV_WR_SEND, false);
	if (send->opcode == IBV_WR_RDMA_WRITE && send->num_sge == 1 && send->length)
		return execute(qp, send, member, shortage, IBV_WR_RDMA_WRITE, false);
	return execute(qp, send, member, shortage, send->opcode, datagram);
}
