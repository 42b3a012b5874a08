/* Picks each request's way, and sends the messages that travel in the ring. */
#include "link/shm/direct.h"

#include "fabric/table.h"
#include "link/parking.h"
#include "link/shm/control.h"
#include "link/shm/poll.h"
#include "link/tap/tap.h"
#include "transport/admit.h"

/* A link paces its sender, and programs count on that: here nothing would. So a sender that has
 * been streaming into a deep queue gives the receiver a while to post more. */
#define UNRELIABLE_PACING (50 * ANYV_MS)
enum { RELIABLE_PACING_TRIES = 2048, PACING_STREAK = 16, PACING_DEPTH = 16 };

/* How far ahead cache lines are fetched that the other process had last. */
enum { ENTRIES_AHEAD = 4, RECEIVES_AHEAD = 6, MOST_LINES_AHEAD = 16 };

/* A longer payload takes longer to copy than a cache line takes to come. */
enum { LONGEST_QUICK_COPY = 256 };

static bool is_datagram(const struct anyv_qp *qp)
{
	return qp->verbs.qp_type == IBV_QPT_UD;
}

/* Whether packets would reach the target, and its answers this QP. */
static bool is_connected(const struct anyv_qp *qp, const struct anyv_send *send, anyv_member member,
			 const struct anyv_shared_qp *target)
{
	return anyv_responder_hears(target, anyv_service_of(qp->verbs.qp_type), qp->pkey) &&
	       (is_datagram(qp) ? anyv_path_reaches(&send->datagram.path, member, target)
				: (anyv_load(&target->peer) == anyv_member_self() &&
				   anyv_load(&target->dest_qpn) == qp->verbs.qp_num &&
				   anyv_responder_is_at(target, &qp->path) &&
				   (!anyv_qp_is_reliable(qp) ||
				    anyv_load(&target->dlid) == qp->path.slid)));
}

/* What it reads may be changing. It counts only once the target has shown this revision again. */
static ANYV_OUT_OF_LINE enum anyv_step find_target(struct anyv_qp *qp, const struct anyv_send *send,
						   anyv_member member, uint32_t qpn)
{
	struct anyv_producer *producer = anyv_producer_enter_for(member, qpn);
	struct anyv_target *target = &anyv_direct_of(qp)->target;
	struct anyv_shared_qp *shared;
	struct anyv_shared_cq *cq;
	struct anyv_rq_view rq;
	uint32_t offset, revision, mtu;

	if (!producer)
		return anyv_member_alive(member) ? ANYV_STEP_WAIT : ANYV_STEP_PACKETS;
	offset = anyv_producer_find_qp(producer, qpn);
	shared = anyv_producer_qp_at(producer, offset);
	revision = shared ? anyv_acquire(&shared->open) : 0;
	if (!revision || !is_connected(qp, send, member, shared) ||
	    !(cq = anyv_peer_arena_at(&producer->peer->arena, shared->cq, sizeof(*cq))) ||
	    !anyv_peer_arena_rq(&producer->peer->arena, shared->rq, &rq)) {
		anyv_producer_leave(producer);
		return ANYV_STEP_PACKETS;
	}
	mtu = is_datagram(qp) ? ANYV_MAX_MESSAGE : anyv_load(&shared->mtu);
	*target = (struct anyv_target){
		.producer = anyv_load(&shared->shard) == producer->shard ? producer : NULL,
		.member = member,
		.qpn = qpn,
		.offset = offset,
		.revision = revision,
		.epoch = anyv_load(&shared->epoch),
		.longest = mtu == anyv_qp_mtu(qp) ? qp->sq.max_message
						  : ANYV_MIN(mtu, anyv_qp_mtu(qp)),
		.longest_message =
			is_datagram(qp) ? ANYV_MAX_PAYLOAD : anyv_local()->ways.longest_message,
		.presence = &anyv_fabric_table()->presence[anyv_member_slot(member)],
		.listing = &producer->arena->qps[qpn % ANYV_QPN_INDEXES],
		.qp = shared,
		.cq = cq,
		.rq = rq,
	};
	target->flags = (is_datagram(qp) ? ANYV_ENTRY_DATAGRAM | ANYV_ENTRY_PREFACE : 0U) |
			(target->cq->timestamps ? ANYV_ENTRY_PREFACE : 0U);
	anyv_producer_leave(producer);
	return target->producer ? ANYV_STEP_AGAIN : ANYV_STEP_PACKETS;
}

