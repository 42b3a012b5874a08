#include "link/shm/peer.h"

#include "base/descriptor.h"
#include "base/settings.h"
#include "base/sparse.h"
#include "fabric/files.h"
#include "link/dispatch.h"
#include "link/endpoint.h"
#include "link/shm/mapping.h"
#include "link/shm/poll.h"
#include "link/shm/quiesce.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <valgrind/valgrind.h>

/* How often to look for a death that no socket will report. */
#define LIFE_CHECK_INTERVAL (20 * ANYV_MS)

/* Rings beyond shard 0 come from the heap, and take at most 128 MiB of it. */
enum { MAX_HEAP_RINGS = 256 };

#define KIB 1024U
#define NEVER UINT32_MAX

static const struct anyv_ways ways[] = {
	[ANYV_WAY_USUAL] = { .longest_message = 32 * KIB,
			     .longest_queued = 8 * KIB,
			     .shortest_shared = 64 * KIB,
			     .patience = 5 * ANYV_US },
	[ANYV_WAY_QUEUE] = { .longest_message = 32 * KIB,
			     .longest_queued = 32 * KIB,
			     .shortest_shared = 64 * KIB,
			     .patience = 20 * ANYV_MS,
			     .always_queues = true },
	[ANYV_WAY_WITHDRAW] = { .longest_message = 32 * KIB,
				.longest_queued = 32 * KIB,
				.shortest_shared = 64 * KIB,
				.patience = 0,
				.always_queues = true },
	[ANYV_WAY_CALL] = { .longest_message = 0, .longest_queued = 0, .shortest_shared = NEVER },
	[ANYV_WAY_ASSIST] = { .longest_message = 0,
			      .longest_queued = 0,
			      .shortest_shared = 2 * ANYV_CACHE_LINE },
	[ANYV_WAY_PACKETS] = { .only_packets = true },
};

static void reap_now(struct anyv_timer *timer)
{
	(void)timer;
	anyv_peers_reap();
}

static void reap_within(uint64_t delay)
{
	anyv_timer_call(&anyv_link()->reaper, reap_now, anyv_now() + delay);
}

static void open_consumer(struct anyv_peer *peer, unsigned shard, struct anyv_ring *ring)
{
	struct anyv_consumer *consumer = anyv_consumer_of(peer->member, shard);

	anyv_store(&consumer->next, 0);
	anyv_store(&consumer->stalled_at, 0);
	anyv_store(&consumer->ring, ring);
	consumer->peer = peer;
	consumer->sighting.in_flight = 0;
	peer->inbound |= (uint16_t)(1U << shard);
	anyv_loop_add_shard(shard);
	atomic_fetch_or(&anyv_local()->shards_in_use, 1U << shard);
}

struct anyv_peer *anyv_peer_admit(anyv_member member)
{
	struct anyv_peer *peer = anyv_peer_of(member);
	struct anyv_ring *ring;

	if (peer->member == member)
		return peer;
	if (peer->member) {
		reap_within(0);
		return NULL;
	}
	ring = anyv_arena_take_ring(anyv_member_slot(member));
	if (!ring) {
		anyv_control_note_setback(member, ENOMEM);
		return NULL;
	}
	peer->member = member;
	peer->is_self = member == anyv_member_self();
	peer->thread = 0;
	peer->memory_fd = peer->proc_fd = peer->channel_fd = -1;
	anyv_store(&peer->rung, 0);
	anyv_store(&peer->blocked_since, anyv_now());
	open_consumer(peer, 0, ring);
	anyv_list_append(&anyv_local()->peer_list, &peer->node);
	atomic_fetch_add(&anyv_local()->peer_count, 1);
	return peer;
}

unsigned anyv_peer_offer_ring(anyv_member member, unsigned shard)
{
	struct anyv_peer *peer = anyv_peer_of(member);
	struct anyv_ring *ring;

	if (peer->member != member)
		return 0;
	if (peer->inbound & 1U << shard)
		return shard;
	if (anyv_local()->heap_rings == MAX_HEAP_RINGS ||
	    !(ring = anyv_arena_alloc(ANYV_RING_SIZE)))
		return 0;
	anyv_local()->heap_rings++;
	open_consumer(peer, shard, ring);
	anyv_release(&anyv_load(&anyv_consumer_of(member, 0)->ring)->shards[shard],
		     anyv_arena_offset(ring));
	return shard;
}

