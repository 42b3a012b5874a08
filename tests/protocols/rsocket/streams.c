/* Stream rsockets, as a program sees them. SEED repeats the random transfers. */
#include "helpers.h"

#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/wait.h>
#include <time.h>

int repoll_create(int flags);
int repoll_ctl(int epfd, int op, int fd, struct epoll_event *event);
int repoll_wait(int epfd, struct epoll_event *events, int maxevents, int timeout);

static unsigned seed;

static unsigned below(unsigned limit)
{
	return (unsigned)rand_r(&seed) % limit;
}

static size_t count_threads(void)
{
	glob_t found;
	size_t count;

	OK(glob("/proc/self/task/*", 0, NULL, &found));
	count = found.gl_pathc;
	globfree(&found);
	return count;
}

/* Ours are close-on-exec, so none that was inherited is mistaken for one. */
static void loading_the_library_costs_nothing(void)
{
	CHECK_EQ(count_threads(), 1);
	for (int fd = 0; fd < FD_SETSIZE; fd++)
		CHECK(fcntl(fd, F_GETFD) <= 0);
}

static void ordinary_descriptors_need_no_thread(void)
{
	int ends[2];
	fd_set readable;

	OK(pipe(ends));
	FD_ZERO(&readable);
	FD_SET(ends[0], &readable);
	OK(rselect(ends[0] + 1, &readable, NULL, NULL, &(struct timeval){ .tv_usec = 1000 }));
	CHECK_EQ(await(ends[1], POLLOUT), POLLOUT);
	FAILS(rsend(ends[1], "x", 1, 0), EBADF);
	FAILS(rclose(ends[1]), EBADF);
	FAILS(rsocket(AF_UNIX, SOCK_STREAM, 0), EAFNOSUPPORT);
	FAILS(rsocket(AF_INET, SOCK_RAW, 0), ESOCKTNOSUPPORT);
	CHECK_EQ(count_threads(), 1);
	OK(close(ends[0]) || close(ends[1]));
}

static void random_sizes(int fd)
{
	set(fd, SOL_SOCKET, SO_SNDBUF, (int)below(1U << below(18)));
	set(fd, SOL_SOCKET, SO_RCVBUF, (int)below(1U << below(18)));
	set(fd, SOL_RDMA, RDMA_SQSIZE, (int)below(64));
	set(fd, SOL_RDMA, RDMA_RQSIZE, (int)below(64));
	set(fd, SOL_RDMA, RDMA_INLINE, (int)below(300));
}

enum { FLOW_SIZE = 300000 };

struct flow {
	int from, to;
	size_t sent, received;
};

static uint8_t pattern[FLOW_SIZE];

static void send_some(struct flow *flow, size_t length)
{
	size_t cut = below((unsigned)length + 1);
	struct iovec pieces[] = { { pattern + flow->sent, cut },
				  { pattern + flow->sent + cut, length - cut } };
	ssize_t moved = rsendmsg(flow->from, &(struct msghdr){ .msg_iov = pieces, .msg_iovlen = 2 },
				 MSG_DONTWAIT);

	CHECK(moved > 0 || errno == EAGAIN);
	flow->sent += moved > 0 ? (size_t)moved : 0;
}

static void receive_some(struct flow *flow, size_t length)
{
	static uint8_t bytes[FLOW_SIZE];
	int peek = below(4) ? 0 : MSG_PEEK;
	ssize_t moved = rrecv(flow->to, bytes, length, MSG_DONTWAIT | peek);

	CHECK(moved > 0 || (moved < 0 && errno == EAGAIN));
	if (moved < 0)
		return;
	CHECK_BYTES(bytes, pattern + flow->received, (size_t)moved);
	flow->received += peek ? 0 : (size_t)moved;
}

