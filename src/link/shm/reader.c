#include "link/shm/reader.h"

#include "device/receive.h"
#include "link/dispatch.h"
#include "link/shm/serve.h"
#include "link/shm/track.h"

/* The flags of a message that cannot fail, once its sender has found its destination. */
#define HARMLESS_FLAGS ((unsigned)(ANYV_SLOT_IMMEDIATE | ANYV_SLOT_SOLICITED))

static struct anyv_arrival describe(const struct anyv_reader *reader, const struct anyv_qp *qp,
				    const struct anyv_slot *slot, unsigned flags,
				    const struct anyv_preface *preface)
{
	return (struct anyv_arrival){
		.opcode = flags & ANYV_SLOT_IS_WRITE ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV,
		.wc_flags = flags & ANYV_SLOT_IMMEDIATE ? IBV_WC_WITH_IMM : 0,
		.kind = ANYV_COMPLETION_FROM_PEER |
			(flags & ANYV_SLOT_SOLICITED ? ANYV_COMPLETION_SOLICITED : 0),
		.length = slot->message.length,
		.src_qpn =
			flags & ANYV_SLOT_DATAGRAM ? slot->message.src_qpn : qp->attr.dest_qp_num,
		.immediate = slot->message.immediate,
		.timestamp = preface ? preface->timestamp : 0,
		/* What a stalled sender checked may have been withdrawn since. */
		.destination =
			reader->peer->doubted ? NULL : anyv_pointer(slot->message.destination),
		.path = preface && (flags & ANYV_SLOT_DATAGRAM) ? &preface->path : NULL,
	};
}

static void deliver_message(struct anyv_reader *reader, const struct anyv_slot *slot,
			    unsigned flags, const struct anyv_preface *preface, const char *payload)
{
	struct anyv_qp *qp = anyv_qp_find(slot->message.qpn);
	struct anyv_receive *receive = NULL;
	struct anyv_arrival arrival;

	if (anyv_likely(qp && qp->epoch == slot->message.epoch && qp->intake.rq))
		receive = anyv_rq_redeem(qp->intake.rq, slot->message.index);
	/* It comes from a sender that was stopped while its QP went away. */
	if (anyv_unlikely(!receive)) {
		anyv_peers_recover_soon();
		return;
	}
	arrival = describe(reader, qp, slot, flags, preface);
	anyv_receive_deliver(qp, receive, &arrival, flags & ANYV_SLOT_IN_PLACE ? NULL : payload);
	if (anyv_unlikely(anyv_cq_is_polled_elsewhere(qp->intake.cq)) && !reader->main &&
	    qp->verbs.qp_type == IBV_QPT_RC && !(flags & ~HARMLESS_FLAGS))
		anyv_track_note_intrusion(reader, qp->intake.cq);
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
	anyv_unanswered = 0;
	anyv_release(&reader->lane->consumed,
		     ((struct anyv_lane_position){ anyv_load(&reader->next), reader->bytes }));
}

/* Returns whether it was a packet. */
static bool consume(struct anyv_reader *reader, struct anyv_slot *slot)
{
	bool is_packet = false;

	if (anyv_likely(!slot->flags && !slot->lines && slot->message.length <= ANYV_SHORT_PAYLOAD))
		deliver_message(reader, slot, 0, NULL, slot->message.payload);
	else
		is_packet = deliver(reader, slot);
	anyv_release(&reader->next, anyv_load(&reader->next) + 1);
	return is_packet;
}

static bool waits_for_main(const struct anyv_reader *side, const struct anyv_slot *slot)
{
	return (int32_t)(slot->message.after - anyv_load(&side->main->next)) > 0;
}

static bool cannot_fail(const struct anyv_reader *reader, const struct anyv_slot *slot)
{
	return !(slot->flags & ~HARMLESS_FLAGS) && slot->message.destination &&
	       !reader->peer->doubted;
}

