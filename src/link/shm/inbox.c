#include "link/shm/inbox.h"

#include "device/receive.h"
#include "link/dispatch.h"
#include "link/shm/control.h"
#include "link/shm/serve.h"

/* Lanes go unpolled only when there are more than this many, and after this many drains unused. */
enum { ALWAYS_POLLED = 8, DRAINS_PER_SWEEP = 4096 };

struct anyv_reader {
	/* Moves on once the slot is delivered, for those who look without a lock. */
	ANYV_OWN_LINE atomic_uint next;
	uint32_t bytes;
	/* Set before it is first listed, and the same from then on. */
	struct anyv_lane *lane;
	struct anyv_peer *peer;
	uint32_t next_at_sweep;
	uint32_t mark_at_sweep; /* a sender still at this mark may not know to set the ready bit */
	bool listed;
};

static struct inbox {
	atomic_uint polled_count;
	/* Odd while a lane is between the ready word and the list, where nobody would see it. */
	atomic_uint changes;
	unsigned drains;
	bool draining;
	struct anyv_reader *_Atomic polled[ANYV_SLOTS];
	struct anyv_reader readers[ANYV_SLOTS];
} inbox;

static struct anyv_reader *reader_for(unsigned sender)
{
	struct anyv_reader *reader = &inbox.readers[sender];

	if (!reader->lane) {
		reader->lane = anyv_lane_in(anyv_arena, sender);
		reader->peer = &anyv_peers[sender];
	}
	return reader;
}

static struct anyv_slot *next_slot(const struct anyv_reader *reader)
{
	uint32_t next = anyv_acquire(&reader->next);
	struct anyv_slot *slot = &reader->lane->slots[next % ANYV_LANE_SLOTS];

	/* Or gcc works the address out again for each field. */
	__asm__("" : "+r"(slot));
	return anyv_acquire(&slot->stamp) == next + 1 ? slot : NULL;
}

bool anyv_inbox_find_work(struct anyv_reader **found)
{
	unsigned changes = anyv_acquire(&inbox.changes), count = anyv_acquire(&inbox.polled_count);

	for (unsigned i = 0; i < count; i++) {
		*found = anyv_acquire(&inbox.polled[i]);
		if (next_slot(*found))
			return true;
	}
	*found = NULL;
	return anyv_acquire(&anyv_arena->ready) || changes % 2 ||
	       changes != anyv_load(&inbox.changes);
}

bool anyv_inbox_has_work(void)
{
	return anyv_inbox_find_work(&(struct anyv_reader *){ NULL });
}

static struct anyv_arrival describe(const struct anyv_reader *reader, const struct anyv_slot *slot,
				    unsigned flags, const struct anyv_preface *preface)
{
	return (struct anyv_arrival){
		.opcode = flags & ANYV_SLOT_IS_WRITE ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV,
		.wc_flags = flags & ANYV_SLOT_IMMEDIATE ? IBV_WC_WITH_IMM : 0,
		.kind = ANYV_COMPLETION_FROM_PEER |
			(flags & ANYV_SLOT_SOLICITED ? ANYV_COMPLETION_SOLICITED : 0),
		.length = slot->message.length,
		.src_qpn = slot->message.src_qpn,
		.immediate = slot->message.immediate,
		.timestamp = preface ? preface->timestamp : 0,
		/* What a stalled sender checked may have been withdrawn since. */
		.destination =
			reader->peer->doubted ? NULL : anyv_pointer(slot->message.destination),
		.path = preface && (flags & ANYV_SLOT_DATAGRAM) ? &preface->path : NULL,
	};
}

static void deliver_message(const struct anyv_reader *reader, const struct anyv_slot *slot,
			    unsigned flags, const struct anyv_preface *preface, const char *payload)
{
	struct anyv_qp *qp = anyv_qp_find(slot->message.qpn);
	struct anyv_arrival arrival = describe(reader, slot, flags, preface);
	struct anyv_receive *receive = NULL;

	if (anyv_likely(qp && qp->epoch == slot->message.epoch && qp->intake.rq))
		receive = anyv_rq_redeem(qp->intake.rq, slot->message.index);
	/* Otherwise it comes from a sender that was stopped while its QP went away. */
	if (anyv_likely(receive))
		anyv_receive_deliver(qp, receive, &arrival,
				     flags & ANYV_SLOT_IN_PLACE ? NULL : payload);
	else
		anyv_peers_recover_soon();
}

