/* One-sided requests, and SENDs too long for the ring. They are copied in steps, each with checks
 * of its own, so a target that withdraws a key waits for one step at most. */
#include "link/shm/direct.h"

#include "link/endpoint.h"
#include "link/shm/copy.h"
#include "transport/admit.h"

enum { PLAIN_TRAITS = ANYV_WRITES | ANYV_READS | ANYV_ATOMIC | ANYV_FILLS_BUFFER };

/* Room for the packets of one 64 KiB write, or for a shorter message from each of many threads. */
enum { SPARE_LINES = (72 << 10) / ANYV_CACHE_LINE, SPARE_ENTRIES = ANYV_RING_ENTRIES / 4 };

/* Packets would put as many of the waiting READs and atomics in flight as the QP allows. */
static bool fits_resources(struct anyv_qp *qp)
{
	bool is_unlisted = qp->sq.done + qp->sq.queued == qp->sq.tail; /* a lone request */
	struct anyv_direct *direct = anyv_direct_of(qp);

	direct->exceeds_resources =
		anyv_unlikely(!anyv_responder_has_resources(direct->target.qp,
							    ANYV_MAX(qp->attr.max_rd_atomic, 1))) &&
		!anyv_responder_has_resources(
			direct->target.qp,
			anyv_sq_count_reads(&qp->sq, qp->sq.tail - qp->sq.done) + is_unlisted);
	return !direct->exceeds_resources;
}

static bool is_admitted(struct anyv_qp *qp, const struct anyv_send *send, struct anyv_span *remote)
{
	const struct anyv_target *target = &anyv_direct_of(qp)->target;
	unsigned traits = anyv_send_traits(send);
	struct anyv_access access = { target->producer->arena, target->qp->pd, target->qpn,
				      ANYV_KEY_VALID | ANYV_KEY_DIRECT |
					      anyv_send_kinds[send->opcode].remote_access };
	struct ibv_sge range = { send->remote.address, (uint32_t)send->length, send->remote.rkey };

	if ((traits & (ANYV_READS | ANYV_ATOMIC)) && !fits_resources(qp))
		return false;
	return (!(traits & ANYV_ATOMIC) || range.length == sizeof(uint64_t)) &&
	       !anyv_responder_admit(target->qp, &access, traits & ANYV_ATOMIC, &range, remote);
}

/* From here on the receive is the target QP's, whatever becomes of this request or this process.
 * So no other message finds our bytes in it. */
static enum anyv_step hold_receive(struct anyv_qp *qp, const struct anyv_send *send)
{
	struct anyv_direct *direct = anyv_direct_of(qp);
	struct anyv_producer *producer = direct->target.producer;
	struct anyv_entry *entry;
	struct anyv_claim claim;
	enum anyv_step step;

	if (!anyv_producer_has_room(producer, 0))
		return ANYV_STEP_WAIT;
	step = anyv_direct_claim(qp, send, &claim);
	if (step != ANYV_STEP_DONE)
		return step;
	entry = anyv_producer_begin(producer, ANYV_ENTRY_HOLD, 0, 0);
	entry->message.qpn = direct->target.qpn;
	entry->message.epoch = direct->target.epoch;
	entry->message.place = anyv_message_place(0, claim.index);
	anyv_producer_publish(producer, entry);
	direct->held = claim.receive;
	direct->held_epoch = direct->target.epoch;
	return ANYV_STEP_DONE;
}

/* `local` has an ATOMIC_WRITE's bytes, and gets the result of any other. False if it was cancelled.
 */
static bool apply_atomic(const struct anyv_producer *producer, const struct anyv_send *send,
			 uint64_t *word, void *local)
{
	uint64_t operand = anyv_send_operand(send), found, guess;

	if (send->opcode == IBV_WR_ATOMIC_WRITE)
		memcpy(&operand, local, sizeof(operand));
	found = __atomic_load_n(word, __ATOMIC_RELAXED);
	do {
		guess = found;
		if (!anyv_copy_swap(producer, word, &found,
				    anyv_atomic_result(anyv_atomic_operation(send->opcode), guess,
						       operand, send->remote.compare_add)))
			return false;
	} while (found != guess);
	if (send->opcode != IBV_WR_ATOMIC_WRITE)
		memcpy(local, &found, sizeof(found));
	return true;
}

/* The bytes of a request that is short and plain, and so needs no steps; or NULL. */
static void *plain_bytes(const struct anyv_qp *qp, const struct anyv_send *send)
{
	unsigned traits = anyv_send_traits(send);

	if (traits & ~(unsigned)PLAIN_TRAITS || send->length - 1 >= ANYV_MAX_PAYLOAD)
		return NULL;
	return anyv_send_bytes(qp, send,
			       traits & ANYV_FILLS_BUFFER ? ANYV_LOCAL_WRITE : ANYV_LOCAL_READ);
}

