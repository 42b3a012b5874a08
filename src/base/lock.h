/* Locks, and the order in which a thread may take them. Zeroed is unlocked.
 *
 * A lock is declared with its rank, as in `ANYV_LOCK(ANYV_RANK_QP) lock`. Builds that define
 * ANYV_CHECK_LOCKS abort when a thread waits for a lock while it holds one of a higher rank, and
 * when it sleeps with the loop lock. */
#pragma once

#include "base/util.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

enum anyv_rank {
	ANYV_RANK_SOCKETS = 1, /* several, by rising shard */
	ANYV_RANK_BATCH,       /* ibv_wr_start to _complete, ibv_start_poll to _end_poll */
	ANYV_RANK_DELAYED,
	ANYV_RANK_CODE,
	ANYV_RANK_LOOP,
	ANYV_RANK_SHARD, /* several, by rising number */
	ANYV_RANK_QP,
	ANYV_RANK_RING, /* several, by rising shard */
	ANYV_RANK_PEER,
	ANYV_RANK_CHECKER,
	ANYV_RANK_RQ,
	ANYV_RANK_CQ,
	ANYV_RANK_PARKING,
	ANYV_RANK_EVENTS, /* fork() takes those of all contexts */
	ANYV_RANK_LEAF,
	ANYV_RANK_TIMERS,
	ANYV_RANKS,
};

#ifdef ANYV_CHECK_LOCKS
void anyv_rank_take(enum anyv_rank rank, bool waits);
void anyv_rank_drop(enum anyv_rank rank);
#else
#define anyv_rank_take(rank, waits) ((void)(rank))
#define anyv_rank_drop(rank) ((void)(rank))
#endif

/* The rank is part of the type, so it needs no initialising and no room. */
#define ANYV_RANKED(type, rank) \
	union { \
		type state; \
		char (*rank_of)[rank]; \
	}
#define ANYV_RANK_OF(lock) ((enum anyv_rank)sizeof(*(lock)->rank_of))

/* For short sections. Releasing is a plain store: an atomic exchange there, as in a futex lock,
 * would stall until the message just written had reached its cache line. The price is that waiters
 * sleep and look again. */
struct anyv_spinlock {
	atomic_bool held;
	_Atomic uint16_t sleepers; /* newcomers let these go first */
};

#define ANYV_LOCK(rank) ANYV_RANKED(struct anyv_spinlock, rank)
#define anyv_lock(lock) anyv_spinlock_take(&(lock)->state, ANYV_RANK_OF(lock))
#define anyv_try_lock(lock) anyv_spinlock_try(&(lock)->state, ANYV_RANK_OF(lock))
#define anyv_unlock(lock) anyv_spinlock_drop(&(lock)->state, ANYV_RANK_OF(lock))

/* In a forked child, for a lock that was taken before the fork. Its waiters did not come along. */
#define anyv_lock_forget_waiters(lock) atomic_store(&(lock)->state.sleepers, 0)

/* For sections that make system calls, or wait on a condition. */
#define ANYV_MUTEX(rank) ANYV_RANKED(pthread_mutex_t, rank)
#define anyv_mutex_lock(mutex) \
	(anyv_rank_take(ANYV_RANK_OF(mutex), true), (void)pthread_mutex_lock(&(mutex)->state))
#define anyv_mutex_try_lock(mutex) \
	(!pthread_mutex_trylock(&(mutex)->state) && \
	 (anyv_rank_take(ANYV_RANK_OF(mutex), false), true))
#define anyv_mutex_unlock(mutex) \
	(anyv_rank_drop(ANYV_RANK_OF(mutex)), (void)pthread_mutex_unlock(&(mutex)->state))

#define anyv_load(object) atomic_load_explicit(object, memory_order_relaxed)
#define anyv_store(object, value) atomic_store_explicit(object, value, memory_order_relaxed)
#define anyv_acquire(object) atomic_load_explicit(object, memory_order_acquire)
#define anyv_release(object, value) atomic_store_explicit(object, value, memory_order_release)
#define anyv_full_fence() atomic_thread_fence(memory_order_seq_cst)

/* So many attempts of anyv_back_off() only spin. */
#define ANYV_SPINS 128U

/* Spins, then yields, then sleeps, as `attempt` rises from 0. Not a cancellation point. */
void anyv_back_off(unsigned attempt);

static inline void anyv_cpu_relax(void)
{
#ifdef __x86_64__
	__builtin_ia32_pause();
#endif
}

void anyv_spinlock_wait(struct anyv_spinlock *lock);

static inline bool anyv_spinlock_grab(struct anyv_spinlock *lock)
{
	return !anyv_load(&lock->sleepers) &&
	       !atomic_exchange_explicit(&lock->held, true, memory_order_acquire);
}

/* How many locks of the loop's rank or above this thread has or is taking. It tells a signal
 * handler that it has interrupted the library. */
extern ANYV_THREAD_LOCAL int anyv_inner_locks;

static inline void anyv_count_lock(enum anyv_rank rank, int change)
{
	atomic_signal_fence(memory_order_seq_cst);
	if (rank >= ANYV_RANK_LOOP)
		anyv_inner_locks += change;
	atomic_signal_fence(memory_order_seq_cst);
}

static inline bool anyv_spinlock_try(struct anyv_spinlock *lock, enum anyv_rank rank)
{
	anyv_count_lock(rank, 1);
	if (!anyv_spinlock_grab(lock)) {
		anyv_count_lock(rank, -1);
		return false;
	}
	anyv_rank_take(rank, false);
	return true;
}

static inline void anyv_spinlock_take(struct anyv_spinlock *lock, enum anyv_rank rank)
{
	anyv_count_lock(rank, 1);
	anyv_rank_take(rank, true);
	if (anyv_unlikely(!anyv_spinlock_grab(lock)))
		anyv_spinlock_wait(lock);
}

static inline void anyv_spinlock_drop(struct anyv_spinlock *lock, enum anyv_rank rank)
{
	anyv_rank_drop(rank);
	anyv_release(&lock->held, false);
	anyv_count_lock(rank, -1);
}
