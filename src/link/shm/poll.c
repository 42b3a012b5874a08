#include "link/shm/poll.h"

#include "device/receive.h"
#include "link/dispatch.h"
#include "link/progress.h"
#include "link/shm/copy.h"

#include <sched.h>

/* The library thread stops assisting when it has had no work for PATIENCE. After each TURN it sees
 * to its other duties and yields, which ends its stay if another thread wants the core. */
#define PATIENCE (60 * ANYV_US)
#define TURN (100 * ANYV_US)

/* Rings go unpolled only when there are more than this many, and after this many drains unused. */
enum { ALWAYS_POLLED = 8, DRAINS_PER_SWEEP = 4096 };
enum { PACKETS_PER_BATCH = 16, IDLE_POLLS_PER_YIELD = 256 };

/* A consumer on the heels of a stream takes each cache line from the producer just before that
 * writes it, and halves its rate. So it looks ahead now and then, and drops back. */
enum { ENTRIES_PER_LOOK = 8, SHORTEST_LEAD = 8, PAUSES_TO_DROP_BACK = 32 };

#define USUAL_FLAGS (ANYV_ENTRY_IN_LINES | ANYV_ENTRY_IMMEDIATE | ANYV_ENTRY_SOLICITED)

ANYV_THREAD_LOCAL unsigned anyv_unanswered;

struct drain {
	struct anyv_cq *cq; /* it ends when this has `wanted` completions; or NULL */
	struct ibv_wc *wc;  /* takes them while the CQ is empty; or NULL */
	uint32_t wanted, taken;
	bool assisted;
};

static struct anyv_entry *next_entry(const struct anyv_consumer *consumer)
{
	uint32_t next = anyv_acquire(&consumer->next);
	struct anyv_entry *entry = anyv_ring_entry(anyv_load(&consumer->ring), next);

	return anyv_acquire(&entry->stamp) == next + 1 ? entry : NULL;
}

static bool has_work(unsigned index)
{
	struct anyv_shard *shard = &anyv_local()->shards[index];
	unsigned changes = anyv_acquire(&shard->changes), count = anyv_acquire(&shard->count);

	for (unsigned i = 0; i < count; i++)
		if (next_entry(anyv_acquire(&shard->polled[i])))
			return true;
	return anyv_acquire(&anyv_own_arena()->shards[index].ready) || changes % 2 ||
	       changes != anyv_load(&shard->changes);
}

bool anyv_rings_have_work(void)
{
	anyv_for_each_bit (index, anyv_load(&anyv_local()->shards_in_use))
		if (has_work(index))
			return true;
	return false;
}

static void stop_polling(struct anyv_shard *shard, unsigned place)
{
	unsigned last = anyv_load(&shard->count) - 1;

	atomic_fetch_add(&shard->changes, 1);
	anyv_load(&shard->polled[place])->listed = false;
	anyv_release(&shard->polled[place], anyv_load(&shard->polled[last]));
	anyv_release(&shard->count, last);
	atomic_fetch_add(&shard->changes, 1);
}

static ANYV_COLD void poll_ready_rings(unsigned index)
{
	struct anyv_shard *shard = &anyv_local()->shards[index];
	uint64_t ready;

	atomic_fetch_add(&shard->changes, 1);
	ready = atomic_exchange(&anyv_own_arena()->shards[index].ready, 0);
	anyv_for_each_peer (peer) {
		struct anyv_consumer *consumer = anyv_consumer_of(peer->member, index);
		unsigned count = anyv_load(&shard->count);

		if (!(ready & anyv_ready_bit(peer->member)) || !(peer->inbound & 1U << index) ||
		    !next_entry(consumer))
			continue;
		anyv_store(&anyv_load(&consumer->ring)->polled, true);
		if (consumer->listed)
			continue;
		consumer->listed = true;
		anyv_release(&shard->polled[count], consumer);
		anyv_release(&shard->count, count + 1);
	}
	atomic_fetch_add(&shard->changes, 1);
}

