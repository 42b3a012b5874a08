/* The one fence. The caller has withdrawn something from the arena; a peer that raises its mark
 * from now on will see that, so only those whose marks are up already need waiting for. */
#include "link/shm/fence.h"

#include "device/link.h"

#include <poll.h>

/* A healthy copy takes less. */
#define DEFUSE_AFTER (5 * ANYV_MS)

/* From last to first: if the kernel is just reading them, it finds a prefix, and puts no byte in
 * the wrong place. A peer that writes them afterwards sees `defused` before it makes the call. */
static void defuse(struct anyv_lane *lane, uint32_t mark)
{
	atomic_store(&lane->defused, mark);
	for (size_t i = ANYV_COUNT(lane->iovecs); i-- > 0;)
		__atomic_store_n(&lane->iovecs[i].iov_len, 0, __ATOMIC_SEQ_CST);
}

/* A thread stops only outside system calls, so a stopped one is not copying. */
static bool is_stopped(const struct anyv_peer *peer, const struct anyv_lane *lane)
{
	return peer->pid && anyv_thread_is_stopped(peer->pid, anyv_load(&lane->thread));
}

static struct anyv_lane *lane_from(const struct anyv_peer *peer)
{
	return anyv_lane_in(anyv_arena, anyv_member_slot(peer->member));
}

static bool is_stalled(struct anyv_peer *peer)
{
	struct anyv_lane *lane = lane_from(peer);

	if (peer->stalled && anyv_acquire(&lane->mark) != anyv_load(&lane->defused))
		peer->stalled = false;
	return peer->stalled;
}

/* A process loses its robust mutex when its library thread ends, and its other threads a little
 * later; one of those may be finishing a copy. Its sockets close only when all have gone. */
bool anyv_peer_is_gone(const struct anyv_peer *peer)
{
	const struct anyv_socket *socket = peer->sockets[0] ? peer->sockets[0] : peer->sockets[1];
	struct pollfd closed = { socket ? socket->watch.fd : -1, POLLRDHUP, 0 };

	return !anyv_member_alive(peer->member) && (!socket || poll(&closed, 1, 0) > 0);
}

static void wait_for_mark(struct anyv_peer *peer, uint32_t mark)
{
	struct anyv_lane *lane = lane_from(peer);
	uint64_t start = anyv_now();

	for (unsigned attempt = 0; anyv_acquire(&lane->mark) == mark && !anyv_peer_is_gone(peer);
	     attempt++) {
		uint64_t waited = anyv_now() - start;

		if (!peer->is_self && waited > DEFUSE_AFTER) {
			if (anyv_load(&lane->defused) != mark)
				defuse(lane, mark);
			peer->stalled =
				waited > ANYV_ASSUME_STOPPED_AFTER || is_stopped(peer, lane);
			peer->doubted |= peer->stalled;
			if (peer->stalled)
				return;
		}
		anyv_back_off(attempt);
	}
}

void anyv_link_fence(void)
{
	anyv_full_fence();
	anyv_list_for_each (node, &anyv_peer_list) {
		struct anyv_peer *peer = ANYV_CONTAINER(node, struct anyv_peer, node);
		uint32_t mark = anyv_acquire(&lane_from(peer)->mark);

		if (mark % 2 && !is_stalled(peer))
			wait_for_mark(peer, mark);
	}
}

bool anyv_link_has_stalled_peer(void)
{
	anyv_list_for_each (node, &anyv_peer_list)
		if (is_stalled(ANYV_CONTAINER(node, struct anyv_peer, node)))
			return true;
	return false;
}

bool anyv_link_stalled_only_on(uint32_t qpn)
{
	bool any = false;

	anyv_list_for_each (node, &anyv_peer_list) {
		struct anyv_peer *peer = ANYV_CONTAINER(node, struct anyv_peer, node);
		struct anyv_lane *lane = lane_from(peer);

		if (!is_stalled(peer))
			continue;
		if (anyv_load(&lane->copying_for) !=
		    ((uint64_t)anyv_load(&lane->defused) << 32 | qpn))
			return false;
		any = true;
	}
	return any;
}
