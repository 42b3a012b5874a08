/* The one fence. The caller has withdrawn something from the arena; a peer that raises its mark
 * from now on will see that, so only those whose marks are up already need waiting for. */
#include "link/shm/fence.h"

#include "device/link.h"
#include "link/shm/inbox.h"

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

static struct anyv_reader *main_reader(struct anyv_node *node)
{
	return anyv_inbox_reader(
		anyv_member_slot(ANYV_CONTAINER(node, struct anyv_peer, node)->member));
}

static bool is_stalled(struct anyv_reader *reader)
{
	struct anyv_lane *lane = reader->lane;

	if (reader->stalled && anyv_acquire(&lane->mark) != anyv_load(&lane->defused))
		reader->stalled = false;
	return reader->stalled;
}

/* A process loses its robust mutex when its library thread ends, and its other threads a little
 * later; one of those may be finishing a copy. Its sockets close only when all have gone. */
bool anyv_peer_is_gone(const struct anyv_peer *peer)
{
	const struct anyv_socket *socket = peer->sockets[0] ? peer->sockets[0] : peer->sockets[1];
	struct pollfd closed = { socket ? socket->watch.fd : -1, POLLRDHUP, 0 };

	return !anyv_member_alive(peer->member) && (!socket || poll(&closed, 1, 0) > 0);
}

static void wait_for_mark(struct anyv_reader *reader, uint32_t mark)
{
	struct anyv_peer *peer = reader->peer;
	struct anyv_lane *lane = reader->lane;
	uint64_t start = anyv_now();

	for (unsigned attempt = 0; anyv_acquire(&lane->mark) == mark && !anyv_peer_is_gone(peer);
	     attempt++) {
		uint64_t waited = anyv_now() - start;

		if (!peer->is_self && waited > DEFUSE_AFTER) {
			if (anyv_load(&lane->defused) != mark)
				defuse(lane, mark);
			reader->stalled =
				waited > ANYV_ASSUME_STOPPED_AFTER || is_stopped(peer, lane);
			peer->doubted |= reader->stalled;
			if (reader->stalled)
				return;
		}
		anyv_back_off(attempt);
	}
}

void anyv_peer_outwait(struct anyv_peer *peer)
{
	for (struct anyv_reader *reader = main_reader(&peer->node); reader;
	     reader = reader->next_side) {
		uint32_t mark = anyv_acquire(&reader->lane->mark);

		if (mark % 2 && !is_stalled(reader))
			wait_for_mark(reader, mark);
	}
}

void anyv_link_fence(void)
{
	anyv_full_fence();
	anyv_list_for_each (node, &anyv_peer_list)
		anyv_peer_outwait(ANYV_CONTAINER(node, struct anyv_peer, node));
}

bool anyv_link_has_stalled_peer(void)
{
	anyv_list_for_each (node, &anyv_peer_list)
		for (struct anyv_reader *reader = main_reader(node); reader;
		     reader = reader->next_side)
			if (is_stalled(reader))
				return true;
	return false;
}

/* Nothing copies under the mark of a side lane. */
bool anyv_link_stalled_only_on(uint32_t qpn)
{
	bool any = false;

	anyv_list_for_each (node, &anyv_peer_list) {
		struct anyv_reader *reader = main_reader(node);
		struct anyv_lane *lane = reader->lane;

		if (!is_stalled(reader))
			continue;
		if (anyv_load(&lane->copying_for) != anyv_copy_tag(anyv_load(&lane->defused), qpn))
			return false;
		any = true;
	}
	return any;
}
