#include "observe/log.h"

#include "base/lock.h"
#include "base/settings.h"
#include "observe/escape.h"

#include <errno.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { MAX_CAUSES = 1024, MAX_TEXT = 768 };

/* Whether the cause has been printed. NULL if there are too many causes. */
static atomic_bool *told_of(const void *cause)
{
	static _Atomic(const void *) causes[MAX_CAUSES];
	static atomic_bool told[MAX_CAUSES];

	for (size_t probe = 0; probe < MAX_CAUSES; probe++) {
		size_t slot = ((uintptr_t)cause + probe) % MAX_CAUSES;
		const void *found = NULL;

		if (atomic_compare_exchange_strong(&causes[slot], &found, cause) || found == cause)
			return &told[slot];
	}
	return NULL;
}

static bool is_first_time(const void *cause)
{
	atomic_bool *told = told_of(cause);

	return told && !atomic_exchange(told, true);
}

void anyv_forget_cause(const void *cause)
{
	atomic_bool *told = told_of(cause);

	if (told)
		atomic_store(told, false);
}

/* Raw calls, since callers hold locks and must not be cancelled. A program that never writes to its
 * stderr does not expect to die because nobody reads it. */
void anyv_log_write(const char *line, size_t length)
{
	sigset_t broken_pipe, saved;
	long written = 0;

	sigemptyset(&broken_pipe);
	sigaddset(&broken_pipe, SIGPIPE);
	pthread_sigmask(SIG_BLOCK, &broken_pipe, &saved);
	for (size_t done = 0; done < length; done += (size_t)written) {
		written = TEMP_FAILURE_RETRY(
			syscall(SYS_write, STDERR_FILENO, line + done, length - done));
		if (written <= 0)
			break;
	}
	if (written < 0 && errno == EPIPE)
		syscall(SYS_rt_sigtimedwait, &broken_pipe, NULL, &(struct timespec){ 0 },
			_NSIG / 8);
	pthread_sigmask(SIG_SETMASK, &saved, NULL);
}

__attribute__((format(printf, 1, 0))) static void print(const char *format, va_list arguments)
{
	/* The stack may be small, so the text lies at the line's end, ahead of its escaped form. */
	char line[ANYV_ESCAPED_SIZE(MAX_TEXT) + 32], *text = line + sizeof(line) - MAX_TEXT, *end;
	int saved_errno = errno;

	(void)vsnprintf(text, MAX_TEXT, format, arguments);
	end = anyv_escape(line + sprintf(line, "anyverbs[%d]: ", getpid()), text);
	*end++ = '\n';
	anyv_log_write(line, (size_t)(end - line));
	errno = saved_errno;
}

static bool is_wanted(const void *cause)
{
	enum anyv_verbosity verbosity = anyv_settings()->verbosity;

	return verbosity == ANYV_VERBOSE || (verbosity == ANYV_NORMAL && is_first_time(cause));
}

void anyv_explain(const char *format, ...)
{
	va_list arguments;

	if (!is_wanted(format))
		return;
	va_start(arguments, format);
	print(format, arguments);
	va_end(arguments);
}

void anyv_explain_cause(const void *cause, const char *format, ...)
{
	va_list arguments;

	if (!is_wanted(cause))
		return;
	va_start(arguments, format);
	print(format, arguments);
	va_end(arguments);
}

void anyv_detail(const char *format, ...)
{
	va_list arguments;

	if (anyv_settings()->verbosity != ANYV_VERBOSE)
		return;
	va_start(arguments, format);
	print(format, arguments);
	va_end(arguments);
}