static enum anyv_step copy_some(struct anyv_qp *qp, const struct anyv_send *send,
				const struct anyv_spans *local, struct anyv_span remote)
{
	struct anyv_direct *direct = anyv_direct_of(qp);
	struct anyv_copy copy = { .producer = direct->target.producer,
				  .to_peer = !(anyv_send_traits(send) & ANYV_READS),
				  .ends = (anyv_send_traits(send) & ANYV_WRITES) &&
					  direct->copied + remote.length == send->length,
				  .local = local,
				  .remote = remote };
	enum anyv_step step = anyv_copy_some(&copy);

	direct->copied += copy.copied;
	return step == ANYV_STEP_AGAIN && direct->copied == send->length ? ANYV_STEP_DONE : step;
}

/* What is left of the request's buffers, or at least the next step's worth. */
static bool resolve(struct anyv_qp *qp, const struct anyv_send *send, struct anyv_spans *local,
		    struct anyv_spans *remote)
{
	const struct anyv_direct *direct = anyv_direct_of(qp);
	uint32_t copied = direct->copied, left = (uint32_t)send->length - copied;
	uint32_t step = copied ? ANYV_MIN(left, ANYV_MAX_STEP) : left;

	if (anyv_send_resolve(qp, send, copied, step, local))
		return false;
	if (anyv_send_traits(send) & ANYV_SENDS)
		return !direct->held ||
		       anyv_receive_reach(direct->target.producer->arena, direct->target.qp,
					  direct->held, copied, step, remote);
	if (!is_admitted(qp, send, remote->at))
		return false;
	remote->at[0].address += copied;
	remote->at[0].length = step;
	return true;
}

static bool has_room_to_spare(const struct anyv_producer *producer)
{
	return producer->produced - producer->reclaimed <= ANYV_RING_ENTRIES - SPARE_ENTRIES &&
	       (uint16_t)(producer->produced_line - producer->reclaimed_line) <=
		       ANYV_RING_LINES - SPARE_LINES;
}

/* An empty, fenced request completes when the ring has room to spare, or another request follows.
 * From this a socket learns that its next message will not have to wait in this process. */
static bool awaits_room(struct anyv_qp *qp, const struct anyv_send *send)
{
	struct anyv_producer *producer = anyv_direct_of(qp)->target.producer;

	if (send->length || !(send->flags & IBV_SEND_FENCE) || qp->sq.tail - qp->sq.done > 1 ||
	    has_room_to_spare(producer))
		return false;
	anyv_producer_reclaim(producer, 0);
	return !has_room_to_spare(producer) && !anyv_producer_block(producer);
}

static ANYV_OUT_OF_LINE ANYV_FLATTEN enum anyv_step move(struct anyv_qp *qp, struct anyv_send *send)
{
	struct anyv_direct *direct = anyv_direct_of(qp);
	struct anyv_producer *producer = direct->target.producer;
	unsigned traits = anyv_send_traits(send);
	struct anyv_spans local, remote;
	enum anyv_step step;
	void *mapped = NULL, *bytes = plain_bytes(qp, send);

	if (direct->held) {
		if (direct->held_epoch != direct->target.epoch)
			return ANYV_STEP_PACKETS;
		if (direct->copied == send->length)
			return ANYV_STEP_DONE;
	}
	if (anyv_unlikely(!resolve(qp, send, &local, &remote)))
		return ANYV_STEP_PACKETS;
	if (!(traits & ANYV_SENDS)) {
		mapped = send->length ? anyv_copy_reach(producer, remote.at, !(traits & ANYV_READS))
				      : NULL;
		direct->mapping_shift = mapped ? (uintptr_t)mapped - send->remote.address : 0;
		/* So may the last word of a long WRITE, which follows the rest. */
		if (!mapped && !direct->held && (send->length || qp->sq.queued) &&
		    (!direct->copied || send->opcode == IBV_WR_RDMA_WRITE) &&
		    anyv_queue_request(qp, send, &local, remote.at)) {
			direct->copied = 0;
			return ANYV_STEP_QUEUED;
		}
	}
	if (anyv_unlikely(qp->sq.queued))
		return ANYV_STEP_WAIT;
	if (anyv_unlikely(!anyv_direct_is_expected(qp)))
		return ANYV_STEP_PACKETS;
	if (anyv_unlikely(send->length && (!anyv_load(&producer->peer->can_copy) ||
					   ((traits & ANYV_ATOMIC) && !(mapped && bytes))))) {
		if (send->length <= anyv_local()->ways.longest_queued) {
			anyv_demand_unserved(producer);
			anyv_demand_add(producer, 0);
		}
		return ANYV_STEP_PACKETS;
	}
	if ((traits & (ANYV_SENDS | ANYV_WITH_IMMEDIATE)) && !direct->held) {
		step = hold_receive(qp, send);
		return step == ANYV_STEP_DONE ? ANYV_STEP_AGAIN : step;
	}
	if (direct->copied == send->length)
		return awaits_room(qp, send) ? ANYV_STEP_WAIT : ANYV_STEP_DONE;
	if (anyv_producer_would_overtake(producer, ~0U, remote.at))
		return ANYV_STEP_WAIT;
	if (traits & ANYV_ATOMIC)
		return apply_atomic(producer, send, mapped, bytes) ? ANYV_STEP_DONE
								   : ANYV_STEP_WAIT;
	return copy_some(qp, send, &local, remote.at[0]);
}

