/* abrupt [PATTERN]: writers that are killed, and calls that signal handlers interrupt or leave.
 * It uses AF_INET_SDP and RDS or, with -DRSOCKET, rsockets. */
#include "harness/check.h"

#include <netinet/in.h>
#include <poll.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#ifdef RSOCKET
#include <rdma/rsocket.h>
#define CALL(name) r##name
#define FAMILY AF_INET
#define DATAGRAMS AF_INET, SOCK_DGRAM
#else
#define CALL(name) name
#define FAMILY 27
#define DATAGRAMS AF_RDS, SOCK_SEQPACKET
#endif

enum { CONNECTIONS = 48, JUMPS = 100, PERIOD = 251, LONGEST = 1 << 20 };

static struct {
	struct sockaddr_in address;
	size_t accepted[CONNECTIONS];
} * shared;

static uint8_t pattern[LONGEST + PERIOD], got[LONGEST];

static int open_listener(void)
{
	int fd = CALL(socket)(FAMILY, SOCK_STREAM, 0);

	shared->address = (struct sockaddr_in){ .sin_family = AF_INET,
						.sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
	OK(CALL(bind)(fd, (void *)&shared->address, sizeof(shared->address)));
	OK(CALL(getsockname)(fd, (void *)&shared->address,
			     &(socklen_t){ sizeof(shared->address) }));
	OK(CALL(listen)(fd, 1));
	return fd;
}

static int dial(void)
{
	int fd = CALL(socket)(FAMILY, SOCK_STREAM, 0);

	OK(CALL(connect)(fd, (void *)&shared->address, sizeof(shared->address)));
	return fd;
}

static void expect_status(pid_t child, int expected)
{
	int status;

	CHECK_EQ(waitpid(child, &status, 0), child);
	CHECK_EQ(status, expected);
}

static void read_after_a_stop(int told)
{
	int listener = open_listener(), fds[CONNECTIONS];

	CHECK_EQ(write(told, "", 1), 1);
	for (int i = 0; i < CONNECTIONS; i++) {
		fds[i] = CALL(accept)(listener, NULL, NULL);
		CHECK_EQ(CALL(send)(fds[i], "", 1, 0), 1);
	}
	raise(SIGSTOP);
	for (int i = 0; i < CONNECTIONS; i++) {
		ssize_t length = CALL(recv)(fds[i], got, sizeof(got), MSG_WAITALL);

		CHECK_EQ(length < 0 ? 0 : length, shared->accepted[i]);
		CHECK_BYTES(got, pattern, shared->accepted[i]);
		CHECK((length < 0 || CALL(recv)(fds[i], got, 1, 0) < 0) && errno == ECONNRESET);
	}
	exit(0);
}

static void write_and_die(int go, size_t size, int flags)
{
	int fds[CONNECTIONS];
	size_t total = 0;

	for (int i = 0; i < CONNECTIONS; i++) {
		fds[i] = dial();
		CHECK_EQ(CALL(recv)(fds[i], got, 1, 0), 1);
		OK(CALL(setsockopt)(fds[i], SOL_SOCKET, SO_SNDTIMEO, &(struct timeval){ 0, 200 },
				    sizeof(struct timeval)));
	}
	CHECK_EQ(read(go, got, 1), 1);
	for (int i = 0; i < CONNECTIONS; i++) {
		size_t *accepted = &shared->accepted[i];

		*accepted = 0;
		for (ssize_t sent;
		     (sent = CALL(send)(fds[i], pattern + *accepted % PERIOD, size, flags)) > 0;)
			*accepted += (size_t)sent;
		CHECK_EQ(errno, EAGAIN);
		total += *accepted;
	}
	CHECK_GE(total, size < 100 ? 300 * size : 150000);
	raise(SIGKILL);
}

static void outlive_the_writer(size_t size, int flags)
{
	pid_t reader, writer;
	int told[2];

	OK(pipe(told));
	if (!(reader = fork()))
		read_after_a_stop(told[1]);
	CHECK_EQ(read(told[0], got, 1), 1);
	if (!(writer = fork()))
		write_and_die(told[0], size, flags);
	CHECK(waitpid(reader, NULL, WUNTRACED) == reader && write(told[1], "", 1) == 1);
	CHECK(!waitid(P_PID, (id_t)writer, &(siginfo_t){ 0 }, WEXITED | WNOWAIT));
	OK(kill(reader, SIGCONT));
	expect_status(writer, SIGKILL);
	expect_status(reader, 0);
}

static void long_writes_outlive_their_writer(void)
{
	outlive_the_writer(10000, MSG_DONTWAIT);
}

static void short_writes_outlive_their_writer(void)
{
	outlive_the_writer(10, MSG_DONTWAIT);
}

static void blocking_writes_outlive_their_writer(void)
{
	outlive_the_writer(10000, 0);
}

static void write_once_and_die(size_t size, bool forks)
{
	int fd = dial();
	ssize_t sent;
	pid_t child;

	CHECK_EQ(CALL(recv)(fd, got, 1, 0), 1);
	if (forks && !(child = fork()))
		_exit(0);
	if (forks)
		expect_status(child, 0);
	sent = CALL(send)(fd, pattern, size, MSG_DONTWAIT);
	CHECK_GE(sent, 1);
	shared->accepted[0] = (size_t)sent;
	raise(SIGKILL);
}

/* The reader is a child too, since a fork would turn the listener into a relay's. */
static void read_last_writes(size_t longest, bool writer_forks)
{
	for (size_t size = 1; size < longest; size *= 5) {
		pid_t reader, writer;
		int told[2];

		OK(pipe(told));
		if (!(reader = fork())) {
			int fd = open_listener();
			ssize_t length;

			CHECK_EQ(write(told[1], "", 1), 1);
			fd = CALL(accept)(fd, NULL, NULL);
			CHECK_EQ(CALL(send)(fd, "", 1, 0), 1);
			length = CALL(recv)(fd, got, sizeof(got), MSG_WAITALL);
			CHECK_EQ(length, shared->accepted[0]);
			CHECK_BYTES(got, pattern, shared->accepted[0]);
			_exit(0);
		}
		CHECK_EQ(read(told[0], got, 1), 1);
		if (!(writer = fork()))
			write_once_and_die(size, writer_forks);
		expect_status(writer, SIGKILL);
		expect_status(reader, 0);
		OK(close(told[0]) || close(told[1]));
	}
}

static void last_writes_reach_a_running_reader(void)
{
	read_last_writes(LONGEST, false);
}

static void last_writes_pass_a_relay(void)
{
	read_last_writes(16 << 10, true);
}

static int ends[2];
static sigjmp_buf before_the_call;
static volatile sig_atomic_t handled;

static void jump_back(int number)
{
	handled++;
	siglongjmp(before_the_call, number);
}

/* In a child, which a hang ends and whose handlers and sockets go with it. */
static void run_apart(void (*run)(void))
{
	pid_t child = fork();
	timer_t timer;
	int listener;

	if (child) {
		expect_status(child, 0);
		return;
	}
	OK(timer_create(CLOCK_MONOTONIC, &(struct sigevent){ .sigev_signo = SIGKILL }, &timer));
	OK(timer_settime(timer, 0, &(struct itimerspec){ .it_value = { 25, 0 } }, NULL));
	CHECK(signal(SIGALRM, jump_back) != SIG_ERR); /* before any socket */
	listener = open_listener();
	ends[0] = dial();
	ends[1] = CALL(accept)(listener, NULL, NULL);
	run();
	exit(0);
}

static void ring_in(long microseconds)
{
	OK(setitimer(ITIMER_REAL, &(struct itimerval){ .it_value = { 0, microseconds } }, NULL));
}

/* Times out of `call` at many moments. */
static void jump_out_of(void (*call)(void))
{
	int state;

	for (handled = 0; handled < JUMPS;) {
		if (sigsetjmp(before_the_call, true))
			continue;
		for (ring_in(1 + handled * 7 % 200);;)
			call();
	}
	OK(pthread_setcancelstate(PTHREAD_CANCEL_ENABLE, &state));
	CHECK_EQ(state, PTHREAD_CANCEL_ENABLE);
}

static void exchange(void)
{
	CHECK_EQ(CALL(send)(ends[0], "x", 1, 0), 1);
	CHECK_GE(CALL(recv)(ends[1], got, sizeof(got), 0), 1);
}

/* Waits that have been short make the next one spin. */
static void wait_briefly(void)
{
	struct pollfd many[100];

	for (int i = 0; i < 100; i++)
		many[i] = (struct pollfd){ .fd = ends[0], .events = POLLIN };
	OK(CALL(poll)(many, 100, 0));
	FAILS(CALL(recv)(ends[0], got, 1, 0), EAGAIN);
}

/* The end comes only if no call that was left still holds the socket. */
static void expect_an_orderly_close(void)
{
	ssize_t length;

	OK(CALL(close)(ends[0]));
	while ((length = CALL(recv)(ends[1], got, sizeof(got), 0)))
		CHECK_GE(length, 1);
}

static void leave_short_calls(void)
{
	OK(CALL(setsockopt)(ends[0], SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){ 0, 20 },
			    sizeof(struct timeval)));
	jump_out_of(exchange);
	jump_out_of(wait_briefly);
	expect_an_orderly_close();
}