static void random_transfers_arrive_intact(void)
{
	for (size_t i = 0; i < sizeof(pattern); i++)
		pattern[i] = (uint8_t)below(256);
	for (int round = 0; round < 16; round++) {
		struct pair pair = connect_pair(random_sizes);
		struct flow flows[] = { { pair.client, pair.server, 0, 0 },
					{ pair.server, pair.client, 0, 0 } };
		unsigned send_bits = 6 + below(12), receive_bits = 8 + below(10);

		while (flows[0].received + flows[1].received < 2 * sizeof(pattern)) {
			struct flow *flow = &flows[below(2)];
			size_t length = 1 + below(1U << send_bits);

			if (below(2) && flow->sent < FLOW_SIZE)
				send_some(flow, ANYV_MIN(length, FLOW_SIZE - flow->sent));
			else
				receive_some(flow, 1 + below(1U << receive_bits));
		}
		close_pair(pair);
	}
}

/* More messages than 16 bits count, and far more than there are credits. */
static void small_writes_are_limited_by_bytes_alone(void)
{
	static char bytes[70000];
	struct pair pair = connect_pair(NULL);

	for (size_t i = 0; i < sizeof(bytes); i++)
		say(pair.client, "x");
	CHECK_EQ(rrecv(pair.server, bytes, sizeof(bytes), MSG_WAITALL), sizeof(bytes));
	close_pair(pair);
}

static void *send_pattern(void *fd)
{
	for (int i = 0; i < 8; i++)
		if (rwrite(*(int *)fd, pattern, sizeof(pattern)) != sizeof(pattern))
			abort();
	rclose(*(int *)fd);
	return NULL;
}

static void blocking_writes_outlive_the_close(void)
{
	static uint8_t bytes[FLOW_SIZE];
	struct pair pair = connect_pair(NULL);
	pthread_t writer;

	OK(pthread_create(&writer, NULL, send_pattern, &pair.client));
	for (int i = 0; i < 8; i++) {
		CHECK_EQ(rrecv(pair.server, bytes, FLOW_SIZE, MSG_WAITALL), FLOW_SIZE);
		CHECK_BYTES(bytes, pattern, FLOW_SIZE);
	}
	hear_end(pair.server);
	FAILS(rsend(pair.server, "x", 1, 0), EPIPE);
	OK(pthread_join(writer, NULL));
	OK(rclose(pair.server));
}

static void half_close_leaves_the_other_way_open(void)
{
	struct pair pair = connect_pair(NULL);
	char first[2], second[6];

	say(pair.client, "question");
	OK(rshutdown(pair.client, SHUT_WR));
	FAILS(rsend(pair.client, "x", 1, 0), EPIPE);
	CHECK_EQ(await(pair.server, POLLRDHUP), POLLRDHUP);
	CHECK_EQ(rreadv(pair.server, (struct iovec[]){ { first, 2 }, { second, 6 } }, 2), 8);
	CHECK_BYTES(second, "estion", 6);
	hear_end(pair.server);
	CHECK_EQ(rwritev(pair.server, (struct iovec[]){ { "ans", 3 }, { "wer", 3 } }, 2), 6);
	OK(rshutdown(pair.server, SHUT_WR));
	CHECK_EQ(await(pair.client, 0), POLLHUP);
	hear(pair.client, "answer");
	hear_end(pair.client);
	close_pair(pair);
}

static void a_refused_socket_can_connect_again(void)
{
	struct sockaddr_in address, seen, own;
	int listener = bound(SOCK_STREAM, &address), server;
	int client = rsocket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
	struct sockaddr_in nobody = loopback(htons(7));

	FAILS(rrecv(client, &seen, 1, 0), ENOTCONN);
	FAILS(rconnect(client, (struct sockaddr *)&nobody, sizeof(nobody)), EINPROGRESS);
	CHECK(await(client, POLLOUT) & POLLERR);
	CHECK_EQ(get(client, SOL_SOCKET, SO_ERROR), ECONNREFUSED);

	OK(rlisten(listener, 0));
	OK(rfcntl(listener, F_SETFL, O_NONBLOCK));
	FAILS(raccept(listener, NULL, NULL), EAGAIN);
	FAILS(rconnect(client, (struct sockaddr *)&address, sizeof(address)), EINPROGRESS);
	CHECK_EQ(await(client, POLLOUT), POLLOUT);
	FAILS(rconnect(client, (struct sockaddr *)&address, sizeof(address)), EISCONN);
	CHECK_EQ(await(listener, POLLIN), POLLIN);
	server = raccept(listener, (struct sockaddr *)&seen, &(socklen_t){ sizeof(seen) });
	OK(rgetsockname(client, (struct sockaddr *)&own, &(socklen_t){ sizeof(own) }));
	CHECK_BYTES(&seen, &own, offsetof(struct sockaddr_in, sin_zero));
	OK(rgetpeername(client, (struct sockaddr *)&seen, &(socklen_t){ sizeof(seen) }));
	CHECK_BYTES(&seen, &address, offsetof(struct sockaddr_in, sin_zero));
	OK(rclose(listener));
	close_pair((struct pair){ client, server });
}

