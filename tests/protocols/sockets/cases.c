/* cases [NAME...]: runs each case on the kernel's TCP, which shows that the case is right, then on
 * TCP that has moved and on AF_INET_SDP. */
#include "pairs.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>

enum { BULK = 6 << 20 };

static void *send_bulk(void *fd)
{
	put(*(int *)fd, 0, BULK);
	CHECK(!shutdown(*(int *)fd, SHUT_WR));
	return NULL;
}

/* The writer is blocked in the kernel when the connection moves. */
static void bulk_from_the_start(enum kind kind)
{
	pthread_t thread;
	int ends[2];

	open_pair(kind, ends);
	CHECK(!pthread_create(&thread, NULL, send_bulk, &ends[0]));
	await_events(ends[1], POLLIN);
	expect(ends[1], 0, BULK);
	expect_end(ends[1]);
	put(ends[1], 7, 50000);
	expect(ends[0], 7, 50000);
	CHECK(!pthread_join(thread, NULL));
}

static void plain_peers(enum kind kind)
{
	for (int ours = 0; ours < 2; ours++) {
		struct sockaddr_in address;
		int listener = open_listener(KERNEL, &address), ends[2];

		ends[0] = open_socket(ours ? KERNEL : kind);
		CHECK(!connect(ends[0], &address, sizeof(address)));
		ends[1] = accept_one(ours ? kind : KERNEL, listener);
		for (unsigned i = 0; i < 20; i++) {
			put(ends[i & 1], i, 1000);
			expect(ends[!(i & 1)], i, 1000);
		}
		CHECK(kernel_bytes(ends[1]) == 10000 && kernel_bytes(ends[0]) / 10 == 1000);
		CHECK(!close(ends[ours]));
		expect_end(ends[!ours]);
	}
}

static void over_ipv6(enum kind kind)
{
	struct sockaddr_in6 address = { .sin6_family = AF_INET6 };
	int listener = socket(AF_INET6, SOCK_STREAM, 0), ends[2];
	struct sockaddr_in v4 = { .sin_family = AF_INET, .sin_addr = { htonl(INADDR_LOOPBACK) } };

	if (kind == KERNEL || listener < 0)
		return;
	address.sin6_addr.s6_addr32[2] = htonl(0xffff);
	address.sin6_addr.s6_addr32[3] = v4.sin_addr.s_addr;
	CHECK(!bind(listener, &address, sizeof(address)) && !listen(listener, 1));
	CHECK(!getsockname(listener, &address, &(socklen_t){ sizeof(address) }));
	v4.sin_port = address.sin6_port;
	ends[0] = open_socket(kind);
	CHECK(!connect(ends[0], &v4, sizeof(v4)));
	ends[1] = accept_one(kind, listener);
	wait_for_sdp(ends);

	address = (struct sockaddr_in6){ .sin6_family = AF_INET6, .sin6_addr = in6addr_loopback };
	listener = socket(AF_INET6, SOCK_STREAM, 0);
	if (bind(listener, &address, sizeof(address)))
		return; /* the machine has no ::1 */
	CHECK(!listen(listener, 1));
	CHECK(!getsockname(listener, &address, &(socklen_t){ sizeof(address) }));
	ends[0] = socket(AF_INET6, SOCK_STREAM, 0);
	CHECK(!connect(ends[0], &address, sizeof(address)));
	ends[1] = accept_one(kind, listener);
	wait_for_sdp(ends);
}

