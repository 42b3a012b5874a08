/* A lock for short sections. Zeroed is unlocked.
 *
 * Releasing is a plain store. An atomic exchange there, as in a futex lock, would stall until the
 * message just written had reached its cache line; the price is that waiters sleep and look again.
 */
#pragma once

#include "base/util.h"

#include <stdatomic.h>
#include <stdbool.h>

struct anyv_lock {
	atomic_bool held;
	_Atomic uint16_t sleepers; /* newcomers let these go first */
};

/* Spins, then yields, then sleeps, as `attempt` rises from 0. Not a cancellation point. */
void anyv_back_off(unsigned attempt);

void anyv_lock_wait(struct anyv_lock *lock);

static inline bool anyv_try_lock(struct anyv_lock *lock)
{
	return !atomic_load_explicit(&lock->sleepers, memory_order_relaxed) &&
	       !atomic_exchange_explicit(&lock->held, true, memory_order_acquire);
}

static inline void anyv_lock(struct anyv_lock *lock)
{
	if (anyv_unlikely(!anyv_try_lock(lock)))
		anyv_lock_wait(lock);
}

/* In a forked child, for a lock that was taken before the fork. Its waiters did not come along. */
static inline void anyv_lock_forget_waiters(struct anyv_lock *lock)
{
	atomic_store(&lock->sleepers, 0);
}

static inline void anyv_unlock(struct anyv_lock *lock)
{
	atomic_store_explicit(&lock->held, false, memory_order_release);
}

#define anyv_load(object) atomic_load_explicit(object, memory_order_relaxed)
#define anyv_store(object, value) atomic_store_explicit(object, value, memory_order_relaxed)
#define anyv_acquire(object) atomic_load_explicit(object, memory_order_acquire)
#define anyv_release(object, value) atomic_store_explicit(object, value, memory_order_release)
#define anyv_full_fence() atomic_thread_fence(memory_order_seq_cst)
