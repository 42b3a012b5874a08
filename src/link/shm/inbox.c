#include "link/shm/inbox.h"

#include "device/arena.h"
#include "link/shm/track.h"

/* Lanes go unpolled only when there are more than this many, and after this many drains unused. */
enum { ALWAYS_POLLED = 8, DRAINS_PER_SWEEP = 4096 };

static struct inbox {
	atomic_uint polled_count;
	/* Odd while a lane is between the ready word and the list, where nobody would see it. */
	atomic_uint changes;
	unsigned drains;
	bool draining;
	struct anyv_reader *_Atomic polled[ANYV_SLOTS];
	struct anyv_reader readers[ANYV_SLOTS];
} inbox;

struct anyv_reader *anyv_inbox_reader(unsigned sender)
{
	struct anyv_reader *reader = &inbox.readers[sender];

	if (!reader->lane) {
		reader->lane = anyv_lane_in(anyv_arena, sender);
		reader->peer = &anyv_peers[sender];
	}
	return reader;
}

bool anyv_inbox_find_work(struct anyv_reader **found)
{
	unsigned changes = anyv_acquire(&inbox.changes), count = anyv_acquire(&inbox.polled_count);

	for (unsigned i = 0; i < count; i++) {
		*found = anyv_acquire(&inbox.polled[i]);
		if (anyv_reader_next_slot(*found))
			return true;
	}
	*found = NULL;
	return anyv_acquire(&anyv_arena->ready) || changes % 2 ||
	       changes != anyv_load(&inbox.changes);
}

bool anyv_inbox_has_work(void)
{
	return anyv_inbox_find_work(&(struct anyv_reader *){ NULL }) || anyv_tracks_have_work();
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

		if ((ready & anyv_ready_bit(sender)) &&
		    anyv_reader_next_slot(anyv_inbox_reader(sender)))
			start_polling(anyv_inbox_reader(sender));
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
			   !anyv_reader_next_slot(reader)) {
			stop_polling(index);
		}
	}
}

uint32_t anyv_inbox_hand_over(struct anyv_reader *reader, struct anyv_cq *cq, struct ibv_wc *wc,
			      uint32_t most)
{
	uint32_t taken = 0;

	anyv_loop_lock_cancellable();
	if (anyv_likely(!inbox.draining && !reader->next_side))
		taken = anyv_reader_hand_over(reader, cq, wc, most);
	anyv_loop_unlock();
	return taken;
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
		more |= anyv_reader_drain(anyv_load(&inbox.polled[i]), budget);
	more |= anyv_tracks_drain(budget);
	if (anyv_load(&inbox.polled_count) > ALWAYS_POLLED &&
	    ++inbox.drains % DRAINS_PER_SWEEP == 0)
		sweep_idle_lanes();
	inbox.draining = false;
	return more;
}

bool anyv_inbox_close(unsigned sender_slot)
{
	struct anyv_reader *reader = anyv_inbox_reader(sender_slot);
	bool in_mid_request;

	inbox.draining = true;
	in_mid_request = anyv_reader_close(reader);
	inbox.draining = false;
	for (unsigned i = 0; reader->listed; i++)
		if (anyv_load(&inbox.polled[i]) == reader)
			stop_polling(i);
	return in_mid_request;
}

void anyv_inbox_forget(void)
{
	memset(&inbox, 0, sizeof(inbox));
	anyv_tracks_forget();
}
