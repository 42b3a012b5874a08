/* abrupt [PATTERN]: writers that are killed, on AF_INET_SDP or, with -DRSOCKET, on rsockets. */
#include "harness/check.h"

#include <netinet/in.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#ifdef RSOCKET
#include <rdma/rsocket.h>
#define CALL(name) r##name
#define FAMILY AF_INET
#else
#define CALL(name) name
#define FAMILY 27
#endif

enum { CONNECTIONS = 48, PERIOD = 251, LONGEST = 1 << 20 };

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

int main(int argc, char **argv)
{
	const struct test tests[] = {
		TEST(long_writes_outlive_their_writer),
		TEST(short_writes_outlive_their_writer),
		TEST(blocking_writes_outlive_their_writer),
	};

	shared = mmap(NULL, sizeof(*shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1,
		      0);
	CHECK(shared != MAP_FAILED);
	for (size_t i = 0; i < sizeof(pattern); i++)
		pattern[i] = (uint8_t)(i % PERIOD);
	test_filter = argc > 1 ? argv[1] : NULL;
	return RUN_TESTS(tests, NULL, NULL);
}
