/* Our messages quote what a user or a peer wrote, which must not drive the terminal. */
#pragma once

#include <stdio.h>

#define ANYV_ESCAPED_SIZE(size) (4 * (size))

/* Copies `text` with its control characters as \xNN, and gives the place of the final zero. */
static inline char *anyv_escape(char *to, const char *text)
{
	*to = '\0';
	for (const unsigned char *byte = (const unsigned char *)text; *byte; byte++) {
		/* U+0080 to U+009F, in UTF-8. */
		if (*byte == 0xc2 && byte[1] >= 0x80 && byte[1] <= 0x9f)
			to += sprintf(to, "\\xc2\\x%02x", *++byte);
		else
			to += sprintf(to, *byte < ' ' || *byte == 0x7f ? "\\x%02x" : "%c", *byte);
	}
	return to;
}
