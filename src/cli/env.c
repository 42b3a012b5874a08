/* anyverbs env */
#include "cli/environment.h"
#include "cli/temporary.h"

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

/* An image runs elsewhere, with other interfaces, another /tmp and perhaps another user. */
static void check_for_image(const struct anyv_options *options)
{
	char *libraries = anyv_find_libraries();

	if (options->settings.private_fabric)
		anyv_cli_fail(
			"--private does not go with --dockerfile; a container's default fabric is its own");
	if (!anyv_loader_can_take(libraries))
		anyv_cli_fail(
			"LD_PRELOAD cannot name %s; move it to a path with no space, colon, semicolon or $",
			libraries);
	free(libraries);
}

static noreturn void env(const struct anyv_command *command, char **arguments)
{
	struct anyv_options options;
	anyv_setter *print;
	bool for_image;

	anyv_options_parse(&options, command, arguments);
	if (options.operands[0])
		anyv_cli_fail("env takes only flags, not \"%s\"; `anyverbs run` runs a program",
			      options.operands[0]);
	if (options.settings.expect_traffic)
		anyv_cli_fail("--expect-traffic needs `anyverbs run`, which sees the program end");
	for_image = options.own;
	if (for_image)
		check_for_image(&options);
	else
		anyv_options_prepare(&options);
	print = for_image ? print_for_dockerfile : print_for_shell;
	anyv_export_loader(&options, print);
	anyv_export_settings(&options, print);
	/* Nobody could remove one whose name was lost. */
	if (options.settings.private_fabric && !fflush(stdout) && !ferror(stdout))
		anyv_temporary_keep(options.settings.fabric);
	anyv_cli_finish();
}

const struct anyv_command anyv_env_command = {
	.name = "env",
	.usage = "[--dockerfile] [FLAG...]",
	.summary = "Print the variables that run sets: eval \"$(anyverbs env)\"",
	.own = { "dockerfile", NULL, "Print them as ENV lines" },
	.run = env,
};