static void connect_without_blocking(enum kind kind)
{
	struct sockaddr_in address, name = { 0 };
	int listener = open_listener(kind, &address), fd = open_socket(kind), error = -1;

	CHECK(!fcntl(fd, F_SETFL, O_NONBLOCK) && !fcntl(listener, F_SETFL, O_NONBLOCK));
	FAILS(accept(listener, NULL, NULL), EAGAIN);
	FAILS(connect(fd, &address, sizeof(address)), EINPROGRESS);
	CHECK(await_events(fd, POLLOUT) == POLLOUT && await_events(listener, POLLIN) == POLLIN);
	CHECK(!getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){ sizeof(error) }) &&
	      !error);
	CHECK(!getpeername(fd, &name, &(socklen_t){ sizeof(name) }));
	CHECK(name.sin_port == address.sin_port);

	/* The port stays ours, and nobody listens there. */
	listener = open_socket(kind);
	address.sin_port = 0;
	CHECK(!bind(listener, &address, sizeof(address)));
	CHECK(!getsockname(listener, &address, &(socklen_t){ sizeof(address) }));
	fd = open_socket(kind);
	FAILS(connect(fd, &address, sizeof(address)), ECONNREFUSED);
	fd = open_socket(kind);
	CHECK(!fcntl(fd, F_SETFL, O_NONBLOCK) && connect(fd, &address, sizeof(address)));
	CHECK(await_events(fd, POLLOUT) & POLLERR);
	CHECK(!getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){ sizeof(error) }));
	CHECK(error == ECONNREFUSED);
}

static volatile sig_atomic_t broken_pipes;

static void count_broken_pipe(int number)
{
	(void)number;
	broken_pipes++;
}

static void write_to_a_closed_peer(enum kind kind)
{
	uint64_t deadline = now_ms() + PATIENCE_MS;
	int ends[2];

	open_sdp_pair(kind, ends);
	signal(SIGPIPE, count_broken_pipe);
	CHECK(!close(ends[1]));
	expect_end(ends[0]);
	while (send(ends[0], "x", 1, MSG_NOSIGNAL) == 1)
		CHECK(now_ms() < deadline);
	CHECK((errno == EPIPE || errno == ECONNRESET) && !broken_pipes);
	FAILS(write(ends[0], "x", 1), EPIPE);
	CHECK(broken_pipes == 1);
}

static void close_with_no_linger(enum kind kind)
{
	int ends[2];

	open_sdp_pair(kind, ends);
	CHECK(!setsockopt(ends[0], SOL_SOCKET, SO_LINGER, &(struct linger){ 1, 0 },
			  sizeof(struct linger)));
	CHECK(!close(ends[0]));
	FAILS(read(ends[1], &(char){ 0 }, 1), ECONNRESET);
}

static void urgent_data(enum kind kind)
{
	int ends[2];
	char byte;

	open_sdp_pair(kind, ends);
	put(ends[0], 0, 5000);
	CHECK(send(ends[0], "!", 1, MSG_OOB) == 1);
	put(ends[0], 5000, 10);
	CHECK(await_events(ends[1], POLLPRI) & POLLPRI);
	CHECK(recv(ends[1], &byte, 1, MSG_OOB) == 1 && byte == '!');
	expect(ends[1], 0, 5000);
	expect(ends[1], 5000, 10);
}

static void send_a_file(enum kind kind)
{
	enum { SIZE = 9 << 20, SKIPPED = 1000 };
	int ends[2], file = memfd_create("sent", 0);
	uint64_t read = SKIPPED;

	put(file, 0, SIZE);
	lseek(file, SKIPPED, SEEK_SET);
	open_sdp_pair(kind, ends);
	CHECK(!fcntl(ends[0], F_SETFL, O_NONBLOCK));
	while (read < SIZE) {
		ssize_t sent = sendfile(ends[0], file, NULL, 2 * SIZE);

		CHECK(sent > 0 || errno == EAGAIN);
		if (sent > 0)
			expect(ends[1], read, (size_t)sent);
		read += sent > 0 ? (uint64_t)sent : 0;
		CHECK(lseek(file, 0, SEEK_CUR) == (off_t)read);
	}
	CHECK(sendfile(ends[0], file, NULL, 1) == 0);
}

static void through_a_pipe(enum kind kind)
{
	int ends[2], pipe_ends[2];

	open_sdp_pair(kind, ends);
	CHECK(!pipe(pipe_ends));
	put(ends[0], 0, 3000);
	CHECK(splice(ends[1], NULL, pipe_ends[1], NULL, 2000, 0) == 2000);
	CHECK(splice(pipe_ends[0], NULL, ends[1], NULL, 2000, 0) == 2000);
	put(ends[0], 3000, 10);
	expect(ends[0], 0, 2000);
	expect(ends[1], 2000, 1010);
}

