/* Cases of fork, exec, exit and death. */
#include "handover.h"
#include "pairs.h"

#include <fcntl.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <spawn.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/wait.h>

static void echo_for_a_while(int fd)
{
	for (char byte = 1; byte;)
		CHECK(read(fd, &byte, 1) == 1 && write(fd, &byte, 1) == 1);
}

/* With a peer in echo_for_a_while(). */
static void talk_until_on_sdp(enum kind kind, int fd)
{
	uint64_t deadline = now_ms() + PATIENCE_MS, before;
	char byte = 1;

	while (byte) {
		before = kernel_bytes(fd);
		CHECK(write(fd, &byte, 1) == 1 && read(fd, &byte, 1) == 1 && now_ms() < deadline);
		byte = kind != KERNEL && kernel_bytes(fd) != before;
	}
	CHECK(write(fd, &byte, 1) == 1 && read(fd, &byte, 1) == 1);
}

static void send_then_check_the_echo(int fd)
{
	echo_for_a_while(fd);
	put(fd, 0, SOME);
	CHECK(!shutdown(fd, SHUT_WR));
	expect(fd, 0, SOME);
	expect_end(fd);
}

static void echo_the_rest(int fd)
{
	char bytes[4096];

	for (ssize_t got; (got = read(fd, bytes, sizeof(bytes)));)
		CHECK(got > 0 && write(fd, bytes, (size_t)got) == got);
}

/* The server echoes a little, and leaves the rest unread for a successor. */
static int begin_serving(enum kind kind, pid_t *client)
{
	int fd = with_client(kind, send_then_check_the_echo, client);

	talk_until_on_sdp(kind, fd);
	expect(fd, 0, 10);
	put(fd, 0, 10);
	return fd;
}

static void child_serves_from_the_start(enum kind kind)
{
	pid_t client, child;
	int fd = with_client(kind, send_then_check_the_echo, &client);

	if (!(child = fork())) {
		talk_until_on_sdp(kind, fd);
		echo_the_rest(fd);
		exit(0);
	}
	CHECK(!close(fd));
	await_child(child);
	await_child(client);
}

static void child_takes_over(enum kind kind)
{
	pid_t client, child;
	int fd = begin_serving(kind, &client);

	if (!(child = fork())) {
		echo_the_rest(fd);
		_exit(0);
	}
	CHECK(!close(fd));
	await_child(child);
	await_child(client);
}

static void parent_and_child_take_turns(enum kind kind)
{
	pid_t client, child;
	int fd = begin_serving(kind, &client);

	if (!(child = fork())) {
		expect(fd, 10, 1000);
		put(fd, 10, 1000);
		exit(0);
	}
	await_child(child);
	echo_the_rest(fd);
	CHECK(!close(fd));
	await_child(client);
}

static void program_takes_over(enum kind kind)
{
	pid_t client, child;
	int fd = begin_serving(kind, &client);

	if (!(child = fork())) {
		CHECK(dup2(fd, STDIN_FILENO) >= 0 && dup2(fd, STDOUT_FILENO) >= 0);
		closefrom(STDERR_FILENO + 1);
		execlp("cat", "cat", (char *)NULL);
		_exit(1);
	}
	CHECK(!close(fd));
	await_child(child);
	await_child(client);
}

/* head reads with read(), and sed with stdio. */
static void spawned_program_takes_over(enum kind kind)
{
	char *argv[] = { "sh", "-c", "head -c 100; sed -z ''", NULL };
	posix_spawn_file_actions_t actions;
	pid_t client, child;
	int fd = begin_serving(kind, &client);

	CHECK(!fcntl(fd, F_SETFD, FD_CLOEXEC) && !posix_spawn_file_actions_init(&actions));
	CHECK(!posix_spawn_file_actions_adddup2(&actions, fd, STDIN_FILENO));
	CHECK(!posix_spawn_file_actions_adddup2(&actions, fd, STDOUT_FILENO));
	CHECK(!posix_spawnp(&child, "sh", &actions, NULL, argv, environ) && !close(fd));
	await_child(child);
	await_child(client);
}