/* One sweep tells an idle ring's producer to set the ready bit. The next stops polling the ring,
 * unless the producer has been inside all the while, and so may not know. */
static ANYV_COLD void sweep_idle_rings(struct anyv_shard *shard)
{
	for (unsigned place = anyv_load(&shard->count); place-- > 0;) {
		struct anyv_consumer *consumer = anyv_load(&shard->polled[place]);
		struct anyv_ring *ring = anyv_load(&consumer->ring);

		if (consumer->next_at_sweep != anyv_load(&consumer->next)) {
			consumer->next_at_sweep = anyv_load(&consumer->next);
		} else if (atomic_exchange(&ring->polled, false)) {
			consumer->in_flight_at_sweep = atomic_load(&ring->in_flight);
		} else if ((consumer->in_flight_at_sweep % 2 == 0 ||
			    consumer->in_flight_at_sweep != anyv_acquire(&ring->in_flight)) &&
			   !next_entry(consumer)) {
			stop_polling(shard, place);
		}
	}
}

static ANYV_ALWAYS_INLINE const char *payload_of(struct anyv_ring *ring,
						 const struct anyv_entry *entry, unsigned flags)
{
	if (!(flags & ANYV_ENTRY_IN_LINES))
		return entry->message.payload;
	return anyv_ring_lines(ring, entry) +
	       (flags & ANYV_ENTRY_PREFACE ? sizeof(struct anyv_preface) : 0);
}

static ANYV_ALWAYS_INLINE const struct anyv_preface *
preface_of(struct anyv_ring *ring, const struct anyv_entry *entry, unsigned flags)
{
	return flags & ANYV_ENTRY_PREFACE ? (const void *)anyv_ring_lines(ring, entry) : NULL;
}

/* NULL if the producer was stopped while the QP went away. Its claim must then be taken back. */
static ANYV_ALWAYS_INLINE struct anyv_receive *find_receive(const struct anyv_entry *entry,
							    unsigned flags, struct anyv_qp **qp)
{
	struct anyv_receive *receive = NULL;

	*qp = anyv_qp_find(entry->message.qpn);
	if (anyv_likely(*qp) && anyv_likely((*qp)->epoch == entry->message.epoch))
		receive = flags & ANYV_ENTRY_IN_PLACE
				  ? (*qp)->held
				  : anyv_receive_redeem(*qp, (uint16_t)entry->message.place);
	if (anyv_unlikely(!receive))
		anyv_qps_recover_soon();
	return receive;
}

/* True if its completion went to `wc`, which is for those of `cq`. */
static ANYV_ALWAYS_INLINE bool deliver_message(struct anyv_ring *ring,
					       const struct anyv_entry *entry, unsigned flags,
					       void *destination, const struct anyv_cq *cq,
					       struct ibv_wc *wc)
{
	const struct anyv_preface *preface = preface_of(ring, entry, flags);
	struct anyv_qp *qp;
	struct anyv_receive *receive = find_receive(entry, flags, &qp);

	return anyv_likely(receive) &&
	       anyv_receive_deliver(
		       qp, receive,
		       &(struct anyv_arrival){
			       .opcode = flags & ANYV_ENTRY_IS_WRITE ? IBV_WC_RECV_RDMA_WITH_IMM
								     : IBV_WC_RECV,
			       .wc_flags = flags & ANYV_ENTRY_IMMEDIATE ? IBV_WC_WITH_IMM : 0,
			       .kind = ANYV_COMPLETION_FROM_PEER |
				       (flags & ANYV_ENTRY_SOLICITED ? ANYV_COMPLETION_SOLICITED
								     : 0),
			       .length = entry->message.length,
			       .src_qpn = preface ? preface->src_qpn : qp->attr.dest_qp_num,
			       .immediate = entry->message.immediate,
			       .timestamp = preface ? preface->timestamp : 0,
			       .destination = destination,
			       .wc = !preface && qp->intake.cq == cq ? wc : NULL,
			       .path = preface && (flags & ANYV_ENTRY_DATAGRAM) ? &preface->path
										: NULL,
		       },
		       flags & ANYV_ENTRY_IN_PLACE ? NULL : payload_of(ring, entry, flags));
}

