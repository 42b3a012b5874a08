/* Each run has a keeper: a child of ours that tends it, and cleans up after it even if we are
 * killed. The keeper fills in a trial that lies in shared memory. */
#include "cli/runner.h"

#include "base/directory.h"
#include "base/timer.h"
#include "base/util.h"
#include "cli/environment.h"
#include "cli/flags.h"
#include "cli/program.h"

#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define MOST_SECONDS 86400
#define MOST_JOBS 256
#define WINDOW 1024 /* how far runs may get ahead of the first that is not yet judged */

static unsigned jobs = 1;

struct pool {
	const struct anyv_series *series;
	struct place {
		struct anyv_trial *trial;
		pid_t keeper; /* 0 once it has ended */
	} places[WINDOW];
	size_t started, ended, judged, failed;
	struct anyv_trial_signals signals;
	bool on_terminal;
	int ending; /* the wait status that we are to end with; 0 to go on */
};

uint64_t anyv_parse_timeout(const char *text)
{
	char *end;
	double seconds = strtod(text, &end);

	if (!(seconds >= 0.001 && seconds <= MOST_SECONDS) ||
	    !(anyv_cli_is(end, "") || anyv_cli_is(end, "s")))
		anyv_cli_fail("--timeout is \"%s\"; it takes seconds, from 0.001 to %d", text,
			      MOST_SECONDS);
	return (uint64_t)(seconds * ANYV_SECOND);
}

unsigned anyv_parse_count(const char *flag, const char *text, unsigned most)
{
	char *end;
	long count = strtol(text, &end, 10);

	if (count < 1 || count > (long)most || !anyv_cli_is(end, ""))
		anyv_cli_fail("--%s is \"%s\"; it takes a number from 1 to %u", flag, text, most);
	return (unsigned)count;
}

static void take_jobs(const char *text)
{
	jobs = anyv_parse_count("jobs", text, MOST_JOBS);
}

const struct anyv_parameter anyv_jobs_parameter = {
	{ "jobs", "N", "Make N runs at once, if they share no TCP port or file (default: 1)" },
	take_jobs,
	"-j",
};

void anyv_runner_parse(struct anyv_options *options, const struct anyv_command *command,
		       char **arguments)
{
	struct anyv_setting_values *settings = &options->settings;

	anyv_options_parse(options, command, arguments);
	if (!options->operands[0])
		anyv_cli_fail("no program to run; try `anyverbs %s -- ibv_devinfo`", command->name);
	if (anyv_options_input(options, "fabric")->from_flag)
		anyv_cli_fail("--fabric does not go with %s, which gives each run a private one",
			      command->name);
	if (command == &anyv_sweep_command &&
	    anyv_options_input(options, "expect-traffic")->from_flag)
		anyv_cli_fail(
			"--expect-traffic does not go with sweep, whose runs are meant to fail early");
	if (jobs > 1 && (settings->net[0] || settings->pcap[0]))
		anyv_cli_fail("--jobs is %u, but only one run at a time can have %s", jobs,
			      settings->net[0] ? "the UDP port of --net" : "the file of --pcap");
	anyv_export_loader(options, anyv_set_variable);
}

void anyv_runner_check(struct anyv_options *options)
{
	options->settings.private_fabric = true;
	anyv_options_prepare(options);
	anyv_directory_remove(options->settings.fabric);
	options->settings.profile.note[0] = '\0'; /* said once, not for each run */
	options->keeps_capture = true;
}

static void block_signals(struct anyv_trial_signals *signals)
{
	static const int numbers[] = { SIGCHLD, SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGPIPE };
	struct sigaction hang_up;

	sigemptyset(&signals->blocked);
	for (size_t i = 0; i < ANYV_COUNT(numbers); i++)
		sigaddset(&signals->blocked, numbers[i]);
	/* Under nohup. A signal that is blocked arrives even if it is ignored. */
	if (!sigaction(SIGHUP, NULL, &hang_up) && hang_up.sa_handler == SIG_IGN)
		sigdelset(&signals->blocked, SIGHUP);
	signal(SIGCHLD, SIG_DFL);
	sigprocmask(SIG_BLOCK, &signals->blocked, &signals->inherited);
}