static uint64_t expected_word(const struct anyv_qp *qp)
{
	return anyv_psn_word(anyv_direct_of(qp)->target.epoch, qp->transport->requester.next_psn);
}

bool anyv_direct_is_expected(const struct anyv_qp *qp)
{
	return anyv_acquire(&anyv_direct_of(qp)->target.qp->expected) == expected_word(qp);
}

/* False if the target has been reset while this thread was stopped. */
bool anyv_direct_advance(struct anyv_qp *qp, const struct anyv_send *send)
{
	uint64_t before = expected_word(qp);

	qp->transport->requester.next_psn += anyv_packet_count(send->length, qp->attr.path_mtu);
	return atomic_compare_exchange_strong(&anyv_direct_of(qp)->target.qp->expected, &before,
					      expected_word(qp));
}

static bool cq_has_room(struct anyv_shared_cq *cq)
{
	uint32_t reserved = anyv_load(&cq->reserved), room;

	if (anyv_likely((int32_t)(anyv_load(&cq->seen_room) - reserved) > 0))
		return true;
	room = anyv_shared_cq_room(cq);
	anyv_store(&cq->seen_room, room);
	return (int32_t)(room - reserved) > 0;
}

static ANYV_OUT_OF_LINE bool can_reach(const struct anyv_target *target,
				       const struct anyv_receive *receive, uint32_t length,
				       bool in_ring)
{
	struct anyv_spans spans;

	if (!anyv_receive_reach(target->producer->arena, target->qp, receive, 0, length, &spans))
		return false;
	for (struct anyv_span *span = spans.at; in_ring && span < spans.at + spans.count; span++) {
		/* Its sender would not learn that the pages have gone. */
		if (anyv_load(&target->producer->arena->keys[span->region].access) &
		    ANYV_KEY_MAY_SHRINK)
			return false;
		anyv_producer_note_undelivered(target->producer, span->address, span->length);
	}
	return true;
}

/* It must have room for `length` bytes, if `fills`. `address` is for a message in the ring, and
 * gets where they go if that is one piece. */
static ANYV_ALWAYS_INLINE enum anyv_step claim_receive(const struct anyv_target *target, bool fills,
						       uint32_t length, struct anyv_claim *claim,
						       uint64_t *address)
{
	struct anyv_arena *arena = target->producer->arena;
	struct anyv_shared_rq *rq = target->rq.shared;

	do {
		if (anyv_unlikely(!anyv_rq_peek(&target->rq, claim)))
			return ANYV_STEP_NO_RECEIVE;
		if (anyv_unlikely(anyv_claim_crosses_limit(rq, claim)) ||
		    anyv_unlikely(!cq_has_room(target->cq)))
			return ANYV_STEP_PACKETS;
		if (fills &&
		    !(address && anyv_likely(*address = anyv_receive_address(
						     arena, target->qp, claim->receive, length))) &&
		    !can_reach(target, claim->receive, length, address))
			return ANYV_STEP_PACKETS;
	} while (anyv_unlikely(!anyv_rq_claim(rq, claim)));
	return ANYV_STEP_DONE;
}

enum anyv_step anyv_direct_claim(struct anyv_qp *qp, const struct anyv_send *send,
				 struct anyv_claim *claim)
{
	return claim_receive(&anyv_direct_of(qp)->target, anyv_send_traits(send) & ANYV_SENDS,
			     (uint32_t)send->length, claim, NULL);
}

/* Only in a stream: a peer that answers each message also looks at the entry after it, and would
 * miss that line if we had taken it. And only posted receives, whose lines the owner is done with.
 */
