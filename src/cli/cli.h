/* What the subcommands of `anyverbs` share. Any of these may print one line and exit. */
#pragma once

#include "base/settings.h"

#include <stdnoreturn.h>

/* As env(1) has them, so that they stand apart from the program's own statuses. */
enum { ANYV_EXIT_FAILED = 125, ANYV_EXIT_CANNOT_RUN = 126, ANYV_EXIT_NOT_FOUND = 127 };

struct anyv_options {
	struct anyv_settings settings;
	struct anyv_setting_input inputs[ANYV_SETTING_COUNT];
	bool dockerfile;
	char **operands; /* what follows the flags */
};

/* main.c */
__attribute__((format(printf, 1, 2))) void anyv_cli_warn(const char *format, ...);
#define anyv_cli_exit(status, ...) (anyv_cli_warn(__VA_ARGS__), exit(status))
#define anyv_cli_fail(...) anyv_cli_exit(ANYV_EXIT_FAILED, __VA_ARGS__)
noreturn void anyv_cli_help(void);
/* Exits with success, unless standard output could not be written. */
noreturn void anyv_cli_finish(void);

/* options.c */
/* Compares as people type: in any case, and with a script's carriage return. */
bool anyv_cli_is(const char *argument, const char *word);
/* Reads the flags, over the environment. */
void anyv_options_parse(struct anyv_options *options, char **arguments);
/* Checks them against this machine, then makes the fabric's directory: a new one if private. */
void anyv_options_prepare(struct anyv_options *options);

/* environment.c. The directory of our libraries, which the caller frees. */
char *anyv_find_libraries(void);
/* Both call `set` for each variable that a program needs. */
typedef void anyv_setter(const char *name, const char *value);
void anyv_export_loader(const struct anyv_options *options, anyv_setter *set);
void anyv_export_settings(const struct anyv_options *options, anyv_setter *set);

noreturn void anyv_command_run(char **arguments);
noreturn void anyv_command_env(char **arguments);
noreturn void anyv_command_fault(char **arguments);
noreturn void anyv_command_sweep(char **arguments);
noreturn void anyv_command_ps(char **arguments);
noreturn void anyv_command_top(char **arguments);
noreturn void anyv_command_doctor(char **arguments);
noreturn void anyv_command_tool(const char *name, char **arguments);