static void connect_anew(void)
{
	static volatile int fd = -1;
	int last = fd;

	fd = -1;
	if (last >= 0)
		OK(CALL(close)(last));
	fd = CALL(socket)(FAMILY, SOCK_STREAM, 0);
	FAILS(CALL(connect)(fd, (void *)&shared->address, sizeof(shared->address)), ECONNREFUSED);
}

static void leave_connects(void)
{
	shared->address.sin_port = htons(1);
	jump_out_of(connect_anew);
	exchange();
}

static void write_much(void)
{
	CHECK_EQ(CALL(send)(ends[0], pattern, LONGEST, 0), LONGEST);
}

static void read_much(void)
{
	CHECK_GE(CALL(recv)(ends[1], got, LONGEST, 0), 1);
}

static void *read_to_the_end(void *unused)
{
	for (ssize_t length; (length = CALL(recv)(ends[1], got, LONGEST, 0));)
		CHECK_GE(length, 1);
	return unused;
}

static void *write_until_told(void *stops)
{
	while (!*(_Atomic bool *)stops)
		write_much();
	OK(CALL(close)(ends[0]));
	return NULL;
}

static pthread_t start_deaf(void *(*run)(void *), void *argument)
{
	sigset_t all, saved;
	pthread_t thread;

	sigfillset(&all);
	OK(pthread_sigmask(SIG_SETMASK, &all, &saved));
	OK(pthread_create(&thread, NULL, run, argument));
	OK(pthread_sigmask(SIG_SETMASK, &saved, NULL));
	return thread;
}

