/* The cases of rds_calls in which processes fork, stop and end. */
#include "calls.h"

#include "base/thread.h"

#include <sys/epoll.h>
#include <sys/mman.h>

/* A failed assertion would carry a child on into the next case. */
static void expect_end(pid_t child, int expected)
{
	int status;

	CHECK_EQ(waitpid(child, &status, WUNTRACED), child);
	CHECK_EQ(status, expected);
}

static bool tells(int socket, const struct name *to, const char *text)
{
	return sendto(socket, text, strlen(text), 0, &to->any, to->size) == (ssize_t)strlen(text);
}

static bool hears(int socket, const char *text)
{
	return recv(socket, got, sizeof(got), 0) == (ssize_t)strlen(text) &&
	       !memcmp(got, text, strlen(text));
}

static bool can_bind(const struct name *name)
{
	int other = socket(AF_RDS, SOCK_SEQPACKET, 0), result;

	set_number(other, SOL_RDS, SO_RDS_TRANSPORT, RDS_TRANS_IB);
	result = bind(other, &name->any, name->size);
	CHECK(!result || errno == EADDRINUSE);
	close(other);
	return !result;
}

static void a_port_has_one_process(void)
{
	struct name own = own_name(fd), childs = name_of(host, 80);
	int other = socket(AF_RDS, SOCK_SEQPACKET, 0), status;
	pid_t child;

	if (!(child = fork())) {
		if (bind(other, &own.any, own.size) && errno == EADDRINUSE &&
		    !bind(other, &childs.any, childs.size))
			sendto(other, "mine", 4, 0, &own.any, own.size);
		pause();
	}
	hear("mine");
	FAILS(bind(other, &childs.any, childs.size), EADDRINUSE);
	kill(child, SIGKILL);
	CHECK_EQ(waitpid(child, &status, 0), child);
	CHECK_EQ(bind(other, &childs.any, childs.size), 0);
	close(other);
}

static void the_last_words_of_a_process_arrive(void)
{
	struct name own = own_name(fd);
	int status;

	if (!fork())
		exit(sendto(bound_socket(host, 0, MiB), sent, MiB, 0, &own.any, own.size) != MiB);
	CHECK_GE(wait(&status), 0);
	CHECK_EQ(status, 0);
	CHECK_EQ(recv(fd, got, MiB, 0), MiB);
}

/* It congests itself, so that no connection tells of its end. */
static void congestion_ends_with_its_process(void)
{
	struct name childs = name_of(host, 82);
	int status;

	if (!fork()) {
		int sink = bound_socket(host, 82, MiB);

		while (sendto(sink, sent, MiB, MSG_DONTWAIT, &childs.any, childs.size) == MiB)
			;
		raise(errno == ENOBUFS ? SIGKILL : SIGTERM);
	}
	CHECK_GE(wait(&status), 0);
	CHECK_EQ(status, SIGKILL);
	CHECK_EQ(sendto(fd, "lost", 4, 0, &childs.any, childs.size), 4);
}

/* All of it is sent before the receiver can say that it is congested. */
static void a_flood_is_held_back_and_not_lost(void)
{
	enum { COUNT = 80 };
	struct name childs = name_of(host, 81);
	int status;
	pid_t child;

	if (!(child = fork())) {
		int sink = bound_socket(host, 81, MiB);

		raise(SIGSTOP);
		usleep(200000); /* too short a nap only makes the flood smaller */
		for (int i = 0; i < COUNT; i++)
			if (recv(sink, got, MiB, 0) != MiB || got[0] != i)
				_exit(1);
		_exit(0);
	}
	CHECK_EQ(waitpid(child, &status, WUNTRACED), child);
	set_number(fd, SOL_SOCKET, SO_SNDBUF, COUNT * MiB);
	for (sent[0] = 0; sent[0] < COUNT; sent[0]++)
		CHECK_EQ(sendto(fd, sent, MiB, 0, &childs.any, childs.size), MiB);
	kill(child, SIGCONT);
	CHECK_EQ(waitpid(child, &status, 0), child);
	CHECK_EQ(status, 0);
}

static void *read_for_ever(void *socket)
{
	recv(*(int *)socket, got, 1, 0);
	return NULL;
}