void anyv_peer_establish(struct anyv_peer *peer, const struct anyv_peer_arena *arena)
{
	peer->arena = *arena;
	anyv_store(&peer->can_copy, anyv_settings()->memory != ANYV_MEMORY_RING &&
					    (peer->memory_fd >= 0 || peer->thread));
	anyv_store(&peer->blocked_since, 0);
	anyv_producer_open(peer, 0, arena->ring);
	anyv_release(&peer->ready, peer->member);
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

/* A process that is pinned to one CPU presumably has its peer on another. */
static unsigned count_cpus(void)
{
	cpu_set_t cpus;

	if (sched_getaffinity(0, sizeof(cpus), &cpus))
		return CPU_SETSIZE;
	return (unsigned)ANYV_MAX(CPU_COUNT(&cpus), 2);
}

int anyv_peers_listen(void)
{
	struct anyv_local_state *local = anyv_local();
	struct anyv_peer_arena arena;
	struct anyv_peer *self;
	int error;

	if (!local)
		local = anyv_sparse_map(sizeof(*local), PROT_READ | PROT_WRITE,
					MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (!local)
		return anyv_fail(ENOMEM, "cannot reserve memory for peers; raise ulimit -v");
	anyv_link()->local = local;
	local->ways = ways[anyv_settings()->way];
	local->cpus = count_cpus();
	error = anyv_control_listen();
	if (error)
		return error;
	self = anyv_peer_admit(anyv_member_self());
	self->thread = local->library_thread;
	anyv_peer_arena_of_self(&arena);
	anyv_peer_establish(self, &arena);
	return 0;
}

void anyv_peer_connect(anyv_member member)
{
	struct anyv_peer *peer = anyv_peer_is_ready(member) ? NULL : anyv_peer_admit(member);

	/* With no socket to close, only looking will show its death. */
	if (peer && !peer->sockets[0] && !peer->sockets[1] && anyv_control_dial(peer))
		reap_within(anyv_member_alive(member) ? LIFE_CHECK_INTERVAL : 0);
}

void anyv_peer_lock_producers(struct anyv_peer *peer)
{
	/* The first lock keeps further producers from opening. */
	anyv_lock(&anyv_producer_of(peer->member, 0)->lock);
	anyv_for_each_bit (shard, anyv_load(&peer->outbound) & ~1U)
		anyv_lock(&anyv_producer_of(peer->member, shard)->lock);
}

void anyv_peer_unlock_producers(struct anyv_peer *peer)
{
	anyv_for_each_bit (shard, anyv_load(&peer->outbound) | 1U)
		anyv_unlock(&anyv_producer_of(peer->member, shard)->lock);
}

static void close_producers(struct anyv_peer *peer)
{
	struct anyv_producer *first = anyv_producer_of(peer->member, 0);

	anyv_peer_lock_producers(peer);
	if (first->member)
		anyv_peer_arena_close(&peer->arena);
	anyv_for_each_bit (shard, anyv_load(&peer->outbound))
		anyv_producer_of(peer->member, shard)->member = 0;
	anyv_peer_unlock_producers(peer);
	anyv_store(&peer->outbound, 0);
}

/* A thread that polls without a lock may still be looking at a ring, which stays mapped. */
static void free_ring(struct anyv_consumer *consumer, unsigned shard)
{
	struct anyv_ring *ring = anyv_load(&consumer->ring);

	if (!shard) {
		anyv_arena_free_ring(anyv_member_slot(consumer->peer->member));
		return;
	}
	anyv_arena_free(ring, ANYV_RING_SIZE);
	anyv_local()->heap_rings--;
}

/* False if one of its threads may still be copying. No quiescing would know of that afterwards. */
static bool reap(struct anyv_peer *peer)
{
	anyv_member member = peer->member;
	bool in_mid_request = false;

	anyv_for_each_bit (shard, peer->inbound) {
		struct anyv_consumer *consumer = anyv_consumer_of(member, shard);

		if (!anyv_consumer_cancel(consumer))
			return false;
		in_mid_request |= anyv_load(&anyv_load(&consumer->ring)->in_flight) % 2;
	}
	anyv_for_each_bit (shard, peer->inbound)
		anyv_consumer_close(anyv_consumer_of(member, shard), shard);
	anyv_endpoints_salvage(member);
	anyv_store(&peer->ready, 0);
	close_producers(peer);
	anyv_control_hang_up(peer);
	anyv_mappings_drop_all(peer);
	anyv_fd_drop(&peer->memory_fd);
	anyv_fd_drop(&peer->proc_fd);
	anyv_fd_drop(&peer->channel_fd);
	anyv_list_remove(&anyv_local()->peer_list, &peer->node);
	atomic_fetch_sub(&anyv_local()->peer_count, 1);
	anyv_for_each_bit (shard, peer->inbound)
		free_ring(anyv_consumer_of(member, shard), shard);
	peer->member = peer->inbound = 0;
	if (in_mid_request)
		anyv_qps_recover_soon();
	anyv_dispatch_member_died(member);
	return true;
}

void anyv_peers_reap(void)
{
	bool litter = false, unwatched = false;

	anyv_for_each_peer (peer) {
		if (anyv_member_alive(peer->member)) {
			unwatched |= !peer->is_self && !peer->sockets[0] && !peer->sockets[1];
			continue;
		}
		litter = litter || anyv_member_left_files(peer->member);
		unwatched |= !reap(peer);
	}
	if (unwatched)
		reap_within(LIFE_CHECK_INTERVAL);
	/* Were every survivor to read the directory, a job's end would cost the cube of its size.
	 */
	if (litter)
		anyv_member_files_sweep(false);
}

/* Valgrind reports the storage of a thread that is still running as possibly lost. */
__attribute__((destructor)) static void prepare_for_leak_check(void)
{
	if (!RUNNING_ON_VALGRIND || anyv_loop_held())
		return;
	anyv_loop_stop();
	if (!anyv_local())
		return;
	anyv_loop_lock();
	anyv_for_each_peer (peer)
		if (anyv_peer_is_ready(peer->member))
			anyv_arena_hide_untouched(anyv_producer_of(peer->member, 0)->arena);
	anyv_loop_unlock();
}