static void through_stdio(enum kind kind)
{
	char line[32];
	FILE *streams[2];
	int ends[2];

	open_sdp_pair(kind, ends);
	CHECK((streams[0] = fdopen(ends[0], "w")) && (streams[1] = fdopen(ends[1], "r")));
	CHECK(fileno(streams[0]) == ends[0] && dprintf(ends[0], "%d\n", 1) == 2);
	CHECK(fputs("two\n", streams[0]) >= 0 && !fclose(streams[0]));
	CHECK(fgets(line, sizeof(line), streams[1]) && !strcmp(line, "1\n"));
	CHECK(fgets(line, sizeof(line), streams[1]) && !strcmp(line, "two\n"));
	CHECK(!fgets(line, sizeof(line), streams[1]) && feof(streams[1]));
}

static void other_ways_to_close(enum kind kind)
{
	for (int way = 0; way < 3; way++) {
		int ends[2], null = open("/dev/null", O_RDONLY);

		open_sdp_pair(kind, ends);
		put(ends[1], 0, 10);
		put(ends[0], 0, 10);
		expect(ends[0], 0, 10);
		CHECK(way == 0	 ? !syscall(SYS_close, ends[0])
		      : way == 1 ? !close_range((unsigned)ends[0], (unsigned)ends[0], 0)
				 : dup2(null, ends[0]) == ends[0]);
		expect(ends[1], 0, 10);
		expect_end(ends[1]);
		CHECK(way == 2 || fcntl(null, F_DUPFD, ends[0]) >= ends[0]);
		FAILS(send(ends[0], "x", 1, 0), fcntl(ends[0], F_GETFD) < 0 ? EBADF : ENOTSOCK);
	}
}

static void many_messages(enum kind kind)
{
	char got[2][3] = { "", "" };
	struct iovec out[] = { { "abc", 3 }, { "def", 3 } },
		     in[] = { { got[0], 3 }, { got[1], 3 } };
	struct mmsghdr messages[2] = { 0 };
	int ends[2];

	open_sdp_pair(kind, ends);
	for (int i = 0; i < 2; i++)
		messages[i].msg_hdr = (struct msghdr){ .msg_iov = &out[i], .msg_iovlen = 1 };
	CHECK(sendmmsg(ends[0], messages, 2, 0) == 2);
	for (int i = 0; i < 2; i++)
		messages[i].msg_hdr.msg_iov = &in[i];
	CHECK(recvmmsg(ends[1], messages, 2, 0, NULL) == 2 && !memcmp(got, "abcdef", 6));
}

/* With a length that the compiler cannot see, these are libc's __*_chk functions. */
static void fortified_calls(enum kind kind)
{
	volatile size_t one = 1;
	struct pollfd polled[1];
	char got[3][1];
	int ends[2];

	open_sdp_pair(kind, ends);
	CHECK(write(ends[0], "abc", 3) == 3);
	polled[0] = (struct pollfd){ .fd = ends[1], .events = POLLIN };
	CHECK(poll(polled, one, PATIENCE_MS) == 1 && ppoll(polled, one, NULL, NULL) == 1);
	CHECK(read(ends[1], got[0], one) == 1 && recv(ends[1], got[1], one, 0) == 1);
	CHECK(recvfrom(ends[1], got[2], one, 0, NULL, NULL) == 1 && !memcmp(got, "abc", 3));
}

static void options_that_need_the_kernel(enum kind kind)
{
	for (int way = 0; way < 2; way++) {
		uint64_t before;
		int ends[2];

		open_sdp_pair(kind, ends);
		put(ends[0], 0, 10);
		CHECK(way ? !ioctl(ends[1], FIOASYNC, &(int){ 0 })
			  : !setsockopt(ends[1], SOL_SOCKET, SO_RCVLOWAT, &(int){ 4 },
					sizeof(int)));
		expect(ends[1], 0, 10);
		before = kernel_bytes(ends[1]);
		put(ends[0], 10, 10);
		expect(ends[1], 10, 10);
		CHECK(kernel_bytes(ends[1]) == before + 10);
	}
}

