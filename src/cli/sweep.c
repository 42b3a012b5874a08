/* anyverbs sweep */
#include "base/timer.h"
#include "base/util.h"
#include "cli/results.h"
#include "cli/runner.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>

#define LEAST_LIMIT (5 * ANYV_SECOND)
#define LIMIT_IN_CLEAN_RUNS 10

enum verdict { CRASH, HANG, MISUSE, LEAK, STRANDED, MISSED, FINE, VERDICTS };

static const char *const verdict_names[] = { "crash",  "hang",	    "misuse", "leak",
					     "strand", "unreached", "fine" };

static struct anyv_options options;
static struct anyv_trial clean;
static uint64_t limit;
static unsigned counts[VERDICTS];

/* A script ends its server with one of the others. */
static bool is_crash(int signal)
{
	return signal && signal != SIGTERM && signal != SIGKILL && signal != SIGINT &&
	       signal != SIGHUP && signal != SIGALRM;
}

static int fatal_signal(const struct anyv_subject *subject)
{
	return subject->ended && WIFSIGNALED(subject->status) ? WTERMSIG(subject->status) : 0;
}

static void name_subject(FILE *why, const struct anyv_trial *run, uint32_t number)
{
	fprintf(why, "%s ", run->subjects[number].name);
	if (clean.subject_count > 1)
		fprintf(why, "(process %u) ", number);
}

static bool find_crash(const struct anyv_trial *run, FILE *why)
{
	int signal = fatal_signal(&run->program), status = WEXITSTATUS(run->program.status);
	bool blind = false;

	for (uint32_t i = 1; i <= run->subject_count; i++) {
		blind |= run->subjects[i].pid && !run->subjects[i].followed;
		if (is_crash(fatal_signal(&run->subjects[i]))) {
			name_subject(why, run, i);
			anyv_print_death(why, fatal_signal(&run->subjects[i]));
			return true;
		}
	}
	if (!signal && blind && status > 128 && status < 128 + SIGRTMIN)
		signal = status - 128;
	if (!is_crash(signal))
		return false;
	fputs("the program ", why);
	anyv_print_death(why, signal);
	return true;
}

/* What the clean run leaks too is not the failure's doing. */
static bool find_leaks(const struct anyv_trial *trial, FILE *why)
{
	bool any = false;

	for (uint32_t i = 1; i <= trial->subject_count; i++) {
		bool named = false;

		for (size_t kind = 0; kind < ANYV_OBJECT_KIND_COUNT; kind++) {
			uint32_t count = trial->subjects[i].leaks[kind],
				 usual = clean.subjects[i].leaks[kind];

			if (count <= usual)
				continue;
			if (!named) {
				fputs(any ? "; " : "", why);
				name_subject(why, trial, i);
			}
			fprintf(why, "%s %u %s%s", named ? "," : "left", count - usual,
				anyv_object_names[kind], count - usual == 1 ? "" : "s");
			any = named = true;
		}
	}
	return any;
}

static enum verdict diagnose(const struct anyv_trial *trial, FILE *why)
{
	const struct anyv_subject *hit = &trial->subjects[trial->target->process];

	if (find_crash(trial, why))
		return CRASH;
	if (!trial->fired) {
		fputs("the run never reached the call", why);
		return MISSED;
	}
	if (trial->timed_out && !hit->ended) {
		name_subject(why, trial, trial->target->process);
		fprintf(why, "was still running after %.3g s", (double)trial->limit / ANYV_SECOND);
		return HANG;
	}
	if (trial->first_error[0]) {
		fputs(trial->first_error, why);
		return MISUSE;
	}
	if (find_leaks(trial, why))
		return LEAK;
	if (!trial->timed_out)
		return FINE;
	name_subject(why, trial, trial->target->process);
	fputs("ended, and the rest of the program went on waiting", why);
	return STRANDED;
}

static void plan_fault(size_t index, struct anyv_trial *trial)
{
	const struct anyv_trial_target *target = &clean.calls[index];
	const struct anyv_call_kind *kind = &anyv_call_kinds[target->call];
	int length = snprintf(trial->rule, sizeof(trial->rule), "call=%s,nth=%u,errno=%s",
			      kind->name, target->nth, strerrorname_np(kind->default_errno));

	if (clean.subject_count > 1)
		snprintf(trial->rule + length, sizeof(trial->rule) - (size_t)length, ",process=%u",
			 target->process);
	trial->options = &options;
	trial->limit = limit;
	trial->clean = &clean;
	trial->target = target;
}

