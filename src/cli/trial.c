/* A script hides how its children end, and the library may not catch signals, so a sweep follows
 * each process that makes a set-up call with ptrace. It is never examined, nor kept stopped. */
#include "cli/trial.h"

#include "base/directory.h"
#include "base/timer.h"
#include "base/util.h"
#include "cli/environment.h"
#include "cli/expectation.h"
#include "cli/program.h"
#include "cli/symbols.h"

#include <ctype.h>
#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define GRACE ANYV_SECOND
#define TIME_TO_TIDY (2 * ANYV_SECOND) /* between SIGTERM and SIGKILL */

static struct {
	struct anyv_trial *trial;
	struct anyv_note_listener listener;
	int signals, output;
	bool interrupted, warned;
} keeper;

static bool is_swept(const struct anyv_trial *trial)
{
	return trial->calls || trial->clean;
}

static void prepend(const char *variable, const char *text, const char *separator)
{
	const char *rest = getenv(variable);
	char *joined;

	if (asprintf(&joined, "%s%s%s", text, rest && *rest ? separator : "", rest ? rest : "") < 0)
		anyv_cli_fail("out of memory");
	anyv_set_variable(variable, joined);
	free(joined);
}

static void note_not_started(void)
{
	keeper.trial->not_started = true;
}

static noreturn void start_program(const struct anyv_trial *trial, int output, const sigset_t *mask)
{
	struct rlimit core = { 0 };

	setpgid(0, 0);
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	getrlimit(RLIMIT_CORE, &core);
	setrlimit(RLIMIT_CORE, &(struct rlimit){ 0, core.rlim_max });
	atexit(note_not_started);
	dup2(output, STDOUT_FILENO);
	dup2(output, STDERR_FILENO);
	dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
	anyv_export_settings(trial->options, anyv_set_variable);
	if (trial->rule[0])
		prepend("ANYVERBS_FAULT", trial->rule, ";");
	/* ASan's reports are crashes, and its leak checker cannot run under ptrace. */
	if (is_swept(trial))
		prepend("ASAN_OPTIONS", "abort_on_error=1:detect_leaks=0", ":");
	sigprocmask(SIG_SETMASK, mask, NULL);
	anyv_become(trial->options->operands);
}

/* One read, as large as a pipe holds, so that a flood cannot keep us from the clock. */
static void take_output(struct anyv_trial *trial)
{
	static char block[1 << 20];
	ssize_t size = read(keeper.output, block, sizeof(block));

	if (size > 0)
		anyv_transcript_add(&trial->output, block, (size_t)size);
}

static void read_name(struct anyv_subject *subject)
{
	char path[32];
	FILE *file;

	snprintf(path, sizeof(path), "/proc/%d/comm", subject->pid);
	file = fopen(path, "re");
	if (!file)
		return;
	if (fgets(subject->name, sizeof(subject->name), file))
		subject->name[strcspn(subject->name, "\n")] = '\0';
	fclose(file);
	for (char *c = subject->name; *c; c++)
		*c = iscntrl((unsigned char)*c) ? '?' : *c;
}

static void follow(struct anyv_trial *trial, struct anyv_subject *subject, pid_t pid)
{
	subject->followed = pid == trial->program.pid;
	/* A process that has called exec comes again, under a new number. */
	for (uint32_t i = 1; i <= trial->subject_count; i++)
		subject->followed |= trial->subjects[i].pid == pid && trial->subjects[i].followed &&
				     !trial->subjects[i].ended;
	subject->pid = pid;
	read_name(subject);
	subject->followed =
		subject->followed || !ptrace(PTRACE_SEIZE, pid, NULL, PTRACE_O_EXITKILL);
	if (!subject->followed && !trial->clean && !keeper.warned) {
		anyv_cli_warn(
			"cannot follow \"%s\" with ptrace: %s; its crashes show only if the program passes its status on",
			subject->name, strerror(errno));
		keeper.warned = true;
	}
}

static void record_call(struct anyv_trial *trial, const struct anyv_note *note)
{
	struct anyv_trial_target call = { note->process, note->call, note->nth };

	if (trial->target)
		trial->fired |= note->failed && !memcmp(&call, trial->target, sizeof(call));
	else if (trial->calls && trial->call_count++ < ANYV_MOST_CALLS)
		trial->calls[trial->call_count - 1] = call;
}

