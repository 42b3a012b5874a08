#include "cli/results.h"

#include "base/timer.h"
#include "cli/flags.h"
#include "cli/text.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

static struct {
	const struct anyv_command *command;
	const struct anyv_options *options;
	char **arguments;
	const char *junit_path;
	FILE *junit;
	json_t *runs;
	int failed, skipped;
	double seconds;
} results;

static void take_junit(const char *path)
{
	results.junit_path = path;
}

const struct anyv_parameter anyv_junit_parameter = {
	{ "junit", "FILE", "Write the results to FILE too, as JUnit XML" },
	take_junit,
	NULL,
};

FILE *anyv_phrase_open(struct anyv_phrase *phrase)
{
	phrase->out = open_memstream(&phrase->bytes, &phrase->size);
	if (!phrase->out)
		anyv_cli_fail("out of memory");
	return phrase->out;
}

/* For a phrase that is text already. */
static json_t *close_as_it_is(struct anyv_phrase *phrase)
{
	json_t *text = fclose(phrase->out) ? NULL : json_string(phrase->bytes);

	if (!text)
		anyv_cli_fail("out of memory");
	free(phrase->bytes);
	return text;
}

static json_t *line_of(const char *bytes, size_t size)
{
	struct anyv_phrase line;

	anyv_print_text(anyv_phrase_open(&line), bytes, size, ANYV_TEXT_LINE);
	return close_as_it_is(&line);
}

json_t *anyv_phrase_close(struct anyv_phrase *phrase)
{
	json_t *text;

	if (fclose(phrase->out))
		anyv_cli_fail("out of memory");
	text = line_of(phrase->bytes, phrase->size);
	free(phrase->bytes);
	return text;
}

json_t *anyv_json_text(const char *bytes)
{
	return line_of(bytes, strlen(bytes));
}

static noreturn void refuse_junit(void)
{
	anyv_cli_fail("--junit is \"%s\", which cannot be written: %s", results.junit_path,
		      strerror(errno));
}

void anyv_results_begin(const struct anyv_command *command, const struct anyv_options *options,
			char **arguments)
{
	static char path[PATH_MAX + 1]; /* one that is cut is still too long to open */

	results.command = command;
	results.options = options;
	results.arguments = arguments;
	results.runs = json_array();
	if (!results.junit_path)
		return;
	anyv_expand_home(path, sizeof(path), results.junit_path);
	results.junit_path = path;
	anyv_refuse_program("junit", results.junit_path);
	results.junit = fopen(results.junit_path, "we");
	if (!results.junit)
		refuse_junit();
}

/* Rules add up. Any other flag of the user's would override the run's, or repeat it. */
static bool is_replaced(const struct anyv_setting *setting, const char *const *flags)
{
	for (; *flags; flags++)
		if (!strncmp(*flags, "--", 2) && !strcmp(*flags + 2, setting->flag))
			return setting != anyv_setting_named("fault");
	return setting == anyv_setting_named("private");
}

static json_t *command_to_reproduce(const char *const *flags)
{
	struct anyv_phrase command;
	FILE *out = anyv_phrase_open(&command);
	char **word = results.arguments;

	fputs("anyverbs run --private", out);
	for (const char *const *flag = flags; *flag; flag++)
		anyv_print_word(out, *flag);
	while (word < results.options->operands && !anyv_cli_is(*word, "--")) {
		struct anyv_given given = anyv_take_setting(word);

		for (int i = 0; i < given.length; i++, word++)
			if (!is_replaced(given.setting, flags))
				anyv_print_word(out, *word);
	}
	fputs(" --", out);
	for (word = results.options->operands; *word; word++)
		anyv_print_word(out, *word);
	return close_as_it_is(&command);
}

static json_t *output_of(const struct anyv_trial *trial)
{
	struct anyv_phrase output;

	anyv_transcript_print(&trial->output, anyv_phrase_open(&output));
	return close_as_it_is(&output);
}

