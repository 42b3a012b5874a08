/* The man page and the shell completion are made from what these print. */
#pragma once

#include "cli/cli.h"

/* `commands` ends with NULL. */
noreturn void anyv_help_all(const struct anyv_command *const *commands);
noreturn void anyv_help(const struct anyv_command *command);