/* Among the program's output, where `anyverbs run --check` would have put it. */
static void record_report(struct anyv_trial *trial, struct anyv_note *note)
{
	char *report = anyv_symbolize_report(note->text);

	trial->warnings += note->kind == ANYV_NOTE_WARNING;
	take_output(trial);
	anyv_transcript_add(&trial->output, report, strlen(report));
	free(report);
}

static bool take_note(struct anyv_trial *trial)
{
	struct anyv_note note;
	pid_t pid;
	int fd = anyv_note_listener_take(&keeper.listener, &note, &pid);

	if (fd < 0)
		return false;
	if (note.kind == ANYV_NOTE_ERROR && !trial->first_error[0])
		sscanf(note.text, "%*s error: %511[^\n]", trial->first_error);
	if (!is_swept(trial)) {
		record_report(trial, &note);
	} else if (note.process && note.process <= ANYV_MOST_PROCESSES) {
		struct anyv_subject *subject = &trial->subjects[note.process];

		trial->subject_count = ANYV_MAX(trial->subject_count, note.process);
		if (!subject->pid)
			follow(trial, subject, pid);
		if (note.kind == ANYV_NOTE_CALL)
			record_call(trial, &note);
		for (size_t i = 0; i < ANYV_OBJECT_KIND_COUNT; i++)
			subject->leaks[i] += note.leaks[i];
	}
	close(fd);
	return true;
}

static void note_end(struct anyv_subject *subject, pid_t pid, int status)
{
	if (subject->pid == pid && !subject->ended) {
		subject->ended = true;
		subject->status = status;
	}
}

/* That much can be learnt of a process that is not followed. */
static bool has_ended(pid_t pid)
{
	struct pollfd process = { (int)syscall(SYS_pidfd_open, pid, 0), POLLIN, 0 };
	bool ended;

	if (process.fd < 0)
		return kill(pid, 0) && errno == ESRCH;
	ended = poll(&process, 1, 0) > 0;
	close(process.fd);
	return ended;
}

/* Returns whether we still have a child, or follow a process. */
static bool reap(struct anyv_trial *trial)
{
	int status;
	pid_t pid;

	while ((pid = waitpid(-1, &status, WNOHANG | __WALL)) > 0) {
		if (!WIFSTOPPED(status)) {
			note_end(&trial->program, pid, status);
			for (uint32_t i = 1; i <= trial->subject_count; i++)
				note_end(&trial->subjects[i], pid, status);
		} else if (status >> 16 != PTRACE_EVENT_STOP) {
			ptrace(PTRACE_CONT, pid, NULL, (long)WSTOPSIG(status));
		} else {
			/* A stop by job control lasts until SIGCONT, which shows as SIGTRAP. */
			ptrace(WSTOPSIG(status) == SIGTRAP ? PTRACE_CONT : PTRACE_LISTEN, pid, NULL,
			       NULL);
		}
	}
	for (uint32_t i = 1; i <= trial->subject_count; i++) {
		struct anyv_subject *subject = &trial->subjects[i];

		if (subject->pid && !subject->followed && !subject->ended)
			subject->ended = has_ended(subject->pid);
	}
	return pid == 0;
}

/* A server that outlived the clean run is not waited for. */
static bool is_over(const struct anyv_trial *trial)
{
	for (uint32_t i = 1; i <= trial->subject_count; i++)
		if (trial->subjects[i].followed && !trial->subjects[i].ended &&
		    (!trial->clean || !trial->clean->subjects[i].pid ||
		     trial->clean->subjects[i].ended))
			return false;
	return trial->program.ended;
}

/* Once the process that was hit has gone, the others may wait for it for ever. */
static uint64_t grace_period(const struct anyv_trial *trial)
{
	if (!trial->clean)
		return trial->program.ended ? GRACE : 0;
	return trial->fired && trial->subjects[trial->target->process].ended
		       ? GRACE + 2 * trial->clean->duration
		       : 0;
}

static void await_news(struct anyv_trial *trial, uint64_t patience)
{
	struct pollfd sources[] = { { .fd = keeper.signals, .events = POLLIN },
				    { .fd = keeper.listener.fd, .events = POLLIN },
				    { .fd = keeper.output, .events = POLLIN } };
	struct signalfd_siginfo info;

	poll(sources, ANYV_COUNT(sources), (int)ANYV_MIN(patience / ANYV_MS + 1, 1000));
	take_output(trial);
	while (read(keeper.signals, &info, sizeof(info)) == sizeof(info))
		keeper.interrupted |= info.ssi_signo != SIGCHLD;
}

