/* Short one-sided requests that wait in the ring for the target to carry them out. The target
 * checks each as it would a packet, and takes a QP's in the order of their PSNs. */
#include "link/shm/direct.h"

#include "device/receive.h"
#include "link/endpoint.h"
#include "transport/admit.h"

enum { LOOKS_PER_CLOCK = 8, RESULTS_AHEAD = 4, STREAM = 8 };

static struct anyv_send *queued_at(const struct anyv_qp *qp, uint32_t index)
{
	return anyv_sq_at(&qp->sq, qp->sq.done + index);
}

static struct anyv_entry *entry_of(const struct anyv_qp *qp, uint32_t index)
{
	return anyv_ring_entry(anyv_direct_of(qp)->target.producer->ring,
			       queued_at(qp, index)->entry);
}

/* A program that has armed its CQ is going to sleep, and would not collect the result. */
static bool may_queue(const struct anyv_qp *qp, const struct anyv_send *send,
		      struct anyv_producer *producer, const struct anyv_span *remote)
{
	const struct anyv_ways *ways = &anyv_local()->ways;

	return (producer->is_served || (ways->always_queues && !producer->distrust)) &&
	       remote->length <= ways->longest_queued && qp->verbs.qp_type == IBV_QPT_RC &&
	       !remote->guarded && !((send->flags & IBV_SEND_FENCE) && qp->sq.queued) &&
	       !(qp->send_cq->channel && anyv_cq_is_armed(qp->send_cq)) &&
	       !anyv_producer_would_overtake(producer, ~(1U << producer->shard), remote);
}

bool anyv_queue_request(struct anyv_qp *qp, struct anyv_send *send, const struct anyv_spans *local,
			const struct anyv_span *remote)
{
	const struct anyv_target *target = &anyv_direct_of(qp)->target;
	struct anyv_producer *producer = target->producer;
	uint32_t length = remote->length, queued = qp->sq.queued;
	uint32_t lines = length > sizeof(producer->ring->entries->rma.payload)
				 ? anyv_lines_for(false, length)
				 : 0;
	struct anyv_entry *entry = anyv_ring_entry(producer->ring, producer->produced);

	if (!may_queue(qp, send, producer, remote) || !anyv_producer_finds_room(producer, lines))
		return false;
	if (!(anyv_send_traits(send) & ANYV_FILLS_BUFFER) &&
	    anyv_unlikely(anyv_spans_gather(local, lines ? anyv_producer_lines(producer, lines)
							 : entry->rma.payload)))
		return false;
	send->first_psn =
		queued ? queued_at(qp, queued - 1)->first_psn + queued_at(qp, queued - 1)->packets
		       : qp->transport->requester.next_psn;
	send->packets = anyv_packet_count(send->length, qp->attr.path_mtu);
	send->entry = producer->produced;
	entry = anyv_producer_begin(producer, ANYV_ENTRY_RMA,
				    (send->flags & IBV_SEND_SOLICITED ? ANYV_ENTRY_SOLICITED : 0U) |
					    (queued >= STREAM && qp->sq.done + queued == qp->sq.tail
						     ? ANYV_ENTRY_STREAMED
						     : 0U),
				    lines);
	anyv_store(&entry->rma.state, ANYV_RMA_QUEUED);
	entry->rma.pinned = true;
	entry->rma.opcode = send->opcode;
	entry->rma.qpn = target->qpn;
	entry->rma.epoch = target->epoch;
	entry->rma.psn = send->first_psn;
	entry->rma.rkey = send->remote.rkey;
	entry->rma.length = length;
	entry->rma.packets = send->packets;
	entry->rma.address = send->remote.address + (send->length - length);
	entry->rma.immediate = send->immediate;
	if ((anyv_send_traits(send) & ANYV_ATOMIC) &&
	    (anyv_send_traits(send) & ANYV_FILLS_BUFFER)) {
		entry->rma.operands[0] = anyv_send_operand(send);
		entry->rma.operands[1] = send->remote.compare_add;
	}
	anyv_producer_publish(producer, entry);
	if (qp->sq.tail - qp->sq.done > RESULTS_AHEAD)
		for (uint32_t ahead = queued ? RESULTS_AHEAD : 0; ahead <= RESULTS_AHEAD; ahead++)
			__builtin_prefetch(
				anyv_ring_entry(producer->ring, producer->produced + ahead), 1);
	if (anyv_unlikely(anyv_local()->ways.always_queues))
		anyv_producer_doorbell(producer);
	producer->pinned++;
	qp->sq.queued++;
	anyv_store(&qp->sq.has_queued, true);
	return true;
}

static void unpin(struct anyv_qp *qp, struct anyv_entry *entry)
{
	entry->rma.pinned = false;
	anyv_direct_of(qp)->target.producer->pinned--;
	anyv_store(&qp->sq.has_queued, --qp->sq.queued != 0);
}

