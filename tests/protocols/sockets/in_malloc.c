/* A signal handler that has interrupted malloc() makes socket calls. Neither they nor the threads
 * that they may wait for can then use the program's allocator. With -DCOMES_FIRST that is in the
 * executable, and a socket of each kind is made beforehand. */
#include "allocator.h"
#include "pairs.h"

#include <signal.h>
#include <sys/epoll.h>
#include <sys/select.h>

#ifndef COMES_FIRST
#define COMES_FIRST 0
#endif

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

static int ends[2];
static struct sockaddr_in address;

static void open_sdp(void)
{
	open_sdp_pair(NATIVE, ends);
}

static void open_tcp(void)
{
	open_sdp_pair(MOVED, ends);
}

static void open_unused_tcp(void)
{
	open_pair(MOVED, ends);
}

static void use_stream(void)
{
	int copy;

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

/* Enough to make it move, for which a thread must start. */
static void use_busily(void)
{
	for (int i = 0; i < 100; i++) {
		put(ends[i % 2], 0, 1);
		expect(ends[!(i % 2)], 0, 1);
	}
	use_stream();
}

static void open_rds(void)
{
	address = (struct sockaddr_in){ .sin_family = AF_INET,
					.sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
	ends[0] = socket(AF_RDS, SOCK_SEQPACKET, 0);
	OK(bind(ends[0], &address, sizeof(address)));
	OK(getsockname(ends[0], &address, &(socklen_t){ sizeof(address) }));
}

static void use_rds(void)
{
	CHECK_EQ(sendto(ends[0], bytes, SOME, 0, &address, sizeof(address)), SOME);
	wait_in_every_way(ends[0]);
	CHECK_EQ(recv(ends[0], bytes, BULK, 0), SOME);
	OK(close(ends[0]));
}

static const struct use {
	void (*open)(void), (*run)(void);
} uses[] = { { open_sdp, use_stream },
	     { open_rds, use_rds },
	     { open_unused_tcp, use_busily },
	     { open_tcp, use_stream } },
  *use;
static volatile sig_atomic_t has_run;

static void on_signal(int number)
{
	long before = allocator_calls;

	(void)number;
	use->open();
	use->run();
	CHECK_EQ(allocator_calls, before);
	has_run = true;
}

int main(void)
{
	OK(sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = on_signal }, NULL));
	for (size_t i = 0; i < sizeof(uses) / sizeof(uses[0]); i++) {
		void *volatile block;

		note("use %zu", i);
		use = &uses[i];
		if (COMES_FIRST)
			use->open();
		has_run = false;
		allocator_signal = SIGUSR1;
		block = malloc(1);
		CHECK(block && has_run);
		free(block);
	}
	return 0;
}
