/* Cases of calls and descriptors that the library cannot follow, or must not disturb. */
#include "handover.h"
#include "pairs.h"

#include <aio.h>
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <linux/io_uring.h>
#include <linux/sockios.h>
#include <pthread.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/uio.h>

static int ends[2];

static void expect_text(const char *text)
{
	char got[16] = "";

	CHECK(recv(ends[1], got, strlen(text), MSG_WAITALL) > 0 && !strcmp(got, text));
}

static void write_the_middle(int way)
{
	struct aiocb request = { .aio_fildes = ends[0], .aio_buf = "2", .aio_nbytes = 1 };

	if (way == 0) {
		CHECK(pwritev2(ends[0], &(struct iovec){ "2", 1 }, 1, -1, 0) == 1);
	} else if (way == 1) {
		CHECK(!close(STDOUT_FILENO) && dup(ends[0]) == STDOUT_FILENO);
		CHECK(printf("2") == 1 && !fflush(stdout));
	} else if (way == 2) {
		CHECK(!aio_write(&request));
		CHECK(!aio_suspend(&(const struct aiocb *){ &request }, 1, NULL));
	} else {
		CHECK((way == 3 ? syscall : raw_call)(SYS_write, ends[0], "2", 1) == 1);
	}
}

static void other_calls_keep_their_place(enum kind kind)
{
	for (int way = 0; way < 5; way++) {
		open_sdp_pair(kind, ends);
		CHECK(write(ends[0], "1", 1) == 1);
		write_the_middle(way);
		CHECK(write(ends[0], "3", 1) == 1);
		expect_text("123");
	}
}

static void raw_reader_gets_everything(enum kind kind)
{
	char byte;

	open_sdp_pair(kind, ends);
	CHECK(write(ends[0], "12", 2) == 2);
	CHECK(raw_call(SYS_read, ends[1], &byte, 1) == 1 && byte == '1');
	expect_text("2");
}

/* "2" is in the kernel and "1" in the ring, which must now be flushed. The TCP thread may have done
 * that before "2" came, so it takes tries to get there, and each must end in one of two ways. */
static void overtaken_bytes_are_a_reset(enum kind kind)
{
	int log = memfd_create("log", 0), saved = dup(STDERR_FILENO);
	uint64_t deadline = now_ms() + PATIENCE_MS;
	bool is_overtaken = false;
	char line[400] = "";

	while (kind != KERNEL && !is_overtaken) {
		uint64_t before;

		open_sdp_pair(kind, ends);
		before = kernel_bytes(ends[1]);
		CHECK(now_ms() < deadline && write(ends[0], "1", 1) == 1);
		write_the_middle(4);
		is_overtaken = kernel_bytes(ends[1]) == before + 1;
		CHECK(dup2(log, STDERR_FILENO) >= 0 && dup(ends[0]) >= 0);
		CHECK(dup2(saved, STDERR_FILENO) >= 0);
		if (!is_overtaken)
			expect_text("12");
	}
	if (kind == KERNEL)
		return;
	FAILS(read(ends[1], line, 2), ECONNRESET);
	CHECK(pread(log, line, sizeof(line) - 1, 0) > 0 && strstr(line, "bypassed libc"));
}

static void io_uring_stays_on_the_kernel(enum kind kind)
{
	struct io_uring_params parameters = { 0 };
	int ring = (int)raw_call(SYS_io_uring_setup, 1, &parameters);

	if (ring < 0)
		return; /* the system refuses it */
	CHECK(mmap(NULL, 1, PROT_READ, MAP_SHARED, ring, IORING_OFF_SQ_RING) != MAP_FAILED);
	open_pair(kind, ends);
	expect_no_move(ends);
}

static void aio_ends_the_moves(enum kind kind)
{
	open_sdp_pair(kind, ends);
	syscall(SYS_io_setup, 1, &(aio_context_t){ 0 });
	expect_no_move(ends);
}

static void bad_addresses(enum kind kind)
{
	char *volatile low = (char *)8, *volatile high = (char *)-4096; // NOLINT(*-int-to-ptr)

	open_sdp_pair(kind, ends);
	FAILS(write(ends[0], low, 1), EFAULT);
	FAILS(write(ends[0], high, 1), EFAULT);
	put(ends[0], 0, 1);
	FAILS(read(ends[1], low, 1), EFAULT);
	expect(ends[1], 0, 1);
}