/* A target that has ended may have seen the effect first. */
static bool is_done(const struct anyv_entry *entry, bool target_ended)
{
	return anyv_acquire(&entry->rma.state) >=
	       (target_ended ? ANYV_RMA_COMMITTED : ANYV_RMA_DONE);
}

static enum anyv_cause complete_done(struct anyv_qp *qp, bool target_ended)
{
	struct anyv_direct *direct = anyv_direct_of(qp);
	struct anyv_producer *producer = direct->target.producer;

	for (struct anyv_entry *entry;
	     qp->sq.queued && is_done(entry = entry_of(qp, 0), target_ended);) {
		const struct anyv_send *send = queued_at(qp, 0);

		if (qp->sq.queued > 2 * RESULTS_AHEAD)
			__builtin_prefetch(entry_of(qp, RESULTS_AHEAD), 1);
		if (anyv_send_traits(send) & ANYV_FILLS_BUFFER) {
			struct anyv_spans local;
			enum anyv_cause cause;

			/* Our own pages may be moving. */
			if (anyv_unlikely(anyv_acquire(&anyv_own_arena()->barred) >= ANYV_PAUSED) &&
			    !anyv_loop_held())
				break;
			cause = anyv_send_resolve(qp, send, 0, (uint32_t)send->length, &local);
			if (cause ||
			    (cause = anyv_spans_scatter(
				     &local, anyv_rma_payload(producer->ring, entry), true)))
				return cause;
		}
		qp->transport->requester.next_psn += send->packets;
		direct->waiting_since = direct->looks = 0;
		anyv_demand_served(producer, 0);
		unpin(qp, entry);
		anyv_sq_complete(qp);
	}
	return ANYV_FINE;
}

/* From the newest, so that those which the target has are always the oldest. */
static void withdraw(struct anyv_qp *qp)
{
	while (qp->sq.queued) {
		struct anyv_entry *entry = entry_of(qp, qp->sq.queued - 1);
		uint8_t state = ANYV_RMA_QUEUED;

		if (!atomic_compare_exchange_strong(&entry->rma.state, &state, ANYV_RMA_RETURNED) &&
		    state != ANYV_RMA_RETURNED)
			return;
		/* Only the oldest can have been copied in part. */
		anyv_direct_of(qp)->copied =
			(uint32_t)queued_at(qp, qp->sq.queued - 1)->length - entry->rma.length;
		unpin(qp, entry);
	}
}

static void forget(struct anyv_qp *qp)
{
	withdraw(qp);
	while (qp->sq.queued)
		unpin(qp, entry_of(qp, qp->sq.queued - 1));
}

/* Whether the ring has stood still. This is the one choice of way that a clock makes. */
static bool is_overdue(struct anyv_direct *direct)
{
	uint32_t consumed;
	uint64_t now;

	if (++direct->looks % LOOKS_PER_CLOCK)
		return false;
	now = anyv_now();
	if (!direct->waiting_since)
		direct->waiting_since = now;
	if (now - direct->waiting_since < anyv_local()->ways.patience)
		return false;
	direct->waiting_since = now;
	consumed = direct->consumed;
	direct->consumed = anyv_load(&direct->target.producer->ring->consumed);
	return direct->consumed == consumed;
}

static enum anyv_cause collect(struct anyv_qp *qp, enum anyv_haste haste)
{
	struct anyv_direct *direct = anyv_direct_of(qp);
	enum anyv_cause cause;

	while (!(cause = complete_done(qp, false)) && qp->sq.queued) {
		if (haste == ANYV_AT_ONCE || is_overdue(direct) ||
		    anyv_load(&entry_of(qp, 0)->rma.state) == ANYV_RMA_RETURNED) {
			bool ended = !anyv_member_alive(direct->target.member);

			withdraw(qp);
			cause = complete_done(qp, ended);
			if (ended)
				forget(qp);
			direct->waiting_since = 0;
			anyv_demand_missed(direct->target.producer, haste);
			break;
		}
		if (haste == ANYV_LOOK)
			break;
		anyv_cpu_relax();
	}
	return cause;
}

static void collect_inside(struct anyv_qp *qp, enum anyv_haste haste, bool forgets)
{
	const struct anyv_target *target = &anyv_direct_of(qp)->target;
	enum anyv_cause cause;

	if (!qp->sq.queued)
		return;
	if (!anyv_producer_enter(target->producer, target->member, 0)) {
		qp->sq.queued = 0;
		anyv_store(&qp->sq.has_queued, false);
		return;
	}
	cause = collect(qp, haste);
	if (cause || forgets)
		forget(qp);
	anyv_producer_leave(target->producer);
	if (cause)
		anyv_sq_fail(qp, IBV_WC_LOC_PROT_ERR, cause);
}

ANYV_OUT_OF_LINE ANYV_FLATTEN void anyv_queue_collect(struct anyv_qp *qp, enum anyv_haste haste)
{
	collect_inside(qp, haste, false);
}

