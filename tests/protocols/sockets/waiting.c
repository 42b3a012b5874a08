/* Cases of blocking, time-outs, signals, threads and epoll. */
#include "pairs.h"

#include <fcntl.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/time.h>

static int ends[2];

static void time_outs(enum kind kind)
{
	static char block[1 << 20];
	const struct timeval brief = { .tv_usec = 20000 };
	struct timeval left = brief;
	uint64_t start;
	ssize_t sent;
	fd_set set;

	open_sdp_pair(kind, ends);
	CHECK(!setsockopt(ends[0], SOL_SOCKET, SO_RCVTIMEO, &brief, sizeof(brief)));
	CHECK(!setsockopt(ends[0], SOL_SOCKET, SO_SNDTIMEO, &brief, sizeof(brief)));
	FD_ZERO(&set);
	FD_SET(ends[0], &set);
	start = now_ms();
	FAILS(read(ends[0], block, 1), EAGAIN);
	CHECK(!select(ends[0] + 1, &set, NULL, NULL, &left));
	CHECK(now_ms() - start >= 35 && !left.tv_usec && !FD_ISSET(ends[0], &set));
	for (int i = 0; (sent = write(ends[0], block, sizeof(block))) > 0; i++)
		CHECK(i < 100);
	FAILS(sent, EAGAIN);
}

static volatile sig_atomic_t alarms;

static void on_alarm(int number)
{
	(void)number;
	alarms++;
}

static void signal_repeatedly(int flags)
{
	const struct timeval period = { .tv_usec = 10000 };

	CHECK(!sigaction(SIGALRM, &(struct sigaction){ .sa_handler = on_alarm, .sa_flags = flags },
			 NULL));
	CHECK(!setitimer(ITIMER_REAL, &(struct itimerval){ period, period }, NULL));
}

static void *write_after_alarms(void *unused)
{
	sigset_t all;

	sigfillset(&all);
	pthread_sigmask(SIG_BLOCK, &all, NULL);
	for (int enough = alarms + 3; alarms < enough;)
		usleep(1000);
	put(ends[1], 0, 1);
	return unused;
}

static void signals(enum kind kind)
{
	struct pollfd polled = { .events = POLLIN };
	sigset_t alarm_only, none;
	pthread_t thread;
	char byte;

	open_sdp_pair(kind, ends);
	polled.fd = ends[0];
	signal_repeatedly(0);
	FAILS(read(ends[0], &byte, 1), EINTR);
	signal_repeatedly(SA_RESTART);
	FAILS(poll(&polled, 1, -1), EINTR);
	CHECK(!pthread_create(&thread, NULL, write_after_alarms, NULL));
	CHECK(read(ends[0], &byte, 1) == 1 && !pthread_join(thread, NULL));

	sigemptyset(&none);
	sigemptyset(&alarm_only);
	sigaddset(&alarm_only, SIGALRM);
	CHECK(!sigprocmask(SIG_BLOCK, &alarm_only, NULL));
	FAILS(ppoll(&polled, 1, NULL, &none), EINTR);
}

static int wait_with_mask(int way, int epoll, const sigset_t *mask)
{
	fd_set set;

	FD_ZERO(&set);
	FD_SET(ends[1], &set);
	return way == 0	  ? ppoll(&(struct pollfd){ ends[1], POLLIN, 0 }, 1, NULL, mask)
	       : way == 1 ? pselect(ends[1] + 1, &set, NULL, NULL, NULL, mask)
			  : epoll_pwait(epoll, &(struct epoll_event){ 0 }, 1, -1, mask);
}

static void input_comes_before_a_pending_signal(enum kind kind)
{
	sigset_t alarm_only, none;
	int epoll = epoll_create1(0);

	open_pair(kind, ends);
	/* Under ASan no first move begins while a handler's signal is blocked. */
	if (kind != KERNEL)
		wait_for_sdp(ends);
	sigemptyset(&none);
	sigemptyset(&alarm_only);
	sigaddset(&alarm_only, SIGALRM);
	signal(SIGALRM, on_alarm);
	OK(sigprocmask(SIG_BLOCK, &alarm_only, NULL));
	OK(epoll_ctl(epoll, EPOLL_CTL_ADD, ends[1], &(struct epoll_event){ .events = EPOLLIN }));
	for (int way = 0; way < 3; way++) {
		if (kind != KERNEL)
			wait_for_sdp(ends);
		put(ends[0], 0, 1);
		await_events(ends[1], POLLIN);
		OK(raise(SIGALRM));
		CHECK(wait_with_mask(way, epoll, &none) == 1 && alarms == way);
		expect(ends[1], 0, 1);
		FAILS(wait_with_mask(way, epoll, &none), EINTR);
		CHECK(alarms == way + 1);
	}
}

