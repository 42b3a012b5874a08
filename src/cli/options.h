/* The settings of a command that starts a program: its flags, over the environment. */
#pragma once

#include "base/settings.h"
#include "cli/cli.h"

struct anyv_options {
	struct anyv_setting_values settings;
	struct anyv_setting_input inputs[ANYV_SETTING_COUNT];
	const char *own;    /* the value of the command's own flag; NULL if that is absent */
	char **operands;    /* what follows the flags */
	bool keeps_capture; /* --pcap does not empty its file */
};

/* Removes the command's own flags from `arguments`, which then suit `run`. */
void anyv_options_parse(struct anyv_options *options, const struct anyv_command *command,
			char **arguments);

struct anyv_setting_input *anyv_options_input(struct anyv_options *options, const char *flag);

/* Before the file of `flag` is emptied: if its name was left out, the flag has taken the program's.
 */
void anyv_refuse_program(const char *flag, const char *path);

/* Checks them against this machine, then makes the fabric's directory: a new one if private. */
void anyv_options_prepare(struct anyv_options *options);