const json_t *anyv_results_add(const struct anyv_trial *trial, const struct anyv_result *result)
{
	double seconds = (double)trial->duration / ANYV_SECOND;
	json_t *run = json_pack("{so ss ss sO? so sf so?}", "name", anyv_json_text(result->name),
				"result",
				result->failed	  ? "failed"
				: result->skipped ? "skipped"
						  : "passed",
				"verdict", result->verdict, "cause",
				json_string_length(result->cause) ? result->cause : NULL,
				"reproduce", command_to_reproduce(result->flags), "seconds",
				seconds, "output", result->failed ? output_of(trial) : NULL);

	json_decref(result->cause);
	if (json_object_update_new(run, result->keys) || json_array_append_new(results.runs, run))
		anyv_cli_fail("out of memory");
	results.failed += result->failed;
	results.skipped += result->skipped;
	results.seconds += seconds;
	return run;
}

const json_t *anyv_results_get(size_t index)
{
	return json_array_get(results.runs, index);
}

const char *anyv_result_text(const json_t *run, const char *key)
{
	return json_string_value(json_object_get(run, key));
}

/* `markup`, then the text of one of the run's keys. */
static void put(const char *markup, const json_t *run, const char *key)
{
	fputs(markup, results.junit);
	if (anyv_result_text(run, key))
		anyv_print_xml(results.junit, anyv_result_text(run, key));
}

static void write_case(const json_t *run, const char *suite)
{
	const char *result = anyv_result_text(run, "result");
	FILE *out = results.junit;

	put("    <testcase name=\"", run, "name");
	fputs("\" classname=\"", out);
	anyv_print_xml(out, suite);
	fprintf(out, "\" time=\"%.3f\">", json_real_value(json_object_get(run, "seconds")));
	if (!strcmp(result, "failed")) {
		put("\n      <failure type=\"", run, "verdict");
		put("\" message=\"", run, "cause");
		put("\">", run, "cause");
		put("\n", run, "reproduce");
		put("</failure>\n      <system-out>", run, "output");
		fputs("</system-out>\n    ", out);
	} else if (!strcmp(result, "skipped")) {
		put("<skipped message=\"", run, "cause");
		fputs("\"/>", out);
	}
	fputs("</testcase>\n", out);
}

static void write_junit(void)
{
	FILE *out = results.junit;
	struct anyv_phrase name;
	json_t *suite, *run;
	size_t i;

	/* Viewers merge the cases of several files that have the same class and name. */
	fprintf(anyv_phrase_open(&name), "anyverbs %s:", results.command->name);
	for (char **word = results.options->operands; *word; word++)
		anyv_print_word(name.out, *word);
	suite = close_as_it_is(&name);
	fputs("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n  <testsuite name=\"",
	      out);
	anyv_print_xml(out, json_string_value(suite));
	fprintf(out,
		"\" tests=\"%zu\" failures=\"%d\" errors=\"0\" skipped=\"%d\" time=\"%.3f\">\n",
		json_array_size(results.runs), results.failed, results.skipped, results.seconds);
	json_array_foreach (results.runs, i, run)
		write_case(run, json_string_value(suite));
	fputs("  </testsuite>\n</testsuites>\n", out);
	json_decref(suite);
	if (ferror(out) || fclose(out))
		refuse_junit();
}

static void print_json(void)
{
	int passed = (int)json_array_size(results.runs) - results.failed - results.skipped;
	json_t *report = json_pack("{si si si sO}", "passed", passed, "failed", results.failed,
				   "skipped", results.skipped, "runs", results.runs);

	json_dumpf(report, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(6));
	putchar('\n');
	json_decref(report);
}

void anyv_results_write(void)
{
	struct stat file;

	/* An empty report would look like a pass. */
	if (!json_array_size(results.runs))
		return;
	if (results.options->own)
		print_json();
	/* The program may have made the directory anew. */
	if (results.junit && !fstat(fileno(results.junit), &file) && S_ISREG(file.st_mode) &&
	    !file.st_nlink && !freopen(results.junit_path, "we", results.junit))
		refuse_junit();
	if (results.junit)
		write_junit();
}

void anyv_results_end(void)
{
	anyv_results_write();
	if (results.failed && !fflush(stdout) && !ferror(stdout))
		exit(EXIT_FAILURE);
	anyv_cli_finish();
}
