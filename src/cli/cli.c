#include "cli/cli.h"

#include "observe/terminal.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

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
