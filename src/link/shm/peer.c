#include "link/shm/peer.h"

#include "base/settings.h"
#include "base/timer.h"
#include "device/qp.h"
#include "link/dispatch.h"
#include "link/parking.h"
#include "link/shm/control.h"
#include "link/shm/fence.h"
#include "link/shm/inbox.h"
#include "link/shm/mapping.h"
#include "link/shm/side.h"

#include <limits.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <valgrind/valgrind.h>

#define REAP_INTERVAL (100 * ANYV_MS)
#define LIFE_CHECK_INTERVAL (10 * ANYV_MS)

struct anyv_peer anyv_peers[ANYV_SLOTS];
struct anyv_list anyv_peer_list;
atomic_uint anyv_peer_count;
ANYV_THREAD_LOCAL pid_t anyv_thread_id;
ANYV_THREAD_LOCAL unsigned anyv_unanswered;

static void reap_now(struct anyv_timer *timer)
{
	(void)timer;
	anyv_peers_reap();
}

static struct anyv_timer reaper = { .fire = reap_now };

/* Never puts it off, or a handshake that keeps failing would do so for ever. */
static void reap_within(uint64_t delay)
{
	uint64_t due = anyv_now() + delay;

	if (!reaper.deadline || due < reaper.deadline)
		anyv_timer_start(&reaper, due);
}

static void recover_now(struct anyv_timer *timer)
{
	(void)timer;
	anyv_qps_recover();
}

ANYV_COLD void anyv_peers_recover_soon(void)
{
	static struct anyv_timer recovery = { .fire = recover_now };

	anyv_timer_start(&recovery, anyv_now());
}

static void close_descriptors(const struct anyv_peer *peer)
{
	if (peer->memory_fd >= 0)
		close(peer->memory_fd);
	if (peer->channel_fd >= 0)
		close(peer->channel_fd);
}

/* The loop has closed the sockets, and no mapping of a peer is inherited. */
static void forget_peers(void)
{
	for (struct anyv_node *node; (node = anyv_list_pop(&anyv_peer_list));) {
		struct anyv_peer *peer = ANYV_CONTAINER(node, struct anyv_peer, node);

		close_descriptors(peer);
		anyv_sides_forget(peer);
		memset(peer, 0, sizeof(*peer));
	}
	/* A thread may have been finding out that an unlisted one is not ready. */
	for (struct anyv_peer *peer = anyv_peers; peer < anyv_peers + ANYV_SLOTS; peer++)
		if (anyv_load(&peer->lock.held) || anyv_load(&peer->lock.sleepers))
			memset(&peer->lock, 0, sizeof(peer->lock));
	anyv_store(&anyv_peer_count, 0);
	anyv_thread_id = 0;
	anyv_control_forget();
	anyv_inbox_forget();
}

struct anyv_peer *anyv_peer_admit(anyv_member member)
{
	struct anyv_peer *peer = anyv_peer_of(member);

	if (peer->member == member)
		return peer;
	if (peer->member) {
		reap_within(0);
		return NULL;
	}
	peer->member = member;
	peer->doubted = anyv_settings()->check;
	peer->memory_fd = peer->channel_fd = -1;
	anyv_store(&peer->blocked_since, anyv_now());
	anyv_list_append(&anyv_peer_list, &peer->node);
	atomic_fetch_add(&anyv_peer_count, 1);
	return peer;
}

void anyv_peer_establish(struct anyv_peer *peer, struct anyv_arena *arena, int memory_fd)
{
	anyv_lock(&peer->lock);
	peer->arena = arena;
	peer->lane = anyv_lane_in(arena, anyv_member_slot(anyv_member_self()));
	peer->memory_fd = memory_fd;
	peer->is_self = arena == anyv_arena;
	/* A copy within the process would pass over the guards of --check. */
	peer->can_copy = anyv_settings()->memory != ANYV_MEMORY_RING &&
			 (peer->is_self ? !anyv_settings()->check : memory_fd >= 0 || peer->thread);
	anyv_store(&peer->blocked_since, 0);
	anyv_release(&peer->ready, peer->member);
	anyv_unlock(&peer->lock);
	syscall(SYS_futex, &peer->ready, FUTEX_WAKE_PRIVATE, INT_MAX);
}

