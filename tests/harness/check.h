/* The checks of every C test, and a runner for tests that share one process.
 * A failed check prints its place and ends the process, so tests have no error paths, and any
 * thread or child may check. Tests that need a device and a peer process start from case.h instead.
 */
#pragma once

#include <errno.h>
#include <stddef.h>

/* Writes to stdout, since tests capture the library's explanations on stderr. */
_Noreturn void fail(const char *file, int line, const char *format, ...)
	__attribute__((format(printf, 3, 4)));
/* What this thread is doing, shown if it fails. */
void note(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* Starts each report of this process. */
extern const char *reporter;

/* AT names the caller's line in the report of a failure inside the harness. */
void mark_caller(const char *file, int line);
#define AT(call) (mark_caller(__FILE__, __LINE__), call)

#define FAIL(...) fail(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK(condition) ((condition) ? (void)0 : FAIL("not true: %s (errno: %m)", #condition))
#define CHECK_NOT(condition) ((condition) ? FAIL("not false: %s (errno: %m)", #condition) : (void)0)
#define CHECK_RELATION(actual, relation, expected) \
	do { \
		long long actual_ = (long long)(actual), expected_ = (long long)(expected); \
		if (!(actual_ relation expected_)) \
			FAIL("%s is %lld; expected %s %s (%lld)", #actual, actual_, #relation, \
			     #expected, expected_); \
	} while (0)
#define CHECK_EQ(actual, expected) CHECK_RELATION(actual, ==, expected)
#define CHECK_NE(actual, expected) CHECK_RELATION(actual, !=, expected)
#define CHECK_GE(actual, expected) CHECK_RELATION(actual, >=, expected)
#define CHECK_LE(actual, expected) CHECK_RELATION(actual, <=, expected)
/* Unsigned, and both limits are allowed. */
#define CHECK_RANGE(actual, least, most) \
	do { \
		unsigned long long actual_ = (actual), least_ = (least), most_ = (most); \
		if (actual_ < least_ || actual_ > most_) \
			FAIL("%s is %llu; expected %llu to %llu", #actual, actual_, least_, \
			     most_); \
	} while (0)

void check_text(const char *file, int line, const void *actual, const char *expected);
void check_bytes(const char *file, int line, const void *actual, const void *expected, size_t size);
#define CHECK_TEXT(...) check_text(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK_BYTES(...) check_bytes(__FILE__, __LINE__, __VA_ARGS__)

/* For calls that return 0; that return -1 and set errno; and that return NULL and set errno. */
#define OK(call) CHECK_EQ(call, 0)
#define FAILS(call, error) CHECK((long)(call) == -1 && errno == (error))
#define REFUSED(call, error) \
	do { \
		errno = 0; \
		CHECK((call) == NULL); \
		CHECK_EQ(errno, error); \
	} while (0)

/* libc's own function, found in a way that no interposer notices. */
void *find_in_libc(const char *name);

/* Either fixture may be NULL. One that does not return 0 fails the program. */
struct test {
	const char *name;
	void (*run)(void);
	int (*set_up)(void), (*tear_down)(void);
};

#define TEST_WITH(function, set_up, tear_down) \
	((struct test){ #function, function, set_up, tear_down })
#define TEST(function) TEST_WITH(function, NULL, NULL)

/* If set, a shell pattern that picks tests by name. It must match one. */
extern const char *test_filter;

/* Runs the tests in order, between the fixtures of the whole group. Returns 0, if at all. */
int run_tests(const struct test *tests, size_t count, int (*set_up)(void), int (*tear_down)(void));
#define RUN_TESTS(tests, set_up, tear_down) \
	run_tests(tests, sizeof(tests) / sizeof((tests)[0]), set_up, tear_down)
