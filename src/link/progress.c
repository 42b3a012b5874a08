#include "link/progress.h"

#include "link/dispatch.h"
#include "link/host.h"
#include "link/parking.h"
#include "link/roce/wire.h"
#include "link/shm/poll.h"
#include "link/tap/faults.h"
#include "link/tap/recorder.h"

#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#define NAP ANYV_MS
#define SLICE (300 * ANYV_US)
#define POLL_FRESHNESS (100 * ANYV_US)
#define TRAFFIC_FRESHNESS (10 * ANYV_MS)
#define LINGER (50 * ANYV_US)
#define BAN_AFTER_ARMING (10 * ANYV_MS)
/* For a program that polls now and then but waits by other means, such as spinning on memory. */
#define BAN_AFTER_MISSES (200 * ANYV_MS)

/* The UDP port may be held by a member that has yet to enrol, or by one that is still exiting. */
#define PORT_PATIENCE ANYV_SECOND

enum { MISSES_BEFORE_BAN = 3, POLLS_BEFORE_YIELDING = 128 };

ANYV_THREAD_LOCAL unsigned anyv_idle_polls;

static struct anyv_progress *progress(void)
{
	return &anyv_link()->progress;
}

/* Polls read the clock, and serve every shard, only while traffic is fresh. */
static bool is_watching(void)
{
	return anyv_load(&anyv_link()->attention) & ANYV_WATCHING;
}

void anyv_progress_note_traffic(bool expect_more)
{
	progress()->saw_traffic = true;
	progress()->expects_more |= expect_more;
}

void anyv_progress_note_poll(uint64_t now)
{
	anyv_store(&progress()->last_poll, now);
}

/* A long post is no sign that a polling program has stopped. */
void anyv_progress_note_post(void)
{
	if (anyv_load(&progress()->napping))
		anyv_progress_note_poll(anyv_now());
}

static bool polled_at(uint64_t now)
{
	return (int64_t)(now - anyv_load(&progress()->last_poll)) < (int64_t)POLL_FRESHNESS;
}

bool anyv_progress_is_polled(void)
{
	return polled_at(anyv_now());
}

bool anyv_progress_is_napping(void)
{
	return anyv_load(&progress()->napping);
}

static void poll_wire(void)
{
	/* The peers may be namespaces of this machine, and need this core. */
	if (anyv_idle_polls >= POLLS_BEFORE_YIELDING)
		sched_yield();
	/* The thread that has the lock, or is next for it, may be waiting for this very core. */
	if (!anyv_loop_try_lock()) {
		sched_yield();
		return;
	}
	if (anyv_wire_poll()) {
		anyv_idle_polls = 0;
		anyv_progress_note_poll(anyv_now());
	}
	anyv_loop_unlock();
}

ANYV_OUT_OF_LINE unsigned anyv_progress_poll(const struct anyv_cq *cq)
{
	unsigned attention = anyv_load(&anyv_link()->attention);

	if (attention & ANYV_WATCHING)
		anyv_progress_note_poll(anyv_now());
	if (attention & ANYV_LISTS)
		anyv_parking_poll(cq);
	if (attention & ANYV_USES_WIRE)
		poll_wire();
	return attention & ANYV_WATCHING ? anyv_load(&anyv_local()->shards_in_use) : 0;
}

void anyv_link_drain(void)
{
	anyv_rings_drain();
	anyv_parking_hasten();
}

void anyv_link_kick(struct anyv_qp *qp)
{
	anyv_requester_run(qp);
	anyv_progress_note_post();
}

void anyv_progress_expect_sleep(struct anyv_cq *cq)
{
	anyv_parking_settle(cq);
	if (!is_watching())
		return;
	atomic_store(&progress()->banned_until, anyv_now() + BAN_AFTER_ARMING);
	if (atomic_load(&progress()->napping))
		anyv_loop_wake();
}

static void set_napping(bool napping)
{
	if (atomic_exchange(&progress()->napping, napping) != napping)
		anyv_wire_mute(napping);
}

static void take_stock(uint64_t now)
{
	if (progress()->saw_traffic)
		progress()->last_traffic = now;
	if (progress()->expects_more)
		progress()->linger_until = anyv_now() + LINGER;
	progress()->saw_traffic = progress()->expects_more = false;
	if (is_watching() != (now - progress()->last_traffic < TRAFFIC_FRESHNESS))
		atomic_fetch_xor(&anyv_link()->attention, ANYV_WATCHING);
}