void anyv_queue_look(struct anyv_qp *qp)
{
	anyv_queue_collect(qp, ANYV_LOOK);
}

ANYV_COLD void anyv_queue_hasten(struct anyv_qp *qp)
{
	for (uint32_t done = qp->sq.done - 1; qp->sq.queued && done != qp->sq.done;) {
		done = qp->sq.done;
		anyv_queue_collect(qp, ANYV_SETTLE);
		anyv_sq_go_on(qp);
	}
}

ANYV_COLD void anyv_queue_abandon(struct anyv_qp *qp)
{
	collect_inside(qp, ANYV_SETTLE, true);
}

static bool take(struct anyv_rma_entry *rma, enum anyv_rma_state state)
{
	return atomic_compare_exchange_strong(&rma->state, &(uint8_t){ ANYV_RMA_QUEUED },
					      (uint8_t)state);
}

/* A guarded key's pages must be tried first, and the responder does that. */
static bool is_acceptable(const struct anyv_qp *qp, const struct anyv_consumer *consumer,
			  const struct anyv_rma_entry *rma, struct anyv_span *span)
{
	const struct anyv_send_kind *kind = &anyv_send_kinds[rma->opcode % ANYV_SEND_OPCODES];
	struct anyv_access access = { anyv_own_arena(), qp->pd, rma->qpn,
				      ANYV_KEY_VALID | ANYV_KEY_DIRECT | kind->remote_access };

	return anyv_load(&qp->shared->open) && !qp->held &&
	       anyv_load(&qp->shared->peer) == consumer->peer->member &&
	       anyv_acquire(&qp->shared->expected) == anyv_psn_word(rma->epoch, rma->psn) &&
	       !anyv_responder_admit(qp->shared, &access, kind->traits & ANYV_ATOMIC,
				     &(struct ibv_sge){ rma->address, rma->length, rma->rkey },
				     span) &&
	       !span->guarded;
}

static void apply_atomic(struct anyv_rma_entry *rma, _Atomic uint64_t *word)
{
	enum anyv_operation operation = anyv_atomic_operation(rma->opcode);
	uint64_t operand = rma->operands[0], found = anyv_load(word);

	do {
		rma->operands[0] = found;
		anyv_release(&rma->state, ANYV_RMA_COMMITTED);
	} while (!atomic_compare_exchange_strong(
		word, &found, anyv_atomic_result(operation, found, operand, rma->operands[1])));
}

/* False if there is no receive for it. */
static ANYV_OUT_OF_LINE bool write_with_immediate(struct anyv_qp *qp, struct anyv_entry *entry,
						  void *to, const char *payload)
{
	struct anyv_rma_entry *rma = &entry->rma;
	struct anyv_arrival arrival = {
		.opcode = IBV_WC_RECV_RDMA_WITH_IMM,
		.wc_flags = IBV_WC_WITH_IMM,
		.kind = entry->flags & ANYV_ENTRY_SOLICITED ? ANYV_COMPLETION_SOLICITED : 0,
		.length = rma->length,
		.src_qpn = qp->attr.dest_qp_num,
		.immediate = rma->immediate,
	};
	struct anyv_receive *receive = anyv_receive_take(qp);

	if (!receive)
		return false;
	anyv_release(&rma->state, ANYV_RMA_COMMITTED);
	anyv_copy_ordered(to, payload, rma->length);
	anyv_receive_complete(qp, receive, &arrival);
	return true;
}

void anyv_queue_serve(const struct anyv_consumer *consumer, struct anyv_entry *entry)
{
	struct anyv_rma_entry *rma = &entry->rma;
	struct anyv_qp *qp = anyv_qp_find(rma->qpn);
	char *payload = anyv_rma_payload(anyv_load(&consumer->ring), entry);
	struct anyv_span span;
	void *place;

	if (anyv_unlikely(!qp || !is_acceptable(qp, consumer, rma, &span))) {
		take(rma, ANYV_RMA_RETURNED);
		return;
	}
	if (!take(rma, rma->opcode == IBV_WR_RDMA_WRITE ? ANYV_RMA_COMMITTED : ANYV_RMA_CLAIMED))
		return;
	place = anyv_pointer(span.address);
	if (rma->opcode == IBV_WR_RDMA_WRITE) {
		anyv_copy_ordered(place, payload, rma->length);
	} else if (rma->opcode == IBV_WR_RDMA_READ) {
		if (rma->length)
			anyv_copy_bytes(payload, place, rma->length);
	} else if (rma->opcode != IBV_WR_RDMA_WRITE_WITH_IMM) {
		apply_atomic(rma, place);
	} else if (!write_with_immediate(qp, entry, place, payload)) {
		anyv_release(&rma->state, ANYV_RMA_RETURNED);
		return;
	}
	anyv_release(&qp->shared->expected, anyv_psn_word(rma->epoch, rma->psn + rma->packets));
	anyv_release(&rma->state, ANYV_RMA_DONE);
}