static void deliver_packet(const struct anyv_consumer *consumer, const struct anyv_entry *entry)
{
	struct anyv_ring *ring = anyv_load(&consumer->ring);
	const struct anyv_preface *preface = preface_of(ring, entry, entry->flags);
	anyv_member member = consumer->peer->member;
	anyv_member from = entry->flags & ANYV_ENTRY_FROM_WIRE ? ANYV_WIRE : member;

	/* Of the strays, only a management datagram was taken in before it was handed on. */
	anyv_arrive(from, entry->packet.dest_qpn == ANYV_GSI_QPN ? member : from,
		    preface ? &preface->path : NULL, &entry->packet,
		    payload_of(ring, entry, entry->flags));
}

/* A sender that found its packet read and unanswered would count a time-out, so the answers go
 * before the ring moves on. Returns how many it took. */
static unsigned deliver_packets(const struct anyv_consumer *consumer,
				const struct anyv_entry *entry)
{
	uint32_t first = anyv_load(&consumer->next);
	unsigned packets = 0;

	do {
		deliver_packet(consumer, entry);
		entry = anyv_ring_entry(anyv_load(&consumer->ring), first + ++packets);
	} while (packets < PACKETS_PER_BATCH &&
		 anyv_acquire(&entry->stamp) == first + packets + 1 &&
		 entry->type == ANYV_ENTRY_PACKET);
	anyv_dispatch_batch_done();
	return packets;
}

/* Returns how many entries it took. */
static ANYV_OUT_OF_LINE unsigned consume_other(struct anyv_consumer *consumer,
					       struct anyv_entry *entry, struct drain *drain)
{
	struct anyv_receive *receive;
	struct anyv_qp *qp;

	switch (entry->type) {
	case ANYV_ENTRY_MESSAGE:
		drain->taken +=
			deliver_message(anyv_load(&consumer->ring), entry, entry->flags, NULL,
					drain->cq, drain->wc ? drain->wc + drain->taken : NULL);
		return 1;
	case ANYV_ENTRY_HOLD:
		if ((receive = find_receive(entry, 0, &qp)))
			qp->held = receive;
		return 1;
	case ANYV_ENTRY_RMA:
		anyv_queue_serve(consumer, entry);
		drain->assisted = true;
		return 1;
	case ANYV_ENTRY_ASSIST:
		drain->assisted |= anyv_assist_serve(consumer, &entry->assist);
		return 1;
	default:
		return anyv_loop_held() ? deliver_packets(consumer, entry) : 0;
	}
}

static bool is_satisfied(const struct drain *drain)
{
	return drain->cq && drain->taken + anyv_load(&drain->cq->count) >= drain->wanted;
}

static ANYV_OUT_OF_LINE void drop_back(void)
{
	for (unsigned i = 0; i < PAUSES_TO_DROP_BACK; i++)
		anyv_cpu_relax();
}

static bool has_lead(struct anyv_ring *ring, uint32_t next)
{
	return anyv_load(&anyv_ring_entry(ring, next + SHORTEST_LEAD)->stamp) ==
	       next + SHORTEST_LEAD + 1;
}

/* Where a plain message goes, or NULL. Whatever takes memory away drains the rings first, so its
 * place is still good, unless its producer was ever left behind. */
static ANYV_ALWAYS_INLINE void *destination_of(const struct anyv_ring *ring,
					       const struct anyv_entry *entry)
{
	return anyv_likely(entry->type == ANYV_ENTRY_MESSAGE) && !(entry->flags & ~USUAL_FLAGS) &&
			       !anyv_load(&ring->cancels)
		       ? anyv_pointer(entry->message.place >> ANYV_INDEX_BITS)
		       : NULL;
}

