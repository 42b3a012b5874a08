#include "base/shielded.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>
#include <valgrind/valgrind.h>

// NOLINTNEXTLINE(*-reserved-identifier,cert-dcl*)
int __clone(int (*run)(void *), void *stack, int flags, void *argument, ...);

/* As the kernel takes it. x86-64 insists on a restorer, although this handler never returns. */
struct kernel_action {
	void (*handler)(int);
	unsigned long flags;
	void (*restorer)(int);
	uint64_t mask;
};

enum { HAS_RESTORER = 0x04000000 };

struct job {
	anyv_word_operation *operate;
	_Atomic uint64_t *word;
	void *context;
	enum { NOT_TRIED, TRIED, DONE } stage;
};

static ANYV_SHIELDED void do_job(volatile struct job *job)
{
	job->stage = TRIED;
	job->operate(job->word, job->context);
	job->stage = DONE;
}

static ANYV_SHIELDED void end_child(int signal)
{
	(void)signal;
	syscall(SYS_exit, 0L);
}

static ANYV_SHIELDED int run_child(void *job)
{
	static const struct kernel_action action = { end_child, HAS_RESTORER, end_child, 0 };
	static const uint64_t faults = 1U << (SIGBUS - 1) | 1U << (SIGSEGV - 1);

	syscall(SYS_rt_sigaction, (long)SIGBUS, &action, NULL, sizeof(faults));
	syscall(SYS_rt_sigaction, (long)SIGSEGV, &action, NULL, sizeof(faults));
	syscall(SYS_rt_sigprocmask, (long)SIG_UNBLOCK, &faults, NULL, sizeof(faults));
	do_job(job);
	return 0;
}

/* It gets this core, or it could wait for a time slice behind a peer that polls. */
static void await_child(pid_t child)
{
	cpu_set_t here;

	CPU_ZERO(&here);
	CPU_SET((size_t)sched_getcpu(), &here);
	sched_setaffinity(child, sizeof(here), &here);
	syscall(SYS_wait4, (long)child, NULL, (long)__WALL, NULL);
}

bool anyv_shielded_run(anyv_word_operation *operate, _Atomic uint64_t *word, void *context)
{
	/* With no exit signal, the child escapes the program's SIGCHLD and wait(). */
	const int flags = CLONE_VM | CLONE_FILES | CLONE_FS | CLONE_UNTRACED;
	static _Alignas(16) char stack[64 << 10]; /* a signal frame holds every register */
	struct job job = { operate, word, context, NOT_TRIED };
	uint64_t all = UINT64_MAX, mask;
	int saved_errno = errno;
	long child;

	/* Or the program's handlers could run in the child. */
	syscall(SYS_rt_sigprocmask, (long)SIG_SETMASK, &all, &mask, sizeof(mask));
	child = RUNNING_ON_VALGRIND ? -1 : __clone(run_child, stack + sizeof(stack), flags, &job);
	if (child > 0)
		await_child((pid_t)child);
	syscall(SYS_rt_sigprocmask, (long)SIG_SETMASK, &mask, NULL, sizeof(mask));
	errno = saved_errno;
	if (job.stage == NOT_TRIED)
		do_job(&job);
	return job.stage == DONE;
}
