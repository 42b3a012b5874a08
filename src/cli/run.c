/* anyverbs run */
#include "base/directory.h"
#include "cli/environment.h"
#include "cli/expectation.h"
#include "cli/notes.h"
#include "cli/program.h"
#include "cli/symbols.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#define EXIT_MISUSE 66 /* --check found an error in a program that succeeded */
#define EXIT_IDLE 67   /* and --expect-traffic, no message */

struct findings {
	struct anyv_note_listener listener; /* its descriptor is -1 without --check */
	unsigned errors, warnings;
	bool passed_on;
};

static void take_reports(struct findings *findings)
{
	struct anyv_note note;
	pid_t sender;

	for (int fd; (fd = anyv_note_listener_take(&findings->listener, &note, &sender)) >= 0;) {
		close(fd);
		findings->errors += note.kind == ANYV_NOTE_ERROR;
		findings->warnings += note.kind == ANYV_NOTE_WARNING;
		/* A launcher above this one must hear of it too, and then does the printing. */
		findings->passed_on = anyv_tell_launcher(&note);
		if (!findings->passed_on) {
			char *report = anyv_symbolize_report(note.text);

			fputs(report, stderr);
			free(report);
		}
	}
}

/* Returns the child's wait status. */
static int relay_signals(pid_t child, int signals, struct findings *findings)
{
	for (;;) {
		struct pollfd sources[] = { { .fd = signals, .events = POLLIN },
					    { .fd = findings->listener.fd, .events = POLLIN } };
		struct signalfd_siginfo info;
		int status, number;

		poll(sources, 2, -1);
		if (sources[1].revents)
			take_reports(findings);
		if (read(signals, &info, sizeof(info)) != sizeof(info))
			continue;
		number = (int)info.ssi_signo;
		if (number == SIGCHLD && waitpid(child, &status, WNOHANG) == child)
			return status;
		/* Printing a report raises SIGPIPE if nobody reads it. */
		if (number == SIGCHLD || info.ssi_pid == (uint32_t)getpid())
			continue;
		/* A terminal sends its keys' signals to the whole group, so the child has those. */
		if (info.ssi_code != SI_KERNEL ||
		    (number != SIGINT && number != SIGQUIT && number != SIGWINCH))
			kill(child, number);
	}
}

static int judge(struct findings *findings, int status)
{
	take_reports(findings);
	anyv_note_listener_close(&findings->listener);
	if ((findings->errors || findings->warnings) && !findings->passed_on)
		anyv_cli_warn("--check found %u error%s and %u warning%s", findings->errors,
			      findings->errors == 1 ? "" : "s", findings->warnings,
			      findings->warnings == 1 ? "" : "s");
	return !status && findings->errors ? W_EXITCODE(EXIT_MISUSE, 0) : status;
}

static int judge_traffic(int status)
{
	const char *shortfall = anyv_expectation_close();

	if (!shortfall)
		return status;
	anyv_cli_warn("%s", shortfall);
	return status ? status : W_EXITCODE(EXIT_IDLE, 0);
}

/* Stays as the program's parent, to judge it and to remove a private fabric after it. */
static noreturn void supervise(char **program, const struct anyv_setting_values *settings)
{
	void (*inherited_handler)(int) = signal(SIGCHLD, SIG_DFL);
	pid_t child, parent = getpid();
	sigset_t relayed, inherited_mask;
	struct findings findings = { .listener.fd = -1 };
	int error, signals, status = W_EXITCODE(ANYV_EXIT_FAILED, 0);

	/* Job control stops us along with the program, as the shell expects. */
	sigfillset(&relayed);
	sigdelset(&relayed, SIGTSTP);
	sigdelset(&relayed, SIGTTIN);
	sigdelset(&relayed, SIGTTOU);
	sigprocmask(SIG_BLOCK, &relayed, &inherited_mask);
	if (settings->check)
		anyv_note_listener_open(&findings.listener, ANYV_CHECK_SOCKET);
	if (settings->expect_traffic)
		anyv_expectation_open(settings);
	signals = signalfd(-1, &relayed, SFD_NONBLOCK | SFD_CLOEXEC);
	child = signals < 0 ? -1 : fork();
	if (child == 0) {
		/* SIGKILL cannot be relayed. */
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		if (getppid() != parent)
			_exit(ANYV_EXIT_FAILED);
		signal(SIGCHLD, inherited_handler);
		sigprocmask(SIG_SETMASK, &inherited_mask, NULL);
		anyv_become(program);
	}
	if (child < 0)
		anyv_cli_warn("cannot start \"%s\": %s", program[0], strerror(errno));
	else
		status = relay_signals(child, signals, &findings);
	if (settings->check)
		status = judge(&findings, status);
	if (settings->check && status && settings->verbosity != ANYV_QUIET)
		anyv_cli_warn("this run had the orderings of --check --seed %llu", settings->seed);
	if (settings->expect_traffic)
		status = judge_traffic(status);
	error = settings->private_fabric ? anyv_directory_remove(settings->fabric) : 0;
	if (error && error != -ENOENT)
		anyv_cli_warn("cannot remove the private fabric %s: %s", settings->fabric,
			      strerror(-error));
	anyv_end_as(status);
}

static noreturn void run(const struct anyv_command *command, char **arguments)
{
	struct anyv_options options;

	anyv_options_parse(&options, command, arguments);
	if (!options.operands[0])
		anyv_cli_fail("no program to run; try `anyverbs run -- ibv_devinfo`");
	if (anyv_options_input(&options, "check-error")->from_flag && !options.settings.check)
		anyv_cli_warn("--check-error finds nothing without --check");
	anyv_export_loader(&options, anyv_set_variable);
	anyv_options_prepare(&options);
	anyv_export_settings(&options, anyv_set_variable);
	if (options.settings.private_fabric || options.settings.check ||
	    options.settings.expect_traffic)
		supervise(options.operands, &options.settings);
	anyv_become(options.operands);
}

const struct anyv_command anyv_run_command = {
	.name = "run",
	.usage = "[FLAG...] -- PROGRAM [ARGUMENT...]",
	.summary = "Run PROGRAM and its children with the RDMA device anyv0",
	.run = run,
};
