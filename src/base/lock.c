#include "base/lock.h"

#include <errno.h>
#include <sched.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { SPINS = 128, YIELDS = 2, MAX_DEFERRALS = 16, SLEEP_NS = 20000 };

void anyv_back_off(unsigned attempt)
{
	int saved_errno;

	if (attempt < SPINS) {
#ifdef __x86_64__
		__builtin_ia32_pause();
#endif
		return;
	}
	saved_errno = errno;
	if (attempt < SPINS + YIELDS)
		sched_yield();
	else
		syscall(SYS_nanosleep, &(struct timespec){ .tv_nsec = SLEEP_NS }, NULL);
	errno = saved_errno;
}

/* A thread that posts without pause holds its locks nearly all the time, and always when a waiter
 * on the same core gets to run. So a waiter that has stopped spinning keeps newcomers out. */
ANYV_COLD void anyv_lock_wait(struct anyv_lock *lock)
{
	unsigned attempt = 0;

	for (; attempt < SPINS || (anyv_load(&lock->sleepers) && attempt < SPINS + MAX_DEFERRALS);
	     attempt++) {
		if (!anyv_load(&lock->held) && anyv_try_lock(lock))
			return;
		anyv_back_off(attempt);
	}
	atomic_fetch_add(&lock->sleepers, 1);
	while (atomic_exchange_explicit(&lock->held, true, memory_order_acquire))
		anyv_back_off(attempt++);
	atomic_fetch_sub(&lock->sleepers, 1);
}
