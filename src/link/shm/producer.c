#include "link/shm/producer.h"

#include "base/descriptor.h"
#include "link/shm/control.h"
#include "transport/admit.h"

ANYV_COLD void anyv_producer_open(struct anyv_peer *peer, unsigned shard, struct anyv_ring *ring)
{
	struct anyv_producer *producer = anyv_producer_of(peer->member, shard);

	anyv_lock(&producer->lock);
	memset(&producer->in_flight, 0,
	       sizeof(*producer) - offsetof(struct anyv_producer, in_flight));
	producer->member = peer->member;
	producer->ring = ring;
	producer->arena = peer->arena.start;
	producer->peer = peer;
	producer->shard = (uint8_t)shard;
	atomic_fetch_or(&peer->outbound, (unsigned short)(1U << shard));
	anyv_unlock(&producer->lock);
}

struct anyv_producer *anyv_producer_enter_for(anyv_member member, uint32_t qpn)
{
	struct anyv_producer *producer = anyv_producer_of(member, 0);
	const struct anyv_shared_qp *target;
	struct anyv_ring *ring;
	unsigned shard;

	if (!anyv_producer_enter(producer, member, 0))
		return NULL;
	target = anyv_qpn_slot(qpn) == anyv_member_slot(member)
			 ? anyv_producer_qp_at(producer, anyv_producer_find_qp(producer, qpn))
			 : NULL;
	shard = target ? anyv_acquire(&target->shard) % ANYV_SHARDS : 0;
	if (!shard)
		return producer;
	if (!(anyv_load(&producer->peer->outbound) & 1U << shard)) {
		ring = anyv_peer_arena_at(&producer->peer->arena,
					  anyv_acquire(&producer->ring->shards[shard]),
					  sizeof(*ring));
		if (!ring)
			return producer;
		anyv_producer_open(producer->peer, shard, ring);
	}
	anyv_producer_leave(producer);
	producer = anyv_producer_of(member, shard);
	return anyv_producer_enter(producer, member, 0) ? producer : NULL;
}

const struct anyv_shared_qp *anyv_producer_find_peer_of(const struct anyv_producer *producer,
							const struct anyv_qp *qp)
{
	const struct anyv_shared_qp *target = anyv_producer_qp_at(
		producer, anyv_producer_find_qp(producer, qp->attr.dest_qp_num));

	return target && anyv_load(&target->peer) == anyv_member_self() &&
			       anyv_load(&target->dest_qpn) == qp->verbs.qp_num
		       ? target
		       : NULL;
}

ANYV_OUT_OF_LINE bool anyv_producer_reclaim(struct anyv_producer *producer, uint32_t lines)
{
	uint32_t consumed = anyv_acquire(&producer->ring->consumed);
	uint32_t free = producer->pinned ? producer->reclaimed : consumed;

	for (; free != consumed; free++) {
		const struct anyv_entry *entry = anyv_ring_entry(producer->ring, free);

		if (entry->type == ANYV_ENTRY_RMA && entry->rma.pinned)
			break;
	}
	if (free == producer->reclaimed)
		return false;
	producer->reclaimed = free;
	producer->reclaimed_line = free == producer->produced
					   ? producer->produced_line
					   : anyv_ring_entry(producer->ring, free)->line;
	if (anyv_load(&producer->peer->blocked_since))
		anyv_store(&producer->peer->blocked_since, 0);
	if ((int32_t)(consumed - anyv_load(&producer->undelivered_until)) >= 0)
		anyv_release(&producer->undelivered_end, 0);
	return anyv_producer_fits(producer, lines);
}

ANYV_OUT_OF_LINE void anyv_producer_doorbell(struct anyv_producer *producer)
{
	uint32_t sleep;

	/* Pairs with the fence before the thread's last look at its rings. */
	anyv_full_fence();
	sleep = anyv_load(&producer->arena->asleep);
	if (sleep && atomic_exchange(&producer->peer->rung, sleep) != sleep)
		anyv_control_send(producer->peer, (struct anyv_control){ .type = ANYV_DOORBELL },
				  -1);
}

static bool signal_channel(struct anyv_peer *peer, const struct anyv_shared_cq *cq)
{
	bool is_open;

	anyv_lock(&peer->lock);
	if (peer->channel != cq->channel || peer->channel_fd < 0) {
		anyv_fd_drop(&peer->channel_fd);
		peer->channel = cq->channel;
		peer->channel_fd = anyv_fd_keep(anyv_channel_open(peer->member, cq->channel));
	}
	is_open = peer->channel_fd >= 0;
	if (is_open)
		anyv_channel_signal(peer->channel_fd, cq->token);
	anyv_unlock(&peer->lock);
	return is_open;
}

ANYV_OUT_OF_LINE void anyv_producer_notify(struct anyv_producer *producer,
					   struct anyv_shared_cq *cq, unsigned flags)
{
	uint32_t taken = ANYV_NOTIFYING + anyv_member_slot(anyv_member_self()), arming;

