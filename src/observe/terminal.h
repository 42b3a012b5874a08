/* Messages of our own programs, as opposed to those of the libraries. */
#pragma once

#include <stdarg.h>

/* Writes "NAME: text" to stderr as one line, with control characters escaped. */
__attribute__((format(printf, 2, 0))) void anyv_terminal_warn(const char *name, const char *format,
							      va_list arguments);
