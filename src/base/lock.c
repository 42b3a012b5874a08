#include "base/lock.h"

#include <errno.h>
#include <sched.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { SPINS = 128, YIELDS = 2, SLEEP_NS = 20000 };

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

ANYV_COLD void anyv_lock_wait(struct anyv_lock *lock)
{
	for (unsigned attempt = 0; anyv_load(&lock->held) || !anyv_try_lock(lock); attempt++)
		anyv_back_off(attempt);
}
