#include "cli/cli.h"

#include <ctype.h>
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void anyv_cli_warn(const char *format, ...)
{
	char line[PATH_MAX + 256];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(line, sizeof(line), format, arguments);
	va_end(arguments);
	fputs("anyverbs: ", stderr);
	/* The line quotes what the user typed, which must not drive the terminal. */
	for (const unsigned char *c = (unsigned char *)line; *c; c++)
		fprintf(stderr, iscntrl(*c) ? "\\x%02x" : "%c", *c);
	fputc('\n', stderr);
}

void anyv_cli_finish(void)
{
	if (fflush(stdout) || ferror(stdout))
		anyv_cli_fail("cannot write the output: %s", strerror(errno));
	exit(EXIT_SUCCESS);
}

void anyv_cli_help(void)
{
	puts("Runs unmodified RDMA programs with no adapter, kernel module or root.\n"
	     "\n"
	     "Usage:\n"
	     "  anyverbs run [FLAG...] -- PROGRAM [ARGUMENT...]\n"
	     "      Run PROGRAM and its children with the RDMA device anyv0\n"
	     "  anyverbs env [--dockerfile] [FLAG...]\n"
	     "      Print the variables that do the same: eval \"$(anyverbs env)\"\n"
	     "  anyverbs --help | --version\n"
	     "\n"
	     "Flags, each of which overrides its environment variable:");
	for (size_t i = 0; i < ANYV_SETTING_COUNT; i++) {
		const struct anyv_setting *row = &anyv_setting_table[i];
		char usage[64];

		snprintf(usage, sizeof(usage), "--%s %s", row->flag,
			 row->argument ? row->argument : "");
		printf("  %-28s%s%s\n      %s", usage, row->variable, row->argument ? "" : "=1",
		       row->help);
		if (row->argument && row->fallback[0])
			printf(" (default: %s)", row->fallback);
		putchar('\n');
	}
	anyv_cli_finish();
}

int main(int argc, char **argv)
{
	/* One write for each line, so that parallel jobs do not interleave theirs. */
	setvbuf(stderr, NULL, _IOLBF, 0);
	if (argc < 2)
		anyv_cli_fail("no command; try `anyverbs run -- ibv_devinfo` or `anyverbs --help`");
	if (anyv_cli_is(argv[1], "run"))
		anyv_command_run(argv + 2);
	if (anyv_cli_is(argv[1], "env"))
		anyv_command_env(argv + 2);
	if (anyv_cli_is(argv[1], "--help") || anyv_cli_is(argv[1], "-h") ||
	    anyv_cli_is(argv[1], "help"))
		anyv_cli_help();
	if (anyv_cli_is(argv[1], "--version")) {
		puts("anyverbs " ANYV_VERSION);
		anyv_cli_finish();
	}
	anyv_cli_fail("\"%s\" is not a command; `run` or `env` comes first", argv[1]);
}
