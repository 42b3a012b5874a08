#include "cli/program.h"

#include "cli/cli.h"

#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

void anyv_become(char **program)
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

void anyv_end_as(int status)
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
