/* Cases in which a shared or ending SDP socket must still behave as TCP's does. */
#include "pairs.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/uio.h>

/* More than any buffer holds. */
static char written[12 << 20], received[sizeof(written)];

static void *write_in_one_call(void *fd)
{
	CHECK(write(*(int *)fd, written, sizeof(written)) == sizeof(written));
	return NULL;
}

static void *read_in_one_call(void *fd)
{
	CHECK(recv(*(int *)fd, received, sizeof(received), MSG_WAITALL) == sizeof(received));
	return NULL;
}

static void fork_cuts_no_call_short(enum kind kind)
{
	pthread_t writer, reader;
	int out[2], in[2];

	open_pair(kind, out);
	open_pair(kind, in);
	fill(written, 0, sizeof(written));
	CHECK(!pthread_create(&writer, NULL, write_in_one_call, &out[0]));
	CHECK(!pthread_create(&reader, NULL, read_in_one_call, &in[1]));
	put(in[0], 0, 100);
	await_events(out[1], POLLIN);
	usleep(10000);
	fork_briefly();
	CHECK(write(in[0], written + 100, sizeof(written) - 100) == sizeof(written) - 100);
	CHECK(!pthread_join(reader, NULL) && !memcmp(received, written, sizeof(written)));
	memset(received, 0, sizeof(received));
	read_in_one_call(&out[1]);
	CHECK(!pthread_join(writer, NULL) && !memcmp(received, written, sizeof(written)));
}

static void unread_bytes_reset_after_a_fork(enum kind kind)
{
	int ends[2];

	open_pair(kind, ends);
	fork_briefly();
	put(ends[0], 0, 10);
	await_events(ends[1], POLLIN);
	CHECK(!close(ends[1]));
	FAILS(read(ends[0], &(char){ 0 }, 1), ECONNRESET);
}

static void input_stays_readable_across_a_fork(enum kind kind)
{
	int ends[2], count;

	open_pair(kind, ends);
	put(ends[0], 0, 10);
	await_events(ends[1], POLLIN);
	fork_briefly();
	CHECK(!ioctl(ends[1], FIONREAD, &count) && count == 10);
}

static atomic_uint sends;

static void *send_for_ever(void *fd)
{
	for (;; sends++)
		OK(send(*(int *)fd, "", 0, 0));
	return fd;
}

static void dup2_takes_one_step(enum kind kind)
{
	pthread_t thread;
	int ends[2], copy;

	open_pair(kind, ends);
	copy = dup(ends[0]);
	thread = start_cancellable(send_for_ever, &copy);
	for (int i = 0; i < 5000 || sends < 5000; i++)
		CHECK(dup2(ends[i % 2], copy) == copy);
	CHECK(!pthread_cancel(thread) && !pthread_join(thread, NULL));
}

static void set_no_linger(int fd, bool on)
{
	CHECK(!setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){ on, 0 },
			  sizeof(struct linger)));
}

static void no_linger_resets_after_a_fork(enum kind kind)
{
	int before[2], in_child[2], undone[2], shut[2], heir[2];
	struct sockaddr_in address;
	int listener = open_listener(kind, &address);
	pid_t child;

	open_pair(kind, before);
	open_pair(kind, in_child);
	open_pair(kind, undone);
	open_pair(kind, shut);
	set_no_linger(before[0], true);
	set_no_linger(undone[0], true);
	set_no_linger(shut[0], true);
	set_no_linger(listener, true);
	if (!(child = fork())) {
		set_no_linger(in_child[0], true);
		_exit(0);
	}
	await_child(child);
	heir[1] = open_socket(kind);
	CHECK(!connect(heir[1], &address, sizeof(address)));
	heir[0] = accept_one(kind, listener);
	set_no_linger(undone[0], false);
	CHECK(!shutdown(shut[0], SHUT_RDWR));
	CHECK(!close(before[0]) && !close(in_child[0]) && !close(undone[0]) && !close(heir[0]));
	FAILS(read(before[1], &(char){ 0 }, 1), ECONNRESET);
	FAILS(read(in_child[1], &(char){ 0 }, 1), ECONNRESET);
	FAILS(read(heir[1], &(char){ 0 }, 1), ECONNRESET);
	expect_end(undone[1]);
	expect_end(shut[1]);
}

static void addresses_are_ignored_after_a_fork(enum kind kind)
{
	struct sockaddr_in address = { .sin_family = AF_INET };
	struct mmsghdr message = { .msg_hdr = { .msg_name = &address,
						.msg_namelen = sizeof(address),
						.msg_iov = &(struct iovec){ "bc", 2 },
						.msg_iovlen = 1 } };
	char got[5];
	int ends[2];

	open_pair(kind, ends);
	CHECK(!getpeername(ends[0], &address, &(socklen_t){ sizeof(address) }));
	fork_briefly();
	CHECK(sendto(ends[0], "a", 1, 0, &address, sizeof(address)) == 1);
	CHECK(sendmsg(ends[0], &message.msg_hdr, 0) == 2);
	CHECK(sendmmsg(ends[0], &message, 1, 0) == 1 && message.msg_len == 2);
	CHECK(recv(ends[1], got, 5, MSG_WAITALL) == 5 && !memcmp(got, "abcbc", 5));
}