static void attend(struct anyv_trial *trial)
{
	uint64_t start = anyv_now(), deadline = trial->limit ? start + trial->limit : UINT64_MAX;

	while (!is_over(trial) && !keeper.interrupted) {
		uint64_t now = anyv_now();

		if (grace_period(trial))
			deadline = ANYV_MIN(deadline, now + grace_period(trial));
		if (now >= deadline) {
			trial->timed_out = trial->clean || !trial->program.ended;
			return;
		}
		await_news(trial, deadline - now);
		take_note(trial);
		if (!trial->program.ended)
			trial->duration = anyv_now() - start;
		reap(trial);
	}
	/* A process does not wait for its report to be read. */
	for (int i = 0; i < SOMAXCONN && !is_swept(trial) && !keeper.interrupted; i++)
		if (!take_note(trial))
			break;
}

/* Each gets SIGTERM once, as soon as it is ours. */
static bool send_signal(pid_t pid, int number)
{
	static pid_t told[1024];
	static size_t count;

	for (size_t i = 0; i < count && number == SIGTERM; i++)
		if (told[i] == pid)
			return true;
	if (count < ANYV_COUNT(told))
		told[count++] = pid;
	return !kill(pid, number);
}

/* Signals the program's group, and those that have left it: as their parents die they become our
 * children. Until we reap one, its id cannot pass to a stranger. Returns whether any was reached.
 */
static bool signal_all(pid_t group, int number)
{
	bool any = send_signal(-group, number);
	DIR *processes = opendir("/proc");

	for (struct dirent *entry; processes && (entry = readdir(processes));) {
		pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
		siginfo_t info;

		if (pid > 0 &&
		    !waitid(P_PID, (id_t)pid, &info, WEXITED | WNOHANG | WNOWAIT | __WALL) &&
		    getpgid(pid) != group)
			any |= send_signal(pid, number);
	}
	if (processes)
		closedir(processes);
	return any;
}

/* SIGTERM comes first, so that a script, or a launcher within the run, can remove what it made.
 * How they end now is no part of the result. */
static void end_all(pid_t group)
{
	static struct anyv_trial ignored;
	uint64_t deadline = anyv_now() + TIME_TO_TIDY;

	while (reap(&ignored)) {
		if (anyv_now() < deadline)
			signal_all(group, SIGTERM);
		else if (!signal_all(group, SIGKILL))
			break;
		await_news(&ignored, 50 * ANYV_MS);
	}
}

bool anyv_trial_run(struct anyv_trial *trial, const struct anyv_trial_signals *signals)
{
	sigset_t background;
	pid_t program;
	int ends[2];

	/* We are not in the terminal's foreground group, and may have to write to it. */
	sigemptyset(&background);
	sigaddset(&background, SIGTTOU);
	sigprocmask(SIG_BLOCK, &background, NULL);
	prctl(PR_SET_CHILD_SUBREAPER, 1);
	keeper.trial = trial;
	keeper.signals = signalfd(-1, &signals->blocked, SFD_NONBLOCK | SFD_CLOEXEC);
	if (keeper.signals < 0 || pipe2(ends, O_CLOEXEC) || fcntl(ends[0], F_SETFL, O_NONBLOCK))
		anyv_cli_fail("cannot watch a run: %s", strerror(errno));
	/* We keep the other end too, so that poll() never sees a hang-up. */
	keeper.output = ends[0];
	anyv_note_listener_open(&keeper.listener,
				is_swept(trial) ? ANYV_SWEEP_SOCKET : ANYV_CHECK_SOCKET);
	anyv_options_prepare(trial->options);
	if (trial->options->settings.expect_traffic)
		anyv_expectation_open(&trial->options->settings);
	program = fork();
	if (program == 0)
		start_program(trial, ends[1], &signals->inherited);
	if (program > 0) {
		trial->program.pid = program;
		setpgid(program, program);
		attend(trial);
		take_output(trial);
		anyv_transcript_end(&trial->output);
	} else {
		anyv_cli_warn("cannot start the program: %s", strerror(errno));
	}
	anyv_note_listener_close(&keeper.listener);
	keeper.listener.fd = -1;
	if (program > 0)
		end_all(program);
	if (trial->options->settings.expect_traffic)
		trial->shortfall = anyv_expectation_close();
	anyv_directory_remove(trial->options->settings.fabric);
	return program > 0 && !keeper.interrupted;
}

void anyv_print_death(FILE *out, int signal)
{
	if (sigabbrev_np(signal))
		fprintf(out, "died of SIG%s", sigabbrev_np(signal));
	else
		fprintf(out, "died of signal %d", signal);
}