/* False at a packet, if the thread is without the loop lock. */
static ANYV_ALWAYS_INLINE bool consume(struct anyv_consumer *consumer, struct drain *drain)
{
	struct anyv_ring *ring = anyv_load(&consumer->ring);
	uint32_t next = anyv_load(&consumer->next), end = next + ANYV_RING_ENTRIES;
	unsigned count = 1;

	do {
		struct anyv_entry *entry = anyv_ring_entry(ring, next);
		void *destination;

		if (anyv_acquire(&entry->stamp) != next + 1)
			break;
		if (anyv_unlikely((end - next) % ENTRIES_PER_LOOK == 1 ||
				  (end - next == ANYV_RING_ENTRIES &&
				   entry->type == ANYV_ENTRY_RMA &&
				   entry->flags & ANYV_ENTRY_STREAMED)) &&
		    !has_lead(ring, next))
			drop_back();
		if (anyv_likely(destination = destination_of(ring, entry))) {
			drain->taken += deliver_message(
				ring, entry, entry->flags & USUAL_FLAGS, destination, drain->cq,
				drain->wc ? drain->wc + drain->taken : NULL);
			next++;
		} else {
			next += count = consume_other(consumer, entry, drain);
		}
		anyv_release(&consumer->next, next);
	} while (count && !is_satisfied(drain) && (int32_t)(end - next) > 0);
	anyv_release(&ring->consumed, next);
	anyv_unanswered = 0;
	return count;
}

/* The same. The rings take turns at being first. Hold the shard's lock. */
static ANYV_ALWAYS_INLINE bool drain_shard(unsigned index, struct drain *drain)
{
	struct anyv_shard *shard = &anyv_local()->shards[index];
	unsigned count;

	if (anyv_unlikely(anyv_load(&anyv_own_arena()->shards[index].ready)))
		poll_ready_rings(index);
	count = anyv_load(&shard->count);
	if (anyv_unlikely(count > ALWAYS_POLLED) && ++shard->drains % DRAINS_PER_SWEEP == 0) {
		sweep_idle_rings(shard);
		count = anyv_load(&shard->count);
	}
	for (unsigned left = count; left && !is_satisfied(drain); left--) {
		shard->turn = shard->turn + 1 < count ? shard->turn + 1 : 0;
		if (!consume(anyv_load(&shard->polled[shard->turn]), drain))
			return false;
	}
	return true;
}

/* A packet's handler may ask for a drain itself. */
static ANYV_OUT_OF_LINE bool drain_with_loop(unsigned shards, struct anyv_cq *cq, uint32_t wanted)
{
	struct drain drain = { .cq = cq, .wanted = wanted };

	anyv_loop_lock();
	if (!anyv_local()->draining) {
		anyv_local()->draining = true;
		anyv_for_each_bit (index, shards)
			drain_shard(index, &drain);
		anyv_local()->draining = false;
	}
	/* An acknowledgement may have set off a long transmission. */
	if (cq)
		anyv_progress_note_post();
	anyv_loop_unlock();
	return drain.assisted;
}

void anyv_rings_drain(void)
{
	if (anyv_local() && anyv_rings_have_work())
		drain_with_loop(anyv_load(&anyv_local()->shards_in_use), NULL, 0);
}

/* Messages have completed at their senders, and their buffers may have gone with main()'s frame. So
 * they stay, and no request may read their bytes or take a receive ahead of them. */
static void serve_last(const struct anyv_consumer *consumer)
{
	bool passed_any = false;

	for (uint32_t next = anyv_load(&consumer->next);; next++) {
		struct anyv_entry *entry = anyv_ring_entry(anyv_load(&consumer->ring), next);

		if (anyv_acquire(&entry->stamp) != next + 1)
			return;
		if (entry->type != ANYV_ENTRY_RMA)
			passed_any = true;
		else if (!passed_any || entry->rma.opcode == IBV_WR_RDMA_WRITE)
			anyv_queue_serve(consumer, entry);
	}
}

