#include "observe/terminal.h"

#include "observe/escape.h"

#include <limits.h>
#include <stdio.h>

void anyv_terminal_warn(const char *name, const char *format, va_list arguments)
{
	static char text[PATH_MAX + 256], escaped[ANYV_ESCAPED_SIZE(sizeof(text))];

	flockfile(stderr); /* for the buffers too */
	vsnprintf(text, sizeof(text), format, arguments);
	anyv_escape(escaped, text);
	fprintf(stderr, "%s: %s\n", name, escaped);
	funlockfile(stderr);
}