static uint32_t record_size(const struct anyv_slot *slot)
{
	return ANYV_MIN(slot->lines * (uint32_t)ANYV_CACHE_LINE, ANYV_LANE_BYTES);
}

/* Returns whether it was a packet. */
static ANYV_OUT_OF_LINE bool deliver(struct anyv_reader *reader, struct anyv_slot *slot)
{
	uint32_t size = record_size(slot);
	uint32_t start = anyv_lane_place(reader->bytes, size);
	char *payload = &reader->lane->bytes[start % ANYV_LANE_BYTES];
	const struct anyv_preface *preface = NULL;
	bool is_packet = slot->flags & ANYV_SLOT_PACKET;

	reader->bytes = start + size;
	if (slot->flags & ANYV_SLOT_ERRAND) {
		anyv_errand_serve(reader->peer, &slot->errand, payload, size);
		return false;
	}
	if ((slot->flags & ANYV_SLOT_PREFACE) && size) {
		preface = (const void *)payload;
		payload += sizeof(*preface);
		size -= (uint32_t)sizeof(*preface);
	} else if (!size && !is_packet) {
		payload = slot->message.payload;
		size = sizeof(slot->message.payload);
	}
	if (!is_packet) {
		if ((slot->flags & ANYV_SLOT_IN_PLACE) || slot->message.length <= size)
			deliver_message(reader, slot, slot->flags, preface, payload);
	} else if (slot->packet.length <= size) {
		anyv_member member = reader->peer->member;
		anyv_member from = slot->flags & ANYV_SLOT_FROM_WIRE ? ANYV_WIRE : member;

		anyv_loop_forbid_cancel();
		/* Of the strays, only a management datagram was taken in before it was handed on.
		 */
		anyv_arrive(from, slot->packet.dest_qpn == ANYV_GSI_QPN ? member : from,
			    preface ? &preface->path : NULL, &slot->packet, payload);
	}
	return is_packet;
}

static void report_progress(const struct anyv_reader *reader)
{
	anyv_store(&reader->peer->unanswered, 0);
	anyv_release(&reader->lane->consumed,
		     ((struct anyv_lane_position){ anyv_load(&reader->next), reader->bytes }));
}

static bool drain_lane(struct anyv_reader *reader, unsigned budget)
{
	struct anyv_slot *slot = next_slot(reader);
	bool any_packet = false;

	if (!slot)
		return false;
	do {
		if (anyv_likely(!slot->flags && !slot->lines &&
				slot->message.length <= ANYV_SHORT_PAYLOAD))
			deliver_message(reader, slot, 0, NULL, slot->message.payload);
		else
			any_packet |= deliver(reader, slot);
		anyv_release(&reader->next, anyv_load(&reader->next) + 1);
	} while (--budget && (slot = next_slot(reader)));
	/* Answers go first: a sender that finds its packet read and unanswered counts a time-out.
	 */
	if (any_packet)
		anyv_dispatch_batch_done();
	report_progress(reader);
	return !budget;
}

static ANYV_ALWAYS_INLINE bool hand_over_message(const struct anyv_reader *reader,
						 const struct anyv_slot *slot, unsigned flags,
						 const char *payload, uint32_t size,
						 struct anyv_cq *cq, struct ibv_wc *wc)
{
	struct anyv_qp *qp = anyv_qp_find(slot->message.qpn);
	struct anyv_arrival arrival = describe(reader, slot, flags, NULL);

	return anyv_likely(qp && qp->epoch == slot->message.epoch && qp->intake.cq == cq &&
			   arrival.destination && arrival.length <= size) &&
	       anyv_receive_hand_over(qp, slot->message.index, &arrival, payload, wc);
}

static ANYV_OUT_OF_LINE ANYV_FLATTEN bool hand_over_other(struct anyv_reader *reader,
							  const struct anyv_slot *slot,
							  struct anyv_cq *cq, struct ibv_wc *wc)
{
	const unsigned harmless = ANYV_SLOT_IMMEDIATE | ANYV_SLOT_SOLICITED;
	uint32_t size = record_size(slot), start = anyv_lane_place(reader->bytes, size);

	if ((slot->flags & ~harmless) ||
	    !hand_over_message(reader, slot, slot->flags & harmless,
			       size ? &reader->lane->bytes[start % ANYV_LANE_BYTES]
				    : slot->message.payload,
			       size ? size : ANYV_SHORT_PAYLOAD, cq, wc))
		return false;
	reader->bytes = start + size;
	return true;
}