static void prefetch(const struct anyv_target *target, const struct anyv_claim *claim,
		     uint32_t lines)
{
	const struct anyv_producer *producer = target->producer;
	const struct anyv_rq_view *rq = &target->rq;

	if (anyv_unanswered++ >= ENTRIES_AHEAD) {
		uint32_t line = producer->produced_line + ENTRIES_AHEAD * lines;

		__builtin_prefetch(
			anyv_ring_entry(producer->ring, producer->produced + ENTRIES_AHEAD), 1);
		for (uint32_t i = 0; lines <= MOST_LINES_AHEAD && i < lines; i++)
			__builtin_prefetch(producer->ring->lines[(line + i) % ANYV_RING_LINES], 1);
	}
	if (!rq->order &&
	    anyv_load(&rq->shared->seen_tail) - (uint32_t)claim->head > 2 * RECEIVES_AHEAD)
		__builtin_prefetch(anyv_rq_view_at(rq, claim->index + RECEIVES_AHEAD));
}

static ANYV_ALWAYS_INLINE unsigned message_flags(const struct anyv_send *send)
{
	return (anyv_send_traits(send) & ANYV_WITH_IMMEDIATE ? ANYV_ENTRY_IMMEDIATE : 0U) |
	       (send->flags & IBV_SEND_SOLICITED ? ANYV_ENTRY_SOLICITED : 0U);
}

/* Where the next message's payload goes. There is room for it. */
static ANYV_ALWAYS_INLINE char *next_payload(const struct anyv_producer *producer, unsigned flags,
					     uint32_t lines)
{
	if (!lines)
		return anyv_ring_entry(producer->ring, producer->produced)->message.payload;
	return anyv_producer_lines(producer, lines) +
	       (flags & ANYV_ENTRY_PREFACE ? sizeof(struct anyv_preface) : 0);
}

static ANYV_ALWAYS_INLINE struct anyv_entry *begin_message(const struct anyv_qp *qp,
							   const struct anyv_target *target,
							   const struct anyv_send *send,
							   unsigned flags, uint32_t lines)
{
	struct anyv_producer *producer = target->producer;
	struct anyv_entry *entry;

	atomic_fetch_add_explicit(&target->cq->reserved, 1, memory_order_relaxed);
	entry = anyv_producer_begin(producer, ANYV_ENTRY_MESSAGE, flags, lines);
	if (flags & ANYV_ENTRY_PREFACE) {
		struct anyv_preface *preface = (void *)anyv_ring_lines(producer->ring, entry);

		if (flags & ANYV_ENTRY_DATAGRAM)
			preface->path = send->datagram.path;
		preface->src_qpn = qp->verbs.qp_num;
		preface->timestamp = target->cq->timestamps ? anyv_now() : 0;
	}
	entry->message.qpn = target->qpn;
	entry->message.epoch = target->epoch;
	entry->message.length = (uint32_t)send->length;
	entry->message.immediate = send->immediate;
	return entry;
}

static ANYV_ALWAYS_INLINE void publish_message(const struct anyv_target *target,
					       struct anyv_entry *entry, unsigned flags)
{
	anyv_producer_publish(target->producer, entry);
	if (target->cq->channel)
		anyv_producer_notify(target->producer, target->cq, flags);
}

enum anyv_step anyv_direct_announce_copy(struct anyv_qp *qp, const struct anyv_send *send)
{
	const struct anyv_target *target = &anyv_direct_of(qp)->target;
	unsigned flags = target->flags | message_flags(send) | ANYV_ENTRY_IN_PLACE |
			 (anyv_send_traits(send) & ANYV_WRITES ? ANYV_ENTRY_IS_WRITE : 0U);
	uint32_t lines = anyv_lines_for(flags & ANYV_ENTRY_PREFACE, 0);
	struct anyv_entry *entry;

	if (!anyv_producer_has_room(target->producer, lines))
		return ANYV_STEP_WAIT;
	anyv_direct_advance(qp, send);
	entry = begin_message(qp, target, send, flags, lines);
	entry->message.place = 0;
	publish_message(target, entry, flags);
	return ANYV_STEP_DONE;
}