static void waiting_for_all_keeps_a_reset(enum kind kind)
{
	struct msghdr message = { .msg_iov = &(struct iovec){ received, 20 }, .msg_iovlen = 1 };

	for (int way = 0; way < 3; way++) {
		int ends[2];

		open_pair(kind, ends);
		fork_briefly();
		put(ends[0], 0, 10);
		put(ends[1], 0, 10);
		await_events(ends[0], POLLIN);
		await_events(ends[1], POLLIN);
		CHECK(!close(ends[0]));
		CHECK((way == 0	  ? recv(ends[1], received, 20, MSG_WAITALL)
		       : way == 1 ? recvfrom(ends[1], received, 20, MSG_WAITALL, NULL, NULL)
				  : recvmsg(ends[1], &message, MSG_WAITALL)) == 10);
		FAILS(read(ends[1], received, 1), ECONNRESET);
		CHECK(recvfrom(ends[1], received, 20, MSG_WAITALL, NULL, NULL) == 0);
	}
}

/* Neither end reads, so only a reset can end the second writer's call. */
static void a_closed_writer_holds_up_no_other(enum kind kind)
{
	int ends[2];

	open_pair(kind, ends);
	fork_briefly();
	do
		while (send(ends[0], written, 1 << 16, MSG_DONTWAIT) > 0)
			continue;
	while (poll(&(struct pollfd){ ends[0], POLLOUT, 0 }, 1, 30));
	CHECK(!close(ends[0]));
	while (send(ends[1], written, 1 << 16, MSG_NOSIGNAL) > 0)
		continue;
	CHECK(errno == ECONNRESET || errno == EPIPE);
}

static void close_cuts_no_write_short(enum kind kind)
{
	pthread_t writer;
	int ends[2];

	open_pair(kind, ends);
	fork_briefly();
	fill(written, 0, sizeof(written));
	OK(pthread_create(&writer, NULL, write_in_one_call, &ends[0]));
	await_events(ends[1], POLLIN);
	usleep(100000); /* until it has blocked */
	OK(close(ends[0]));
	read_in_one_call(&ends[1]);
	CHECK(!pthread_join(writer, NULL) && !memcmp(received, written, sizeof(written)));
	expect_end(ends[1]);
}

static void *write_when_cancelled(void *fd)
{
	OK(pthread_cancel(pthread_self()));
	(void)!write(*(int *)fd, "", 1);
	return NULL;
}

static void a_shared_socket_keeps_the_rules_of_its_calls(enum kind kind)
{
	struct iovec piece = { written, SOME };
	void *result;
	int ends[2];

	open_pair(kind, ends);
	fork_briefly();
	OK(pthread_join(start_cancellable(write_when_cancelled, &ends[0]), &result));
	CHECK(result == PTHREAD_CANCELED);
	FAILS(recv(ends[1], received, 1, MSG_DONTWAIT), EAGAIN);
	while (pwritev2(ends[0], &piece, 1, -1, RWF_NOWAIT) > 0)
		continue;
	CHECK_EQ(errno, EAGAIN);
}

/* Each writer's bytes count up, and their top bit tells whose they are. */
static void write_on_edges(int fd, int top_bit)
{
	struct epoll_event event = { .events = EPOLLOUT | EPOLLET };
	int epoll = epoll_create1(0);

	for (size_t i = 0; i < sizeof(written); i++)
		written[i] = (char)(top_bit | (int)(i % 127));
	OK(epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event));
	for (size_t done = 0, size = 1; done < sizeof(written) / 2; size = size * 7 % 99991) {
		size_t wanted =
			size < sizeof(written) / 2 - done ? size : sizeof(written) / 2 - done;
		ssize_t sent = send(fd, written + done, wanted, MSG_DONTWAIT);

		CHECK(sent > 0 || errno == EAGAIN);
		done += sent < 0 ? 0 : (size_t)sent;
		if (sent < (ssize_t)wanted)
			CHECK_EQ(epoll_wait(epoll, &event, 1, PATIENCE_MS), 1);
	}
}

static void read_two_writers_slowly(int fd)
{
	size_t counts[2] = { 0 };

	OK(setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &(int){ SOME }, sizeof(int)));
	for (ssize_t got; (got = read(fd, received, 4 * SOME)); usleep(500)) {
		CHECK_GE(got, 1);
		for (ssize_t i = 0; i < got; i++)
			CHECK_EQ(received[i] & 127, counts[received[i] >> 7 & 1]++ % 127);
	}
	CHECK(counts[0] == sizeof(written) / 2 && counts[1] == counts[0]);
}

static void two_processes_fill_a_socket(enum kind kind)
{
	pid_t reader, other;
	int fd = with_client(kind, read_two_writers_slowly, &reader);

	other = fork();
	write_on_edges(fd, other ? 0 : 128);
	if (!other)
		exit(0);
	await_child(other);
	OK(close(fd));
	await_child(reader);
}