	/* Pairs with the fence in anyv_cq_arm(): the program sees the entry, or we see it armed. */
	anyv_full_fence();
	arming = anyv_load(&cq->arming);
	do {
		bool is_covered = anyv_arming_covers(arming, flags & ANYV_ENTRY_SOLICITED);

		/* A datagram may yet fail its receive, which counts as solicited. */
		if (!is_covered &&
		    !((flags & ANYV_ENTRY_DATAGRAM) && arming == ANYV_ARMED_SOLICITED))
			return;
		if (!is_covered || anyv_load(&cq->moderated)) {
			anyv_producer_doorbell(producer);
			return;
		}
	} while (!atomic_compare_exchange_weak(&cq->arming, &arming, taken));
	if (signal_channel(producer->peer, cq))
		atomic_compare_exchange_strong(&cq->arming, &taken, ANYV_UNARMED);
	else
		anyv_control_send(producer->peer, (struct anyv_control){ .type = ANYV_RECOVER },
				  -1);
}

ANYV_COLD bool anyv_producer_block(struct anyv_producer *producer)
{
	if (!anyv_load(&producer->peer->blocked_since))
		anyv_store(&producer->peer->blocked_since, anyv_now());
	anyv_producer_doorbell(producer);
	return false;
}

/* Without the locks of the other producers. A message that was sent before this call shows in the
 * bounds unless it is delivered, and one that is sent during it has no order with our request. */
bool anyv_producer_would_overtake(struct anyv_producer *producer, unsigned shards,
				  const struct anyv_span *span)
{
	anyv_for_each_bit (shard, shards & anyv_acquire(&producer->peer->outbound)) {
		struct anyv_producer *other = anyv_producer_of(producer->member, shard);

		if (anyv_likely(span->address >= anyv_acquire(&other->undelivered_end)) ||
		    span->address + span->length <= anyv_acquire(&other->undelivered_start))
			continue;
		if ((int32_t)(anyv_load(&other->undelivered_until) -
			      anyv_acquire(&other->ring->consumed)) > 0) {
			anyv_producer_doorbell(producer);
			return true;
		}
		if (other == producer)
			anyv_release(&producer->undelivered_end, 0);
	}
	return false;
}

bool anyv_ring_can_take(anyv_member member, const struct anyv_packet *packet)
{
	struct anyv_producer *producer = anyv_producer_enter_for(member, packet->dest_qpn);
	bool has_room =
		producer && anyv_producer_has_room(producer, anyv_lines_for(true, packet->length));

	if (producer)
		anyv_producer_leave(producer);
	return has_room;
}

static bool is_misaddressed(const struct anyv_producer *producer, const struct anyv_path *address,
			    const struct anyv_packet *packet)
{
	uint32_t qpn = packet->dest_qpn;
	uint32_t offset = qpn == ANYV_MULTICAST_QPN ? 0 : anyv_producer_find_qp(producer, qpn);
	const struct anyv_shared_qp *target = anyv_producer_qp_at(producer, offset);
	bool is_datagram = (packet->opcode & ANYV_SERVICE_MASK) == ANYV_UD;

	return target && (address->slid || !is_datagram) && !anyv_responder_is_at(target, address);
}

static bool put_packet(struct anyv_producer *producer, unsigned flags, const struct anyv_path *path,
		       const struct anyv_packet *packet, const struct anyv_spans *payload)
{
	uint32_t lines = anyv_lines_for(path, packet->length);
	struct anyv_entry *entry;
	char *bytes;

	if (!anyv_producer_has_room(producer, lines))
		return false;
	bytes = anyv_producer_lines(producer, lines);
	if (path)
		bytes = mempcpy(bytes, &(struct anyv_preface){ .path = *path },
				sizeof(struct anyv_preface));
	if (payload)
		anyv_spans_gather(payload, bytes);
	/* Last, or a consumer that spins on the entry would take its line back during the copy. */
	entry = anyv_producer_begin(producer, ANYV_ENTRY_PACKET,
				    flags | (path ? ANYV_ENTRY_PREFACE : 0), lines);
	entry->packet = *packet;
	anyv_producer_publish(producer, entry);
	anyv_producer_doorbell(producer);
	return true;
}

bool anyv_ring_put_packet(anyv_member member, unsigned flags, const struct anyv_path *address,
			  const struct anyv_path *path, const struct anyv_packet *packet,
			  const struct anyv_spans *payload, struct anyv_ring_position *put)
{
	struct anyv_producer *producer = anyv_producer_enter_for(member, packet->dest_qpn);
	bool done;

	if (!producer)
		return false;
	done = (address && is_misaddressed(producer, address, packet)) ||
	       put_packet(producer, flags, path, packet, payload);
	if (done && put)
		*put = (struct anyv_ring_position){ producer, producer->produced };
	anyv_producer_leave(producer);
	return done;
}

void anyv_ring_note_end(anyv_member member, uint32_t qpn, struct anyv_ring_position *put)
{
	put->producer = anyv_producer_enter_for(member, qpn);
	if (!put->producer)
		return;
	put->after = put->producer->produced;
	anyv_producer_leave(put->producer);
}

bool anyv_ring_is_unread(anyv_member member, struct anyv_ring_position *put)
{
	struct anyv_producer *producer = put->producer;

	put->producer = NULL;
	if (!producer || !anyv_member_alive(member) || !anyv_producer_enter(producer, member, 0))
		return false;
	if (!anyv_producer_is_consumed(producer, put->after))
		put->producer = producer;
	anyv_producer_leave(producer);
	return put->producer;
}
