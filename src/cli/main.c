#include "base/util.h"
#include "cli/cli.h"
#include "observe/terminal.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const struct command {
	const char *name, *usage, *summary;
	void (*run)(char **arguments); /* NULL for a program in lib/anyverbs */
} commands[] = {
	{ "run", "[FLAG...] -- PROGRAM [ARGUMENT...]",
	  "Run PROGRAM and its children with the RDMA device anyv0", anyv_command_run },
	{ "env", "[--dockerfile] [FLAG...]",
	  "Print the variables that do the same: eval \"$(anyverbs env)\"", anyv_command_env },
	{ "fault", "[--fabric DIR] RULE... | --clear",
	  "Inject faults into the programs that are running", anyv_command_fault },
	{ "sweep", "[--timeout SECONDS] [FLAG...] -- PROGRAM [ARGUMENT...]",
	  "Fail each set-up call in turn, and list the runs that crash, hang or leak",
	  anyv_command_sweep },
	{ "ps", "[--fabric DIR] [--json]", "List a fabric's processes, QPs and CQs",
	  anyv_command_ps },
	{ "top", "[--fabric DIR] [--json]", "Watch them, with rates", anyv_command_top },
	{ "doctor", "[--json] [FLAG...]", "Say which fast paths this machine allows",
	  anyv_command_doctor },
	{ "ping", "--server | --client -a ADDRESS [FLAG...]",
	  "Test a connection, its latency or its bandwidth; it talks to rping", NULL },
	{ "bridge", "nfs|iser|9p --listen URL --to URL [FLAG...]",
	  "Carry a storage protocol between RDMA and TCP", NULL },
	{ "ipoib", "--address CIDR [--mode datagram|connected] [FLAG...]",
	  "Make a network interface that carries IP over RDMA", NULL },
};

void anyv_cli_warn(const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	anyv_terminal_warn("anyverbs", format, arguments);
	va_end(arguments);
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
	     "Usage:");
	for (size_t i = 0; i < ANYV_COUNT(commands); i++)
		printf("  anyverbs %s %s\n      %s\n", commands[i].name, commands[i].usage,
		       commands[i].summary);
	puts("  anyverbs --help | --version\n"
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
	for (size_t i = 0; i < ANYV_COUNT(commands); i++) {
		if (!anyv_cli_is(argv[1], commands[i].name))
			continue;
		if (commands[i].run)
			commands[i].run(argv + 2);
		anyv_command_tool(commands[i].name, argv + 2);
	}
	if (anyv_cli_is(argv[1], "--help") || anyv_cli_is(argv[1], "-h") ||
	    anyv_cli_is(argv[1], "help"))
		anyv_cli_help();
	if (anyv_cli_is(argv[1], "--version")) {
		puts("anyverbs " ANYV_VERSION);
		anyv_cli_finish();
	}
	anyv_cli_fail("\"%s\" is not a command; `anyverbs --help` lists them", argv[1]);
}
