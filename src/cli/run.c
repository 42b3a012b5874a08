/* anyverbs run */
#include "cli/cli.h"
#include "fabric/directory.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

static void set_variable(const char *name, const char *value)
{
	if (setenv(name, value, 1))
		anyv_cli_fail("cannot set %s: %s", name, strerror(errno));
}

static noreturn void become(char **program)
{
	bool searched = !strchr(program[0], '/');
	const char *why;
	int error;

	execvp(program[0], program);
	error = errno;
	if (searched && error == ENOENT)
		why = "not found in PATH";
	else if (searched && error == EACCES) /* which one closed directory is enough for */
		why = "not found in PATH with permission to run it";
	else
		why = strerror(error);
	anyv_cli_exit(error == ENOENT ? ANYV_EXIT_NOT_FOUND : ANYV_EXIT_CANNOT_RUN,
		      "cannot run \"%s\": %s", program[0], why);
}

/* Returns the child's wait status. */
static int relay_signals(pid_t child, const sigset_t *signals)
{
	for (;;) {
		siginfo_t info;
		int status, number = sigwaitinfo(signals, &info);

		if (number == SIGCHLD && waitpid(child, &status, WNOHANG) == child)
			return status;
		if (number < 0 || number == SIGCHLD)
			continue;
		/* A terminal sends its keys' signals to the whole group, so the child has those. */
		if (info.si_code != SI_KERNEL ||
		    (number != SIGINT && number != SIGQUIT && number != SIGWINCH))
			kill(child, number);
	}
}

static noreturn void end_as(int status)
{
	const struct rlimit no_core = { 0 };
	sigset_t fatal;

	if (WIFEXITED(status))
		exit(WEXITSTATUS(status));
	/* Our core file would replace the program's. */
	setrlimit(RLIMIT_CORE, &no_core);
	signal(WTERMSIG(status), SIG_DFL);
	sigemptyset(&fatal);
	sigaddset(&fatal, WTERMSIG(status));
	sigprocmask(SIG_UNBLOCK, &fatal, NULL);
	raise(WTERMSIG(status));
	exit(128 + WTERMSIG(status));
}

/* Stays as the program's parent, to remove the fabric after it. */
static noreturn void supervise(char **program, const char *fabric)
{
	void (*inherited_handler)(int) = signal(SIGCHLD, SIG_DFL);
	pid_t child, parent = getpid();
	sigset_t relayed, inherited_mask;
	int error, status = W_EXITCODE(ANYV_EXIT_FAILED, 0);

	/* Job control stops us along with the program, as the shell expects. */
	sigfillset(&relayed);
	sigdelset(&relayed, SIGTSTP);
	sigdelset(&relayed, SIGTTIN);
	sigdelset(&relayed, SIGTTOU);
	sigprocmask(SIG_BLOCK, &relayed, &inherited_mask);
	child = fork();
	if (child == 0) {
		/* SIGKILL cannot be relayed. */
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		if (getppid() != parent)
			_exit(ANYV_EXIT_FAILED);
		signal(SIGCHLD, inherited_handler);
		sigprocmask(SIG_SETMASK, &inherited_mask, NULL);
		become(program);
	}
	if (child < 0)
		anyv_cli_warn("cannot start \"%s\": %s", program[0], strerror(errno));
	else
		status = relay_signals(child, &relayed);
	error = anyv_directory_remove(fabric);
	if (error && error != -ENOENT)
		anyv_cli_warn("cannot remove the private fabric %s: %s", fabric, strerror(-error));
	end_as(status);
}

void anyv_command_run(char **arguments)
{
	struct anyv_options options;

	anyv_options_parse(&options, arguments);
	if (options.dockerfile)
		anyv_cli_fail("--dockerfile is a flag of `anyverbs env`");
	if (!options.operands[0])
		anyv_cli_fail("no program to run; try `anyverbs run -- ibv_devinfo`");
	anyv_export_loader(&options, set_variable);
	anyv_options_prepare(&options);
	anyv_export_settings(&options, set_variable);
	if (options.settings.private_fabric)
		supervise(options.operands, options.settings.fabric);
	become(options.operands);
}