static ANYV_COLD enum anyv_step give_back(struct anyv_qp *qp, uint32_t length, uint64_t head)
{
	const struct anyv_target *target = &anyv_direct_of(qp)->target;

	qp->transport->requester.next_psn -= anyv_packet_count(length, qp->attr.path_mtu);
	if (!anyv_rq_unclaim(target->rq.shared, &(struct anyv_claim){ .head = head }))
		anyv_control_send(target->producer->peer,
				  (struct anyv_control){ .type = ANYV_RECOVER }, -1);
	return ANYV_STEP_PACKETS;
}

/* It completes at once: its receive is claimed, and nothing can refuse it any more. A datagram's
 * receive is checked on delivery, since its sender learns nothing of a failure. Its payload is at
 * `bytes`, or else in `spans`. */
static ANYV_ALWAYS_INLINE enum anyv_step
send_message(struct anyv_qp *qp, const struct anyv_target *target, const struct anyv_send *send,
	     unsigned flags, uint32_t length, const void *bytes, const struct anyv_spans *spans)
{
	struct anyv_producer *producer = target->producer;
	bool datagram = flags & ANYV_ENTRY_DATAGRAM;
	uint32_t lines = (flags & ANYV_ENTRY_PREFACE) || length > ANYV_SHORT_MESSAGE
				 ? anyv_lines_for(flags & ANYV_ENTRY_PREFACE, length)
				 : 0;
	struct anyv_entry *entry;
	struct anyv_claim claim;
	uint64_t address = 0;
	enum anyv_step step;
	char *payload;

	if (anyv_unlikely(
		    datagram ? anyv_load(&target->qp->lid) != send->datagram.path.dlid ||
				       !anyv_responder_takes_qkey(target->qp, send->datagram.qkey)
			     : !anyv_direct_is_expected(qp)))
		return ANYV_STEP_PACKETS;
	if (anyv_unlikely(!anyv_producer_has_room(producer, lines)))
		return ANYV_STEP_WAIT;
	/* This can fail, so it comes before the claim. */
	if (!bytes && anyv_spans_gather(spans, next_payload(producer, flags, lines)))
		return ANYV_STEP_PACKETS;
	/* The peer is likely to be spinning on this line. Asking for it now lets the last checks
	 * run while it comes; any earlier, and the peer would have taken it back. */
	if (length <= LONGEST_QUICK_COPY)
		__builtin_prefetch(anyv_ring_entry(producer->ring, producer->produced), 1);
	step = claim_receive(target, !datagram, length, &claim, &address);
	if (anyv_unlikely(step != ANYV_STEP_DONE))
		return step;
	if (datagram)
		qp->transport->requester.next_psn++;
	else if (anyv_unlikely(!anyv_direct_advance(qp, send)))
		return give_back(qp, length, claim.head);
	if (anyv_likely(address))
		anyv_producer_note_undelivered(producer, address, length);
	if (!datagram)
		anyv_store(&producer->undelivered_until, producer->produced + 1);
	payload = next_payload(producer, flags, lines);
	entry = begin_message(qp, target, send, flags, lines);
	entry->message.place = anyv_message_place(address, claim.index);
	if (bytes)
		anyv_copy_bytes(payload, bytes, length);
	publish_message(target, entry, flags);
	prefetch(target, &claim, lines);
	return ANYV_STEP_DONE;
}

static ANYV_OUT_OF_LINE ANYV_FLATTEN enum anyv_step
send_any_message(struct anyv_qp *qp, const struct anyv_send *send, const void *bytes)
{
	const struct anyv_target *target = &anyv_direct_of(qp)->target;
	uint32_t length = (uint32_t)send->length;
	struct anyv_spans spans;

	if (!bytes && anyv_send_resolve(qp, send, 0, length, &spans))
		return ANYV_STEP_PACKETS;
	return send_message(qp, target, send, target->flags | message_flags(send), length, bytes,
			    &spans);
}

/* The same code twice: for a message that fits its entry, the compiler drops half of it. */
static ANYV_ALWAYS_INLINE enum anyv_step
send_in_ring(struct anyv_qp *qp, const struct anyv_target *target, const struct anyv_send *send)
{
	const void *bytes = anyv_send_bytes(qp, send, ANYV_LOCAL_READ);
	uint32_t length = (uint32_t)send->length;

	if (anyv_likely(bytes && length <= ANYV_SHORT_MESSAGE && !target->flags))
		return send_message(qp, target, send, message_flags(send), length, bytes, NULL);
	return send_any_message(qp, send, bytes);
}