static void stop(struct pool *pool, int status)
{
	if (pool->ending)
		return;
	pool->ending = status;
	for (size_t i = 0; i < WINDOW; i++)
		if (pool->places[i].keeper)
			kill(pool->places[i].keeper, SIGTERM);
}

static void start_next(struct pool *pool)
{
	struct anyv_trial *trial = mmap(NULL, sizeof(*trial), PROT_READ | PROT_WRITE,
					MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	pid_t parent = getpid(), keeper = -1;

	if (trial != MAP_FAILED) {
		pool->series->plan(pool->started, trial);
		trial->output.echo = trial->options->settings.verbosity == ANYV_VERBOSE ||
				     trial->options->settings.trace;
		pool->on_terminal &= !trial->output.echo;
		fflush(NULL);
		keeper = fork();
	}
	if (keeper < 0) {
		anyv_cli_warn("cannot start a run: %s", strerror(errno));
		stop(pool, W_EXITCODE(ANYV_EXIT_FAILED, 0));
		return;
	}
	if (keeper == 0) {
		/* A CI runner may kill our whole group. */
		setpgid(0, 0);
		prctl(PR_SET_PDEATHSIG, SIGTERM);
		_exit(getppid() == parent && anyv_trial_run(trial, &pool->signals)
			      ? EXIT_SUCCESS
			      : ANYV_EXIT_FAILED);
	}
	pool->places[pool->started++ % WINDOW] = (struct place){ trial, keeper };
}

static void reap_keepers(struct pool *pool)
{
	for (size_t i = pool->judged; i < pool->started; i++) {
		struct place *place = &pool->places[i % WINDOW];
		int status;

		if (!place->keeper || waitpid(place->keeper, &status, WNOHANG) != place->keeper)
			continue;
		place->keeper = 0;
		pool->ended++;
		if (WIFSIGNALED(status))
			anyv_cli_warn("the process that tended a run died of signal %d",
				      WTERMSIG(status));
		if (status)
			stop(pool, W_EXITCODE(ANYV_EXIT_FAILED, 0));
	}
}

static void show_progress(const struct pool *pool, size_t done, const char *end)
{
	fprintf(stderr, "%zu of %zu runs done, %zu failed%s", done, pool->series->count,
		pool->failed, end);
	fflush(stderr);
}

static void judge_ended(struct pool *pool)
{
	while (pool->judged < pool->started && !pool->places[pool->judged % WINDOW].keeper &&
	       !pool->ending) {
		struct anyv_trial *trial = pool->places[pool->judged % WINDOW].trial;

		if (trial->not_started && pool->series->needs_program) {
			if (!trial->output.echo)
				anyv_transcript_print(&trial->output, stderr);
			stop(pool, trial->program.status);
			return;
		}
		pool->failed += pool->series->judge(pool->judged++, trial);
		munmap(trial, sizeof(*trial));
		fflush(stdout);
		if (!pool->on_terminal && pool->series->logs_progress)
			show_progress(pool, pool->judged, "\n");
	}
}

static bool may_start(const struct pool *pool)
{
	return !pool->ending && pool->started < pool->series->count &&
	       pool->started - pool->ended < jobs && pool->started - pool->judged < WINDOW;
}

void anyv_runner_run(const struct anyv_series *series)
{
	const char *terminal = getenv("TERM");
	struct pool pool = { .series = series,
			     .on_terminal = isatty(STDERR_FILENO) && terminal &&
					    strcmp(terminal, "dumb") != 0 };

	block_signals(&pool.signals);
	for (;;) {
		int number;

		while (may_start(&pool))
			start_next(&pool);
		if (pool.ended == pool.started)
			break;
		if (pool.on_terminal)
			show_progress(&pool, pool.ended, "");
		number = sigwaitinfo(&pool.signals.blocked, NULL);
		if (pool.on_terminal) {
			fputs("\r\033[K", stderr);
			fflush(stderr);
		}
		if (number > 0 && number != SIGCHLD)
			stop(&pool, W_EXITCODE(0, number));
		reap_keepers(&pool);
		judge_ended(&pool);
	}
	/* A CI job's time limit is a likely end for runs that hang. */
	if (pool.ending && series->cut_short)
		series->cut_short();
	fflush(stdout);
	if (pool.ending)
		anyv_end_as(pool.ending);
	sigprocmask(SIG_SETMASK, &pool.signals.inherited, NULL);
}