static void a_listener_takes_its_waiting_connections_with_it(void)
{
	struct sockaddr_in address;
	int listener = bound(SOCK_STREAM, &address), client = rsocket(AF_INET, SOCK_STREAM, 0);

	FAILS(rbind(client, (struct sockaddr *)&address, sizeof(address)), EADDRINUSE);
	OK(rlisten(listener, 1));
	OK(rconnect(client, (struct sockaddr *)&address, sizeof(address)));
	await(listener, POLLIN);
	OK(rclose(listener));
	FAILS(rrecv(client, &(char){ 0 }, 1, 0), ECONNRESET);
	OK(rclose(client));
}

static void an_ipv6_listener_takes_ipv4(void)
{
	int listener = rsocket(AF_INET6, SOCK_STREAM, 0);
	struct pair pair = { .client = rsocket(AF_INET, SOCK_STREAM, 0) };
	struct sockaddr_in6 name;
	struct sockaddr_in address;

	OK(rlisten(listener, 1));
	OK(rgetsockname(listener, (struct sockaddr *)&name, &(socklen_t){ sizeof(name) }));
	address = loopback(name.sin6_port);
	OK(rconnect(pair.client, (struct sockaddr *)&address, sizeof(address)));
	pair.server = raccept(listener, (struct sockaddr *)&name, &(socklen_t){ sizeof(name) });
	CHECK(name.sin6_family == AF_INET6 && IN6_IS_ADDR_V4MAPPED(&name.sin6_addr));
	OK(rclose(listener));
	close_pair(pair);
}

static void chosen_options(int fd)
{
	set(fd, SOL_RDMA, RDMA_SQSIZE, 100);
	set(fd, SOL_RDMA, RDMA_RQSIZE, 1);
	set(fd, SOL_RDMA, RDMA_IOMAPSIZE, 129);
	set(fd, SOL_SOCKET, SO_RCVBUF, 10000);
	set(fd, IPPROTO_TCP, TCP_NODELAY, 7);
	set(fd, IPPROTO_IP, IP_TOS, 0x20);
}

static void options_are_inherited_and_then_fixed(void)
{
	struct pair pair = connect_pair(chosen_options);
	struct ibv_path_data path;
	socklen_t length = sizeof(path);

	CHECK_EQ(get(pair.server, SOL_RDMA, RDMA_SQSIZE), 100);
	CHECK_EQ(get(pair.server, SOL_RDMA, RDMA_RQSIZE), 16);
	CHECK_EQ(get(pair.server, SOL_RDMA, RDMA_IOMAPSIZE), 256);
	CHECK_EQ(get(pair.server, IPPROTO_TCP, TCP_NODELAY), 1);
	set(pair.server, SOL_SOCKET, SO_RCVBUF, 1 << 20);
	CHECK_EQ(get(pair.server, SOL_SOCKET, SO_RCVBUF), 20000);
	FAILS(rsetsockopt(pair.server, SOL_RDMA, RDMA_SQSIZE, &length, sizeof(int)), EINVAL);
	FAILS(rsetsockopt(pair.server, SOL_RDMA, 99, &length, sizeof(int)), ENOPROTOOPT);
	OK(rgetsockopt(pair.client, SOL_RDMA, RDMA_ROUTE, &path, &length));
	CHECK_EQ(length, sizeof(path));
	CHECK_EQ(get(pair.client, IPPROTO_TCP, TCP_MAXSEG), 128 << (path.path.mtu & 0x3f));
	close_pair(pair);
}