uint32_t anyv_inbox_hand_over(struct anyv_reader *reader, struct anyv_cq *cq, struct ibv_wc *wc,
			      uint32_t most)
{
	const struct anyv_slot *slot;
	uint32_t taken = 0;

	if (anyv_unlikely(inbox.draining))
		return 0;
	while (anyv_likely(slot = next_slot(reader)) &&
	       (anyv_likely(!slot->flags && !slot->lines)
			? hand_over_message(reader, slot, 0, slot->message.payload,
					    ANYV_SHORT_PAYLOAD, cq, &wc[taken])
			: hand_over_other(reader, slot, cq, &wc[taken]))) {
		anyv_release(&reader->next, anyv_load(&reader->next) + 1);
		if (++taken == most)
			break;
	}
	if (anyv_likely(taken))
		report_progress(reader);
	return taken;
}

static void start_polling(struct anyv_reader *reader)
{
	unsigned count = anyv_load(&inbox.polled_count);

	anyv_store(&reader->lane->polled, true);
	if (reader->listed)
		return;
	reader->listed = true;
	anyv_release(&inbox.polled[count], reader);
	anyv_release(&inbox.polled_count, count + 1);
}

static void stop_polling(unsigned index)
{
	unsigned last = anyv_load(&inbox.polled_count) - 1;

	atomic_fetch_add(&inbox.changes, 1);
	anyv_load(&inbox.polled[index])->listed = false;
	anyv_release(&inbox.polled[index], anyv_load(&inbox.polled[last]));
	anyv_release(&inbox.polled_count, last);
	atomic_fetch_add(&inbox.changes, 1);
}

static ANYV_COLD void poll_ready_lanes(void)
{
	uint64_t ready;

	atomic_fetch_add(&inbox.changes, 1);
	ready = atomic_exchange(&anyv_arena->ready, 0);
	anyv_list_for_each (node, &anyv_peer_list) {
		unsigned sender =
			anyv_member_slot(ANYV_CONTAINER(node, struct anyv_peer, node)->member);

		if ((ready & anyv_ready_bit(sender)) && next_slot(reader_for(sender)))
			start_polling(reader_for(sender));
	}
	atomic_fetch_add(&inbox.changes, 1);
}

/* One sweep tells an idle lane's sender to set the ready bit; the next stops polling the lane. */
static ANYV_COLD void sweep_idle_lanes(void)
{
	for (unsigned index = anyv_load(&inbox.polled_count); index-- > 0;) {
		struct anyv_reader *reader = anyv_load(&inbox.polled[index]);
		struct anyv_lane *lane = reader->lane;

		if (reader->next_at_sweep != anyv_load(&reader->next)) {
			reader->next_at_sweep = anyv_load(&reader->next);
		} else if (atomic_exchange(&lane->polled, false)) {
			reader->mark_at_sweep = atomic_load(&lane->mark);
		} else if ((reader->mark_at_sweep % 2 == 0 ||
			    reader->mark_at_sweep != anyv_acquire(&lane->mark)) &&
			   !next_slot(reader)) {
			stop_polling(index);
		}
	}
}

ANYV_OUT_OF_LINE ANYV_FLATTEN bool anyv_inbox_drain(unsigned budget)
{
	bool more = false;

	if (inbox.draining)
		return false;
	inbox.draining = true;
	if (anyv_unlikely(anyv_load(&anyv_arena->ready)))
		poll_ready_lanes();
	for (unsigned i = 0; i < anyv_load(&inbox.polled_count); i++)
		more |= drain_lane(anyv_load(&inbox.polled[i]), budget);
	if (anyv_load(&inbox.polled_count) > ALWAYS_POLLED &&
	    ++inbox.drains % DRAINS_PER_SWEEP == 0)
		sweep_idle_lanes();
	inbox.draining = false;
	return more;
}

bool anyv_inbox_close(unsigned sender_slot)
{
	struct anyv_reader *reader = reader_for(sender_slot);
	struct anyv_lane *lane = reader->lane;
	bool in_mid_request = anyv_load(&lane->mark) % 2;

	inbox.draining = true;
	drain_lane(reader, ANYV_LANE_SLOTS);
	inbox.draining = false;
	for (unsigned i = 0; reader->listed; i++)
		if (anyv_load(&inbox.polled[i]) == reader)
			stop_polling(i);
	anyv_arena_release(lane, ANYV_LANE_SIZE);
	anyv_store(&reader->next, 0);
	reader->bytes = 0;
	return in_mid_request;
}

void anyv_inbox_forget(void)
{
	memset(&inbox, 0, sizeof(inbox));
}