/* The unreliable drop the message. A reliable one meets the responder, and its RNR timer. */
static ANYV_COLD enum anyv_step lack_receive(struct anyv_qp *qp)
{
	struct anyv_direct *direct = anyv_direct_of(qp);
	bool reliable = anyv_qp_is_reliable(qp);

	if (!direct->waiting_since) {
		direct->waiting_since = anyv_now();
		direct->looks = 0;
	}
	/* With a limit on its retries, waiting could decide whether the request fails. */
	if (direct->streak >= PACING_STREAK && direct->target.rq.mask + 1 >= PACING_DEPTH &&
	    (reliable ? qp->attr.rnr_retry == ANYV_RNR_FOR_EVER &&
				++direct->looks < RELIABLE_PACING_TRIES
		      : anyv_now() - direct->waiting_since < UNRELIABLE_PACING))
		return ANYV_STEP_WAIT;
	direct->streak = 0;
	if (reliable)
		return ANYV_STEP_PACKETS;
	qp->counts->dropped_at_peer++;
	anyv_detail("QP %#08x sent a message that was dropped: its target has no receive posted",
		    qp->verbs.qp_num);
	return ANYV_STEP_DONE;
}

static unsigned bars_of(const struct anyv_producer *producer)
{
	return anyv_acquire(&producer->arena->barred) | anyv_acquire(&anyv_own_arena()->barred);
}

/* ANYV_STEP_DONE if the request is for the target that the QP has found already. */
static ANYV_OUT_OF_LINE enum anyv_step aim(struct anyv_qp *qp, const struct anyv_send *send)
{
	const struct anyv_target *target = &anyv_direct_of(qp)->target;
	uint32_t qpn = is_datagram(qp) ? send->datagram.qpn : qp->attr.dest_qp_num;
	struct anyv_route route = anyv_endpoint_route(
		anyv_endpoint_of(qp), is_datagram(qp) ? &send->datagram.path : NULL, qpn);

	if (route.kind != ANYV_ROUTE_LOCAL || anyv_local()->ways.only_packets)
		return ANYV_STEP_PACKETS;
	return target->producer && target->member == route.member && target->qpn == qpn
		       ? ANYV_STEP_DONE
		       : find_target(qp, send, route.member, qpn);
}

static bool is_alive(const struct anyv_target *target)
{
	return anyv_presence_is_held(target->presence) &&
	       anyv_load(&target->presence->member) == target->member;
}

/* ANYV_STEP_DONE if the thread is now inside the producer, and the target is as it was found. */
static ANYV_ALWAYS_INLINE enum anyv_step
enter_target(struct anyv_qp *qp, struct anyv_direct *direct, const struct anyv_send *send)
{
	struct anyv_target *target = &direct->target;
	struct anyv_producer *producer = target->producer;
	enum anyv_step step;

	if (anyv_unlikely((anyv_send_traits(send) & ANYV_NEEDS_OWNER) ||
			  send->length > target->longest || !is_alive(target) ||
			  !anyv_producer_enter(producer, target->member, target->offset)))
		return ANYV_STEP_PACKETS;
	if (anyv_unlikely(anyv_acquire(target->listing) != target->offset ||
			  anyv_acquire(&target->qp->open) != target->revision)) {
		step = qp->sq.queued ? ANYV_STEP_WAIT : ANYV_STEP_AGAIN;
		target->producer = qp->sq.queued ? producer : NULL;
	} else if (anyv_unlikely(bars_of(producer))) {
		/* A request that is under way outwaits a pause, or its bytes would be stored again.
		 */
		step = (direct->copied || direct->held) && !(bars_of(producer) & ANYV_TAPPED)
			       ? ANYV_STEP_WAIT
			       : ANYV_STEP_PACKETS;
	} else {
		return ANYV_STEP_DONE;
	}
	anyv_producer_leave(producer);
	return step;
}