/* On SDP these lend the program's buffers. */
static void leave_long_writes(void)
{
	pthread_t reader = start_deaf(read_to_the_end, NULL);

	jump_out_of(write_much);
	OK(CALL(close)(ends[0]));
	OK(pthread_join(reader, NULL));
}

static void leave_long_reads(void)
{
	_Atomic bool stops = false;
	pthread_t writer = start_deaf(write_until_told, (void *)&stops);

	jump_out_of(read_much);
	stops = true;
	read_to_the_end(NULL);
	OK(pthread_join(writer, NULL));
}

static void leave_datagrams(void)
{
	struct sockaddr_in address = { .sin_family = AF_INET,
				       .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };

	ends[0] = ends[1] = CALL(socket)(DATAGRAMS, 0);
	OK(CALL(bind)(ends[0], (void *)&address, sizeof(address)));
	OK(CALL(getsockname)(ends[0], (void *)&address, &(socklen_t){ sizeof(address) }));
	OK(CALL(connect)(ends[0], (void *)&address, sizeof(address)));
	jump_out_of(exchange);
	exchange();
}

static void a_handler_jumps_out_of_any_call(void)
{
	void (*const parts[])(void) = { leave_short_calls, leave_connects, leave_long_writes,
					leave_long_reads, leave_datagrams };

	for (size_t i = 0; i < sizeof(parts) / sizeof(parts[0]); i++) {
		note("part %zu", i);
		run_apart(parts[i]);
	}
}