static void descriptors_are_the_programs(enum kind kind)
{
	uint64_t before;
	int next;

	open_sdp_pair(kind, ends);
	for (int fd = STDERR_FILENO + 1; fd < 1024; fd++)
		if (fd != ends[0] && fd != ends[1])
			close(fd);
	next = dup(STDERR_FILENO);
	CHECK(next == STDERR_FILENO + 1 || next <= ends[1] + 1);
	if (kind != KERNEL)
		wait_for_sdp(ends);
	before = kernel_bytes(ends[1]);
	CHECK(!raw_call(SYS_close, ends[0]) && dup2(next, ends[0]) == ends[0]);
	expect_end(ends[1]);
	CHECK(kernel_bytes(ends[1]) == before + 1);
}

static void ignore(int number)
{
	(void)number;
}

static void *read_once(void *unused)
{
	(void)!read(ends[0], &(char){ 0 }, 1);
	return unused;
}

/* As Java's close() does. */
static void replacing_a_descriptor_ends_a_read(enum kind kind)
{
	pthread_t thread;
	int spare[2];

	open_sdp_pair(kind, ends);
	CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, spare) && !close(spare[1]));
	CHECK(!sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = ignore }, NULL));
	CHECK(!pthread_create(&thread, NULL, read_once, NULL));
	usleep(5000);
	CHECK(dup2(spare[0], ends[0]) == ends[0] && !pthread_kill(thread, SIGUSR1));
	CHECK(!pthread_join(thread, NULL));
	expect_end(ends[1]);
}

enum { OWN_BYTES = 30000 };
static volatile sig_atomic_t handled;

static void write_zero(int number)
{
	int saved_errno = errno; // NOLINT(bugprone-signal-handler,cert-sig30-c): it is safe

	(void)number;
	handled += write(ends[0], "", 1) == 1;
	errno = saved_errno;
}

static void *read_in_order(void *count)
{
	sigset_t all;
	size_t own = 0;
	uint8_t bytes[512];

	sigfillset(&all);
	pthread_sigmask(SIG_BLOCK, &all, NULL);
	for (ssize_t got; (got = read(ends[1], bytes, sizeof(bytes)));) {
		CHECK(got > 0);
		for (ssize_t i = 0; i < got; i++) {
			CHECK(own <= OWN_BYTES && (!bytes[i] || bytes[i] == 1 + own++ % 255));
			*(int *)count += !bytes[i];
		}
	}
	CHECK(own == OWN_BYTES + 1);
	return NULL;
}

static void a_handler_writes_too(enum kind kind)
{
	const struct timeval period = { .tv_usec = 200 };
	pthread_t thread;
	int zeros = 0;

	open_sdp_pair(kind, ends);
	signal(SIGALRM, write_zero);
	CHECK(!pthread_create(&thread, NULL, read_in_order, &zeros));
	usleep(1000);
	CHECK(!setitimer(ITIMER_REAL, &(struct itimerval){ period, period }, NULL));
	for (size_t i = 0; i <= OWN_BYTES; i++) {
		if (i == OWN_BYTES)
			signal(SIGALRM, SIG_IGN);
		CHECK(write(ends[0], &(uint8_t){ (uint8_t)(1 + i % 255) }, 1) == 1);
	}
	CHECK(!close(ends[0]) && !pthread_join(thread, NULL) && zeros == handled);
}

/* Changes for a moved connection are put off, which nobody who looks at the set may notice. */
static void epoll_changes_show_from_outside(enum kind kind)
{
	struct epoll_event event = { .events = EPOLLOUT };
	int epoll = epoll_create1(0);

	open_sdp_pair(kind, ends);
	CHECK(!epoll_ctl(epoll, EPOLL_CTL_ADD, ends[0], &event));
	CHECK(epoll_wait(epoll, &event, 1, -1) == 1);
	CHECK(!epoll_ctl(epoll, EPOLL_CTL_DEL, ends[0], NULL));
	FAILS(epoll_ctl(epoll, EPOLL_CTL_DEL, ends[0], NULL), ENOENT);
	CHECK(!epoll_wait(epoll, &event, 1, 1));
	CHECK(!epoll_ctl(epoll, EPOLL_CTL_ADD, ends[0], &event));
	CHECK(await_events(epoll, POLLIN) == POLLIN);
	CHECK(!epoll_ctl(epoll, EPOLL_CTL_DEL, ends[0], NULL));
	CHECK(!raw_call(SYS_epoll_pwait, epoll, &event, 1, 0, NULL, 0));
}

