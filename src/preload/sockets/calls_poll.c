/* Interposers that wait. */
#include "preload/sockets/interpose.h"

/* libc declares that poll() only writes its array. */
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

static bool polls_ours(const struct pollfd *fds, nfds_t count)
{
	if (anyv_caller.inside || anyv_fd_next(0) < 0)
		return false;
	for (nfds_t i = 0; i < count; i++)
		if (anyv_fd_is_socket(fds[i].fd))
			return true;
	return false;
}

static int64_t from_ms(int timeout)
{
	return timeout < 0 ? -1 : timeout * (int64_t)ANYV_MS;
}

/* An invalid time is left to libc, which refuses it. */
static bool is_valid(const struct timespec *time)
{
	return !time || (time->tv_sec >= 0 && (uint64_t)time->tv_nsec < ANYV_SECOND);
}

static int64_t from_timespec(const struct timespec *time)
{
	const int64_t second = ANYV_SECOND;

	return !time || time->tv_sec >= INT64_MAX / second - 1
		       ? -1
		       : time->tv_sec * second + time->tv_nsec;
}

INTERPOSE(int, poll, (struct pollfd * fds, nfds_t count, int timeout))
{
	if (polls_ours(fds, count))
		return (int)anyv_fd_result(anyv_fd_poll(fds, count, from_ms(timeout), NULL));
	return NEXT(poll)(fds, count, timeout);
}

INTERPOSE(int, ppoll,
	  (struct pollfd * fds, nfds_t count, const struct timespec *timeout, const sigset_t *mask))
{
	if (is_valid(timeout) && polls_ours(fds, count))
		return (int)anyv_fd_result(anyv_fd_poll(fds, count, from_timespec(timeout), mask));
	return NEXT(ppoll)(fds, count, timeout, mask);
}

int __poll_chk(struct pollfd *fds, nfds_t count, int timeout, size_t room)
{
	if (count > room / sizeof(*fds))
		__chk_fail();
	return poll(fds, count, timeout);
}

int __ppoll_chk(struct pollfd *fds, nfds_t count, const struct timespec *timeout,
		const sigset_t *mask, size_t room)
{
	if (count > room / sizeof(*fds))
		__chk_fail();
	return ppoll(fds, count, timeout, mask);
}

static bool selects_ours(int limit, fd_set *read, fd_set *write, fd_set *except)
{
	if (anyv_caller.inside)
		return false;
	for (int fd = 0; (fd = anyv_fd_next(fd)) >= 0 && fd < limit; fd++)
		if (anyv_fd_is_socket(fd) &&
		    (anyv_set_has(read, fd) || anyv_set_has(write, fd) || anyv_set_has(except, fd)))
			return true;
	return false;
}

INTERPOSE(int, pselect,
	  (int limit, fd_set *read, fd_set *write, fd_set *except, const struct timespec *timeout,
	   const sigset_t *mask))
{
	if (is_valid(timeout) && selects_ours(limit, read, write, except))
		return (int)anyv_fd_result(
			anyv_fd_select(limit, read, write, except, from_timespec(timeout), mask));
	return NEXT(pselect)(limit, read, write, except, timeout, mask);
}

INTERPOSE(int, select,
	  (int limit, fd_set *read, fd_set *write, fd_set *except, struct timeval *timeout))
{
	const long million = 1000000;
	int64_t allowed = -1;
	uint64_t start = 0;
	int result;

	if ((timeout && (timeout->tv_sec < 0 || timeout->tv_usec < 0)) ||
	    !selects_ours(limit, read, write, except))
		return NEXT(select)(limit, read, write, except, timeout);
	if (timeout && timeout->tv_sec < INT32_MAX) {
		allowed = from_timespec(
			&(struct timespec){ timeout->tv_sec + timeout->tv_usec / million,
					    timeout->tv_usec % million * 1000 });
		start = anyv_now();
	}
	result = anyv_fd_select(limit, read, write, except, allowed, NULL);
	if (allowed > 0) {
		int64_t left = allowed - (int64_t)(anyv_now() - start);

		left = ANYV_MAX(left, 0) / 1000;
		*timeout = (struct timeval){ left / million, left % million };
	}
	return (int)anyv_fd_result(result);
}

INTERPOSE(int, epoll_ctl, (int epoll, int operation, int fd, struct epoll_event *event))
{
	if (anyv_serves(fd))
		return (int)anyv_fd_result(anyv_fd_epoll_ctl(epoll, operation, fd, event));
	return NEXT(epoll_ctl)(epoll, operation, fd, event);
}

INTERPOSE(int, epoll_pwait,
	  (int epoll, struct epoll_event *events, int most, int timeout, const sigset_t *mask))
{
	if (anyv_caller.inside)
		return NEXT(epoll_pwait)(epoll, events, most, timeout, mask);
	return (int)anyv_fd_result(anyv_epoll_wait_with(NEXT(epoll_pwait), epoll, events, most,
							from_ms(timeout), mask));
}

int epoll_wait(int epoll, struct epoll_event *events, int most, int timeout)
{
	return epoll_pwait(epoll, events, most, timeout, NULL);
}

INTERPOSE(int, epoll_pwait2,
	  (int epoll, struct epoll_event *events, int most, const struct timespec *timeout,
	   const sigset_t *mask))
{
	if (anyv_caller.inside || !is_valid(timeout))
		return NEXT(epoll_pwait2)(epoll, events, most, timeout, mask);
	return (int)anyv_fd_result(anyv_epoll_wait_with(NEXT(epoll_pwait), epoll, events, most,
							from_timespec(timeout), mask));
}
