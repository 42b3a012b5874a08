/* A signal handler that has interrupted malloc() makes socket calls. Neither they nor the threads
 * that they may wait for can then use the program's allocator. */
#include "allocator.h"
#include "pairs.h"

#include <signal.h>
#include <sys/epoll.h>
#include <sys/select.h>

enum { MANY = 300, BULK = 1 << 20 };

static char bytes[BULK];

static void wait_in_every_way(int fd)
{
	struct epoll_event event = { .events = EPOLLIN };
	struct pollfd many[MANY];
	int epoll = epoll_create1(0);
	fd_set set;

	for (int i = 0; i < MANY; i++)
		many[i] = (struct pollfd){ .fd = fd, .events = POLLIN };
	CHECK_EQ(poll(many, MANY, PATIENCE_MS), MANY);
	FD_ZERO(&set);
	FD_SET(fd, &set);
	CHECK_EQ(select(fd + 1, &set, NULL, NULL, NULL), 1);
	OK(epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event));
	CHECK_EQ(epoll_wait(epoll, &event, 1, PATIENCE_MS), 1);
	OK(close(epoll));
}

static void use_stream(enum kind kind)
{
	int ends[2], copy;

	open_sdp_pair(kind, ends);
	for (int round = 0; round < 4; round++) {
		ssize_t sent = send(ends[0], bytes, BULK, MSG_DONTWAIT);

		CHECK_GE(sent, 1);
		wait_in_every_way(ends[1]);
		CHECK_EQ(recv(ends[1], bytes, (size_t)sent, MSG_WAITALL), sent);
	}
	copy = dup(ends[0]);
	put(copy, 0, 100);
	OK(shutdown(copy, SHUT_WR));
	expect(ends[1], 0, 100);
	expect_end(ends[1]);
	OK(close(copy) || close(ends[0]) || close(ends[1]));
}

static void use_sdp(void)
{
	use_stream(NATIVE);
}

static void use_tcp(void)
{
	use_stream(MOVED);
}

static void use_rds(void)
{
	struct sockaddr_in address = { .sin_family = AF_INET,
				       .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
	int fd = socket(AF_RDS, SOCK_SEQPACKET, 0);

	OK(bind(fd, &address, sizeof(address)));
	OK(getsockname(fd, &address, &(socklen_t){ sizeof(address) }));
	CHECK_EQ(sendto(fd, bytes, SOME, 0, &address, sizeof(address)), SOME);
	wait_in_every_way(fd);
	CHECK_EQ(recv(fd, bytes, BULK, 0), SOME);
	OK(close(fd));
}

static void (*use)(void);
static volatile sig_atomic_t has_run;

static void on_signal(int number)
{
	long before = allocator_calls;

	(void)number;
	use();
	CHECK_EQ(allocator_calls, before);
	has_run = true;
}

int main(void)
{
	void (*const uses[])(void) = { use_sdp, use_rds, use_tcp };

	OK(sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = on_signal }, NULL));
	for (size_t i = 0; i < sizeof(uses) / sizeof(uses[0]); i++) {
		void *volatile block;

		note("use %zu", i);
		use = uses[i];
		has_run = false;
		allocator_signal = SIGUSR1;
		block = malloc(1);
		CHECK(block && has_run);
		free(block);
	}
	return 0;
}