/* Neither way closes the socket. */
static void last_words_arrive_from_an_open_socket(void)
{
	struct name own = own_name(fd);
	pthread_t reader;
	pid_t child;

	for (int execs = 0; execs < 2; execs++) {
		if (!(child = fork())) {
			int other = bound_socket(host, 0, MiB);

			CHECK(!anyv_thread_start(&reader, read_for_ever, &other));
			usleep(20000); /* too short a nap only makes the case easier */
			CHECK(sendto(other, sent, MiB, 0, &own.any, own.size) == MiB);
			if (execs)
				execlp("true", "true", NULL);
			exit(execs);
		}
		expect_end(child, 0);
		CHECK_EQ(recv(fd, got, MiB, 0), MiB);
	}
}

/* It is stopped for longer than a host would be given. */
static void a_closed_socket_waits_for_a_stopped_reader(void)
{
	struct name childs = name_of(host, 84);
	pid_t child;
	int other;

	if (!(child = fork())) {
		int sink = bound_socket(host, 84, MiB);

		raise(SIGSTOP);
		_exit(!hears(sink, "late"));
	}
	expect_end(child, W_STOPCODE(SIGSTOP));
	other = bound_socket(host, 0, MiB);
	CHECK(tells(other, &childs, "late"));
	close(other);
	usleep(1200000);
	kill(child, SIGCONT);
	expect_end(child, 0);
}

static void parent_and_child_take_turns(void)
{
	pid_t child;

	say("one");
	say("two");
	CHECK_EQ(recv(fd, got, 1, MSG_PEEK), 1);
	if (!(child = fork())) {
		CHECK(poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, PATIENCE_MS) == 1);
		CHECK(hears(fd, "one") && hears(fd, "two"));
		CHECK(tells(fd, &server, "three"));
		CHECK(poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, PATIENCE_MS) == 1);
		CHECK(hears(fd, "three") && tells(fd, &server, "four"));
		CHECK(!connect(fd, &server.any, server.size));
		exit(0);
	}
	expect_end(child, 0);
	hear("four");
	CHECK_EQ(send(fd, "five", 4, 0), 4);
	hear("five");
}

static void a_port_is_bound_until_its_last_holder_ends(void)
{
	int other = bound_socket(host, 0, MiB);
	struct name held = own_name(other), own = own_name(fd);
	pid_t child;

	if (!(child = fork())) {
		raise(SIGSTOP);
		CHECK(hears(other, "meanwhile") && tells(other, &own, "heard"));
		pause();
	}
	expect_end(child, W_STOPCODE(SIGSTOP));
	close(other);
	CHECK_NOT(can_bind(&held));
	CHECK(tells(fd, &held, "meanwhile"));
	kill(child, SIGCONT);
	hear("heard");
	kill(child, SIGKILL);
	expect_end(child, SIGKILL);
	CHECK(can_bind(&held));
}

