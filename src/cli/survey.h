/* Asks the processes of a fabric, without joining it. */
#pragma once

#include "cli/cli.h"
#include "link/shm/control.h"

#include <jansson.h>

/* Takes --fabric and the command's own switch, and returns whether that was given. What is left of
 * the arguments moves to their front. */
bool anyv_survey_parse(const struct anyv_command *command, char **arguments);

/* One object for each process, by pid: its answer, with "pid", "name" and "state". The state is
 * "running", or for one that gave no answer "stopped" or "silent". `rules` is for ANYV_INJECT. */
json_t *anyv_survey(enum anyv_control_type request, const char *rules, uint64_t patience);

/* The document of `ps --json`. */
json_t *anyv_survey_report(uint64_t patience);