void anyv_rings_serve_last(void)
{
	anyv_for_each_peer (peer)
		anyv_for_each_bit (shard, peer->inbound)
			serve_last(anyv_consumer_of(peer->member, shard));
}

static void beat(unsigned index)
{
	atomic_uint *beats = &anyv_own_arena()->shards[index].beats;

	anyv_store(beats, anyv_load(beats) + 1);
}

static ANYV_ALWAYS_INLINE void poll_shard(unsigned index, struct drain *drain)
{
	bool drained;

	anyv_lock(anyv_shard_lock(index));
	drained = drain_shard(index, drain);
	anyv_unlock(anyv_shard_lock(index));
	if (anyv_unlikely(!drained))
		drain->assisted |=
			drain_with_loop(1U << index, drain->cq, drain->wanted - drain->taken);
}

/* With more peers than CPUs, the one that is awaited may need this very core. With fewer, a yield
 * would only hand the core to a stranger, and the answer would wait for a whole time slice. */
static ANYV_COLD void yield_if_crowded(void)
{
	if (anyv_load(&anyv_local()->peer_count) > anyv_local()->cpus)
		sched_yield();
}

static ANYV_OUT_OF_LINE ANYV_FLATTEN uint32_t poll_shards(struct anyv_cq *cq, struct ibv_wc *wc,
							  uint32_t wanted)
{
	struct drain drain = { .cq = cq, .wanted = wanted };
	unsigned shards = anyv_acquire(&cq->shards);
	bool idle = true;

	/* Before the look, or the program would act on an empty CQ that has long been filled. */
	if (anyv_unlikely(anyv_idle_polls % IDLE_POLLS_PER_YIELD == IDLE_POLLS_PER_YIELD - 1))
		yield_if_crowded();
	if (anyv_unlikely(anyv_progress_wants_poll()))
		shards |= anyv_progress_poll(cq);
	anyv_for_each_bit (index, shards) {
		if (!has_work(index)) {
			beat(index);
			continue;
		}
		/* Only one shard may count the completions that bypass the CQ. */
		drain.wc =
			index == anyv_load(&cq->home_shard) && drain.wanted == wanted ? wc : NULL;
		/* One that an earlier shard has satisfied takes a little more, so that none
		 * starves. */
		if (anyv_unlikely(is_satisfied(&drain)) && (anyv_load(&cq->shards) & 1U << index)) {
			drain.wc = NULL;
			drain.wanted = drain.taken + anyv_load(&cq->count) + 1;
		}
		poll_shard(index, &drain);
		idle = false;
	}
	anyv_idle_polls = idle && !anyv_load(&cq->count) ? anyv_idle_polls + 1 : 0;
	return drain.taken;
}

/* Takes plain messages that go straight to the program, up to the first other entry. */
static ANYV_OUT_OF_LINE ANYV_FLATTEN uint32_t take_messages(struct anyv_cq *cq, struct ibv_wc *wc,
							    uint32_t wanted, unsigned index,
							    struct anyv_consumer *consumer)
{
	struct anyv_ring *ring;
	uint32_t next, taken = 0;
	bool is_empty = false;