static void each_message_goes_to_one_reader(void)
{
	enum { READERS = 3, COUNT = 600 };
	_Atomic char *counts =
		mmap(NULL, COUNT, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	pid_t children[READERS];

	for (int i = 0; i < READERS; i++) {
		if ((children[i] = fork()))
			continue;
		for (int last = -1, number; last < COUNT; last = number) {
			CHECK(recv(fd, &number, sizeof(number), MSG_TRUNC) == 1000);
			CHECK(number > last);
			if (number < COUNT)
				counts[number]++;
		}
		exit(0);
	}
	for (int number = 0; number < COUNT + READERS; number++) {
		memcpy(sent, &number, sizeof(number));
		CHECK_EQ(sendto(fd, sent, 1000, 0, &server.any, server.size), 1000);
	}
	for (int i = 0; i < READERS; i++)
		expect_end(children[i], 0);
	for (int number = 0; number < COUNT; number++)
		CHECK_EQ(counts[number], 1);
	munmap((void *)counts, COUNT);
}

/* The child has yet to make a call, so no link leads to the port. It reads, or is killed. */
static void congestion_of_a_childs_socket_ends(void)
{
	for (int reads = 0; reads < 2; reads++) {
		int sink = bound_socket(host, 0, SINK_BUFFER), count = 0;
		struct name held = own_name(sink);
		pid_t child = fork();

		if (!child) {
			raise(SIGSTOP);
			while (recv(sink, got, MiB, 0) == 4000)
				count++;
			_exit(count != SINK_BUFFER / 4000 + 1);
		}
		expect_end(child, W_STOPCODE(SIGSTOP));
		close(sink);
		while (sendto(fd, sent, 4000, MSG_DONTWAIT, &held.any, held.size) == 4000)
			CHECK_RANGE(++count, 1, SINK_BUFFER / 4000 + 1);
		CHECK_EQ(errno, ENOBUFS);
		kill(child, reads ? SIGCONT : SIGKILL);
		CHECK(tells(fd, &held, "last"));
		expect_end(child, reads ? 0 : SIGKILL);
	}
}

static void one_holder_at_a_time_has_regions(void)
{
	struct rds_free_mr_args region = { 0 };
	struct rds_get_mr_args args = { { (uintptr_t)sent, 5 }, (uintptr_t)&region.cookie, 0 };
	struct rds_iovec local = { (uintptr_t) "moved", 5 };
	struct rds_rdma_args write = { 0, { 0, 5 }, (uintptr_t)&local, 1, RDS_RDMA_READWRITE, 0 };
	int other = bound_socket(host, 0, MiB);
	struct name held = own_name(other), own = own_name(fd);
	pid_t child;

	if (!(child = fork())) {
		CHECK(send_with(other, &own, "mine", RDS_CMSG_RDMA_MAP, &args, sizeof(args), 0) ==
		      4);
		_exit(!hears(other, "written") || memcmp(sent, "moved", 5) != 0);
	}
	hear_control(SOL_RDS, RDS_CMSG_RDMA_DEST, &write.cookie, sizeof(write.cookie));
	FAILS(setsockopt(other, SOL_RDS, RDS_GET_MR, &args, sizeof(args)), EOPNOTSUPP);
	CHECK_EQ(send_with(fd, &held, "written", RDS_CMSG_RDMA_ARGS, &write, sizeof(write), 0), 7);
	expect_end(child, 0);
	CHECK_EQ(setsockopt(other, SOL_RDS, RDS_GET_MR, &args, sizeof(args)), 0);
	close(other);
}

/* The nap is many times the delay of an acknowledgement. */
static void die_after_an_answer(void)
{
	say("echo");
	hear("echo");
	usleep(200000);
	raise(SIGKILL);
}

static void die_before_acknowledging(void)
{
	int known = bound_socket(host, 83, MiB);

	CHECK(tells(known, &server, "old") && hears(known, "old"));
	raise(SIGKILL);
}

static void a_child_keeps_its_epoll_set(void)
{
	struct epoll_event event = { .events = EPOLLIN };
	struct name own = own_name(fd);
	int epoll = epoll_create1(0);
	pid_t child;

	CHECK_EQ(epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event), 0);
	if (!(child = fork()))
		_exit(epoll_wait(epoll, &event, 1, PATIENCE_MS) != 1 || !hears(fd, "wake"));
	usleep(10000);
	CHECK(tells(fd, &own, "wake"));
	expect_end(child, 0);
	close(epoll);
}

static void a_successor_hears_nothing_again(void)
{
	int known = bound_socket(host, 83, MiB);

	CHECK(tells(known, &server, "new") && hears(known, "new"));
}

/* Its port must be the first on the address, or an old message could come before it is bound. */
static int run_successor(void)
{
	const struct test cases[] = { TEST(a_successor_hears_nothing_again) };

	return RUN_TESTS(cases, NULL, NULL);
}

int run_process_group(const char *wanted)
{
	GROUP("processes", CASE(a_port_has_one_process), CASE(the_last_words_of_a_process_arrive),
	      CASE(last_words_arrive_from_an_open_socket), CASE(congestion_ends_with_its_process),
	      CASE(congestion_of_a_childs_socket_ends), CASE(one_holder_at_a_time_has_regions))
	GROUP("stopped", CASE(a_flood_is_held_back_and_not_lost),
	      CASE(a_closed_socket_waits_for_a_stopped_reader))
	GROUP("forks", CASE(parent_and_child_take_turns),
	      CASE(a_port_is_bound_until_its_last_holder_ends),
	      CASE(each_message_goes_to_one_reader), CASE(a_child_keeps_its_epoll_set))
	GROUP("killed", CASE(die_after_an_answer))
	GROUP("killed_at_once", CASE(die_before_acknowledging))
	return strcmp(wanted, "successor") ? -1 : run_successor();
}
