/* Capabilities belong to a thread, yet libc repeats setuid() and its kin in every thread, and
 * aborts unless all get the same result. The program does not know of our threads, so they follow
 * its main thread. */
#include "base/thread.h"
#include "base/util.h"
#include "preload/next.h"
#include "preload/system_call.h"

#include <errno.h>
#include <linux/capability.h>
#include <linux/securebits.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

/* libc's own signal for setuid(). No thread blocks it, and no program can have a handler for it. */
#define SIGSETXID (__SIGRTMIN + 1)

#define CALL(name, ...) anyv_next_syscall(SYS_##name, (long[ANYV_SYSCALL_WORDS]){ __VA_ARGS__ })

static atomic_int threads[64];

/* Only the main thread writes these, except that a follower answers in `followed`. */
static struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3];
static long secure_bits;
static atomic_int followed;
static struct kernel_action {
	void (*handler)(int number, siginfo_t *info, void *context);
	long rest[3];
} libc_action;

void anyverbs_note_thread(pid_t old, pid_t new)
{
	for (size_t i = 0; i < ANYV_COUNT(threads); i++)
		if (atomic_compare_exchange_strong(&threads[i], &(int){ old }, new))
			return;
}

static void forget_threads(void)
{
	memset(threads, 0, sizeof(threads));
}

__attribute__((constructor)) static void handle_fork(void)
{
	pthread_atfork(NULL, NULL, forget_threads);
}

static long call_with_sets(long number)
{
	struct __user_cap_header_struct own = { .version = _LINUX_CAPABILITY_VERSION_3 };

	return anyv_next_syscall(number, (long[ANYV_SYSCALL_WORDS]){ (long)&own, (long)sets });
}

static void follow(int number, siginfo_t *info, void *context)
{
	int saved_errno = errno;

	if (info->si_code != SI_QUEUE) {
		libc_action.handler(number, info, context);
		return;
	}
	CALL(prctl, PR_SET_KEEPCAPS, !!(secure_bits & SECBIT_KEEP_CAPS));
	if (CALL(prctl, PR_GET_SECUREBITS) != secure_bits)
		CALL(prctl, PR_SET_SECUREBITS, secure_bits);
	call_with_sets(SYS_capset);
	atomic_store(&followed, gettid());
	errno = saved_errno;
}

/* libcap's psx borrows the signal too. It repeats a call in every thread, ours included, and keeps
 * each in its handler until all have made it. */
static bool is_in_handler(void)
{
	uint64_t blocked = 0;

	CALL(rt_sigprocmask, SIG_BLOCK, 0, (long)&blocked, sizeof(blocked));
	return blocked >> (SIGSETXID - 1) & 1;
}

static void lead(const atomic_int *place, pid_t thread)
{
	struct kernel_action action;

	secure_bits = CALL(prctl, PR_GET_SECUREBITS);
	if (secure_bits < 0 || call_with_sets(SYS_capget) ||
	    CALL(rt_sigaction, SIGSETXID, 0, (long)&libc_action, sizeof(uint64_t)))
		return;
	action = libc_action;
	action.handler = follow;
	atomic_store(&followed, 0);
	CALL(rt_sigaction, SIGSETXID, (long)&action, 0, sizeof(uint64_t));
	if (!CALL(rt_tgsigqueueinfo, getpid(), thread, SIGSETXID,
		  (long)&(siginfo_t){ .si_code = SI_QUEUE }))
		while (atomic_load(&followed) != thread && atomic_load(place) == thread)
			sched_yield();
	CALL(rt_sigaction, SIGSETXID, (long)&libc_action, 0, sizeof(uint64_t));
}

/* Passes on the result of a call that may have changed the capabilities. */
static long spread(long result)
{
	int saved_errno = errno;

	for (size_t i = 0; !result && i < ANYV_COUNT(threads); i++) {
		pid_t thread = atomic_load(&threads[i]);

		if (thread && gettid() == getpid() && !is_in_handler())
			lead(&threads[i], thread);
	}
	errno = saved_errno;
	return result;
}

static long after_prctl(int option, long result)
{
	return option == PR_SET_KEEPCAPS || option == PR_SET_SECUREBITS ? spread(result) : result;
}

long anyv_capability_syscall(long number, const long *words)
{
	long result = anyv_next_syscall(number, words);

	return number == SYS_prctl ? after_prctl((int)words[0], result) : spread(result);
}

int capset(void *header, const void *data);
DECLARE_NEXT(capset)
int capset(void *header, const void *data)
{
	return (int)spread(NEXT(capset)(header, data));
}

DECLARE_NEXT(prctl)
__attribute__((no_sanitize_address)) int prctl(int option, ...)
{
	long words[4];

	ANYV_READ_WORDS(words, option);
	return (int)after_prctl(option,
				NEXT(prctl)(option, words[0], words[1], words[2], words[3]));
}