	anyv_lock(anyv_shard_lock(index));
	ring = anyv_load(&consumer->ring);
	next = anyv_load(&consumer->next);
	for (; consumer->listed && taken < wanted; taken++, next++) {
		struct anyv_entry *entry = anyv_ring_entry(ring, next);
		struct anyv_qp *qp;
		void *destination;

		if ((is_empty = anyv_acquire(&entry->stamp) != next + 1))
			break;
		/* Nothing is gained before the last that it takes. */
		if (anyv_unlikely(taken % ENTRIES_PER_LOOK == ENTRIES_PER_LOOK - 1) &&
		    taken + 1 < wanted && !has_lead(ring, next))
			drop_back();
		if (anyv_unlikely(!(destination = destination_of(ring, entry)) ||
				  !(qp = anyv_qp_find(entry->message.qpn)) ||
				  qp->epoch != entry->message.epoch ||
				  !anyv_receive_hand_over(
					  qp, cq, (uint16_t)entry->message.place,
					  &(struct anyv_arrival){
						  .opcode = IBV_WC_RECV,
						  .wc_flags = entry->flags & ANYV_ENTRY_IMMEDIATE
								      ? IBV_WC_WITH_IMM
								      : 0,
						  .length = entry->message.length,
						  .src_qpn = qp->attr.dest_qp_num,
						  .immediate = entry->message.immediate,
						  .destination = destination,
						  .wc = wc + taken },
					  payload_of(ring, entry, entry->flags & USUAL_FLAGS))))
			break;
	}
	if (taken) {
		anyv_release(&consumer->next, next);
		anyv_release(&ring->consumed, next);
	}
	anyv_unlock(anyv_shard_lock(index));
	anyv_unanswered = anyv_idle_polls = 0;
	if (taken == wanted || (is_empty && !has_work(index)))
		return taken;
	return taken + poll_shards(cq, wc + taken, wanted - taken);
}

/* A CQ's messages usually come through one shard, and often through one ring, so that
 * nobody has to take turns. */
uint32_t anyv_rings_poll(struct anyv_cq *cq, struct ibv_wc *wc, uint32_t wanted)
{
	unsigned index = anyv_load(&cq->home_shard), changes;
	struct anyv_consumer *consumer;
	struct anyv_shard *shard;

	if (anyv_unlikely(!wc || anyv_acquire(&cq->shards) != 1U << index ||
			  anyv_progress_wants_poll()))
		return poll_shards(cq, wc, wanted);
	shard = &anyv_local()->shards[index];
	changes = anyv_acquire(&shard->changes);
	if (anyv_unlikely(anyv_acquire(&shard->count) != 1 ||
			  anyv_acquire(&anyv_own_arena()->shards[index].ready)))
		return poll_shards(cq, wc, wanted);
	consumer = anyv_acquire(&shard->polled[0]);
	if (next_entry(consumer))
		return take_messages(cq, wc, wanted, index, consumer);
	if (anyv_unlikely(changes % 2 || changes != anyv_load(&shard->changes) ||
			  anyv_idle_polls % IDLE_POLLS_PER_YIELD == IDLE_POLLS_PER_YIELD - 1))
		return poll_shards(cq, wc, wanted);
	beat(index);
	anyv_idle_polls++;
	return 0;
}

bool anyv_rings_attend(void)
{
	struct anyv_local_state *local = anyv_local();
	uint64_t start, now;

	if (!local->attends_until && !anyv_load(&anyv_own_arena()->wants_assist))
		return false;
	start = anyv_now();
	if (atomic_exchange(&anyv_own_arena()->wants_assist, false))
		local->attends_until = start + PATIENCE;
	anyv_store(&anyv_own_arena()->asleep, 0);
	sched_yield();
	for (bool assisted = false; (now = anyv_now()) < local->attends_until || assisted;) {
		struct drain drain = { 0 };

		if (assisted)
			local->attends_until = now + PATIENCE;
		if (now - start > TURN)
			return true;
		for (unsigned looks = 0; looks < ANYV_SPINS && !drain.assisted; looks++) {
			anyv_for_each_bit (index, anyv_load(&local->shards_in_use)) {
				if (has_work(index))
					poll_shard(index, &drain);
				else
					beat(index);
			}
		}
		assisted = drain.assisted;
	}
	local->attends_until = 0;
	return true;
}

void anyv_consumer_close(struct anyv_consumer *consumer, unsigned index)
{
	struct anyv_shard *shard = &anyv_local()->shards[index];

	anyv_local()->draining = true;
	consume(consumer, &(struct drain){ 0 });
	anyv_local()->draining = false;
	for (unsigned place = 0; consumer->listed; place++)
		if (anyv_load(&shard->polled[place]) == consumer)
			stop_polling(shard, place);
}
