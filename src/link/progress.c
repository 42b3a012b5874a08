#include "link/progress.h"

#include "device/link.h"
#include "device/pages.h"
#include "link/acks.h"
#include "link/parking.h"
#include "link/relay.h"
#include "link/roce/wire.h"
#include "link/shm/inbox.h"
#include "link/shm/peer.h"
#include "link/shm/serve.h"
#include "link/shm/track.h"
#include "link/tap/faults.h"
#include "link/tap/recorder.h"
#include "transport/carrier.h"

#include <sched.h>

#define NAP ANYV_MS
#define POLL_FRESHNESS (100 * ANYV_US)
#define TRAFFIC_FRESHNESS (10 * ANYV_MS)
#define LINGER (50 * ANYV_US)
#define BAN_AFTER_ARMING (10 * ANYV_MS)
/* For a program that polls now and then but waits by other means, such as spinning on memory. */
#define BAN_AFTER_MISSES (200 * ANYV_MS)

enum {
	MISSES_BEFORE_BAN = 3,
	POLL_BUDGET = ANYV_LANE_SLOTS / ANYV_LINK_POLLS_PER_LANE,
	WIRE_BATCHES = 64,
	IDLE_POLLS_PER_YIELD = 1024,
};

static struct progress {
	/* Polls read the clock only while `watching`, which lasts as long as traffic is fresh. */
	ANYV_OWN_LINE atomic_bool watching;
	atomic_bool napping;
	_Atomic uint64_t last_poll, banned_until;
	unsigned cpus;
	/* With the loop lock. */
	bool saw_traffic, expects_more;
	uint64_t last_traffic, linger_until;
	unsigned misses;
	uint32_t sleeps;
} progress;

/* How often in a row the thread has polled and found the lanes empty. */
static ANYV_THREAD_LOCAL unsigned idle_polls;

void anyv_progress_note_traffic(bool expect_more)
{
	progress.saw_traffic = true;
	progress.expects_more |= expect_more;
}

void anyv_progress_note_poll(uint64_t now)
{
	anyv_store(&progress.last_poll, now);
}

/* A long post is no sign that a polling program has stopped. */
void anyv_progress_note_post(void)
{
	if (anyv_load(&progress.napping))
		anyv_progress_note_poll(anyv_now());
}

static bool polled_at(uint64_t now)
{
	return (int64_t)(now - anyv_load(&progress.last_poll)) < (int64_t)POLL_FRESHNESS;
}

bool anyv_progress_is_polled(void)
{
	return polled_at(anyv_now());
}

bool anyv_progress_is_napping(void)
{
	return anyv_load(&progress.napping);
}

static ANYV_OUT_OF_LINE void poll_beyond_lanes(bool wire, bool parked)
{
	anyv_loop_forbid_cancel();
	if (wire) {
		anyv_acks_send_deferred();
		if (anyv_wire_poll())
			anyv_progress_note_poll(anyv_now());
	}
	if (parked)
		anyv_parked_resume();
}

/* The thread that has the lock, or is next for it, may be waiting for this very core. */
static bool try_lock_or_yield(void)
{
	if (anyv_loop_try_lock())
		return true;
	sched_yield();
	return false;
}

/* With more peers than CPUs, the one that is awaited may need this very core. With fewer, a yield
 * would only hand the core to a stranger, and the answer would wait for a whole time slice. */
static ANYV_COLD void yield_if_crowded(void)
{
	if (anyv_load(&anyv_peer_count) > progress.cpus)
		sched_yield();
}

static void note_idle_poll(void)
{
	if (anyv_unlikely(++idle_polls % IDLE_POLLS_PER_YIELD == 0))
		yield_if_crowded();
}

bool anyv_link_poll(const struct anyv_cq *cq)
{
	/* A program that was waiting gets its message without a look at the slot behind it, which
	 * is likely to be empty and to miss the cache. */
	unsigned budget = idle_polls ? 1 : POLL_BUDGET;
	bool has_work = anyv_inbox_find_work(&(struct anyv_reader *){ NULL });
	enum anyv_drained track =
		anyv_load(&cq->track) ? anyv_track_drain(cq, budget) : ANYV_DRAINED_NOTHING;
	bool parked = anyv_parking_is_due(), wire = anyv_load(&anyv_wire_users);
	bool more = track == ANYV_DRAINED_BUDGET;

	has_work |= track == ANYV_DRAINED_TO_OBSTACLE;
	if (has_work || track != ANYV_DRAINED_NOTHING)
		idle_polls = 0;
	else
		note_idle_poll();
	if (anyv_unlikely(anyv_load(&progress.watching)))
		anyv_progress_note_poll(anyv_now());
	/* A completion in a lane has happened, and must not be missed for want of the lock. */
	if (has_work)
		anyv_loop_lock_cancellable();
	else if (!(parked || wire) || !try_lock_or_yield())
		return more;
	if (has_work)
		more |= anyv_inbox_drain(budget);
	if (wire || parked)
		poll_beyond_lanes(wire, parked);
	anyv_loop_unlock();
	return more;
}

