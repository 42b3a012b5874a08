/* anyverbs env */
#include "cli/cli.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void print_for_shell(const char *name, const char *value)
{
	printf("export %s='", name);
	for (; *value; value++)
		printf(*value == '\'' ? "'\\%c'" : "%c", *value);
	puts("'");
}

static void print_for_dockerfile(const char *name, const char *value)
{
	if (strchr(value, '\n'))
		anyv_cli_fail("%s holds a line break, which a Dockerfile cannot quote", name);
	printf("ENV %s=\"", name);
	for (; *value; value++)
		printf(strchr("\"$\\", *value) ? "\\%c" : "%c", *value);
	puts("\"");
}

void anyv_command_env(char **arguments)
{
	struct anyv_options options;
	anyv_setter *print;

	anyv_options_parse(&options, arguments);
	if (options.operands[0])
		anyv_cli_fail("env takes only flags, not \"%s\"; `anyverbs run` runs a program",
			      options.operands[0]);
	if (options.dockerfile && options.settings.private_fabric)
		anyv_cli_fail(
			"--private does not go with --dockerfile; a container's default fabric is its own");
	/* An image runs elsewhere, with other interfaces and perhaps as another user. */
	if (!options.dockerfile)
		anyv_options_prepare(&options);
	print = options.dockerfile ? print_for_dockerfile : print_for_shell;
	anyv_export_loader(&options, print);
	anyv_export_settings(&options, print);
	anyv_cli_finish();
}