/* Above the descriptors of the library. */
#define HIGH_FD 200
#define ECHO_HIGH_FD "exec cat <&200 >&200"

static void shell_inherits_it(enum kind kind)
{
	pid_t client;
	int fd = begin_serving(kind, &client);

	CHECK(dup2(fd, HIGH_FD) == HIGH_FD && !close(fd));
	CHECK(system("bash -c '" ECHO_HIGH_FD "'") == 0 && !close(HIGH_FD)); // NOLINT(cert-env33-c)
	await_child(client);
}

static void talk_then_become_cat(int fd)
{
	echo_for_a_while(fd);
	await_events(fd, POLLIN);
	CHECK(dup2(fd, HIGH_FD) == HIGH_FD);
	execlp("bash", "bash", "-c", ECHO_HIGH_FD, (char *)NULL);
}

static void exec_keeps_what_is_unread(enum kind kind)
{
	pid_t client;
	int fd = with_client(kind, talk_then_become_cat, &client);

	talk_until_on_sdp(kind, fd);
	put(fd, 0, SOME);
	CHECK(!shutdown(fd, SHUT_WR));
	expect(fd, 0, SOME);
	expect_end(fd);
	await_child(client);
}

/* Both directions are full, and the peer's program is not reading. */
static void fork_with_full_buffers(enum kind kind)
{
	static char block[1 << 16];
	size_t queued[2] = { 0 };
	int ends[2];
	pid_t child;

	open_sdp_pair(kind, ends);
	for (int side = 0; side < 2; side++) {
		for (ssize_t sent = 0; sent >= 0;) {
			queued[side] += (size_t)sent;
			fill(block, queued[side], sizeof(block));
			sent = send(ends[side], block, sizeof(block), MSG_DONTWAIT);
		}
	}
	if (!(child = fork()))
		_exit(0);
	await_child(child);
	for (int side = 0; side < 2; side++) {
		expect(ends[!side], 0, queued[side]);
		put(ends[side], 5, 5);
		expect(ends[!side], 5, 5);
	}
}

static void workers_share_a_listener(enum kind kind)
{
	struct sockaddr_in address, name = { 0 };
	int listener = open_listener(kind, &address), fd;
	pid_t workers[2];

	for (int i = 0; i < 2; i++) {
		if ((workers[i] = fork()))
			continue;
		fd = accept_one(kind, listener);
		CHECK(!getsockname(fd, &name, &(socklen_t){ sizeof(name) }));
		CHECK(name.sin_family == AF_INET && name.sin_port == address.sin_port);
		echo_for_a_while(fd);
		exit(0);
	}
	for (int i = 0; i < 2; i++) {
		fd = open_socket(kind);
		CHECK(!connect(fd, &address, sizeof(address)));
		talk_until_on_sdp(kind, fd);
		expect_end(fd);
	}
	await_child(workers[0]);
	await_child(workers[1]);
}

static void pass_to_another_process(enum kind kind)
{
	int ends[2], channel[2], passed;

	open_sdp_pair(kind, ends);
	CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, channel));
	put(ends[0], 0, 50);
	pass_descriptor(channel[0], ends[1]);
	CHECK(!close(ends[1]));
	passed = take_descriptor(channel[1]);
	put(ends[0], 50, 50);
	expect(passed, 0, 100);
}

static void write_and_exit(int fd)
{
	echo_for_a_while(fd);
	put(fd, 0, 20 * SOME);
	_exit(0);
}

static void exit_delivers_what_was_written(enum kind kind)
{
	pid_t client;
	int fd = with_client(kind, write_and_exit, &client);

	talk_until_on_sdp(kind, fd);
	if (kind == MOVED)
		await_child(client);
	expect(fd, 0, 20 * SOME);
	expect_end(fd);
}

static void write_and_die(int fd)
{
	echo_for_a_while(fd);
	put(fd, 0, 100);
	raise(SIGKILL);
}

static void death_is_an_end(enum kind kind)
{
	pid_t client;
	int fd = with_client(kind, write_and_die, &client);

	talk_until_on_sdp(kind, fd);
	CHECK(waitpid(client, NULL, 0) == client);
	expect(fd, 0, 100);
	expect_end(fd);
}