static void echo_in_handler(int number, siginfo_t *info, void *context)
{
	int saved_errno = errno;
	char byte;

	CHECK(number == SIGALRM && info->si_code == SI_KERNEL && context);
	CHECK_EQ(CALL(send)(ends[1], "y", 1, 0), 1);
	CHECK_EQ(CALL(poll)(&(struct pollfd){ ends[0], POLLIN, 0 }, 1, -1), 1);
	CHECK(CALL(recv)(ends[0], &byte, 1, 0) == 1 && byte == 'y');
	handled++;
	errno = saved_errno;
}

/* With these flags, a signal that is put off must neither come back at once nor use up the handler.
 */
static void interrupt_calls(void)
{
	const int flags = (int)(SA_SIGINFO | SA_RESETHAND | SA_NODEFER | SA_RESTART);
	struct sigaction action = { .sa_sigaction = echo_in_handler, .sa_flags = flags }, old;

	OK(sigaction(SIGALRM, NULL, &old));
	CHECK(old.sa_handler == jump_back && !(old.sa_flags & SA_SIGINFO));
	CHECK(signal(SIGALRM, jump_back) == jump_back);
	for (int round = handled = 0; round < JUMPS; round++) {
		OK(sigaction(SIGALRM, &action, &old));
		CHECK(old.sa_handler == (round ? SIG_DFL : jump_back));
		OK(sigaction(SIGALRM, NULL, &old));
		CHECK(old.sa_sigaction == echo_in_handler && (old.sa_flags & flags) == flags);
		for (ring_in(20); handled == round;)
			exchange();
	}
}

static void a_handler_makes_any_call(void)
{
	run_apart(interrupt_calls);
}

static void count_signal(int number)
{
	(void)number;
	handled++;
}

static void *trickle(void *stops)
{
	while (!*(_Atomic bool *)stops) {
		CHECK_EQ(CALL(send)(ends[0], "x", 1, 0), 1);
		CHECK_EQ(CALL(recv)(ends[1], got, 1, 0), 1);
	}
	return NULL;
}

/* Each byte wakes the poll, and none ends it. The timer's first signal may come before the call. */
static void interrupt_busy_waits(void)
{
	_Atomic bool stops = false;
	pthread_t thread = start_deaf(trickle, (void *)&stops);
	int late = 0;

	OK(sigaction(SIGALRM, &(struct sigaction){ .sa_handler = count_signal }, NULL));
	for (int round = 0; round < 20; round++) {
		handled = 0;
		OK(setitimer(ITIMER_REAL, &(struct itimerval){ { 0, 100000 }, { 0, 3000 } }, NULL));
		FAILS(CALL(poll)(&(struct pollfd){ ends[1], POLLPRI, 0 }, 1, -1), EINTR);
		late += handled > 1;
	}
	ring_in(0);
	stops = true;
	OK(pthread_join(thread, NULL));
	CHECK(late <= 2);
}

static void a_signal_ends_a_busy_wait(void)
{
	run_apart(interrupt_busy_waits);
}

void __asan_unpoison_memory_region(const volatile void *start, size_t size) __attribute__((weak));

