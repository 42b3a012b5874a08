/* anyverbs matrix */
#include "base/adapter.h"
#include "base/timer.h"
#include "base/util.h"
#include "cli/flags.h"
#include "cli/results.h"
#include "cli/runner.h"

#include <sys/wait.h>

#define MOST_ADAPTERS 64
#define MOST_SEEDS 10000
#define MOST_CLUE 400 /* bytes of the program's output in a cause */

static struct anyv_options options;
static uint64_t limit = 300 * ANYV_SECOND;
static unsigned seed_count = 3, warnings;
static size_t adapter_count;
static struct row {
	const char *adapter;
	struct anyv_options options;
	unsigned failed;
	uint64_t duration;
} rows[MOST_ADAPTERS];

static const char *seed_of(size_t index)
{
	static char text[24];

	snprintf(text, sizeof(text), "%llu", options.settings.seed + index % seed_count);
	return text;
}

static void plan(size_t index, struct anyv_trial *trial)
{
	trial->options = &rows[index / seed_count].options;
	trial->limit = limit;
	anyv_options_input(trial->options, "seed")->text = seed_of(index);
}

/* As `run --check` would judge it. An error of --check comes first, as the likeliest cause. */
static const char *diagnose(const struct anyv_trial *trial, FILE *why)
{
	int status = trial->program.status;
	const char *verdict, *clue;
	size_t length;

	if (trial->first_error[0]) {
		fputs(trial->first_error, why);
		return "misuse";
	}
	if (trial->timed_out) {
		verdict = "hang";
		fprintf(why, "still running after %g s", (double)limit / ANYV_SECOND);
	} else if (WIFSIGNALED(status)) {
		verdict = "crash";
		anyv_print_death(why, WTERMSIG(status));
	} else if (status) {
		verdict = "status";
		fprintf(why, "status %d", WEXITSTATUS(status));
	} else if (trial->shortfall) {
		verdict = "idle";
		fputs(trial->shortfall, why);
	} else {
		return NULL;
	}
	clue = anyv_transcript_clue(&trial->output, &length);
	if (clue) {
		fputs(", after: ", why);
		fwrite(clue, 1, ANYV_MIN(length, MOST_CLUE), why);
	}
	return verdict;
}

static bool judge(size_t index, const struct anyv_trial *trial)
{
	struct row *row = &rows[index / seed_count];
	const char *seed = seed_of(index);
	struct anyv_phrase why;
	const char *verdict = diagnose(trial, anyv_phrase_open(&why));
	const char *idle = verdict && !strcmp(verdict, "idle") ? "--expect-traffic" : NULL;
	const char *flags[] = { "--check", "--adapter", row->adapter, "--seed", seed, idle, NULL };
	char name[PATH_MAX + 32];

	snprintf(name, sizeof(name), "%s, seed %s", row->adapter, seed);
	anyv_results_add(trial,
			 &(struct anyv_result){
				 .name = name,
				 .verdict = verdict ? verdict : "fine",
				 .failed = verdict != NULL,
				 .cause = anyv_phrase_close(&why),
				 .flags = flags + !options.settings.check,
				 .keys = json_pack("{so ss}", "adapter",
						   anyv_json_text(row->adapter), "seed", seed),
			 });
	row->failed += verdict != NULL;
	row->duration += trial->duration;
	/* A program that gives up leaks, so a failed run's say little. */
	warnings += verdict ? 0 : trial->warnings;
	return verdict;
}

static const char *text_of(size_t index, const char *key)
{
	return anyv_result_text(anyv_results_get(index), key);
}

static void print_table(void)
{
	size_t width = strlen("ADAPTER");

	for (size_t i = 0; i < adapter_count; i++)
		width = ANYV_MAX(width, strlen(text_of(i * seed_count, "adapter")));
	printf("%-*s  RESULT  PASSED  SECONDS\n", (int)width, "ADAPTER");
	for (size_t i = 0; i < adapter_count; i++) {
		char passed[32];

		snprintf(passed, sizeof(passed), "%u/%u", seed_count - rows[i].failed, seed_count);
		printf("%-*s  %-6s %7s %8.1f\n", (int)width, text_of(i * seed_count, "adapter"),
		       rows[i].failed ? "FAIL" : "pass", passed,
		       (double)rows[i].duration / ANYV_SECOND);
	}
}

static const char *past_address(const char *text)
{
	return strncmp(text, "0x", 2) ? text : text + 2 + strspn(text + 2, "0123456789abcdef");
}

/* Addresses and QP numbers differ from run to run. */
static bool is_same_cause(const char *a, const char *b)
{
	while (*(a = past_address(a)) == *(b = past_address(b)) && *a) {
		a++;
		b++;
	}
	return *a == *b;
}

static bool has_cause(size_t index, const char *cause)
{
	return text_of(index, "cause") && is_same_cause(text_of(index, "cause"), cause);
}

