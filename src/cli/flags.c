#include "cli/flags.h"

#include "cli/help.h"

#include <string.h>

const struct anyv_setting *anyv_setting_named(const char *flag)
{
	const struct anyv_setting *row = anyv_setting_table;

	while (strcmp(row->flag, flag) != 0)
		row++;
	return row;
}

struct anyv_given anyv_take(const struct anyv_spelling *flag, char **arguments)
{
	struct anyv_flag_match match = anyv_match_flag(flag, arguments);

	if (match.found && !match.value)
		anyv_cli_fail("%s", anyv_flag_lacks_value(flag, match));
	return (struct anyv_given){ .value = match.value, .length = match.length };
}

struct anyv_given anyv_take_setting(char **arguments)
{
	struct anyv_given given = { 0 };

	for (size_t i = 0; i < ANYV_SETTING_COUNT && !given.length; i++) {
		const struct anyv_setting *row = &anyv_setting_table[i];
		/* A switch's value can undo its variable. */
		const struct anyv_spelling flag = { .name = row->flag,
						    .argument = row->argument,
						    .undoable = true };

		given = anyv_take(&flag, arguments);
		given.setting = row;
	}
	/* `--check true -- ./tests` would otherwise run true(1), and pass. */
	if (given.length == 1 && !strchr(arguments[0], '=') && arguments[1] && arguments[2] &&
	    anyv_is_switch_value(arguments[1]))
		given.value = arguments[given.length++];
	return given;
}

static struct anyv_given take_own(const struct anyv_flag *own, const char *letter, char **arguments)
{
	struct anyv_spelling flag = { .name = own->name, .argument = own->argument };

	if (letter)
		flag.letter = letter[1];
	return anyv_take(&flag, arguments);
}

struct anyv_given anyv_take_flag(const struct anyv_command *command, char **arguments)
{
	struct anyv_given given;

	if (anyv_asks_for_help(arguments[0]))
		anyv_help(command);
	for (size_t i = 0; command->parameters && command->parameters[i]; i++) {
		given = take_own(&command->parameters[i]->flag, command->parameters[i]->letter,
				 arguments);
		given.parameter = command->parameters[i];
		if (given.length)
			return given;
	}
	given = take_own(&command->own, NULL, arguments);
	if (given.length)
		return given;
	given = anyv_take_setting(arguments);
	if (!given.length || command->no_settings ||
	    (command->only_fabric && given.setting != anyv_setting_named("fabric") &&
	     given.setting != anyv_setting_named("group")))
		anyv_cli_fail("\"%s\" is not a flag here; `anyverbs %s --help` lists them",
			      arguments[0], command->name);
	return given;
}