static void a_small_send_buffer_bounds_the_ring(enum kind kind)
{
	open_sdp_pair(kind, ends);
	CHECK(!setsockopt(ends[0], SOL_SOCKET, SO_SNDBUF, &(int){ 4096 }, sizeof(int)));
	if (kind != KERNEL)
		wait_for_sdp(ends);
	put(ends[0], 0, 20000);
	CHECK(!close(ends[0]));
	expect(ends[1], 0, 20000);
	expect_end(ends[1]);
}

static void a_reused_number_is_another_file(enum kind kind)
{
	char byte = 1;

	open_sdp_pair(kind, ends);
	CHECK(write(ends[0], "x", 1) == 1 && !raw_call(SYS_close, ends[1]));
	CHECK(raw_call(SYS_dup3, open("/dev/zero", O_RDONLY), ends[1], 0) == ends[1] ||
	      errno == EINVAL);
	CHECK(read(ends[1], &byte, 1) == 1 && !byte);
	FAILS(read(ends[0], &byte, 1), ECONNRESET);
}

static void a_flush_needs_no_free_descriptor(enum kind kind)
{
	open_sdp_pair(kind, ends);
	CHECK(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 3, 3 }));
	CHECK(write(ends[0], "123", 3) == 3 && !close(ends[0]));
	expect_text("123");
}

static void *wait_for_more(void *unused)
{
	char bytes[4];

	CHECK(recv(ends[1], bytes, sizeof(bytes), MSG_WAITALL) == 2);
	CHECK(write(ends[1], bytes, 1) == 1);
	recv(ends[1], bytes, sizeof(bytes), MSG_WAITALL);
	return unused;
}

/* SA_RESTART does not apply to a call that has moved bytes. */
static void half_a_read_can_be_ended(enum kind kind)
{
	struct pollfd answer = { .events = POLLIN };
	pthread_t thread;
	void *result;

	open_sdp_pair(kind, ends);
	answer.fd = ends[0];
	signal(SIGUSR1, ignore);
	CHECK(write(ends[0], "12", 2) == 2);
	thread = start_cancellable(wait_for_more, NULL);
	for (int signals = 0; !poll(&answer, 1, 5); signals++)
		CHECK(signals < 1000 && !pthread_kill(thread, SIGUSR1));
	CHECK(write(ends[0], "12", 2) == 2);
	usleep(5000);
	CHECK(!pthread_cancel(thread) && !pthread_join(thread, &result) &&
	      result == PTHREAD_CANCELED);
}

static void a_write_is_not_split(enum kind kind)
{
	static char ones[100000], got[2 * sizeof(ones)];
	const struct timeval soon = { .tv_usec = 10 };

	open_sdp_pair(kind, ends);
	memset(ones, 1, sizeof(ones));
	signal(SIGALRM, write_zero);
	for (int round = 0; round < 50; round++) {
		handled = 0;
		CHECK(!setitimer(ITIMER_REAL, &(struct itimerval){ .it_value = soon }, NULL));
		CHECK(write(ends[0], ones, sizeof(ones)) == sizeof(ones));
		while (!handled)
			usleep(100);
		CHECK(recv(ends[1], got, sizeof(ones) + 1, MSG_WAITALL) == sizeof(ones) + 1);
		CHECK(!got[0] || !got[sizeof(ones)]);
	}
}

static void events_with_the_same_data(enum kind kind)
{
	struct epoll_event event = { .events = EPOLLIN }, edge = { .events = EPOLLIN | EPOLLET };
	int epoll = epoll_create1(0), bell = eventfd(0, 0), other[2];

	open_sdp_pair(kind, other);
	open_sdp_pair(kind, ends);
	CHECK(!epoll_ctl(epoll, EPOLL_CTL_ADD, bell, &edge));
	CHECK(!epoll_ctl(epoll, EPOLL_CTL_ADD, ends[0], &event));
	CHECK(!epoll_ctl(epoll, EPOLL_CTL_ADD, other[0],
			 &(struct epoll_event){ EPOLLIN, { .fd = 1 } }));
	CHECK(write(ends[1], "1", 1) == 1 && epoll_wait(epoll, &event, 1, -1) == 1);
	CHECK(read(ends[0], &(char){ 0 }, 1) == 1 &&
	      !epoll_ctl(epoll, EPOLL_CTL_DEL, ends[0], NULL));
	CHECK(!eventfd_write(bell, 1) && epoll_wait(epoll, &event, 1, PATIENCE_MS) == 1);
}

static pthread_barrier_t together;

