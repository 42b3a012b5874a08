/* anyverbs ping, bridge and ipoib. Each is a program of its own in lib/anyverbs, linked as a user's
 * would be, so that it can run on the system's libraries and a real adapter. */
#include "cli/cli.h"

#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* In place: no blanks around it, and a long flag's name in lower case. */
static char *tidy(char *argument)
{
	char *end;

	while (isspace((unsigned char)*argument))
		argument++;
	end = argument + strlen(argument);
	while (end > argument && isspace((unsigned char)end[-1]))
		*--end = '\0';
	if (strncmp(argument, "--", 2) == 0)
		for (char *c = argument; *c && *c != '='; c++)
			*c = (char)tolower((unsigned char)*c);
	return argument;
}

/* What follows --NAME: "" or "=VALUE". NULL for any other argument. */
static const char *after_flag(const char *argument, const char *name)
{
	size_t length = strlen(name);

	if (strncmp(argument, "--", 2) != 0 || strcspn(argument + 2, "=") != length)
		return NULL;
	return strncmp(argument + 2, name, length) ? NULL : argument + 2 + length;
}

/* How many arguments, from the first, are one flag of `run`. */
static int run_flag_length(char **arguments)
{
	for (size_t i = 0; i < ANYV_SETTING_COUNT; i++) {
		const char *rest = after_flag(arguments[0], anyv_setting_table[i].flag);

		if (rest)
			return 1 + (!*rest && anyv_setting_table[i].argument && arguments[1]);
	}
	return 0;
}

static const char *find_device(char **arguments)
{
	const char *device = "anyv0", *rest;

	for (; *arguments; arguments++)
		if ((rest = after_flag(*arguments, "device")) && (*rest || arguments[1]))
			device = *rest ? rest + 1 : arguments[1];
	return device;
}

void anyv_command_tool(const char *name, char **arguments)
{
	size_t count = 0, flags = 0, own = 1;
	char path[PATH_MAX + NAME_MAX], *libraries = anyv_find_libraries();

	for (; arguments[count]; count++)
		arguments[count] = tidy(arguments[count]);
	snprintf(path, sizeof(path), "%s/anyverbs-%s", libraries, name);
	free(libraries);

	char *run[count + 3], *tool[count + 2];

	memset(run, 0, sizeof(run));
	memset(tool, 0, sizeof(tool));
	tool[0] = path;
	while (*arguments) {
		int length = run_flag_length(arguments);

		if (!length)
			tool[own++] = *arguments++;
		while (length--)
			run[flags++] = *arguments++;
	}
	if (strncasecmp(find_device(tool), "anyv", 4) == 0) {
		run[flags++] = "--";
		memcpy(run + flags, tool, own * sizeof(*tool));
		anyv_command_run(run);
	}
	if (flags)
		anyv_cli_fail("%s is a flag of the anyv devices, and --device is \"%s\"", run[0],
			      find_device(tool));
	execv(path, tool);
	anyv_cli_fail("cannot run %s: %s", path, strerror(errno));
}
