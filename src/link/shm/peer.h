/* The other processes of the fabric that this one deals with; and itself, for loopback.
 * A peer's lock guards what goes out to it. The loop lock guards the rest, and both its life. */
#pragma once

#include "base/loop.h"
#include "device/spans.h"
#include "link/shm/lane.h"
#include "link/shm/medium.h"

#include <unistd.h>

struct anyv_socket {
	struct anyv_watch watch;
	struct anyv_peer *peer; /* NULL until it has said who it is */
	struct anyv_node node;
};

struct anyv_peer {
	ANYV_OWN_LINE struct anyv_lock lock;
	_Atomic anyv_member ready; /* its member, once its arena is mapped */
	struct anyv_arena *arena;
	struct anyv_lane *lane;
	uint32_t mark;
	struct anyv_lane_position produced, seen_consumed;
	uint32_t rung; /* the sleep that the doorbell last rang for */
	/* The receive buffers of the slots before `undelivered_until` lie within these bounds. */
	_Atomic uint64_t undelivered_start, undelivered_end;
	uint32_t undelivered_until;
	unsigned open_sides;		/* a bit for each track */
	struct anyv_peer *main;		/* NULL unless this is only the end of a side lane */
	_Atomic uint64_t blocked_since; /* how long it has taken nothing; 0 while it keeps up */

	bool is_self, can_copy;
	int memory_fd; /* its /proc/self/mem, or -1 */
	pid_t thread;  /* its library thread, if process_vm_writev reaches that; or 0 */
	pid_t pid;     /* if it shares our pid namespace; or 0 */
	int channel_fd;
	uint32_t channel;
	struct anyv_mapping *mappings; /* by key slot */
	uint32_t mappings_used;
	struct anyv_offers offers;
	struct anyv_medium medium;

	/* Slots that the receiver can see, for threads that do not have this lock. */
	ANYV_OWN_LINE atomic_uint published;

	anyv_member member; /* 0 for an unused entry */
	/* Two if both sides connected at once. Closing one could lose a doorbell. */
	struct anyv_socket *sockets[2];
	bool doubted; /* it has stalled, or --check is on: its messages' destinations are checked */
	struct anyv_node node;
};

extern struct anyv_peer anyv_peers[ANYV_SLOTS];
extern struct anyv_list anyv_peer_list;
extern atomic_uint anyv_peer_count;		   /* the length of that list, for any thread */
extern ANYV_THREAD_LOCAL pid_t anyv_thread_id;	   /* 0 until the thread first enters a peer */
extern ANYV_THREAD_LOCAL unsigned anyv_unanswered; /* messages sent since it last took one in */

static inline struct anyv_peer *anyv_peer_of(anyv_member member)
{
	return &anyv_peers[anyv_member_slot(member)];
}

static inline bool anyv_peer_is_ready(anyv_member member)
{
	return anyv_acquire(&anyv_peer_of(member)->ready) == member;
}

/* Whether a slot that is yet to be delivered may be bound for some of these bytes. The bounds are
 * dropped only with a release, after deliveries have been seen. */
static inline bool anyv_peer_may_fill(const struct anyv_peer *peer, uint64_t address,
				      uint32_t length)
{
	return address < anyv_acquire(&peer->undelivered_end) &&
	       address + length > anyv_acquire(&peer->undelivered_start);
}

/* Takes the peer's lock and raises the in-flight mark; NULL if it is not ready, or not that member.
 * Until anyv_peer_leave() the thread waits for nothing but an errand, and takes no other lock but
 * a side lane's main one. */
static inline struct anyv_peer *anyv_peer_enter_at(struct anyv_peer *peer, anyv_member member)
{
	/* Or gcc works the address out again from the slot at each use. */
	__asm__("" : "+r"(peer));
	if (anyv_unlikely(!anyv_thread_id))
		anyv_thread_id = gettid();
	anyv_lock(&peer->lock);
	if (anyv_unlikely(anyv_load(&peer->ready) != member)) {
		anyv_unlock(&peer->lock);
		return NULL;
	}
	anyv_store(&peer->lane->thread, anyv_thread_id);
	anyv_release(&peer->lane->mark, ++peer->mark);
	/* Pairs with the fence: the owner sees this mark, or we see what it has withdrawn. */
	anyv_full_fence();
	return peer;
}

static inline struct anyv_peer *anyv_peer_enter(anyv_member member)
{
	return anyv_peer_enter_at(anyv_peer_of(member), member);
}

static inline void anyv_peer_leave(struct anyv_peer *peer)
{
	anyv_release(&peer->lane->mark, ++peer->mark);
	anyv_unlock(&peer->lock);
}

/* Zeroes all but the lock, which the caller holds. */
void anyv_peer_clear(struct anyv_peer *peer);

/* Has the library thread take back what peers claimed and could not use. */
void anyv_peers_recover_soon(void);

/* Sleeps until the peer is ready or dead, or the deadline passes. Not a cancellation point. */
void anyv_peer_await(anyv_member member, uint64_t deadline);

/* The rest needs the loop lock. */

/* Makes this process reachable, and its own peer. On the library thread. */
int anyv_peers_listen(void);

/* Starts a handshake unless one has been made or started. A failure is tried again next time. */
void anyv_peer_connect(anyv_member member);

/* For the handshake: the entry for `member`, made afresh if need be; NULL if it cannot be yet. */
struct anyv_peer *anyv_peer_admit(anyv_member member);

/* Takes the mapping and the descriptor, which may be -1. */
void anyv_peer_establish(struct anyv_peer *peer, struct anyv_arena *arena, int memory_fd);

/* Delivers what dead peers left, and lets go of them. Hold no QP's lock, and be in no drain. */
void anyv_peers_reap(void);