static void a_route_can_be_given(void)
{
	struct pair pair = connect_pair(NULL);
	struct sockaddr_in address;
	int listener = bound(SOCK_STREAM, &address), client = rsocket(AF_INET, SOCK_STREAM, 0);
	struct ibv_path_data path;

	OK(rgetsockopt(pair.client, SOL_RDMA, RDMA_ROUTE, &path, &(socklen_t){ sizeof(path) }));
	path.path.mtu = (path.path.mtu & 0xc0) | IBV_MTU_512;
	OK(rsetsockopt(client, SOL_RDMA, RDMA_ROUTE, &path, sizeof(path)));
	OK(rlisten(listener, 1));
	OK(rconnect(client, (struct sockaddr *)&address, sizeof(address)));
	CHECK_EQ(get(client, IPPROTO_TCP, TCP_MAXSEG), 512);
	close_pair((struct pair){ client, listener });
	close_pair(pair);
}

static void two_mappings(int fd)
{
	set(fd, SOL_RDMA, RDMA_IOMAPSIZE, 2);
}

static void mapped_writes_precede_later_data(void)
{
	static uint8_t low[200000], high[FLOW_SIZE - sizeof(low)];
	struct pair pair = connect_pair(two_mappings);

	CHECK_EQ(riomap(pair.server, low, sizeof(low), PROT_WRITE, 0, 50), 50);
	CHECK_EQ(riomap(pair.server, high, sizeof(high), PROT_WRITE, 0, 200050), 200050);
	FAILS(riomap(pair.server, high, 1, PROT_WRITE, 0, 0), ENOMEM);
	FAILS(riomap(pair.server, high, 1, PROT_EXEC, 0, 0), EINVAL);
	CHECK_EQ(riomap(pair.client, pattern, 9, PROT_NONE, 0, -1), (uintptr_t)pattern);
	say(pair.server, "mapped");
	hear(pair.client, "mapped");
	FAILS(riowrite(pair.client, pattern, 1, 49, 0), EINVAL);
	CHECK_EQ(riowrite(pair.client, pattern, FLOW_SIZE, 50, 0), FLOW_SIZE);
	CHECK_EQ(riowrite(pair.client, pattern + FLOW_SIZE - 2, 9, FLOW_SIZE + 48, 0), 2);
	say(pair.client, "written");
	hear(pair.server, "written");
	CHECK_BYTES(low, pattern, sizeof(low));
	CHECK_BYTES(high, pattern + sizeof(low), sizeof(high));

	/* Far more changes than there are credits. */
	for (int i = 0; i < 1000; i++) {
		OK(riounmap(pair.server, low, sizeof(low)));
		CHECK_EQ(riomap(pair.server, low, sizeof(low), PROT_WRITE, 0, i % 9), i % 9);
	}
	OK(riounmap(pair.server, high, sizeof(high)));
	FAILS(riounmap(pair.server, high, sizeof(high)), EINVAL);
	say(pair.server, "unmapped");
	hear(pair.client, "unmapped");
	FAILS(riowrite(pair.client, pattern, 1, 200050, 0), EINVAL);
	OK(rclose(pair.client));
	hear_end(pair.server);
	OK(riounmap(pair.server, low, sizeof(low)));
	OK(rclose(pair.server));
}

static void waiting_mixes_both_kinds_of_descriptor(void)
{
	struct pair pair = connect_pair(NULL);
	int ends[2], epoll = repoll_create(0);
	struct epoll_event events[2];
	fd_set readable;

	OK(rclose(repoll_create(0)));
	OK(pipe(ends));
	OK(repoll_ctl(epoll, EPOLL_CTL_ADD, ends[0],
		      &(struct epoll_event){ EPOLLIN, { .u64 = 1 } }));
	OK(repoll_ctl(epoll, EPOLL_CTL_ADD, pair.server,
		      &(struct epoll_event){ EPOLLIN, { .u64 = 2 } }));
	OK(repoll_wait(epoll, events, 2, 1));
	say(pair.client, "x");
	CHECK_EQ(repoll_wait(epoll, events, 2, PATIENCE_MS), 1);
	CHECK_EQ(events[0].data.u64, 2);
	CHECK_EQ(write(ends[1], "x", 1), 1);
	FD_ZERO(&readable);
	FD_SET(ends[0], &readable);
	FD_SET(pair.client, &readable);
	FD_SET(pair.server, &readable);
	CHECK_EQ(rselect(FD_SETSIZE, &readable, NULL, NULL, NULL), 2);
	CHECK_NOT(FD_ISSET(pair.client, &readable));
	OK(rclose(epoll) || close(ends[0]) || close(ends[1]));
	close_pair(pair);
}