static void expect_no_blocked_signal(void *top)
{
	const size_t depth = 64 << 10;
	sigset_t mask;

	/* ASan does not see a cancellation, and would find the dead frames' red zones in later
	 * ones. */
	if (__asan_unpoison_memory_region)
		__asan_unpoison_memory_region((char *)top - depth, depth);
	CHECK(!pthread_sigmask(SIG_BLOCK, NULL, &mask) && !sigismember(&mask, SIGALRM));
}

static void *poll_for_ever(void *unused)
{
	pthread_cleanup_push(expect_no_blocked_signal, __builtin_frame_address(0));
	CALL(poll)(&(struct pollfd){ ends[1], POLLPRI, 0 }, 1, -1);
	pthread_cleanup_pop(0);
	return unused;
}

static void cancel_busy_waits(void)
{
	_Atomic bool stops = false;
	pthread_t thread = start_deaf(trickle, (void *)&stops), poller;
	void *result;

	for (unsigned round = 0; round < 20; round++) {
		OK(pthread_create(&poller, NULL, poll_for_ever, NULL));
		usleep(round * 50);
		OK(pthread_cancel(poller));
		CHECK(!pthread_join(poller, &result) && result == PTHREAD_CANCELED);
	}
	stops = true;
	OK(pthread_join(thread, NULL));
}

static void a_cancelled_thread_has_its_own_mask(void)
{
	run_apart(cancel_busy_waits);
}

enum { WRITERS = 3, ROUNDS = 1000 };

static void *write_in_step(void *barrier)
{
	for (int round = 0; round < ROUNDS; round++) {
		pthread_barrier_wait(barrier);
		CHECK_EQ(CALL(send)(ends[0], "x", 1, 0), 1);
	}
	return NULL;
}

static void write_together(void)
{
	pthread_t writers[WRITERS];
	pthread_barrier_t barrier;
	int told[2], fd;
	pid_t reader;

	OK(pipe(told));
	if (!(reader = fork())) {
		fd = open_listener();
		CHECK_EQ(write(told[1], "", 1), 1);
		fd = CALL(accept)(fd, NULL, NULL);
		CHECK_EQ(CALL(recv)(fd, got, sizeof(got), MSG_WAITALL), WRITERS * ROUNDS);
		exit(0);
	}
	CHECK_EQ(read(told[0], got, 1), 1);
	ends[0] = dial();
	OK(pthread_barrier_init(&barrier, NULL, WRITERS));
	for (int i = 0; i < WRITERS; i++)
		writers[i] = start_deaf(write_in_step, &barrier);
	for (int i = 0; i < WRITERS; i++)
		OK(pthread_join(writers[i], NULL));
	OK(CALL(close)(ends[0]));
	expect_status(reader, 0);
}

/* When sends go as packets, one writer may meet the completion that another waits for. */
static void writers_share_a_socket(void)
{
	run_apart(write_together);
}

int main(int argc, char **argv)
{
	const struct test tests[] = {
		TEST(long_writes_outlive_their_writer),
		TEST(short_writes_outlive_their_writer),
		TEST(blocking_writes_outlive_their_writer),
		TEST(last_writes_reach_a_running_reader),
		TEST(last_writes_pass_a_relay),
		TEST(a_handler_jumps_out_of_any_call),
		TEST(a_handler_makes_any_call),
		TEST(a_signal_ends_a_busy_wait),
		TEST(a_cancelled_thread_has_its_own_mask),
		TEST(writers_share_a_socket),
	};

	shared = mmap(NULL, sizeof(*shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1,
		      0);
	CHECK(shared != MAP_FAILED);
	for (size_t i = 0; i < sizeof(pattern); i++)
		pattern[i] = (uint8_t)(i % PERIOD);
	test_filter = argc > 1 ? argv[1] : NULL;
	return RUN_TESTS(tests, NULL, NULL);
}