static void *read_for_ever(void *fd)
{
	(void)!read(*(int *)fd, &(char){ 0 }, 1);
	_exit(1);
}

static void *poll_for_ever(void *fd)
{
	while (poll(&(struct pollfd){ *(int *)fd, POLLIN, 0 }, 1, -1) < 0 && errno == EINTR)
		continue;
	_exit(1);
}

static void exit_beside_readers(int fd)
{
	pthread_t thread;

	fork_briefly();
	CHECK(!pthread_create(&thread, NULL, read_for_ever, &fd));
	CHECK(!pthread_create(&thread, NULL, poll_for_ever, &fd));
	usleep(10000);
	put(fd, 0, SOME);
	exit(0);
}

static void exit_waits_for_no_reader(enum kind kind)
{
	pid_t client;
	int fd = with_client(kind, exit_beside_readers, &client);

	expect(fd, 0, SOME);
	expect_end(fd);
	await_child(client);
}

static void write_between_execs(int fd)
{
	CHECK(!fcntl(fd, F_SETFD, FD_CLOEXEC));
	put(fd, 0, 10);
	FAILS(execl("/", "/", (char *)NULL), EACCES);
	put(fd, 10, SOME);
	execlp("true", "true", (char *)NULL);
}

static void exec_with_bytes_unread(int fd)
{
	CHECK(!fcntl(fd, F_SETFD, FD_CLOEXEC));
	await_events(fd, POLLIN);
	execlp("true", "true", (char *)NULL);
}

static void exec_closes_as_close_does(enum kind kind)
{
	pid_t client;
	int fd = with_client(kind, write_between_execs, &client);

	expect(fd, 0, 10 + SOME);
	expect_end(fd);
	await_child(client);
	CHECK(!close(fd));
	fd = with_client(kind, exec_with_bytes_unread, &client);
	put(fd, 0, 10);
	FAILS(read(fd, &(char){ 0 }, 1), ECONNRESET);
	await_child(client);
}

static void *write_bytes(void *fd)
{
	for (;; sends++)
		put(*(int *)fd, sends, 1);
	return fd;
}

static void exec_beside_a_writer(int fd)
{
	pthread_t thread;

	OK(fcntl(fd, F_SETFD, FD_CLOEXEC));
	OK(pthread_create(&thread, NULL, write_bytes, &fd));
	while (sends < 100)
		usleep(100);
	execlp("true", "true", (char *)NULL);
}

static void exec_stops_other_writers(enum kind kind)
{
	pid_t client;
	int fd = with_client(kind, exec_beside_a_writer, &client);
	ssize_t got = recv(fd, received, sizeof(received), MSG_WAITALL);

	CHECK(got >= 100);
	fill(written, 0, (size_t)got);
	CHECK(!memcmp(received, written, (size_t)got));
	expect_end(fd);
	await_child(client);
}

static void a_connection_waits_for_a_descriptor(enum kind kind)
{
	struct sockaddr_in address;
	int listener = open_listener(kind, &address), fd = open_socket(kind);
	struct rlimit limit;

	CHECK(!connect(fd, &address, sizeof(address)) && !getrlimit(RLIMIT_NOFILE, &limit));
	put(fd, 0, 10);
	await_events(listener, POLLIN);
	CHECK(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 3, limit.rlim_max }));
	FAILS(accept(listener, NULL, NULL), EMFILE);
	CHECK(!setrlimit(RLIMIT_NOFILE, &limit));
	expect(accept_one(kind, listener), 0, 10);
}

static void *write_for_ever(void *fd)
{
	while (write(*(int *)fd, "", 1) == 1)
		continue;
	_exit(1);
}

static void exit_fails_no_other_thread(enum kind kind)
{
	for (int way = 0; way < 3; way++) {
		pthread_t writer;
		pid_t child = fork();
		int ends[2];

		if (child) {
			await_child(child);
			continue;
		}
		open_pair(kind, ends);
		/* The writer is then busy, blocked, or busy on a socket that has been shared. */
		while (way == 1 && send(ends[0], written, 1 << 16, MSG_DONTWAIT) > 0)
			continue;
		if (way == 2)
			fork_briefly();
		CHECK(!pthread_create(&writer, NULL, write_for_ever, &ends[0]));
		usleep(2000);
		exit(0);
	}
}

const struct test_case shared_cases[] = {
	CASE(fork_cuts_no_call_short),
	CASE(unread_bytes_reset_after_a_fork),
	CASE(input_stays_readable_across_a_fork),
	CASE(dup2_takes_one_step),
	CASE(no_linger_resets_after_a_fork),
	CASE(addresses_are_ignored_after_a_fork),
	CASE(waiting_for_all_keeps_a_reset),
	CASE(a_closed_writer_holds_up_no_other),
	CASE(close_cuts_no_write_short),
	CASE(a_shared_socket_keeps_the_rules_of_its_calls),
	CASE(two_processes_fill_a_socket),
	CASE(exit_waits_for_no_reader),
	CASE(exec_closes_as_close_does),
	CASE(exec_stops_other_writers),
	CASE(a_connection_waits_for_a_descriptor),
	CASE(exit_fails_no_other_thread),
	{ 0 },
};