static bool judge_fault(size_t index, const struct anyv_trial *trial)
{
	const struct anyv_trial_target *target = &clean.calls[index];
	const char *call = anyv_call_kinds[target->call].name;
	struct anyv_phrase why;
	enum verdict verdict = diagnose(trial, anyv_phrase_open(&why));
	char name[128];
	int length = snprintf(name, sizeof(name), "%s #%u", call, target->nth);
	const json_t *run;

	if (clean.subject_count > 1)
		snprintf(name + length, sizeof(name) - (size_t)length, " in process %u",
			 target->process);
	run = anyv_results_add(
		trial, &(struct anyv_result){
			       .name = name,
			       .verdict = verdict_names[verdict],
			       .failed = verdict < STRANDED,
			       .skipped = verdict == MISSED,
			       .cause = anyv_phrase_close(&why),
			       .flags = (const char *[]){ "--fault", trial->rule, NULL },
			       .keys = json_pack("{ss si si}", "call", call, "nth",
						 (int)target->nth, "process", (int)target->process),
		       });
	if (verdict < MISSED && !options.own)
		printf("%-6s %s: %s\n       %s\n", verdict_names[verdict], name,
		       anyv_result_text(run, "cause"), anyv_result_text(run, "reproduce"));
	counts[verdict]++;
	return verdict < STRANDED;
}

static void plan_clean(size_t index, struct anyv_trial *trial)
{
	(void)index;
	trial->options = &options;
	trial->limit = limit;
	trial->calls = clean.calls;
}

static bool keep_clean(size_t index, const struct anyv_trial *trial)
{
	(void)index;
	clean = *trial;
	return false;
}

/* Failures can be told apart only from a run that works. */
static void learn(void)
{
	char why[1024] = "";
	FILE *out = fmemopen(why, sizeof(why) - 1, "w");

	clean.calls = mmap(NULL, ANYV_MOST_CALLS * sizeof(*clean.calls), PROT_READ | PROT_WRITE,
			   MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	if (!out || clean.calls == MAP_FAILED)
		anyv_cli_fail("out of memory");
	anyv_runner_run(
		&(struct anyv_series){ .count = 1, .plan = plan_clean, .judge = keep_clean });
	if (clean.timed_out)
		fputs("the program did not end within --timeout", out);
	else if (find_crash(&clean, out))
		;
	else if (fatal_signal(&clean.program))
		fprintf(out, "the program ended by signal %d", fatal_signal(&clean.program));
	else if (clean.program.status)
		fprintf(out, "the program ended with status %d", WEXITSTATUS(clean.program.status));
	else if (clean.first_error[0])
		fprintf(out, "--check found %s", clean.first_error);
	else if (!clean.call_count)
		fputs("the program made no verbs or CM set-up call", out);
	else if (clean.call_count > ANYV_MOST_CALLS)
		fprintf(out, "the program made %zu set-up calls; a sweep takes at most %d",
			clean.call_count, ANYV_MOST_CALLS);
	fclose(out);
	if (!why[0])
		return;
	if (!clean.output.echo)
		anyv_transcript_print(&clean.output, stderr);
	anyv_cli_fail("cannot sweep: with no fault, %s", why);
}

static void print_totals(void)
{
	printf("%zu runs: %u crashed, %u hung, %u leaked", clean.call_count, counts[CRASH],
	       counts[HANG], counts[LEAK]);
	if (options.settings.check || counts[MISUSE])
		printf(", %u misused verbs", counts[MISUSE]);
	if (counts[STRANDED])
		printf(", %u stranded a peer", counts[STRANDED]);
	if (counts[MISSED])
		printf(", %u never reached the call", counts[MISSED]);
	printf(", %u fine\n", counts[FINE]);
}

static noreturn void sweep(const struct anyv_command *command, char **arguments)
{
	anyv_runner_parse(&options, command, arguments);
	anyv_runner_check(&options);
	anyv_results_begin(command, &options, arguments);
	learn();
	if (!limit)
		limit = ANYV_MAX(LEAST_LIMIT, LIMIT_IN_CLEAN_RUNS * clean.duration);
	if (!options.own)
		printf("Failing each of %zu set-up calls in %u process%s, with %.3g s for each run\n",
		       clean.call_count, clean.subject_count, clean.subject_count == 1 ? "" : "es",
		       (double)limit / ANYV_SECOND);
	anyv_runner_run(&(struct anyv_series){ .count = clean.call_count,
					       .plan = plan_fault,
					       .judge = judge_fault,
					       .cut_short = anyv_results_write });
	if (!options.own)
		print_totals();
	anyv_results_end();
}

static void take_timeout(const char *text)
{
	limit = anyv_parse_timeout(text);
}

static const struct anyv_parameter timeout_parameter = {
	{ "timeout", "SECONDS",
	  "The limit of each run (default: ten times the clean run, and 5 at least)" },
	take_timeout,
	NULL,
};

const struct anyv_command anyv_sweep_command = {
	.name = "sweep",
	.usage = "[FLAG...] -- PROGRAM [ARGUMENT...]",
	.summary = "Fail each set-up call in turn, and list the runs that crash, hang or leak",
	.own = { "json", NULL, "Print the results as JSON" },
	.parameters =
		(const struct anyv_parameter *const[]){ &timeout_parameter, &anyv_jobs_parameter,
							&anyv_junit_parameter, NULL },
	.run = sweep,
};
