#include "observe/terminal.h"

#include <ctype.h>
#include <limits.h>
#include <stdio.h>

void anyv_terminal_warn(const char *name, const char *format, va_list arguments)
{
	char text[PATH_MAX + 256], escaped[4 * sizeof(text)], *end = escaped;

	vsnprintf(text, sizeof(text), format, arguments);
	*end = '\0';
	/* The line quotes what a user or a peer wrote, which must not drive the terminal. */
	for (const unsigned char *c = (unsigned char *)text; *c; c++)
		end += sprintf(end, iscntrl(*c) ? "\\x%02x" : "%c", *c);
	fprintf(stderr, "%s: %s\n", name, escaped);
}