static ANYV_ALWAYS_INLINE enum anyv_step try_request(struct anyv_qp *qp, struct anyv_direct *direct,
						     struct anyv_send *send)
{
	struct anyv_target *target = &direct->target;
	struct anyv_producer *producer = target->producer;
	enum anyv_step step;

	if ((anyv_unlikely(!producer || is_datagram(qp)) &&
	     (step = aim(qp, send)) != ANYV_STEP_DONE) ||
	    anyv_unlikely((step = enter_target(qp, direct, send)) != ANYV_STEP_DONE))
		return step;
	step = ANYV_STEP_PACKETS;
	if ((anyv_send_traits(send) & ANYV_SENDS) && send->length <= target->longest_message &&
	    !direct->held)
		step = anyv_unlikely(qp->sq.queued) ? ANYV_STEP_WAIT
						    : send_in_ring(qp, target, send);
	/* Also for a short SEND whose receive is in a file that may shrink. */
	if (step == ANYV_STEP_PACKETS && !is_datagram(qp))
		step = anyv_rma_step(qp, send);
	if (anyv_unlikely(step == ANYV_STEP_NO_RECEIVE))
		step = lack_receive(qp);
	else if (step == ANYV_STEP_DONE)
		direct->streak++;
	anyv_producer_leave(producer);
	return step;
}

static ANYV_OUT_OF_LINE enum anyv_outcome give_up(struct anyv_qp *qp, enum anyv_step step)
{
	struct anyv_endpoint *endpoint = anyv_endpoint_of(qp);
	struct anyv_direct *direct = &endpoint->direct;

	/* A handshake needs the loop lock, with which this is called again. */
	if (step == ANYV_STEP_WAIT && !anyv_loop_held() &&
	    !anyv_peer_is_ready(endpoint->route.member))
		return ANYV_USE_PACKETS;
	if (step == ANYV_STEP_WAIT && anyv_endpoint_wait_for(endpoint, endpoint->route.member))
		return ANYV_PARKED;
	/* UC has no acknowledgement to wait for, and would otherwise never leave the packets. */
	if (qp->verbs.qp_type == IBV_QPT_UC && !direct->held && !direct->copied &&
	    !anyv_local()->ways.only_packets &&
	    !anyv_is_tapped_with(endpoint->route.member, ANYV_TAP_INDIRECT) &&
	    anyv_endpoint_awaits_reading(endpoint)) {
		anyv_park(endpoint, ANYV_BLOCKED);
		return ANYV_PARKED;
	}
	direct->declined = qp->sq.done + 1;
	direct->waiting_since = direct->copied = 0;
	direct->held = NULL;
	return ANYV_USE_PACKETS;
}

ANYV_FLATTEN enum anyv_outcome anyv_direct_run(struct anyv_qp *qp)
{
	struct anyv_direct *direct = anyv_direct_of(qp);
	struct anyv_sq *sq = &qp->sq;

	/* The count wraps, so a request that is under way may have an old one's number. */
	if (anyv_unlikely(direct->declined == sq->done + 1) && sq->done != sq->tail &&
	    !sq->queued && !direct->copied && !direct->held)
		return ANYV_USE_PACKETS;
	for (uint32_t limit = anyv_qp_send_limit(qp); sq->done + sq->queued != limit;) {
		enum anyv_step step =
			try_request(qp, direct, anyv_sq_at(sq, sq->done + sq->queued));

		if (anyv_likely(step == ANYV_STEP_DONE)) {
			direct->waiting_since = 0;
			anyv_sq_complete(qp);
		} else if (step >= ANYV_STEP_WAIT && !sq->queued) {
			return give_up(qp, step);
		} else if (step >= ANYV_STEP_WAIT) {
			/* It cannot join those before it in the ring, and must not pass them. */
			anyv_queue_collect(qp, ANYV_SETTLE);
			if (sq->queued || !anyv_qp_may_send(qp))
				break;
		}
	}
	if (anyv_likely(!sq->queued))
		return ANYV_DONE;
	anyv_park(anyv_endpoint_of(qp), anyv_waits_for_entries(qp->send_cq));
	return ANYV_PARKED;
}