/* The target checks what is queued, so a region that nobody can map needs no check here. */
static bool queue_unchecked(struct anyv_qp *qp, struct anyv_send *send, void *bytes)
{
	const struct anyv_shared_key *key =
		anyv_key_entry(anyv_direct_of(qp)->target.producer->arena, send->remote.rkey);
	struct anyv_span remote = anyv_span_of(key->address + (send->remote.address - key->iova),
					       (uint32_t)send->length);
	struct anyv_spans local;

	local.count = 1;
	local.at[0] = anyv_span_of((uintptr_t)bytes, remote.length);
	return (anyv_load(&key->access) &
		(ANYV_KEY_DIRECT | ANYV_KEY_SHAREABLE | ANYV_KEY_GUARDED)) == ANYV_KEY_DIRECT &&
	       (!(anyv_send_traits(send) & (ANYV_READS | ANYV_ATOMIC)) || fits_resources(qp)) &&
	       (!(anyv_send_traits(send) & ANYV_ATOMIC) || send->length == sizeof(uint64_t)) &&
	       anyv_queue_request(qp, send, &local, &remote);
}

static enum anyv_step copy_at_once(struct anyv_qp *qp, const struct anyv_send *send)
{
	struct anyv_direct *direct = anyv_direct_of(qp);
	struct anyv_producer *producer = direct->target.producer;
	bool reads = anyv_send_traits(send) & ANYV_READS;
	struct anyv_span remote;
	void *bytes, *there;
	uint32_t copied;

	/* The target may be spinning on the line. A wrong guess does no harm. */
	if (anyv_send_traits(send) & ANYV_WRITES)
		__builtin_prefetch(anyv_pointer(send->remote.address + direct->mapping_shift), 1);
	if (!(bytes = plain_bytes(qp, send)) || !is_admitted(qp, send, &remote) ||
	    !(there = anyv_copy_reach(producer, &remote, !reads)) || !anyv_direct_is_expected(qp) ||
	    anyv_producer_would_overtake(producer, ~0U, &remote))
		return ANYV_STEP_AGAIN;
	direct->mapping_shift = (uintptr_t)there - send->remote.address;
	if (anyv_send_traits(send) & ANYV_ATOMIC) {
		if (!apply_atomic(producer, send, there, bytes))
			return ANYV_STEP_AGAIN;
	} else if ((copied = anyv_copy_mapped(producer, reads ? bytes : there,
					      reads ? there : bytes, remote.length)) <
		   remote.length) {
		direct->copied = copied;
		return ANYV_STEP_AGAIN;
	}
	anyv_direct_advance(qp, send);
	return ANYV_STEP_DONE;
}

/* Most requests go the way that the last one went. */
enum anyv_step anyv_rma_at_once(struct anyv_qp *qp, struct anyv_send *send)
{
	void *bytes;

	if (anyv_direct_of(qp)->mapping_shift)
		return qp->sq.queued ? ANYV_STEP_AGAIN : copy_at_once(qp, send);
	return (bytes = plain_bytes(qp, send)) && queue_unchecked(qp, send, bytes)
		       ? ANYV_STEP_QUEUED
		       : ANYV_STEP_AGAIN;
}

ANYV_OUT_OF_LINE ANYV_FLATTEN enum anyv_step anyv_rma_step(struct anyv_qp *qp,
							   struct anyv_send *send)
{
	struct anyv_direct *direct = anyv_direct_of(qp);
	enum anyv_step step = direct->copied ? ANYV_STEP_AGAIN : anyv_rma_at_once(qp, send);

	if (step != ANYV_STEP_AGAIN)
		return step;
	step = move(qp, send);
	if (step == ANYV_STEP_DONE && direct->held)
		step = anyv_direct_announce_copy(qp, send);
	else if (step == ANYV_STEP_DONE)
		anyv_direct_advance(qp, send);
	if (step == ANYV_STEP_DONE) {
		direct->copied = 0;
		direct->held = NULL;
	}
	return step;
}
