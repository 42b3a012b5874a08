/* The short form of the direct path, for a connection that has used the long one. It takes a SEND
 * that travels in the lane or a WRITE to mapped memory, in one piece at both ends. It knows only
 * success: what it declines it leaves untouched, for direct.c. */
#include "device/link.h"
#include "link/shm/copy.h"
#include "link/shm/target.h"
#include "link/tap/tap.h"

/* An epoch is never used twice, so the same one in the same place is the same connection. */
static ANYV_ALWAYS_INLINE bool still_holds(const struct anyv_qp *qp, const struct anyv_peer *peer)
{
	const struct anyv_plan *plan = &qp->plan;

	return anyv_acquire(plan->listing) == plan->offset && !anyv_acquire(&peer->arena->barred) &&
	       anyv_acquire(&plan->target->open) == plan->epoch &&
	       anyv_load(&plan->target->pkey) == plan->pkey &&
	       anyv_target_expects(plan->target, plan->epoch, qp);
}

static ANYV_ALWAYS_INLINE bool advance(const struct anyv_qp *qp, uint32_t length)
{
	return anyv_target_advance(qp->plan.target, qp->plan.epoch, qp,
				   anyv_packet_count(length, qp->attr.path_mtu));
}

/* A full side lane leaves the message to the main one, whose sender can wake the peer. */
static ANYV_ALWAYS_INLINE bool has_room(struct anyv_peer *peer, uint32_t size)
{
	if (anyv_likely(anyv_outbox_fits(peer, size)))
		return true;
	anyv_outbox_refresh(peer);
	return anyv_outbox_fits(peer, size);
}

static ANYV_ALWAYS_INLINE bool claim_receive(const struct anyv_plan *plan, struct anyv_arena *arena,
					     uint32_t length, struct anyv_claim *claim,
					     struct anyv_span *span)
{
	struct anyv_access access = { arena, plan->target->receive_pd, 0,
				      ANYV_LOCAL_WRITE | ANYV_KEY_DIRECT };
	struct ibv_sge sge;

	if (anyv_unlikely(!anyv_rq_peek(arena, plan->rq, claim) ||
			  anyv_claim_crosses_limit(plan->rq, claim) || !anyv_claim_num_sge(claim)))
		return false;
	sge = anyv_claim_sge(claim, 0);
	return length <= sge.length &&
	       !anyv_span_resolve(span, &access, &(struct ibv_sge){ sge.addr, length, sge.lkey }) &&
	       anyv_rq_claim(plan->rq, claim);
}

static ANYV_ALWAYS_INLINE bool send_in_lane(const struct anyv_qp *qp, struct anyv_peer *peer,
					    const struct anyv_send *send, const void *data,
					    uint32_t size)
{
	const struct anyv_plan *plan = &qp->plan;
	uint32_t length = (uint32_t)send->length;
	bool solicited = send->flags & IBV_SEND_SOLICITED;
	struct anyv_claim claim;
	struct anyv_span span;
	struct anyv_slot *slot;

	if (anyv_unlikely(!has_room(peer, size) || !anyv_target_has_room(plan->cq) ||
			  !claim_receive(plan, peer->arena, length, &claim, &span)))
		return false;
	/* No MTU is smaller than a slot. */
	if (anyv_unlikely(!advance(qp, size ? length : 0))) {
		anyv_target_unclaim(peer, plan->rq, claim.head);
		return false;
	}
	atomic_fetch_add_explicit(&plan->cq->reserved, 1, memory_order_relaxed);
	slot = anyv_outbox_slot(peer);
	anyv_copy_bytes(size ? anyv_outbox_record(peer, size) : slot->message.payload, data,
			length);
	slot->message.qpn = qp->attr.dest_qp_num;
	slot->message.epoch = plan->epoch;
	slot->message.index = claim.index;
	slot->message.length = length;
	if (peer->main)
		slot->message.after = anyv_acquire(&peer->main->published);
	slot->message.immediate = send->immediate;
	slot->message.destination = span.address;
	anyv_outbox_publish_at(peer, slot,
			       (send->opcode == IBV_WR_SEND_WITH_IMM ? ANYV_SLOT_IMMEDIATE : 0) |
				       (solicited ? ANYV_SLOT_SOLICITED : 0),
			       size);
	anyv_outbox_note_undelivered(peer, &span, peer->produced.slots);
	anyv_target_prefetch(peer, plan->rq, &claim, size);
	if (plan->cq->channel)
		anyv_target_announce(peer, plan->cq, solicited);
	return true;
}