static void a_child_connects_and_exits_without_closing(void)
{
	struct pair parents = connect_pair(NULL);
	struct sockaddr_in address;
	int listener = bound(SOCK_STREAM, &address), fd = rsocket(AF_INET, SOCK_STREAM, 0), status;
	pid_t child;

	OK(rlisten(listener, 1));
	say(parents.client, "still here");
	OK(fflush(NULL));
	child = fork();
	if (!child)
		exit(rclose(parents.server) ||
		     rconnect(fd, (struct sockaddr *)&address, sizeof(address)) ||
		     rsend(fd, "last words", 10, 0) != 10);
	CHECK(waitpid(child, &status, 0) == child && status == 0);
	OK(rclose(fd));
	fd = raccept(listener, NULL, NULL);
	hear(fd, "last words");
	hear_end(fd);
	hear(parents.server, "still here");
	close_pair((struct pair){ fd, listener });
	close_pair(parents);
}

static bool has_sent_in_all(const char *bytes)
{
	char command[PATH_MAX + 200];

	snprintf(command, sizeof(command),
		 "'%s' ps --json | jq -e '.processes[] | select(.pid == %d) | "
		 ".meters.rsocket.sent_bytes == %s'",
		 LAUNCHER, getpid(), bytes);
	return !system(command); // NOLINT(cert-env33-c)
}

static void a_child_counts_from_zero(void)
{
	struct pair pair = connect_pair(NULL);
	int status;
	pid_t child;

	say(pair.client, "the parent's");
	OK(fflush(NULL));
	child = fork();
	if (!child) {
		say(connect_pair(NULL).client, "own");
		_exit(!has_sent_in_all("3"));
	}
	CHECK(waitpid(child, &status, 0) == child && status == 0);
	close_pair(pair);
}

static void stream_to(const struct sockaddr_in *address)
{
	int fd = rsocket(AF_INET, SOCK_STREAM, 0);

	if (rconnect(fd, (const struct sockaddr *)address, sizeof(*address)) ||
	    rsend(fd, pattern, FLOW_SIZE, 0) != FLOW_SIZE || rclose(fd))
		_exit(1);
}

static void a_close_has_delivered_everything(void)
{
	static uint8_t bytes[FLOW_SIZE + 1];
	struct sockaddr_in address;
	int listener = bound(SOCK_STREAM, &address), fd, status;
	pid_t child;

	OK(rlisten(listener, 1));
	child = fork();
	if (!child) {
		stream_to(&address);
		_exit(0);
	}
	fd = raccept(listener, NULL, NULL);
	CHECK_EQ(rrecv(fd, bytes, sizeof(bytes), MSG_WAITALL), FLOW_SIZE);
	hear_end(fd);
	CHECK(waitpid(child, &status, 0) == child && status == 0);
	close_pair((struct pair){ fd, listener });
}

/* The first stands for one of the library thread's, and the second for librspreload.so's. */
static void a_number_is_above_one_just_opened(void)
{
	int brief = dup(STDERR_FILENO), opened = dup(STDERR_FILENO), fd;

	OK(close(brief));
	fd = rsocket(AF_INET, SOCK_STREAM, 0);
	CHECK_GE(fd, opened + 1);
	OK(rclose(fd) || close(opened));
}

static void *read_for_ever(void *fd)
{
	rrecv(*(int *)fd, &(char){ 0 }, 1, 0);
	return NULL;
}

/* More than the device holds for a stopped process. */
enum { LAST_WORDS = 1 << 20 };
static uint8_t words[LAST_WORDS + 1];

