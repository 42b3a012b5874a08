/* Interposers that copy and close descriptors, and stdio on ours. */
#include "preload/sockets/interpose.h"
#include "preload/system_call.h"

#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

INTERPOSE(int, close, (int fd))
{
	anyv_tcp_will_close((unsigned)fd, (unsigned)fd);
	SERVE_IF(anyv_tracks(fd), int, anyv_fd_close(fd));
	return NEXT(close)(fd);
}

INTERPOSE(int, close_range, (unsigned first, unsigned last, int flags))
{
	if (flags & (int)CLOSE_RANGE_CLOEXEC || first > last || first > INT32_MAX ||
	    anyv_caller.inside)
		return NEXT(close_range)(first, last, flags);
	for (int fd = (int)first; (fd = anyv_fd_next(fd)) >= 0 && (unsigned)fd <= last; fd++)
		anyv_fd_close(fd);
	anyv_tcp_will_close(first, last);
	return NEXT(close_range)(first, last, flags);
}

INTERPOSE(void, closefrom, (int first))
{
	if (close_range((unsigned)ANYV_MAX(first, 0), UINT32_MAX, 0))
		NEXT(closefrom)(first);
}

INTERPOSE(int, dup, (int fd))
{
	anyv_tcp_fall_back(fd);
	SERVE_IF(anyv_tracks(fd), int, anyv_note_copy(anyv_fd_fcntl(fd, F_DUPFD, 0)));
	return NEXT(dup)(fd);
}

static int duplicate(int fd, int copy, int flags)
{
	int result;

	if (copy <= STDERR_FILENO && anyv_serves(fd))
		anyv_hand_to_kernel(fd);
	anyv_sockets_lock();
	/* An epoll set that is in use must copy its descriptor first. */
	if (!anyv_fd_is_socket(copy) && fd != copy && !(flags & ~O_CLOEXEC) &&
	    fcntl(fd, F_GETFD) >= 0)
		anyv_fd_forget(copy);
	result = dup3(fd, copy, flags) < 0 ? -errno : 0;
	if (!result && (result = anyv_fd_replace(copy, anyv_fd_find(fd))))
		close(copy);
	anyv_sockets_attend();
	anyv_sockets_unlock();
	return (int)anyv_fd_result(result ? result : copy);
}

/* The copy is closed only if the call succeeds. */
static void will_duplicate(int fd, int copy)
{
	if (fd == copy)
		return;
	anyv_tcp_fall_back(fd);
	anyv_tcp_will_replace(copy);
}

INTERPOSE(int, dup3, (int fd, int copy, int flags))
{
	will_duplicate(fd, copy);
	if (anyv_tracks(fd) || anyv_tracks(copy))
		return duplicate(fd, copy, flags);
	return NEXT(dup3)(fd, copy, flags);
}

INTERPOSE(int, dup2, (int fd, int copy))
{
	will_duplicate(fd, copy);
	if (fd != copy && (anyv_tracks(fd) || anyv_tracks(copy)))
		return duplicate(fd, copy, 0);
	return NEXT(dup2)(fd, copy);
}

static void note_system_call(long number, const long *arguments)
{
	switch (number) {
	case SYS_close:
		anyv_tcp_will_close((unsigned)arguments[0], (unsigned)arguments[0]);
		break;
	case SYS_prctl:
		if ((int)arguments[0] == PR_SET_SECCOMP)
			anyv_will_be_confined();
		break;
#ifdef SYS_landlock_restrict_self
	case SYS_landlock_restrict_self:
#endif
	case SYS_seccomp:
		anyv_will_be_confined();
		break;
	case SYS_setresuid: /* made this way, these three would leave the TCP thread as root */
	case SYS_setreuid:
	case SYS_setuid:
	case SYS_io_setup:
	case SYS_io_uring_setup:
	case SYS_setns:
	case SYS_unshare:
		anyv_tcp_stop();
		break;
#ifdef SYS_fork
	case SYS_fork:
#endif
	case SYS_clone:
	case SYS_clone3:
	case SYS_execve:
	case SYS_execveat:
		anyv_tcp_fall_back_all();
		break;
#ifdef SYS_dup2
	case SYS_dup2:
#endif
	case SYS_dup3:
		will_duplicate((int)arguments[0], (int)arguments[1]);
		break;
	case SYS_epoll_ctl:
	case SYS_splice:
		anyv_tcp_fall_back((int)arguments[2]);
		/* fall through */
	case SYS_dup:
	case SYS_epoll_pwait:
	case SYS_epoll_pwait2:
	case SYS_fcntl:
	case SYS_preadv2:
	case SYS_pwritev2:
	case SYS_read:
	case SYS_readv:
	case SYS_recvfrom:
	case SYS_recvmmsg:
	case SYS_recvmsg:
	case SYS_sendfile:
	case SYS_sendmmsg:
	case SYS_sendmsg:
	case SYS_sendto:
	case SYS_shutdown:
	case SYS_write:
	case SYS_writev:
		anyv_tcp_fall_back((int)arguments[0]);
		break;
	default:
		break;
	}
}