static void end_nap(uint64_t now)
{
	set_napping(false);
	if (polled_at(now) || !(anyv_rings_have_work() || anyv_wire_poll()) ||
	    ++progress()->misses < MISSES_BEFORE_BAN)
		return;
	progress()->misses = 0;
	anyv_store(&progress()->banned_until, now + BAN_AFTER_MISSES);
}

static int64_t choose_wait(uint64_t now)
{
	bool was_napping = anyv_load(&progress()->napping);

	take_stock(now);
	if (is_watching() && polled_at(now) && now >= anyv_load(&progress()->banned_until)) {
		if (was_napping)
			progress()->misses = 0;
		anyv_store(&anyv_own_arena()->asleep, 0);
		set_napping(true);
		return NAP;
	}
	if (was_napping)
		end_nap(now);
	/* The last look follows the announcement, and what comes after it rings the doorbell. */
	if (now >= progress()->linger_until)
		anyv_store(&anyv_own_arena()->asleep,
			   ++progress()->sleeps ? progress()->sleeps : ++progress()->sleeps);
	else
		anyv_store(&anyv_own_arena()->asleep, 0);
	anyv_full_fence();
	anyv_rings_drain();
	take_stock(now);
	if (now < progress()->linger_until)
		return 0;
	return is_watching() ? (int64_t)TRAFFIC_FRESHNESS : -1;
}

static bool may_nap_on(uint64_t now)
{
	return anyv_load(&progress()->napping) && now >= anyv_load(&progress()->banned_until) &&
	       (int64_t)(now - anyv_load(&progress()->last_poll)) < (int64_t)NAP;
}

static int64_t before_waiting(void)
{
	/* Read first: waiting for the lock is no sign that the program has stopped polling. */
	uint64_t now = anyv_now();
	int64_t wait = NAP;

	/* A polling program that has the lock is at work, and queueing would only hold it up. */
	if (!may_nap_on(now))
		anyv_loop_lock();
	if (anyv_loop_held() || anyv_loop_try_lock()) {
		wait = choose_wait(now);
		anyv_loop_unlock();
	}
	anyv_parking_serve();
	return !anyv_load(&progress()->napping) && anyv_rings_attend() ? 0 : wait;
}

/* Remote peers time out on this thread's wakeups. Since Linux 6.12 a short time slice makes those
 * prompt among many busy threads, at the same share of the CPU. Earlier kernels ignore it. */
static void ask_for_short_slice(void)
{
	struct {
		uint32_t size, policy;
		uint64_t flags;
		int32_t nice;
		uint32_t priority;
		uint64_t runtime, deadline, period;
	} attr = { 0 };

	if (syscall(SYS_sched_getattr, 0, &attr, sizeof(attr), 0) || attr.policy != SCHED_OTHER)
		return;
	attr.runtime = SLICE;
	syscall(SYS_sched_setattr, 0, &attr, 0);
}

/* An adapter knows no protection keys, and this thread would be denied those allocated later. */
static void allow_protection_keys(void)
{
#ifdef __x86_64__
	unsigned features, unused;

	if (!__get_cpuid_count(7, 0, &unused, &unused, &features, &unused) ||
	    !(features & bit_OSPKE))
		return;
#endif
	for (int key = 1; !pkey_set(key, 0); key++)
		continue;
}

static int begin(void)
{
	static const struct anyv_wire_receiver receiver = { anyv_arrive_from_wire,
							    anyv_dispatch_batch_done,
							    anyv_host_take_icmp };
	int error;

	allow_protection_keys();
	if (anyv_settings()->net[0])
		ask_for_short_slice();
	error = anyv_member_join();
	if (error)
		return error;
	error = anyv_wire_open(&receiver, anyv_now() < progress()->join_deadline);
	if (!error)
		error = anyv_recorder_open();
	if (!error)
		error = anyv_peers_listen();
	if (error) {
		anyv_wire_close();
		anyv_member_leave();
		return error;
	}
	anyv_faults_update();
	return 0;
}

int anyv_link_join(void)
{
	static const struct anyv_loop_hooks hooks = { begin, before_waiting };
	int error;

	progress()->join_deadline = anyv_now() + PORT_PATIENCE;
	while ((error = anyv_loop_start(&hooks)) == -EINPROGRESS)
		anyv_loop_back_off(UINT_MAX);
	return error;
}