static void addresses_with_the_sdp_family(enum kind kind)
{
	struct sockaddr_in address;
	int listener = open_listener(kind, &address), fd = open_socket(kind);

	address.sin_family = AF_INET_SDP;
	if (kind != NATIVE) {
		FAILS(connect(fd, &address, sizeof(address)), EAFNOSUPPORT);
		return;
	}
	CHECK(!connect(fd, &address, sizeof(address)));
	put(fd, 0, 10);
	expect(accept_one(kind, listener), 0, 10);
}

static const struct test_case stream_cases[] = {
	CASE(bulk_from_the_start),
	TCP_CASE(plain_peers),
	TCP_CASE(over_ipv6),
	CASE(connect_without_blocking),
	CASE(write_to_a_closed_peer),
	CASE(close_with_no_linger),
	CASE(urgent_data),
	CASE(send_a_file),
	CASE(through_a_pipe),
	CASE(through_stdio),
	CASE(other_ways_to_close),
	CASE(many_messages),
	CASE(fortified_calls),
	TCP_CASE(options_that_need_the_kernel),
	CASE(addresses_with_the_sdp_family),
	{ 0 },
};

static bool run(const struct test_case *test, enum kind kind)
{
	pid_t child;
	int status;

	note("%s on %s", test->name, kind_names[kind]);
	child = fork();
	if (!child) {
		/* Not alarm(), which cases use. */
		timer_t timer;

		CHECK(!timer_create(CLOCK_MONOTONIC, &(struct sigevent){ .sigev_signo = SIGKILL },
				    &timer));
		timer_settime(timer, 0, &(struct itimerspec){ .it_value = { 25, 0 } }, NULL);
		test->run(kind);
		exit(0);
	}
	CHECK(waitpid(child, &status, 0) == child);
	if (status)
		fprintf(stderr, "%s on %s: failed with status %#x\n", test->name, kind_names[kind],
			status);
	return !status;
}

/* Keeps connections open, and waits on one of them. */
static void idle(void)
{
	int ends[2];

	open_sdp_pair(NATIVE, ends);
	open_sdp_pair(MOVED, ends);
	expect_end(ends[0]);
}

/* Under a rule that fails a send. No byte may be skipped, and the stream must not seem to end. */
static int lose_the_queue_pair(void)
{
	char got[1000], want[sizeof(got)];
	uint64_t position = 0;
	ssize_t length = 1;
	int ends[2];

	open_sdp_pair(NATIVE, ends);
	for (unsigned round = 0; length > 0; round++) {
		CHECK(round < 1000);
		fill(want, position, sizeof(want));
		send(ends[0], want, sizeof(want), MSG_NOSIGNAL);
		length = recv(ends[1], got, sizeof(got), MSG_WAITALL);
		CHECK(length <= 0 || !memcmp(got, want, (size_t)length));
		position += sizeof(got);
	}
	FAILS(length, ECONNRESET);
	return 0;
}

int main(int argc, char **argv)
{
	const struct test_case *const lists[] = { stream_cases, waiting_cases, process_cases,
						  shared_cases, unseen_cases,  confined_cases,
						  NULL };
	unsigned ran = 0, failed = 0;

	if (argc == 2 && !strcmp(argv[1], "--idle"))
		idle();
	if (argc == 2 && !strcmp(argv[1], "--broken"))
		return lose_the_queue_pair();
	if (argc == 2 && !strcmp(argv[1], "--as-root")) {
		const struct test_case test = CASE(keep_capabilities);

		return geteuid() ? 77 : !run(&test, MOVED) || !run(&test, NATIVE);
	}
	for (size_t list = 0; lists[list]; list++) {
		for (const struct test_case *test = lists[list]; test->name; test++) {
			bool wanted = argc == 1;

			for (int i = 1; i < argc; i++)
				wanted |= !strcmp(argv[i], test->name);
			for (enum kind kind = KERNEL;
			     wanted && kind <= (test->only_tcp ? MOVED : NATIVE); kind++, ran++)
				failed += !run(test, kind);
		}
	}
	printf("%u of %u passed\n", ran - failed, ran);
	return failed || !ran;
}
