/* What `sweep` and `matrix` found: one JSON object for each run, from which all reports are made.
 * Every string in them is safe to print. */
#pragma once

#include "cli/trial.h"

#include <jansson.h>

extern const struct anyv_parameter anyv_junit_parameter;

/* A string that is written with stdio. Closing frees it, and gives its bytes as one line of text.
 */
struct anyv_phrase {
	FILE *out;
	char *bytes;
	size_t size;
};

FILE *anyv_phrase_open(struct anyv_phrase *phrase);
json_t *anyv_phrase_close(struct anyv_phrase *phrase);
json_t *anyv_json_text(const char *bytes);

struct anyv_result {
	const char *name, *verdict;
	bool failed, skipped;
	json_t *cause;		  /* taken; empty if nothing went wrong */
	const char *const *flags; /* of `run`, which set this run apart; they end with NULL */
	json_t *keys;		  /* taken; the command's own */
};

/* `arguments` are the command's, as anyv_options_parse() left them. Empties the JUnit file. */
void anyv_results_begin(const struct anyv_command *command, const struct anyv_options *options,
			char **arguments);

/* Both give a borrowed object. */
const json_t *anyv_results_add(const struct anyv_trial *trial, const struct anyv_result *result);
const json_t *anyv_results_get(size_t index);

/* NULL if the value is null. */
const char *anyv_result_text(const json_t *run, const char *key);

/* Each writes the JUnit file and the JSON, if they were asked for and a run has finished. The
 * second then exits, with 1 if a run failed. */
void anyv_results_write(void);
noreturn void anyv_results_end(void);
