#include "cli/flags.h"
#include "cli/help.h"

#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

static const struct anyv_command *const commands[] = {
	&anyv_run_command,    &anyv_env_command,
	&anyv_fault_command,  &anyv_sweep_command,
	&anyv_matrix_command, &anyv_adapters_command,
	&anyv_ps_command,     &anyv_top_command,
	&anyv_sysfs_command,  &anyv_doctor_command,
	&anyv_ping_command,   &anyv_bridge_command,
	&anyv_ipoib_command,  NULL,
};

/* A report would otherwise get a closed stream's number, and with it all that we print. These can
 * be neither read nor written, and the program finds them closed again. */
static void reserve_closed_streams(void)
{
	for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
		if (fcntl(fd, F_GETFD) < 0)
			open("/", O_PATH | O_CLOEXEC);
}

int main(int argc, char **argv)
{
	char help[] = "--help"; /* a command may tidy its arguments in place */

	reserve_closed_streams();
	/* One write for each line, so that parallel jobs do not interleave theirs. */
	setvbuf(stderr, NULL, _IOLBF, 0);
	if (argc < 2)
		anyv_cli_fail("no command; try `anyverbs run -- ibv_devinfo` or `anyverbs --help`");
	if (anyv_cli_is(argv[1], "--version")) {
		puts("anyverbs " ANYV_VERSION);
		anyv_cli_finish();
	}
	/* `help COMMAND` is `COMMAND --help`. */
	if (anyv_cli_is(argv[1], "help")) {
		if (argc == 2)
			anyv_help_all(commands);
		argv[1] = argv[2];
		argv[2] = help;
	}
	if (anyv_asks_for_help(argv[1]))
		anyv_help_all(commands);
	for (const struct anyv_command *const *command = commands; *command; command++)
		if (anyv_cli_is(argv[1], (*command)->name))
			(*command)->run(*command, argv + 2);
	anyv_cli_fail("\"%s\" is not a command; `anyverbs --help` lists them", argv[1]);
}
