/* Interposers that wait. poll() and epoll_wait() reach the kernel as themselves, since the
 * program's seccomp filter may allow no other call. */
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

static const struct timespec no_wait;

static bool waits_at_all(const struct timespec *time)
{
	return !time || time->tv_sec || time->tv_nsec;
}

struct poll_call {
	struct pollfd *fds;
	nfds_t count;
	const struct timespec *timeout;
	const sigset_t *mask;
	const int *ms; /* for poll() */
};

DECLARE_NEXT(poll)
DECLARE_NEXT(ppoll)
static int ask_poll(void *pointer, enum anyv_tcp_ask how)
{
	const struct poll_call *call = pointer;
	const struct timespec *timeout = how == ANYV_ASK_AS_GIVEN ? call->timeout : &no_wait;
	const sigset_t *mask = how == ANYV_ASK_NO_MASK ? NULL : call->mask;

	if (is_valid(timeout) && polls_ours(call->fds, call->count))
		return (int)anyv_fd_result(
			anyv_fd_poll(call->fds, call->count, from_timespec(timeout), mask));
	return call->ms ? NEXT(poll)(call->fds, call->count,
				     how == ANYV_ASK_AS_GIVEN ? *call->ms : 0)
			: NEXT(ppoll)(call->fds, call->count, timeout, mask);
}

int ppoll(struct pollfd *fds, nfds_t count, const struct timespec *timeout, const sigset_t *mask)
{
	struct poll_call call = { fds, count, timeout, mask, NULL };

	return is_valid(timeout) ? anyv_tcp_poll(fds, count, waits_at_all(timeout), ask_poll, &call)
				 : ask_poll(&call, ANYV_ASK_AS_GIVEN);
}

int poll(struct pollfd *fds, nfds_t count, int timeout)
{
	struct timespec time = { timeout / 1000, timeout % 1000 * (long)ANYV_MS };
	struct poll_call call = { fds, count, timeout < 0 ? NULL : &time, NULL, &timeout };

	return anyv_tcp_poll(fds, count, timeout, ask_poll, &call);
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

struct select_call {
	int limit;
	fd_set *sets[3];
	const struct timespec *timeout;
	const sigset_t *mask;
};

DECLARE_NEXT(pselect)
static int ask_select(void *pointer, enum anyv_tcp_ask how)
{
	const struct select_call *call = pointer;
	const struct timespec *timeout = how == ANYV_ASK_AS_GIVEN ? call->timeout : &no_wait;
	const sigset_t *mask = how == ANYV_ASK_NO_MASK ? NULL : call->mask;
	fd_set *const *sets = call->sets;

	if (is_valid(timeout) && selects_ours(call->limit, sets[0], sets[1], sets[2]))
		return (int)anyv_fd_result(anyv_fd_select(call->limit, sets[0], sets[1], sets[2],
							  from_timespec(timeout), mask));
	return NEXT(pselect)(call->limit, sets[0], sets[1], sets[2], timeout, mask);
}

int pselect(int limit, fd_set *read, fd_set *write, fd_set *except, const struct timespec *timeout,
	    const sigset_t *mask)
{
	struct select_call call = { limit, { read, write, except }, timeout, mask };

	return is_valid(timeout)
		       ? anyv_tcp_select(limit, call.sets, waits_at_all(timeout), ask_select, &call)
		       : ask_select(&call, ANYV_ASK_AS_GIVEN);
}

/* As Linux does, it leaves the time that remains. */
int select(int limit, fd_set *read, fd_set *write, fd_set *except, struct timeval *timeout)
{
	const long million = 1000000;
	struct timespec allowed;
	uint64_t start;
	int64_t left;
	int result;

	if (!timeout || timeout->tv_sec >= INT32_MAX)
		return pselect(limit, read, write, except, NULL, NULL);
	if (timeout->tv_sec < 0 || timeout->tv_usec < 0)
		return (int)anyv_fd_result(-EINVAL);
	allowed = (struct timespec){ timeout->tv_sec + timeout->tv_usec / million,
				     timeout->tv_usec % million * 1000 };
	start = anyv_now();
	result = pselect(limit, read, write, except, &allowed, NULL);
	left = from_timespec(&allowed) - (int64_t)(anyv_now() - start);
	left = ANYV_MAX(left, 0) / 1000;
	*timeout = (struct timeval){ left / million, left % million };
	return result;
}

INTERPOSE(int, epoll_ctl, (int epoll, int operation, int fd, struct epoll_event *event))
{
	int result = anyv_serves(fd) ? anyv_fd_epoll_ctl(epoll, operation, fd, event)
				     : anyv_tcp_epoll_ctl(epoll, operation, fd, event);

	return result > 0 ? NEXT(epoll_ctl)(epoll, operation, fd, event)
			  : (int)anyv_fd_result(result);
}

struct epoll_call {
	__typeof__(epoll_pwait) *kernel_wait;
	int epoll;
	struct epoll_event *events;
	int most;
	int64_t timeout_ns;
	const sigset_t *mask;
};

static int ask_epoll(void *pointer, enum anyv_tcp_ask how)
{
	const struct epoll_call *call = pointer;
	int count = (int)anyv_fd_result(
		anyv_epoll_wait_with(call->kernel_wait, call->epoll, call->events, call->most,
				     how == ANYV_ASK_AS_GIVEN ? call->timeout_ns : 0, call->mask));

	/* epoll takes a signal only if it waits, which beside a busy ring it might never do. */
	if (!count && how == ANYV_ASK_NO_WAIT && call->timeout_ns && call->mask)
		return NEXT(ppoll)(NULL, 0, &no_wait, call->mask);
	return count;
}

static int wait_for_events(struct epoll_call call)
{
	return anyv_tcp_epoll_wait(call.epoll, call.events, call.most, call.timeout_ns, ask_epoll,
				   &call);
}

INTERPOSE(int, epoll_pwait,
	  (int epoll, struct epoll_event *events, int most, int timeout, const sigset_t *mask))
{
	if (anyv_caller.inside)
		return NEXT(epoll_pwait)(epoll, events, most, timeout, mask);
	return wait_for_events((struct epoll_call){ NEXT(epoll_pwait), epoll, events, most,
						    from_ms(timeout), mask });
}

DECLARE_NEXT(epoll_wait)
static int wait_unmasked(int epoll, struct epoll_event *events, int most, int timeout,
			 const sigset_t *mask)
{
	(void)mask;
	return NEXT(epoll_wait)(epoll, events, most, timeout);
}

int epoll_wait(int epoll, struct epoll_event *events, int most, int timeout)
{
	if (anyv_caller.inside)
		return NEXT(epoll_wait)(epoll, events, most, timeout);
	return wait_for_events(
		(struct epoll_call){ wait_unmasked, epoll, events, most, from_ms(timeout), NULL });
}

INTERPOSE(int, epoll_pwait2,
	  (int epoll, struct epoll_event *events, int most, const struct timespec *timeout,
	   const sigset_t *mask))
{
	if (anyv_caller.inside || !is_valid(timeout))
		return NEXT(epoll_pwait2)(epoll, events, most, timeout, mask);
	return wait_for_events((struct epoll_call){ NEXT(epoll_pwait), epoll, events, most,
						    from_timespec(timeout), mask });
}