static void *trickle(void *unused)
{
	while (!usleep(2000) && send(ends[0], "1", 1, MSG_NOSIGNAL) == 1)
		continue;
	return unused;
}

/* No gap is as long as the time-out. */
static void waiting_for_all_has_one_time_out(enum kind kind)
{
	char bytes[500];
	pthread_t thread;

	open_sdp_pair(kind, ends);
	if (kind == NATIVE)
		fork_briefly();
	OK(setsockopt(ends[1], SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){ .tv_usec = 40000 },
		      sizeof(struct timeval)));
	OK(pthread_create(&thread, NULL, trickle, NULL));
	put(ends[0], 0, 1);
	await_events(ends[1], POLLIN);
	CHECK_RANGE((size_t)recv(ends[1], bytes, sizeof(bytes), MSG_WAITALL), 1, sizeof(bytes) - 1);
	CHECK(!close(ends[1]) && !pthread_join(thread, NULL));
}

static void *read_for_ever(void *unused)
{
	expect_end(ends[0]);
	return unused;
}

static void threads_that_block(enum kind kind)
{
	pthread_t thread;
	void *result;

	open_sdp_pair(kind, ends);
	thread = start_cancellable(read_for_ever, NULL);
	usleep(5000);
	CHECK(!pthread_cancel(thread) && !pthread_join(thread, &result) &&
	      result == PTHREAD_CANCELED);
	CHECK(!pthread_create(&thread, NULL, read_for_ever, NULL));
	usleep(5000);
	CHECK(!shutdown(ends[0], SHUT_RD) && !pthread_join(thread, NULL) && !close(ends[0]));
	expect_end(ends[1]);
}

/* No call of it ever sleeps. */
static void *call_for_ever(void *way)
{
	int epoll = epoll_create1(0);
	fd_set set;

	OK(epoll_ctl(epoll, EPOLL_CTL_ADD, ends[1], &(struct epoll_event){ .events = EPOLLIN }));
	while (true) {
		FD_ZERO(&set);
		FD_SET(ends[1], &set);
		if (*(int *)way == 0)
			OK(poll(&(struct pollfd){ ends[1], POLLIN, 0 }, 1, 0));
		else if (*(int *)way == 1)
			OK(select(ends[1] + 1, &set, NULL, NULL, &(struct timeval){ 0 }));
		else if (*(int *)way == 2)
			OK(epoll_wait(epoll, &(struct epoll_event){ 0 }, 1, 0));
		else if (*(int *)way == 3)
			FAILS(recv(ends[1], &(char){ 0 }, 1, MSG_DONTWAIT), EAGAIN);
		else
			OK(send(ends[1], "", 0, 0));
	}
	return way;
}

static void a_busy_thread_can_be_cancelled(enum kind kind)
{
	for (int way = 0; way < 5; way++) {
		pthread_t thread;

		open_sdp_pair(kind, ends);
		thread = start_cancellable(call_for_ever, &way);
		OK(pthread_cancel(thread));
		while (pthread_tryjoin_np(thread, NULL)) /* these calls keep it moved */
			CHECK(!send(ends[0], "", 0, 0) && !send(ends[1], "", 0, 0) && !usleep(100));
	}
}

static sigjmp_buf before_the_call;

static void jump_back(int number)
{
	siglongjmp(before_the_call, number);
}

static void *read_until_a_jump(void *thread)
{
	*(_Atomic pid_t *)thread = gettid();
	if (!sigsetjmp(before_the_call, true))
		expect_end(ends[0]);
	OK(close(ends[0]));
	pthread_exit(NULL);
}

static bool sleeps(pid_t thread)
{
	char path[64], state = 0;
	FILE *file;

	snprintf(path, sizeof(path), "/proc/self/task/%d/stat", thread);
	CHECK((file = fopen(path, "re")) && fscanf(file, "%*s %*s %c", &state) == 1);
	OK(fclose(file));
	return state == 'S';
}