static ANYV_ALWAYS_INLINE bool write_mapped(struct anyv_qp *qp, struct anyv_peer *peer,
					    const struct anyv_send *send, const void *data)
{
	struct anyv_shared_qp *target = qp->plan.target;
	struct anyv_access access = { peer->arena, target->pd, target->qpn,
				      ANYV_KEY_VALID | ANYV_KEY_DIRECT | IBV_ACCESS_REMOTE_WRITE };
	struct ibv_sge range = { send->remote.address, (uint32_t)send->length, send->remote.rkey };
	struct anyv_span span;
	void *there;

	if (anyv_unlikely(!(anyv_load(&target->access) & IBV_ACCESS_REMOTE_WRITE) ||
			  !peer->can_copy || anyv_span_resolve(&span, &access, &range) ||
			  anyv_outbox_would_overtake(peer, &span)))
		return false;
	anyv_store(&peer->lane->copying_for, anyv_copy_tag(peer->mark, access.qpn));
	there = anyv_peer_reach(peer, &span, true);
	if (anyv_unlikely(!there))
		return false;
	anyv_copy_ordered(there, data, range.length);
	qp->plan.mapping_shift = (uintptr_t)there - range.addr;
	return advance(qp, range.length);
}

/* The track, counted from 1, on which the target offers a side lane that the QP is yet to take. */
static ANYV_ALWAYS_INLINE unsigned track_on_offer(const struct anyv_plan *plan,
						  const struct anyv_peer *peer)
{
	unsigned track = anyv_acquire(&plan->cq->track);

	if (anyv_likely(!track) || peer->main || track > ANYV_TRACKS)
		return 0;
	return anyv_load(&peer->lane->sides[track - 1]) ? track : 0;
}

/* A longer payload takes longer to copy than a cache line takes to come. */
enum { LONGEST_QUICK_COPY = 256 };

enum form { SHORT_SEND, LONGER_SEND, WRITE };

static ANYV_ALWAYS_INLINE bool execute(struct anyv_qp *qp, const struct anyv_send *send,
				       enum form form)
{
	struct anyv_access access = { anyv_arena, qp->pd, 0, ANYV_LOCAL_READ | ANYV_KEY_DIRECT };
	struct anyv_span local;
	struct anyv_peer *peer;
	unsigned track;
	bool done;

	peer = form == WRITE ? anyv_peer_enter(qp->plan.member)
			     : anyv_peer_enter_at(qp->plan.sends_by, qp->plan.member);
	if (anyv_unlikely(!peer))
		return false;
	/* The peer is likely to be spinning on the line that we shall write. Asking for it early
	 * lets the last checks run while it comes; any earlier, and the peer would have taken it
	 * back. A wrong guess does no harm. */
	if (form == WRITE)
		__builtin_prefetch(anyv_pointer(send->remote.address + qp->plan.mapping_shift), 1);
	local.address = send->sges->addr;
	done = anyv_likely(((send->flags & IBV_SEND_INLINE) ||
			    !anyv_span_resolve(&local, &access, send->sges)) &&
			   anyv_member_alive(qp->plan.member) && still_holds(qp, peer));
	if (form != WRITE && send->length <= LONGEST_QUICK_COPY)
		__builtin_prefetch(anyv_outbox_slot(peer), 1);
	if (done && form == WRITE)
		done = write_mapped(qp, peer, send, anyv_pointer(local.address));
	else if (done)
		done = send_in_lane(
			qp, peer, send, anyv_pointer(local.address),
			form == SHORT_SEND ? 0 : anyv_record_size(false, (uint32_t)send->length));
	track = done && form != WRITE ? track_on_offer(&qp->plan, peer) : 0;
	anyv_peer_leave(peer);
	if (anyv_unlikely(track) && (peer = anyv_side_open(qp->plan.member, track - 1)))
		qp->plan.sends_by = peer;
	return done;
}

bool anyv_link_follow_plan(struct anyv_qp *qp, const struct anyv_send *send)
{
	if (anyv_unlikely(send->length - 1 >= ANYV_LANE_MAX_PAYLOAD) || anyv_is_tapped(~0U))
		return false;
	if (send->opcode == IBV_WR_RDMA_WRITE)
		return execute(qp, send, WRITE);
	if (anyv_unlikely(send->opcode != IBV_WR_SEND && send->opcode != IBV_WR_SEND_WITH_IMM))
		return false;
	return send->length <= ANYV_SHORT_PAYLOAD ? execute(qp, send, SHORT_SEND)
						  : execute(qp, send, LONGER_SEND);
}