static size_t *accepted; /* shared */

static void flood_and_die(int fd)
{
	static char block[1 << 16];

	echo_for_a_while(fd);
	for (ssize_t sent = 0; sent >= 0; sent = send(fd, block, sizeof(block), MSG_DONTWAIT)) {
		*accepted += (size_t)sent;
		fill(block, *accepted, sizeof(block));
	}
	raise(SIGKILL);
}

static void death_loses_nothing(enum kind kind)
{
	pid_t client;
	int fd;

	accepted = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	fd = with_client(kind, flood_and_die, &client);
	talk_until_on_sdp(kind, fd);
	CHECK(waitpid(client, NULL, 0) == client);
	expect(fd, 0, *accepted);
	expect_end(fd);
}

static void stop_then_check(int fd)
{
	echo_for_a_while(fd);
	raise(SIGSTOP);
	expect(fd, 0, 20 * SOME);
	expect_end(fd);
}

/* Closing also takes the socket out of its epoll set, as only the last reference does. */
static void reader_is_stopped(enum kind kind)
{
	struct epoll_event event = { .events = EPOLLOUT };
	int epoll = epoll_create1(0), fd;
	pid_t client;

	fd = with_client(kind, stop_then_check, &client);
	talk_until_on_sdp(kind, fd);
	CHECK(waitpid(client, NULL, WUNTRACED) == client);
	CHECK(!epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event));
	put(fd, 0, 20 * SOME);
	CHECK(!close(fd) && !epoll_wait(epoll, &event, 1, 0) && !kill(client, SIGCONT));
	await_child(client);
}

static void stop_then_echo(int fd)
{
	echo_for_a_while(fd);
	put(fd, 0, 100);
	raise(SIGSTOP);
	echo_the_rest(fd);
}

static int with_stopped_client(enum kind kind, pid_t *client)
{
	int fd = with_client(kind, stop_then_echo, client);

	talk_until_on_sdp(kind, fd);
	CHECK(waitpid(*client, NULL, WUNTRACED) == *client);
	put(fd, 100, SOME);
	return fd;
}

static void fork_needs_nothing_of_a_stopped_peer(enum kind kind)
{
	pid_t client;
	int fd = with_stopped_client(kind, &client);

	fork_briefly();
	expect(fd, 0, 100);
	CHECK(!kill(client, SIGCONT));
	expect(fd, 100, SOME);
	CHECK(!shutdown(fd, SHUT_WR));
	expect_end(fd);
	await_child(client);
}

static volatile pid_t forked;

static void fork_now(int signal)
{
	(void)signal;
	forked = fork();
}

/* The child comes back into whichever call the handler has interrupted. */
static void a_handler_forks(enum kind kind)
{
	CHECK(signal(SIGALRM, fork_now) != SIG_ERR);
	for (int round = 0; round < 20; round++) {
		struct epoll_event event = { .events = EPOLLIN };
		int ends[2], epoll = epoll_create1(0);
		char byte;

		open_sdp_pair(kind, ends);
		CHECK(!epoll_ctl(epoll, EPOLL_CTL_ADD, ends[1], &event));
		forked = -1;
		CHECK(!setitimer(ITIMER_REAL, &(struct itimerval){ .it_value.tv_usec = 200 },
				 NULL));
		while (forked < 0) {
			CHECK(poll(&(struct pollfd){ ends[1], POLLIN, 0 }, 1, 0) <= 0);
			CHECK(epoll_wait(epoll, &event, 1, 0) <= 0);
			FAILS(recv(ends[1], &byte, 1, MSG_DONTWAIT), EAGAIN);
		}
		if (!forked) {
			open_sdp_pair(kind, ends);
			_exit(0);
		}
		await_child(forked);
		put(ends[0], 0, 10);
		expect(ends[1], 0, 10);
		CHECK(!close(ends[0]) && !close(ends[1]) && !close(epoll));
	}
}

