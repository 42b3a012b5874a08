/* Wrappers for the calls that set signal handlers; see base/signals.h. Until a process makes an
 * RDMA socket or moves a connection, they change nothing. Then the kernel calls deliver(), which
 * the program never sees. A signal is put off by blocking it and sending it again, so the kernel
 * still applies every flag. */
#include "base/signals.h"
#include "base/util.h"
#include "preload/next.h"
#include "preload/system_call.h"

#include <errno.h>
#include <signal.h>
#include <stdbool.h>
#include <unistd.h>

/* Also one that takes only the number, and so ignores the rest. */
typedef void handler(int number, siginfo_t *info, void *context);

static atomic_bool wraps;
static struct {
	handler *_Atomic run;
	atomic_int added_flags;
} handlers[NSIG];

/* Only the thread and its handlers use these. */
static ANYV_THREAD_LOCAL volatile int holds;
static ANYV_THREAD_LOCAL _Atomic uint64_t put_off;

DECLARE_NEXT(sigaction)

static handler deliver;

static void add_signals(sigset_t *set, uint64_t bits)
{
	for (; bits; bits &= bits - 1)
		sigaddset(set, __builtin_ctzll(bits) + 1);
}

static bool put_it_off(int number, siginfo_t *info, ucontext_t *context)
{
	uint64_t bit = 1ULL << (number - 1);
	struct sigaction action;
	sigset_t all, saved;

	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &saved);
	/* The program blocks one that only ppoll() or its kin let in, so it could not come again.
	 * One that has come again too soon was not blocked: valgrind ignores the context's mask. */
	if (sigismember(&context->uc_sigmask, number) || put_off & bit ||
	    anyv_next_syscall(
		    SYS_rt_tgsigqueueinfo,
		    (long[ANYV_SYSCALL_WORDS]){ getpid(), gettid(), number, (long)info })) {
		pthread_sigmask(SIG_SETMASK, &saved, NULL);
		return false;
	}
	/* All of them, since another may have interrupted this very handler. */
	put_off |= bit;
	add_signals(&context->uc_sigmask, put_off);
	if (!NEXT(sigaction)(number, NULL, &action) && action.sa_flags & (int)SA_RESETHAND &&
	    action.sa_handler == SIG_DFL) {
		action.sa_sigaction = deliver;
		NEXT(sigaction)(number, &action, NULL);
	}
	return true;
}

/* Until `put_off` is cleared, a handler's own calls would unblock signals only for that handler. */
static void deliver(int number, siginfo_t *info, void *context)
{
	int saved_errno = errno, saved_holds = holds;
	bool is_put_off = (holds > 0 || put_off) && put_it_off(number, info, context);
	uint64_t waiting;

	errno = saved_errno;
	if (is_put_off)
		return;
	/* If it cannot wait and jumps, the thread must not be left deaf. */
	waiting = atomic_exchange(&put_off, 0);
	holds = 0;
	handlers[number].run(number, info, context);
	holds = saved_holds;
	put_off |= waiting;
}

void anyverbs_hold_signals(int change)
{
	sigset_t set;

	atomic_signal_fence(memory_order_seq_cst);
	holds += change;
	atomic_signal_fence(memory_order_seq_cst);
	if (holds > 0 || anyv_likely(!put_off))
		return;
	sigemptyset(&set);
	add_signals(&set, atomic_exchange(&put_off, 0));
	pthread_sigmask(SIG_UNBLOCK, &set, NULL);
}

/* A fault's handler cannot wait. */
static bool is_wrapped(int number)
{
	return wraps && number > 0 && number < NSIG && number != SIGSEGV && number != SIGBUS &&
	       number != SIGFPE && number != SIGILL && number != SIGTRAP && number != SIGSYS &&
	       number != SIGABRT;
}

static bool needs_wrapping(const struct sigaction *action)
{
	return action->sa_handler != SIG_DFL && action->sa_handler != SIG_IGN &&
	       action->sa_sigaction != deliver;
}

int sigaction(int number, const struct sigaction *action, struct sigaction *old)
{
	struct sigaction wrapped;
	handler *earlier;
	int added_flags;

	if (!is_wrapped(number))
		return NEXT(sigaction)(number, action, old);
	earlier = handlers[number].run;
	added_flags = handlers[number].added_flags;
	if (action && needs_wrapping(action)) {
		handlers[number].run = action->sa_sigaction;
		handlers[number].added_flags = ~action->sa_flags & SA_SIGINFO;
		wrapped = *action;
		wrapped.sa_sigaction = deliver;
		wrapped.sa_flags |= SA_SIGINFO;
		action = &wrapped;
	}
	if (NEXT(sigaction)(number, action, old))
		return -1;
	if (old && (old->sa_sigaction == deliver || old->sa_flags & (int)SA_RESETHAND))
		old->sa_flags &= ~added_flags;
	if (old && old->sa_sigaction == deliver)
		old->sa_sigaction = earlier;
	return 0;
}

static void wrap(int number)
{
	struct sigaction seen, replaced;

	if (!is_wrapped(number) || NEXT(sigaction)(number, NULL, &seen) || !needs_wrapping(&seen))
		return;
	/* Another thread may have come in between. */
	if (!sigaction(number, &seen, &replaced) && replaced.sa_handler != seen.sa_handler)
		sigaction(number, &replaced, NULL);
}

void anyverbs_wrap_handlers(void)
{
	if (wraps || atomic_exchange(&wraps, true))
		return;
	for (int number = 1; number < NSIG; number++)
		wrap(number);
}

/* Each chooses its flags inside libc. */
static sighandler_t set_handler(sighandler_t (*set)(int, sighandler_t), int number,
				sighandler_t new)
{
	handler *earlier = is_wrapped(number) ? handlers[number].run : NULL;
	struct sigaction old = { .sa_handler = set(number, new) };

	if (old.sa_handler != SIG_ERR)
		wrap(number);
	if (old.sa_sigaction == deliver)
		old.sa_sigaction = earlier;
	return old.sa_handler;
}

#define SETS_HANDLER(name) \
	DECLARE_NEXT(name) \
	sighandler_t name(int number, sighandler_t new) \
	{ \
		return set_handler(NEXT(name), number, new); \
	}

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
SETS_HANDLER(signal)
SETS_HANDLER(sigset)
SETS_HANDLER(sysv_signal)
SETS_HANDLER(__sysv_signal) /* signal() in strict ISO C */
