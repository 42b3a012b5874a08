#include "link/shm/outbox.h"

#include "base/timer.h"
#include "link/shm/control.h"

ANYV_OUT_OF_LINE void anyv_outbox_refresh(struct anyv_peer *peer)
{
	struct anyv_lane_position consumed = anyv_acquire(&peer->lane->consumed);

	if (consumed.slots == peer->seen_consumed.slots)
		return;
	peer->seen_consumed = consumed;
	anyv_store(&peer->blocked_since, 0);
	if ((int32_t)(consumed.slots - peer->undelivered_until) >= 0)
		anyv_release(&peer->undelivered_end, 0);
}

ANYV_OUT_OF_LINE bool anyv_outbox_make_room(struct anyv_peer *peer, uint32_t size)
{
	anyv_outbox_refresh(peer);
	if (anyv_outbox_fits(peer, size))
		return true;
	if (!anyv_load(&peer->blocked_since))
		anyv_store(&peer->blocked_since, anyv_now());
	anyv_outbox_ring(peer);
	return false;
}

bool anyv_outbox_can_take(anyv_member member, uint32_t length)
{
	struct anyv_peer *peer = anyv_peer_enter(member);
	bool has_room = peer && anyv_outbox_has_room(peer, anyv_record_size(true, length));

	if (peer)
		anyv_peer_leave(peer);
	return has_room;
}

ANYV_OUT_OF_LINE bool anyv_outbox_is_consumed(struct anyv_peer *peer, uint32_t position)
{
	/* Counted back from the newest slot, so that an ancient position cannot seem recent. */
	uint32_t later = peer->produced.slots - position;

	if (later >= peer->produced.slots - peer->seen_consumed.slots)
		return true;
	anyv_outbox_refresh(peer);
	return later >= peer->produced.slots - peer->seen_consumed.slots;
}

ANYV_OUT_OF_LINE void anyv_outbox_ring(struct anyv_peer *peer)
{
	uint32_t sleep;

	/* Pairs with the fence before the thread's last look at its lanes. */
	anyv_full_fence();
	sleep = anyv_load(&peer->arena->asleep);
	if (!sleep || sleep == peer->rung)
		return;
	peer->rung = sleep;
	anyv_control_send(peer, (struct anyv_control){ .type = ANYV_DOORBELL }, -1);
}

bool anyv_outbox_put_packet(struct anyv_peer *peer, unsigned flags, const struct anyv_path *path,
			    const struct anyv_packet *packet, const struct anyv_spans *payload)
{
	uint32_t size = anyv_record_size(path, packet->length);
	char *record = anyv_outbox_record(peer, size);

	if (!anyv_outbox_has_room(peer, size))
		return false;
	if (path) {
		*(struct anyv_preface *)(void *)record = (struct anyv_preface){ .path = *path };
		record += sizeof(struct anyv_preface);
	}
	if (payload)
		anyv_spans_gather(payload, record);
	anyv_outbox_slot(peer)->packet = *packet;
	anyv_outbox_publish(peer, flags | ANYV_SLOT_PACKET | (path ? ANYV_SLOT_PREFACE : 0), size);
	anyv_outbox_ring(peer);
	return true;
}