static void a_handler_jumps_out_of_a_read(enum kind kind)
{
	_Atomic pid_t id = 0;
	pthread_t thread;

	open_sdp_pair(kind, ends);
	CHECK(signal(SIGUSR1, jump_back) != SIG_ERR);
	OK(pthread_create(&thread, NULL, read_until_a_jump, (void *)&id));
	/* For longer than it waits for a lock or serves the reactor. */
	for (int seen = 0; seen < 20; usleep(1000))
		seen = id && sleeps(id) ? seen + 1 : 0;
	CHECK(!pthread_kill(thread, SIGUSR1) && !pthread_join(thread, NULL));
	expect_end(ends[1]);
}

static void *write_for_ever(void *unused)
{
	static char block[1 << 20];

	while (write(ends[0], block, sizeof(block)) > 0)
		continue;
	return unused;
}

static void a_number_moves_again_after_a_cancelled_write(enum kind kind)
{
	pthread_t thread;

	open_pair(kind, ends);
	thread = start_cancellable(write_for_ever, NULL);
	while (poll(&(struct pollfd){ ends[0], POLLOUT, 0 }, 1, 0))
		usleep(1000);
	CHECK(!pthread_cancel(thread) && !pthread_join(thread, NULL));
	CHECK(!close(ends[0]) && !close(ends[1]));
	open_sdp_pair(kind, ends);
}

enum { PAIRS = 6, ROUNDS = 150 };

static void *converse(void *fd)
{
	for (unsigned i = 0; i < ROUNDS; i++) {
		put(*(int *)fd, i, 1 + i * 37);
		expect(*(int *)fd, i, 1 + i * 37);
	}
	return NULL;
}

static void many_threads(enum kind kind)
{
	pthread_t threads[2 * PAIRS];
	int fds[2 * PAIRS];

	for (int i = 0; i < 2 * PAIRS; i++) {
		if (i % 2 == 0)
			open_pair(kind, &fds[i]);
		CHECK(!pthread_create(&threads[i], NULL, converse, &fds[i]));
	}
	for (int i = 0; i < 2 * PAIRS; i++)
		CHECK(!pthread_join(threads[i], NULL));
}

static void last_thread_ends_the_process(enum kind kind)
{
	open_sdp_pair(kind, ends);
	pthread_exit(NULL);
}

static void add(int epoll, int operation, int fd, uint32_t events)
{
	CHECK(!epoll_ctl(epoll, operation, fd, &(struct epoll_event){ events, { .fd = fd } }));
}

static uint32_t next_event(int epoll, int fd, int timeout)
{
	struct epoll_event event = { .data.fd = fd };

	CHECK(epoll_wait(epoll, &event, 1, timeout) >= 0 && event.data.fd == fd);
	return event.events;
}

static void epoll_modes(enum kind kind)
{
	static char block[1 << 16];
	int epoll = epoll_create1(0);
	size_t queued = 0;

	open_sdp_pair(kind, ends);
	add(epoll, EPOLL_CTL_ADD, ends[1], EPOLLIN | EPOLLET);
	FAILS(epoll_ctl(epoll, EPOLL_CTL_ADD, ends[1], &(struct epoll_event){ 0 }), EEXIST);
	FAILS(epoll_ctl(epoll, EPOLL_CTL_DEL, ends[0], NULL), ENOENT);
	for (int i = 0; i < 2; i++) {
		put(ends[0], 0, 1);
		CHECK(next_event(epoll, ends[1], PATIENCE_MS) == EPOLLIN);
		/* Bytes that stay unread go from the ring to the kernel, which is one more edge. */
		if (kind == MOVED && !i)
			next_event(epoll, ends[1], 5);
		CHECK(!next_event(epoll, ends[1], 5));
	}
	for (int i = 0; i < 2; i++) {
		add(epoll, EPOLL_CTL_MOD, ends[1], EPOLLIN | EPOLLONESHOT);
		CHECK(next_event(epoll, ends[1], 0) == EPOLLIN);
		put(ends[0], 0, 1);
		CHECK(!next_event(epoll, ends[1], 5));
	}
	add(epoll, EPOLL_CTL_MOD, ends[1], EPOLLOUT | EPOLLET);
	CHECK(next_event(epoll, ends[1], 0) == EPOLLOUT);
	for (ssize_t sent; (sent = send(ends[1], block, sizeof(block), MSG_DONTWAIT)) > 0;)
		queued += (size_t)sent;
	CHECK(recv(ends[0], NULL, queued, MSG_WAITALL | MSG_TRUNC) == (ssize_t)queued);
	CHECK(next_event(epoll, ends[1], PATIENCE_MS) == EPOLLOUT);
	add(epoll, EPOLL_CTL_MOD, ends[1], EPOLLOUT);
	CHECK(!close(ends[1]) && !next_event(epoll, 0, 0));
}