static void *open_and_move(void *kind)
{
	int own[2];

	pthread_barrier_wait(&together);
	open_sdp_pair(*(enum kind *)kind, own);
	return NULL;
}

/* One of them is still reading the fabric's key when the other makes its sockets. */
static void the_first_sockets_of_two_threads_move(enum kind kind)
{
	pthread_t thread;

	OK(pthread_barrier_init(&together, NULL, 2));
	OK(pthread_create(&thread, NULL, open_and_move, &kind));
	open_and_move(&kind);
	OK(pthread_join(thread, NULL));
}

enum { SINGLE_BYTES = 200 };

static void *write_single_bytes(void *unused)
{
	for (uint64_t i = 0; i < SINGLE_BYTES; i++) {
		put(ends[0], i, 1);
		if (!i)
			pthread_barrier_wait(&together);
	}
	return unused;
}

/* fork and shutdown take the same path as dup. */
static void a_thread_writes_while_another_dups(enum kind kind)
{
	pthread_t thread;

	OK(pthread_barrier_init(&together, NULL, 2));
	for (int round = 0; round < 30; round++) {
		open_sdp_pair(kind, ends);
		OK(pthread_create(&thread, NULL, write_single_bytes, NULL));
		pthread_barrier_wait(&together);
		CHECK(!close(dup(ends[0])));
		OK(pthread_join(thread, NULL));
		expect(ends[1], 0, SINGLE_BYTES);
	}
}

/* A worker that reads could hide from the waiter why the kernel gave an event after the removal. */
static void a_set_with_workers_changes_at_once(enum kind kind)
{
	struct epoll_event event = { .events = EPOLLOUT };
	int epoll = epoll_create1(0);
	pthread_t thread;

	open_sdp_pair(kind, ends);
	CHECK(!epoll_ctl(epoll, EPOLL_CTL_ADD, ends[0], &event));
	CHECK(epoll_wait(epoll, &event, 1, -1) == 1 && write(ends[1], "1", 1) == 1);
	OK(pthread_create(&thread, NULL, read_once, NULL));
	OK(pthread_join(thread, NULL));
	CHECK(!epoll_ctl(epoll, EPOLL_CTL_DEL, ends[0], NULL));
	CHECK(!raw_call(SYS_epoll_pwait, epoll, &event, 1, 0, NULL, 0));
}

static void what_has_left_the_send_queue_survives_a_reset(enum kind kind)
{
	static char bytes[250000];
	ssize_t sent;
	int queued;

	open_sdp_pair(kind, ends);
	CHECK(write(ends[1], "unread", 6) == 6);
	sent = send(ends[0], bytes, sizeof(bytes), MSG_DONTWAIT);
	CHECK(sent > 0 && !ioctl(ends[0], SIOCOUTQ, &queued) && !close(ends[0]));
	CHECK(recv(ends[1], bytes, sizeof(bytes), MSG_WAITALL) >= sent - queued);
}

static void a_paced_socket_stays_on_the_kernel(enum kind kind)
{
	open_pair(kind, ends);
	CHECK(!setsockopt(ends[0], SOL_SOCKET, SO_MAX_PACING_RATE, &(int){ 1 << 30 }, sizeof(int)));
	expect_no_move(ends);
}

const struct test_case unseen_cases[] = {
	TCP_CASE(other_calls_keep_their_place),
	TCP_CASE(raw_reader_gets_everything),
	TCP_CASE(overtaken_bytes_are_a_reset),
	TCP_CASE(io_uring_stays_on_the_kernel),
	TCP_CASE(aio_ends_the_moves),
	CASE(bad_addresses),
	TCP_CASE(descriptors_are_the_programs),
	CASE(replacing_a_descriptor_ends_a_read),
	CASE(a_handler_writes_too),
	TCP_CASE(epoll_changes_show_from_outside),
	TCP_CASE(a_small_send_buffer_bounds_the_ring),
	TCP_CASE(a_reused_number_is_another_file),
	TCP_CASE(a_flush_needs_no_free_descriptor),
	TCP_CASE(half_a_read_can_be_ended),
	TCP_CASE(a_write_is_not_split),
	TCP_CASE(events_with_the_same_data),
	TCP_CASE(the_first_sockets_of_two_threads_move),
	TCP_CASE(a_thread_writes_while_another_dups),
	TCP_CASE(a_set_with_workers_changes_at_once),
	TCP_CASE(what_has_left_the_send_queue_survives_a_reset),
	TCP_CASE(a_paced_socket_stays_on_the_kernel),
	{ 0 },
};