uint32_t anyv_link_hand_over(struct anyv_cq *cq, struct ibv_wc *wc, uint32_t most, bool *wants_poll)
{
	struct anyv_reader *reader;
	uint32_t taken;

	*wants_poll = true;
	if (anyv_unlikely(anyv_load(&anyv_wire_users) || anyv_parking_is_wanted()))
		return 0;
	if (anyv_unlikely(anyv_load(&progress.watching)))
		anyv_progress_note_poll(anyv_now());
	if (anyv_inbox_find_work(&reader)) {
		taken = anyv_likely(reader) ? anyv_inbox_hand_over(reader, cq, wc, most) : 0;
	} else if (anyv_load(&cq->track) && (reader = anyv_track_find_work(cq))) {
		taken = anyv_track_hand_over(reader, cq, wc, most);
	} else {
		note_idle_poll();
		*wants_poll = false;
		return 0;
	}
	if (anyv_likely(taken))
		idle_polls = 0;
	*wants_poll = taken < most;
	return taken;
}

void anyv_link_drain(void)
{
	anyv_inbox_drain(ANYV_LANE_SLOTS);
	anyv_acks_send_deferred();
}

void anyv_carrier_catch_up(void)
{
	for (unsigned batch = 0; batch < WIRE_BATCHES && anyv_wire_poll(); batch++)
		continue;
	anyv_link_drain();
}

void anyv_link_expect_sleep(void)
{
	if (!anyv_load(&progress.watching))
		return;
	atomic_store(&progress.banned_until, anyv_now() + BAN_AFTER_ARMING);
	if (atomic_load(&progress.napping))
		anyv_loop_wake();
}

static void set_napping(bool napping)
{
	if (atomic_exchange(&progress.napping, napping) != napping)
		anyv_wire_mute(napping);
}

static void take_stock(uint64_t now)
{
	if (progress.saw_traffic)
		progress.last_traffic = now;
	if (progress.expects_more)
		progress.linger_until = anyv_now() + LINGER;
	progress.saw_traffic = progress.expects_more = false;
	anyv_store(&progress.watching, now - progress.last_traffic < TRAFFIC_FRESHNESS);
}

static void end_nap(uint64_t now)
{
	set_napping(false);
	anyv_acks_send_deferred();
	if (polled_at(now) || !(anyv_inbox_has_work() || anyv_wire_poll()) ||
	    ++progress.misses < MISSES_BEFORE_BAN)
		return;
	progress.misses = 0;
	anyv_store(&progress.banned_until, now + BAN_AFTER_MISSES);
}

static int64_t choose_wait(uint64_t now)
{
	bool was_napping = anyv_load(&progress.napping);

	take_stock(now);
	if (anyv_load(&progress.watching) && polled_at(now) &&
	    now >= anyv_load(&progress.banned_until)) {
		if (was_napping)
			progress.misses = 0;
		anyv_store(&anyv_arena->asleep, 0);
		set_napping(true);
		anyv_acks_send_deferred();
		return NAP;
	}
	if (was_napping)
		end_nap(now);
	/* The last look follows the announcement, and what comes after it rings the doorbell. */
	if (now >= progress.linger_until)
		anyv_store(&anyv_arena->asleep,
			   ++progress.sleeps ? progress.sleeps : ++progress.sleeps);
	else
		anyv_store(&anyv_arena->asleep, 0);
	anyv_full_fence();
	anyv_inbox_drain(ANYV_LANE_SLOTS);
	take_stock(now);
	if (now < progress.linger_until)
		return 0;
	return anyv_load(&progress.watching) ? (int64_t)TRAFFIC_FRESHNESS : -1;
}

static bool may_nap_on(uint64_t now)
{
	return anyv_load(&progress.napping) && now >= anyv_load(&progress.banned_until) &&
	       (int64_t)(now - anyv_load(&progress.last_poll)) < (int64_t)NAP;
}

static int64_t before_waiting(void)
{
	/* Read first: waiting for the lock is no sign that the program has stopped polling. */
	uint64_t now = anyv_now();
	int64_t wait;

	/* A polling program that has the lock is at work, and queueing would only hold it up. */
	if (!may_nap_on(now))
		anyv_loop_lock();
	else if (!anyv_loop_try_lock())
		return NAP;
	wait = choose_wait(now);
	anyv_loop_unlock();
	return !anyv_load(&progress.napping) && anyv_errands_attend() ? 0 : wait;
}

static void forget_link(void)
{
	memset(&progress, 0, sizeof(progress));
	anyv_store(&anyv_wire_users, 0);
	anyv_past_traffic = (struct anyv_traffic){ 0 };
	anyv_parking_forget();
	anyv_acks_forget_all();
	anyv_relay_forget();
}

/* A process that is pinned to one CPU presumably has its peer on another. */
static unsigned count_cpus(void)
{
	cpu_set_t cpus;

	if (sched_getaffinity(0, sizeof(cpus), &cpus))
		return CPU_SETSIZE;
	return (unsigned)ANYV_MAX(CPU_COUNT(&cpus), 2);
}

static int begin(void)
{
	int error = anyv_member_join();

	if (error)
		return error;
	error = anyv_wire_open();
	if (!error)
		error = anyv_recorder_open();
	if (!error)
		error = anyv_peers_listen();
	if (error) {
		anyv_wire_close();
		anyv_member_leave();
		return error;
	}
	progress.cpus = count_cpus();
	anyv_pages_note_library_thread();
	anyv_faults_update();
	return 0;
}

int anyv_link_start(void)
{
	static const struct anyv_loop_hooks hooks = { begin, before_waiting };
	static struct anyv_fork_hook fork_hook = { .child = forget_link };

	anyv_loop_on_fork(&fork_hook);
	return anyv_loop_start(&hooks);
}