static void epoll_is_fair(enum kind kind)
{
	int epoll = epoll_create1(0), pipe_ends[2];
	uint64_t deadline = now_ms() + PATIENCE_MS;
	bool seen[3] = { false };

	open_sdp_pair(kind, ends);
	CHECK(!pipe(pipe_ends));
	add(epoll, EPOLL_CTL_ADD, ends[0], EPOLLOUT);
	add(epoll, EPOLL_CTL_ADD, ends[1], EPOLLOUT);
	add(epoll, EPOLL_CTL_ADD, pipe_ends[1], EPOLLOUT);
	while (!seen[0] || !seen[1] || !seen[2]) {
		struct epoll_event event;

		CHECK(epoll_wait(epoll, &event, 1, -1) == 1 && now_ms() < deadline);
		seen[event.data.fd == ends[0] ? 0 : event.data.fd == ends[1] ? 1 : 2] = true;
	}
}

static void *await_input(void *epoll)
{
	CHECK(next_event(*(int *)epoll, ends[1], PATIENCE_MS) == EPOLLIN);
	return NULL;
}

static void epoll_from_outside(enum kind kind)
{
	int inner = epoll_create1(0), outer = epoll_create1(0), waited_on = epoll_create1(0);
	pthread_t thread;

	open_sdp_pair(kind, ends);
	CHECK(!pthread_create(&thread, NULL, await_input, &waited_on));
	usleep(5000);
	add(waited_on, EPOLL_CTL_ADD, ends[1], EPOLLIN);
	add(outer, EPOLL_CTL_ADD, inner, EPOLLIN);
	add(inner, EPOLL_CTL_ADD, ends[1], EPOLLIN);
	CHECK(!next_event(outer, inner, 0));
	put(ends[0], 0, 1);
	CHECK(next_event(outer, inner, PATIENCE_MS) == EPOLLIN && await_events(inner, POLLIN));
	CHECK(next_event(inner, ends[1], 0) == EPOLLIN && !pthread_join(thread, NULL));
}

static void epoll_from_outside_after_a_wait(enum kind kind)
{
	int inner = epoll_create1(0), outer = epoll_create1(0);

	open_pair(kind, ends);
	add(inner, EPOLL_CTL_ADD, ends[1], EPOLLIN);
	CHECK(!next_event(inner, ends[1], 1));
	add(outer, EPOLL_CTL_ADD, inner, EPOLLIN | EPOLLET);
	for (int i = 0; i < 3; i++) {
		put(ends[0], 0, 1);
		CHECK(next_event(outer, inner, PATIENCE_MS) == EPOLLIN);
		CHECK(next_event(inner, ends[1], i ? 0 : PATIENCE_MS) == EPOLLIN);
		CHECK(await_events(inner, POLLIN) == POLLIN);
		expect(ends[1], 0, 1);
		CHECK(i || !next_event(inner, ends[1], 1));
	}
	CHECK(!next_event(inner, ends[1], 0) && !poll(&(struct pollfd){ inner, POLLIN, 0 }, 1, 0));
}

static void a_replaced_set_has_no_members(enum kind kind)
{
	int epoll = epoll_create1(0);

	open_sdp_pair(kind, ends);
	add(epoll, EPOLL_CTL_ADD, ends[1], EPOLLIN | EPOLLOUT);
	CHECK(dup2(epoll_create1(0), epoll) == epoll);
	put(ends[0], 0, 1);
	CHECK(!next_event(epoll, 0, 0));
	add(epoll, EPOLL_CTL_ADD, ends[1], EPOLLIN);
	CHECK(next_event(epoll, ends[1], PATIENCE_MS) == EPOLLIN);
}

const struct test_case waiting_cases[] = {
	CASE(time_outs),
	CASE(signals),
	CASE(input_comes_before_a_pending_signal),
	CASE(waiting_for_all_has_one_time_out),
	CASE(threads_that_block),
	CASE(a_busy_thread_can_be_cancelled),
	CASE(a_handler_jumps_out_of_a_read),
	TCP_CASE(a_number_moves_again_after_a_cancelled_write),
	CASE(many_threads),
	CASE(last_thread_ends_the_process),
	CASE(epoll_modes),
	CASE(epoll_is_fair),
	CASE(epoll_from_outside),
	CASE(epoll_from_outside_after_a_wait),
	CASE(a_replaced_set_has_no_members),
	{ 0 },
};