static unsigned count_mappings(void)
{
	FILE *maps = fopen("/proc/self/maps", "re");
	unsigned count = 0;

	CHECK(maps);
	for (int byte; (byte = getc(maps)) != EOF;)
		count += byte == '\n';
	OK(fclose(maps));
	return count;
}

static void forks_leave_no_mappings(enum kind kind)
{
	enum { ROUNDS = 30 };
	unsigned before = count_mappings();
	int ends[2];

	for (int i = 0; i < ROUNDS; i++) {
		open_pair(kind, ends);
		fork_briefly();
		CHECK(!shutdown(ends[0], SHUT_RDWR) && !close(ends[0]) && !close(ends[1]));
	}
	CHECK(count_mappings() < before + ROUNDS / 2);
}

static sigjmp_buf before_the_calls;

static void jump_back(int number)
{
	siglongjmp(before_the_calls, number);
}

static void exchange_until_a_jump(const int ends[2], int epoll)
{
	if (sigsetjmp(before_the_calls, true))
		return;
	OK(setitimer(ITIMER_REAL, &(struct itimerval){ .it_value.tv_usec = 100 }, NULL));
	for (char bytes[8];;) {
		CHECK(write(ends[0], "x", 1) == 1);
		CHECK(epoll_wait(epoll, &(struct epoll_event){ 0 }, 1, PATIENCE_MS) == 1);
		CHECK(read(ends[1], bytes, sizeof(bytes)) > 0);
	}
}

static void jumps_leave_no_mappings(enum kind kind)
{
	enum { ROUNDS = 30 };
	uint64_t deadline = now_ms() + PATIENCE_MS;
	unsigned before = 0;

	CHECK(signal(SIGALRM, jump_back) != SIG_ERR);
	for (int i = 0; i < ROUNDS; i++) {
		int ends[2], epoll = epoll_create1(0);

		open_sdp_pair(kind, ends);
		before = before ? before : count_mappings();
		OK(epoll_ctl(epoll, EPOLL_CTL_ADD, ends[1],
			     &(struct epoll_event){ .events = EPOLLIN }));
		exchange_until_a_jump(ends, epoll);
		CHECK(!close(ends[0]) && !close(ends[1]) && !close(epoll));
	}
	/* Only a move has rings, and ASan keeps mappings for the memory that SDP has freed. */
	for (; kind != NATIVE && count_mappings() > before + ROUNDS / 4; usleep(1000))
		CHECK(now_ms() < deadline);
}

static int doomed = -1;

static void close_doomed(void)
{
	if (doomed >= 0)
		OK(close(doomed));
}

static void handle_fork(void)
{
	OK(pthread_atfork(close_doomed, NULL, NULL));
}

/* Earlier than the library's handler, so that it runs later. */
__attribute__((section(".preinit_array"), used)) static void (*const first)(void) = handle_fork;

/* As another thread may. */
static void it_is_closed_during_a_fork(enum kind kind)
{
	int ends[2];
	pid_t child;

	open_pair(kind, ends);
	doomed = ends[0];
	if (!(child = fork())) {
		closefrom(STDERR_FILENO + 1);
		_exit(0);
	}
	await_child(child);
	expect_end(ends[1]);
}

const struct test_case process_cases[] = {
	CASE(child_serves_from_the_start),
	CASE(child_takes_over),
	CASE(parent_and_child_take_turns),
	CASE(program_takes_over),
	CASE(spawned_program_takes_over),
	CASE(shell_inherits_it),
	TCP_CASE(exec_keeps_what_is_unread),
	CASE(fork_with_full_buffers),
	CASE(workers_share_a_listener),
	CASE(pass_to_another_process),
	CASE(exit_delivers_what_was_written),
	TCP_CASE(death_is_an_end),
	TCP_CASE(death_loses_nothing),
	TCP_CASE(reader_is_stopped),
	CASE(fork_needs_nothing_of_a_stopped_peer),
	TCP_CASE(a_handler_forks),
	TCP_CASE(forks_leave_no_mappings),
	CASE(jumps_leave_no_mappings),
	TCP_CASE(it_is_closed_during_a_fork),
	{ 0 },
};