/* libuv and others close this way, to avoid a cancellation point. */
long syscall(long number, ...) __attribute__((no_sanitize("address")));
INTERPOSE(long, syscall, (long number, ...))
{
	long arguments[ANYV_SYSCALL_WORDS];

	ANYV_READ_WORDS(arguments, number);
	if (number == SYS_close && anyv_tracks((int)arguments[0]))
		return close((int)arguments[0]);
	if (number == SYS_close_range && !anyv_caller.inside)
		return close_range((unsigned)arguments[0], (unsigned)arguments[1],
				   (int)arguments[2]);
	note_system_call(number, arguments);
	return NEXT(syscall)(number, arguments[0], arguments[1], arguments[2], arguments[3],
			     arguments[4], arguments[5]);
}

/* stdio reaches the kernel by calls inside libc, so a stream on our socket gets its own. */

static int fd_of(void *cookie)
{
	return (int)(intptr_t)cookie;
}

static ssize_t stream_read(void *cookie, char *data, size_t size)
{
	return read(fd_of(cookie), data, size);
}

static ssize_t stream_write(void *cookie, const char *data, size_t size)
{
	size_t done = 0;

	for (ssize_t step;
	     done < size && (step = write(fd_of(cookie), data + done, size - done)) > 0;)
		done += (size_t)step;
	return (ssize_t)done;
}

static int stream_seek(void *cookie, off64_t *position, int whence)
{
	(void)cookie, (void)position, (void)whence;
	return (int)anyv_fd_result(-ESPIPE);
}

static int stream_close(void *cookie)
{
	return close(fd_of(cookie));
}

INTERPOSE(FILE *, fdopen, (int fd, const char *mode))
{
	const cookie_io_functions_t functions = { stream_read, stream_write, stream_seek,
						  stream_close };
	FILE *stream;

	anyv_tcp_fall_back(fd);
	if (!anyv_serves(fd))
		return NEXT(fdopen)(fd, mode);
	stream = fopencookie(anyv_pointer((uint64_t)fd), mode, functions);
	if (stream)
		stream->_fileno = fd; /* for fileno() */
	return stream;
}

static int print_to_socket(int fd, const char *format, va_list arguments)
{
	char *text;
	int length = vasprintf(&text, format, arguments);

	if (length < 0)
		return -1;
	if (stream_write(anyv_pointer((uint64_t)fd), text, (size_t)length) < length)
		length = -1;
	free(text);
	return length;
}

INTERPOSE(int, __vdprintf_chk, (int fd, int level, const char *format, va_list arguments))
{
	if (anyv_serves(fd))
		return print_to_socket(fd, format, arguments);
	anyv_tcp_fall_back(fd);
	return NEXT(__vdprintf_chk)(fd, level, format, arguments);
}

int vdprintf(int fd, const char *format, va_list arguments)
{
	return __vdprintf_chk(fd, 0, format, arguments);
}

#define RETURN_PRINTED(level) \
	va_list arguments; \
	int result; \
\
	va_start(arguments, format); \
	result = __vdprintf_chk(fd, level, format, arguments); \
	va_end(arguments); \
	return result

int __dprintf_chk(int fd, int level, const char *format, ...)
{
	RETURN_PRINTED(level);
}

int dprintf(int fd, const char *format, ...)
{
	RETURN_PRINTED(0);
}