static void exit_beside_a_reader(const struct sockaddr_in *address, pid_t peer, int tell)
{
	int fd = rsocket(AF_INET, SOCK_STREAM, 0);
	ssize_t sent;
	pthread_t reader;

	set(fd, SOL_SOCKET, SO_SNDBUF, 8 * LAST_WORDS);
	OK(rconnect(fd, (const struct sockaddr *)address, sizeof(*address)));
	hear(fd, "go");
	OK(pthread_create(&reader, NULL, read_for_ever, &fd));
	OK(kill(peer, SIGSTOP));
	usleep(10000);
	CHECK_GE(sent = rsend(fd, words, LAST_WORDS, MSG_DONTWAIT), 1);
	CHECK_EQ(write(tell, &sent, sizeof(sent)), sizeof(sent));
	raise(SIGSTOP);
	exit(0);
}

static void exit_delivers_from_a_socket_in_use(void)
{
	struct sockaddr_in address;
	int told[2], status;
	pid_t reader, writer;

	OK(pipe(told));
	OK(fflush(NULL));
	if (!(reader = fork())) {
		int fd = bound(SOCK_STREAM, &address);
		ssize_t sent, got;

		set(fd, SOL_SOCKET, SO_RCVBUF, 8 * LAST_WORDS);
		OK(rlisten(fd, 1));
		CHECK_EQ(write(told[1], &address, sizeof(address)), sizeof(address));
		say(fd = raccept(fd, NULL, NULL), "go");
		got = rrecv(fd, words, sizeof(words), MSG_WAITALL);
		_exit(read(told[0], &sent, sizeof(sent)) < 0 || got != sent ||
		      rrecv(fd, words, 1, 0));
	}
	CHECK_EQ(read(told[0], &address, sizeof(address)), sizeof(address));
	if (!(writer = fork()))
		exit_beside_a_reader(&address, reader, told[1]);
	CHECK(waitpid(writer, NULL, WUNTRACED) == writer && !kill(writer, SIGCONT));
	usleep(50000);
	OK(kill(reader, SIGCONT));
	CHECK(waitpid(reader, &status, 0) == reader && status == 0);
	CHECK(waitpid(writer, &status, 0) == writer && status == 0);
	OK(close(told[0]) | close(told[1]));
}

/* It closes at each step of the handshake in turn. */
static void a_closing_listener_refuses_or_resets(void)
{
	for (int round = 0; round < 100; round++) {
		struct sockaddr_in address;
		int listener = bound(SOCK_STREAM, &address);
		int client = rsocket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0), error;

		OK(rlisten(listener, 1));
		FAILS(rconnect(client, (struct sockaddr *)&address, sizeof(address)), EINPROGRESS);
		for (int step = 0; step < round % 10; step++)
			rpoll(&(struct pollfd){ client, POLLIN, 0 }, 1, 0);
		OK(rclose(listener));
		await(client, POLLIN);
		error = get(client, SOL_SOCKET, SO_ERROR);
		CHECK_EQ(error == ECONNRESET ? ECONNREFUSED : error, ECONNREFUSED);
		OK(rclose(client));
	}
}

int main(void)
{
	const struct test tests[] = {
		TEST(loading_the_library_costs_nothing),
		TEST(ordinary_descriptors_need_no_thread),
		TEST(random_transfers_arrive_intact),
		TEST(small_writes_are_limited_by_bytes_alone),
		TEST(blocking_writes_outlive_the_close),
		TEST(half_close_leaves_the_other_way_open),
		TEST(a_refused_socket_can_connect_again),
		TEST(a_listener_takes_its_waiting_connections_with_it),
		TEST(an_ipv6_listener_takes_ipv4),
		TEST(options_are_inherited_and_then_fixed),
		TEST(a_route_can_be_given),
		TEST(mapped_writes_precede_later_data),
		TEST(waiting_mixes_both_kinds_of_descriptor),
		TEST(a_child_connects_and_exits_without_closing),
		TEST(a_child_counts_from_zero),
		TEST(a_number_is_above_one_just_opened),
		TEST(a_close_has_delivered_everything),
		TEST(exit_delivers_from_a_socket_in_use),
		TEST(a_closing_listener_refuses_or_resets),
	};
	const char *given = getenv("SEED");

	seed = (unsigned)(given ? strtol(given, NULL, 10) : time(NULL));
	printf("SEED=%u\n", seed);
	return RUN_TESTS(tests, NULL, NULL);
}
