#include "check.h"

#include <dlfcn.h>
#include <fnmatch.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

const char *reporter = "FAIL", *test_filter;

static _Thread_local const char *caller_file;
static _Thread_local int caller_line;
static _Thread_local char last_note[128];

void mark_caller(const char *file, int line)
{
	caller_file = file;
	caller_line = line;
}

void note(const char *format, ...)
{
	va_list values;

	va_start(values, format);
	vsnprintf(last_note, sizeof(last_note), format, values);
	va_end(values);
}

void fail(const char *file, int line, const char *format, ...)
{
	char message[1024];
	va_list values;

	va_start(values, format);
	vsnprintf(message, sizeof(message), format, values);
	va_end(values);
	if (caller_file && strstr(file, "/harness/")) {
		file = caller_file;
		line = caller_line;
	}
	dprintf(STDOUT_FILENO, "%s: %s:%d: %s%s%s\n", reporter, basename(file), line, message,
		*last_note ? " with " : "", last_note);
	_exit(EXIT_FAILURE);
}

void check_text(const char *file, int line, const void *actual, const char *expected)
{
	if (strcmp(actual, expected) != 0)
		fail(file, line, "got \"%s\"; expected \"%s\"", (const char *)actual, expected);
}

void check_bytes(const char *file, int line, const void *actual, const void *expected, size_t size)
{
	const unsigned char *got = actual, *wanted = expected;

	if (!size || memcmp(actual, expected, size) == 0)
		return;
	size_t at = 0;

	while (at < size - 1 && got[at] == wanted[at])
		at++;
	fail(file, line, "byte %zu of %zu is %#x; expected %#x", at, size, got[at], wanted[at]);
}

int run_tests(const struct test *tests, size_t count, int (*set_up)(void), int (*tear_down)(void))
{
	size_t ran = 0;

	if (set_up)
		OK(set_up());
	for (const struct test *test = tests; test < tests + count; test++) {
		if (test_filter && fnmatch(test_filter, test->name, 0) != 0)
			continue;
		/* Before it runs, so that a crash or a hang has a name. */
		dprintf(STDOUT_FILENO, "RUN %s\n", test->name);
		if (test->set_up)
			OK(test->set_up());
		test->run();
		if (test->tear_down)
			OK(test->tear_down());
		ran++;
	}
	if (tear_down)
		OK(tear_down());
	if (!ran)
		FAIL("no test is named %s", test_filter);
	dprintf(STDOUT_FILENO, "%zu passed\n", ran);
	return 0;
}

void *find_in_libc(const char *name)
{
	void *libc = dlopen("libc.so.6", RTLD_NOW), *on_x86 = dlvsym(libc, name, "GLIBC_2.2.5");

	return on_x86 ? on_x86 : dlvsym(libc, name, "GLIBC_2.17");
}