/* With all the later runs that failed in the same way, which it marks. */
static void print_failure(size_t first, bool *printed)
{
	const char *cause = text_of(first, "cause"), *before = "\nFAIL ";

	for (size_t start = first - first % seed_count; start < adapter_count * seed_count;
	     start += seed_count) {
		unsigned count = 0;

		for (size_t i = start; i < start + seed_count; i++)
			count += has_cause(i, cause);
		if (!count)
			continue;
		printf("%s%s", before, text_of(start, "adapter"));
		before = count == 1 ? " (seed " : " (seeds ";
		for (size_t i = start; i < start + seed_count; i++) {
			if (!has_cause(i, cause))
				continue;
			printed[i] = true;
			if (count < seed_count)
				printf("%s%s", before, text_of(i, "seed"));
			before = ", ";
		}
		fputs(count < seed_count ? ")" : "", stdout);
	}
	printf("\n  %s\n  %s\n", cause, text_of(first, "reproduce"));
}

static size_t print_failures(void)
{
	static bool printed[MOST_ADAPTERS * MOST_SEEDS];
	size_t failed = 0;

	for (size_t i = 0; i < adapter_count * seed_count; i++) {
		failed += text_of(i, "cause") != NULL;
		if (text_of(i, "cause") && !printed[i])
			print_failure(i, printed);
	}
	return failed;
}

static void report_so_far(void)
{
	if (!options.own)
		print_failures();
	anyv_results_write();
}

static void print_results(void)
{
	size_t count = adapter_count * seed_count, failed;

	print_table();
	failed = print_failures();
	printf("\n%zu run%s: %zu passed, %zu failed", count, count == 1 ? "" : "s", count - failed,
	       failed);
	if (warnings && options.settings.verbosity != ANYV_VERBOSE)
		printf("; --check gave %u warning%s, which --verbose shows", warnings,
		       warnings == 1 ? "" : "s");
	putchar('\n');
}

static void take_adapter(const char *adapter)
{
	for (size_t i = 0; i < adapter_count; i++)
		if (!strcmp(rows[i].adapter, adapter))
			return;
	if (adapter_count == MOST_ADAPTERS)
		anyv_cli_fail("--adapter may be given at most %d times", MOST_ADAPTERS);
	rows[adapter_count++].adapter = adapter;
}

static bool parse_row(struct row *row)
{
	struct anyv_setting_input *adapter = anyv_options_input(&row->options, "adapter");

	row->options = options;
	*adapter = (struct anyv_setting_input){ row->adapter, true };
	if (!anyv_settings_parse(&row->options.settings, row->options.inputs))
		return false;
	adapter->text = row->options.settings.adapter; /* the program may change its directory */
	anyv_runner_check(&row->options);
	return true;
}

/* A flag such as --net does not suit every built-in profile. */
static void choose_built_ins(void)
{
	for (const char *const *name = anyv_adapter_names; *name; name++) {
		struct row *row = &rows[adapter_count];

		row->adapter = *name;
		if (parse_row(row))
			adapter_count++;
		else
			anyv_cli_warn("leaving out %s: %s", *name, row->options.settings.error);
	}
	if (!adapter_count)
		anyv_cli_fail("these flags suit no built-in profile");
}

static void prepare_rows(void)
{
	if (!adapter_count && options.settings.adapter[0])
		take_adapter(options.settings.adapter); /* from the variable */
	for (size_t i = 0; i < adapter_count; i++)
		if (!parse_row(&rows[i]))
			anyv_cli_fail("%s", rows[i].options.settings.error);
	if (!adapter_count)
		choose_built_ins();
}

static noreturn void matrix(const struct anyv_command *command, char **arguments)
{
	struct anyv_setting_input *traffic = anyv_options_input(&options, "expect-traffic");

	anyv_runner_parse(&options, command, arguments);
	if (options.settings.seed > ULLONG_MAX - (seed_count - 1))
		anyv_cli_fail("--seed is %llu, so the last of %u seeds would not be below 2^64",
			      options.settings.seed, seed_count);
	if (!anyv_options_input(&options, "check")->from_flag) {
		anyv_options_input(&options, "check")->text = "1";
		options.settings.check = true;
	}
	if (!traffic->text || anyv_cli_is(traffic->text, ""))
		traffic->text = "1";
	prepare_rows();
	anyv_results_begin(command, &options, arguments);
	anyv_runner_run(&(struct anyv_series){ .count = adapter_count * seed_count,
					       .plan = plan,
					       .judge = judge,
					       .cut_short = report_so_far,
					       .logs_progress = true,
					       .needs_program = true });
	if (!options.own)
		print_results();
	anyv_results_end();
}

static void take_seeds(const char *text)
{
	seed_count = anyv_parse_count("seeds", text, MOST_SEEDS);
}

static void take_timeout(const char *text)
{
	limit = anyv_parse_timeout(text);
}

static const struct anyv_parameter parameters[] = {
	{ { "adapter", "NAME|FILE",
	    "A profile to run under; may be repeated (default: all that are built in)" },
	  take_adapter,
	  NULL },
	{ { "seeds", "N", "Try N seeds under each, from --seed up (default: 3)" },
	  take_seeds,
	  NULL },
	{ { "timeout", "SECONDS", "The limit of each run (default: 300)" }, take_timeout, NULL },
};

const struct anyv_command anyv_matrix_command = {
	.name = "matrix",
	.usage = "[FLAG...] -- PROGRAM [ARGUMENT...]",
	.summary = "Run PROGRAM with --check under each adapter profile and several seeds",
	.own = { "json", NULL, "Print the results as JSON" },
	.parameters = (const struct anyv_parameter *const[]){ &parameters[0], &parameters[1],
							      &parameters[2], &anyv_jobs_parameter,
							      &anyv_junit_parameter, NULL },
	.run = matrix,
};