void anyv_peer_await(anyv_member member, uint64_t deadline)
{
	struct anyv_peer *peer = anyv_peer_of(member);
	int saved_errno = errno;

	/* Nothing wakes this for a death. */
	for (anyv_member seen; anyv_member_alive(member) &&
			       (seen = anyv_acquire(&peer->ready)) != member &&
			       anyv_now() < deadline;)
		syscall(SYS_futex, &peer->ready, FUTEX_WAIT_PRIVATE, seen,
			&(struct timespec){ .tv_nsec = LIFE_CHECK_INTERVAL });
	errno = saved_errno;
}

int anyv_peers_listen(void)
{
	static struct anyv_fork_hook hook = { .child = forget_peers };
	int error = anyv_control_listen();

	anyv_loop_on_fork(&hook);
	if (!error)
		anyv_peer_establish(anyv_peer_admit(anyv_member_self()), anyv_arena, -1);
	return error;
}

void anyv_peer_connect(anyv_member member)
{
	struct anyv_peer *peer = anyv_peer_is_ready(member) ? NULL : anyv_peer_admit(member);

	/* With no socket to close, only looking will show its death. */
	if (peer && !peer->sockets[0] && !peer->sockets[1] && anyv_control_dial(peer))
		reap_within(anyv_member_alive(member) ? REAP_INTERVAL : 0);
}

void anyv_peer_clear(struct anyv_peer *peer)
{
	const size_t after_ready = offsetof(struct anyv_peer, arena);

	anyv_store(&peer->ready, 0);
	memset((char *)peer + after_ready, 0, sizeof(*peer) - after_ready);
}

static void release_peer(struct anyv_peer *peer)
{
	anyv_control_hang_up(peer);
	anyv_list_remove(&anyv_peer_list, &peer->node);
	atomic_fetch_sub(&anyv_peer_count, 1);
	anyv_sides_close(peer);
	anyv_lock(&peer->lock);
	anyv_mappings_drop_all(peer);
	close_descriptors(peer);
	if (peer->arena)
		munmap(peer->arena, ANYV_ARENA_MAPPED_SIZE);
	anyv_peer_clear(peer);
	anyv_unlock(&peer->lock);
}

static void reap(struct anyv_peer *peer)
{
	anyv_member member = peer->member;
	bool in_mid_request;

	/* One of its threads may still be copying, and no fence will know of it after this. */
	anyv_peer_outwait(peer);
	in_mid_request = anyv_inbox_close(anyv_member_slot(member));
	release_peer(peer);
	if (in_mid_request)
		anyv_qps_recover();
	anyv_dispatch_member_died(member);
}

void anyv_peers_reap(void)
{
	bool any = false, litter = false, unwatched = false;

	anyv_list_for_each (node, &anyv_peer_list) {
		struct anyv_peer *peer = ANYV_CONTAINER(node, struct anyv_peer, node);

		if (anyv_member_alive(peer->member)) {
			unwatched |= !peer->is_self && !peer->sockets[0] && !peer->sockets[1];
			continue;
		}
		litter = litter || anyv_member_left_files(peer->member);
		reap(peer);
		any = true;
	}
	if (unwatched)
		reap_within(REAP_INTERVAL);
	/* Were every survivor to read the directory, a job's end would cost the cube of its size.
	 */
	if (litter)
		anyv_member_sweep();
	if (any)
		anyv_parked_resume();
}

/* Valgrind reports the storage of a thread that is still running as possibly lost. */
__attribute__((destructor)) static void prepare_for_leak_check(void)
{
	if (!RUNNING_ON_VALGRIND || anyv_loop_held())
		return;
	anyv_loop_stop();
	anyv_loop_lock();
	anyv_list_for_each (node, &anyv_peer_list) {
		struct anyv_peer *peer = ANYV_CONTAINER(node, struct anyv_peer, node);

		if (peer->arena)
			anyv_arena_hide_untouched(peer->arena);
	}
	anyv_loop_unlock();
}