ANYV_OUT_OF_LINE ANYV_FLATTEN enum anyv_drained anyv_reader_drain_side(struct anyv_reader *side,
								       unsigned budget)
{
	struct anyv_slot *slot;
	unsigned left = budget;

	for (; left && (slot = anyv_reader_next_slot(side)); left--) {
		if (waits_for_main(side, slot) || !(cannot_fail(side, slot) || anyv_loop_held()))
			break;
		consume(side, slot);
	}
	if (left != budget)
		report_progress(side);
	if (!left)
		return ANYV_DRAINED_BUDGET;
	return slot ? ANYV_DRAINED_TO_OBSTACLE : ANYV_DRAINED_ALL;
}

static void drain_sides(const struct anyv_reader *main)
{
	for (struct anyv_reader *side = main->next_side; anyv_unlikely(side);
	     side = side->next_side)
		anyv_reader_drain_side(side, ANYV_LANE_SLOTS);
}

bool anyv_reader_drain(struct anyv_reader *main, unsigned budget)
{
	struct anyv_slot *slot = anyv_reader_next_slot(main);
	bool any_packet = false;

	if (!slot)
		return false;
	/* Having seen the slot, we see all that its sender put in the side lanes before it. */
	do {
		drain_sides(main);
		any_packet |= consume(main, slot);
	} while (--budget && (slot = anyv_reader_next_slot(main)));
	/* Answers go first: a sender that finds its packet read and unanswered counts a time-out.
	 */
	if (any_packet)
		anyv_dispatch_batch_done();
	report_progress(main);
	return !budget;
}

static ANYV_ALWAYS_INLINE bool hand_over_message(const struct anyv_reader *reader,
						 const struct anyv_slot *slot, unsigned flags,
						 const char *payload, uint32_t size,
						 struct anyv_cq *cq, struct ibv_wc *wc)
{
	struct anyv_qp *qp = anyv_qp_find(slot->message.qpn);
	struct anyv_arrival arrival;

	if (anyv_unlikely(!qp || qp->epoch != slot->message.epoch || qp->intake.cq != cq))
		return false;
	arrival = describe(reader, qp, slot, flags, NULL);
	return anyv_likely(arrival.destination && arrival.length <= size) &&
	       anyv_receive_hand_over(qp, slot->message.index, &arrival, payload, wc);
}

static ANYV_OUT_OF_LINE ANYV_FLATTEN bool hand_over_other(struct anyv_reader *reader,
							  const struct anyv_slot *slot,
							  struct anyv_cq *cq, struct ibv_wc *wc)
{
	uint32_t size = record_size(slot), start = anyv_lane_place(reader->bytes, size);

	if ((slot->flags & ~HARMLESS_FLAGS) ||
	    !hand_over_message(reader, slot, slot->flags & HARMLESS_FLAGS,
			       size ? &reader->lane->bytes[start % ANYV_LANE_BYTES]
				    : slot->message.payload,
			       size ? size : ANYV_SHORT_PAYLOAD, cq, wc))
		return false;
	reader->bytes = start + size;
	return true;
}

uint32_t anyv_reader_hand_over(struct anyv_reader *reader, struct anyv_cq *cq, struct ibv_wc *wc,
			       uint32_t most)
{
	const struct anyv_slot *slot;
	uint32_t taken = 0;

	while (anyv_likely(slot = anyv_reader_next_slot(reader)) &&
	       !(reader->main && waits_for_main(reader, slot)) &&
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

void anyv_reader_attach(struct anyv_reader *side, struct anyv_reader *main)
{
	anyv_store(&side->lane->polled, true);
	side->peer = main->peer;
	side->main = main;
	side->next_side = main->next_side;
	main->next_side = side;
}

bool anyv_reader_close(struct anyv_reader *main)
{
	bool in_mid_request = false;

	anyv_reader_drain(main, ANYV_LANE_SLOTS);
	drain_sides(main);
	for (struct anyv_reader *reader = main, *next; reader; reader = next) {
		next = reader->next_side;
		in_mid_request |= anyv_load(&reader->lane->mark) % 2;
		anyv_arena_release(reader->lane, ANYV_LANE_SIZE);
		anyv_store(&reader->next, 0);
		reader->bytes = 0;
		reader->stalled = false;
		reader->next_side = NULL;
		if (reader != main)
			reader->peer = NULL;
	}
	return in_mid_request;
}