/* Whether no request waits to start, and the target has been found. */
static bool is_warm(const struct anyv_qp *qp, const struct anyv_direct *direct)
{
	return qp->sq.done + qp->sq.queued == qp->sq.tail && anyv_qp_state(qp) == IBV_QPS_RTS &&
	       direct->target.producer && !is_datagram(qp);
}

static ANYV_ALWAYS_INLINE enum anyv_step
try_at_once(struct anyv_qp *qp, const struct anyv_target *target, struct anyv_send *send)
{
	const void *bytes;

	if (!(anyv_send_traits(send) & ANYV_SENDS))
		return anyv_rma_at_once(qp, send);
	bytes = anyv_send_bytes(qp, send, ANYV_LOCAL_READ);
	if (anyv_unlikely(!bytes || send->length > target->longest_message || target->flags))
		return ANYV_STEP_AGAIN;
	return send_message(qp, target, send, message_flags(send), (uint32_t)send->length, bytes,
			    NULL);
}

static int as_verb(int error)
{
	return anyv_likely(!error) ? 0 : (errno = -error);
}

/* Most requests come alone, and are done or queued before the call returns. Such a one takes the
 * same steps as any, but stays in registers; and with a constant opcode the compiler drops most
 * branches. */
static ANYV_ALWAYS_INLINE int post_alone(struct anyv_qp *qp, struct ibv_send_wr *wr,
					 struct ibv_send_wr **bad_wr, unsigned opcode)
{
	struct anyv_direct *direct = anyv_direct_of(qp);
	struct anyv_producer *producer = direct->target.producer;
	struct anyv_send send;
	enum anyv_step step;
	int error = anyv_sq_describe(qp, wr, opcode, &send);

	if (anyv_unlikely(error)) {
		anyv_unlock(&qp->lock);
		*bad_wr = wr;
		return as_verb(error);
	}
	step = enter_target(qp, direct, &send);
	if (anyv_likely(step == ANYV_STEP_DONE)) {
		step = try_at_once(qp, &direct->target, &send);
		anyv_producer_leave(producer);
	}
	if (anyv_likely(step == ANYV_STEP_DONE)) {
		direct->streak++;
		anyv_sq_complete_unqueued(qp, &send);
	} else if (opcode != IBV_WR_SEND && step == ANYV_STEP_QUEUED) {
		anyv_sq_append(&qp->sq, &send);
		anyv_park(anyv_endpoint_of(qp), anyv_waits_for_entries(qp->send_cq));
	} else {
		return as_verb(anyv_sq_post_locked(qp, wr, bad_wr));
	}
	anyv_unlock(&qp->lock);
	return 0;
}

static ANYV_OUT_OF_LINE ANYV_FLATTEN int post_rma(struct anyv_qp *qp, struct ibv_send_wr *wr,
						  struct ibv_send_wr **bad_wr)
{
	if (wr->opcode == IBV_WR_RDMA_WRITE)
		return post_alone(qp, wr, bad_wr, IBV_WR_RDMA_WRITE);
	return wr->opcode >= IBV_WR_RDMA_READ && wr->opcode <= IBV_WR_ATOMIC_FETCH_AND_ADD
		       ? post_alone(qp, wr, bad_wr, wr->opcode)
		       : as_verb(anyv_sq_post_locked(qp, wr, bad_wr));
}

ANYV_FLATTEN int anyv_direct_post_send(struct ibv_qp *verbs, struct ibv_send_wr *wr,
				       struct ibv_send_wr **bad_wr)
{
	struct anyv_qp *qp = anyv_qp_of(verbs);

	if (anyv_is_inherited(&qp->object) ||
	    anyv_unlikely(qp->batch || !wr || wr->next || wr->num_sge != 1))
		return as_verb(anyv_sq_post(qp, wr, bad_wr));
	anyv_lock(&qp->lock);
	if (anyv_likely(is_warm(qp, anyv_direct_of(qp)))) {
		if (wr->opcode != IBV_WR_SEND)
			return post_rma(qp, wr, bad_wr);
		if (anyv_likely(!qp->sq.queued))
			return post_alone(qp, wr, bad_wr, IBV_WR_SEND);
	}
	return as_verb(anyv_sq_post_locked(qp, wr, bad_wr));
}
