/* Under --sockets: what a program has written to AF_INET_SDP arrives, or the reader gets a reset.
 */
#include "../sockets/pairs.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <sys/wait.h>

static struct {
	struct sockaddr_in address;
	size_t accepted;
} * shared;

static int ends[2];

static int dial(void)
{
	int fd = open_socket(NATIVE);

	CHECK(!connect(fd, &shared->address, sizeof(shared->address)));
	return fd;
}

static void expect_reset(int fd)
{
	FAILS(read(fd, &(char){ 0 }, 1), ECONNRESET);
}

/* The first exchange makes the buffers grow. */
static void read_after_a_stop(int told, bool is_reset)
{
	int listener = open_listener(NATIVE, &shared->address), fd;

	CHECK(write(told, "", 1) == 1);
	fd = accept_one(NATIVE, listener);
	for (int i = 0; i < 8; i++) {
		expect(fd, 0, 100000);
		put(fd, 0, 1);
	}
	raise(SIGSTOP);
	expect(fd, 0, shared->accepted);
	(is_reset ? expect_reset : expect_end)(fd);
	exit(0);
}

static void fill_the_window(int go, bool dies, bool is_shared)
{
	static char block[10000];
	int fd = dial();

	for (int i = 0; i < 8; i++) {
		put(fd, 0, 100000);
		expect(fd, 0, 1);
	}
	if (is_shared)
		fork_briefly();
	CHECK(read(go, block, 1) == 1);
	for (ssize_t sent = 0; sent >= 0; sent = send(fd, block, sizeof(block), MSG_DONTWAIT)) {
		shared->accepted += (size_t)sent;
		fill(block, shared->accepted, sizeof(block));
	}
	CHECK(errno == EAGAIN && shared->accepted > 100000);
	if (dies)
		raise(SIGKILL);
	exit(0);
}

static void outlive_the_writer(bool dies, bool is_shared)
{
	int told[2], status;
	pid_t reader, writer;

	CHECK(!pipe(told));
	if (!(reader = fork()))
		read_after_a_stop(told[1], dies);
	CHECK(read(told[0], &status, 1) == 1);
	if (!(writer = fork()))
		fill_the_window(told[0], dies, is_shared);
	CHECK(waitpid(reader, NULL, WUNTRACED) == reader && write(told[1], "", 1) == 1);
	CHECK(waitpid(writer, &status, 0) == writer && !kill(reader, SIGCONT));
	await_child(reader);
	CHECK(status == (dies ? SIGKILL : 0));
}

static void a_killed_writer_loses_nothing(void)
{
	outlive_the_writer(true, false);
}

static void a_killed_relay_loses_none_of_its_own(void)
{
	outlive_the_writer(true, true);
}

static void exit_needs_nothing_of_a_stopped_reader(void)
{
	outlive_the_writer(false, false);
}

static void closing_unknown_descriptors_does_no_harm(void)
{
	closefrom(STDERR_FILENO + 1);
	open_pair(NATIVE, ends);
	for (int fd = STDERR_FILENO + 1; fd < 1024; fd++)
		if (fd != ends[0] && fd != ends[1])
			close(fd);
	for (int fd = ends[1] + 1; fd <= 20; fd++)
		CHECK(dup2(STDERR_FILENO, fd) == fd);
	/* The service thread must wake for this much. */
	put(ends[0], 0, 1 << 20);
	expect(ends[1], 0, 1 << 20);
	CHECK(!close(ends[0]));
	expect_end(ends[1]);
	open_pair(NATIVE, ends);
}

static void ignore(int number)
{
	(void)number;
}

static void *answer_then_read(void *unused)
{
	put(ends[0], 0, 1);
	CHECK(read(ends[0], &(char){ 0 }, 1) <= 0);
	return unused;
}

/* As Java's close() does. The signal comes at any moment of the wait, and another handler restarts.
 */
static void dup2_and_a_signal_end_a_read(void)
{
	int null = open("/dev/null", O_RDONLY);

	signal(SIGUSR2, ignore);
	CHECK(!sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = ignore }, NULL));
	for (unsigned delay = 0; delay < 3000; delay += 1 + delay / 2) {
		pthread_t thread;

		open_pair(NATIVE, ends);
		CHECK(!pthread_create(&thread, NULL, answer_then_read, NULL));
		expect(ends[1], 0, 1);
		usleep(delay);
		CHECK(dup2(null, ends[0]) == ends[0] && !pthread_kill(thread, SIGUSR1));
		CHECK(!pthread_join(thread, NULL));
		expect_end(ends[1]);
	}
}

static void stdio_and_vector_calls_keep_their_place(void)
{
	char got[8] = "";

	for (int way = 0; way < 3; way++) {
		open_pair(NATIVE, ends);
		CHECK(write(ends[0], "1", 1) == 1);
		if (way == 2) {
			CHECK(pwritev2(ends[0], &(struct iovec){ "2", 1 }, 1, -1, 0) == 1);
		} else {
			CHECK(!close(STDOUT_FILENO));
			CHECK((way ? dup(ends[0]) : fcntl(ends[0], F_DUPFD, 1)) == STDOUT_FILENO);
			CHECK(printf("2") == 1 && !fflush(stdout));
		}
		CHECK(write(ends[0], "3", 1) == 1);
		CHECK(recv(ends[1], got, 3, MSG_WAITALL) == 3 && !strcmp(got, "123"));
	}
}

/* Hands it to the relay. */
static void share(int fd)
{
	CHECK(dup2(fd, STDIN_FILENO) == STDIN_FILENO && !close(STDIN_FILENO));
	CHECK(open("/dev/null", O_RDONLY) == STDIN_FILENO);
}

static void a_relay_passes_on_a_reset(void)
{
	open_pair(NATIVE, ends);
	share(ends[1]);
	put(ends[0], 0, 100);
	CHECK(!setsockopt(ends[0], SOL_SOCKET, SO_LINGER, &(struct linger){ 1, 0 },
			  sizeof(struct linger)));
	CHECK(!close(ends[0]));
	expect(ends[1], 0, 100);
	expect_reset(ends[1]);
}

static void a_relay_carries_bulk_through_a_small_buffer(void)
{
	open_pair(NATIVE, ends);
	share(ends[0]);
	CHECK(!setsockopt(ends[0], SOL_SOCKET, SO_SNDBUF, &(int){ 4096 }, sizeof(int)));
	put(ends[0], 0, 2 << 20);
	CHECK(!shutdown(ends[0], SHUT_WR));
	expect(ends[1], 0, 2 << 20);
	expect_end(ends[1]);
	/* The relay ends now, and that is no reset. */
	put(ends[1], 0, 100);
	CHECK(!close(ends[1]));
	usleep(50000);
	expect(ends[0], 0, 100);
	expect_end(ends[0]);
}

static void talk_then_stop(int fd)
{
	for (int i = 0; i < 8; i++) {
		expect(fd, 0, 100000);
		put(fd, 0, 100000);
	}
	raise(SIGSTOP);
	expect(fd, 0, shared->accepted);
}

/* Both directions are stuck: one on the ring to the peer, and the other on the proxy. */
static void a_relay_rests_while_its_peer_is_stopped(void)
{
	pid_t peer;
	int fd = with_client(NATIVE, talk_then_stop, &peer);

	for (int i = 0; i < 8; i++)
		put(fd, 0, 100000);
	CHECK(waitpid(peer, NULL, WUNTRACED) == peer);
	share(fd);
	while (poll(&(struct pollfd){ fd, POLLOUT, 0 }, 1, 30)) {
		char bytes[10000];
		ssize_t sent;

		fill(bytes, shared->accepted, sizeof(bytes));
		sent = send(fd, bytes, sizeof(bytes), MSG_DONTWAIT);
		shared->accepted += sent < 0 ? 0 : (size_t)sent;
	}
	CHECK(!close(open_socket(NATIVE)) && !kill(peer, SIGCONT));
	expect(fd, 0, 100000);
	await_child(peer);
}

static void a_relay_refuses_urgent_data(void)
{
	open_pair(NATIVE, ends);
	share(ends[0]);
	put(ends[0], 0, 10);
	FAILS(send(ends[0], "!", 1, MSG_OOB), EOPNOTSUPP);
	put(ends[0], 10, 10);
	expect(ends[1], 0, 20);
	CHECK(!readv(ends[1], &(struct iovec){ ends, 0 }, 1));
}

static pthread_t connector;

static void *wake_the_server_then_share(void *server)
{
	struct sockaddr_in peer;

	usleep(20000);
	CHECK(!pthread_kill(connector, SIGUSR1));
	CHECK(!kill(*(pid_t *)server, SIGCONT));
	while (getpeername(ends[0], &peer, &(socklen_t){ sizeof(peer) }))
		continue;
	share(ends[0]);
	return NULL;
}

static void dawdle(int number)
{
	(void)number;
	poll(NULL, 0, 50);
}

/* A handler keeps the connecting thread away until its socket is the relay's. */
static void sharing_does_not_fail_a_connect(void)
{
	pthread_t thread;
	pid_t server = fork();

	if (!server) {
		int listener = open_listener(NATIVE, &shared->address);

		raise(SIGSTOP);
		expect(accept_one(NATIVE, listener), 0, 10);
		exit(0);
	}
	CHECK(waitpid(server, NULL, WUNTRACED) == server && signal(SIGUSR1, dawdle) != SIG_ERR);
	ends[0] = open_socket(NATIVE);
	connector = pthread_self();
	CHECK(!pthread_create(&thread, NULL, wake_the_server_then_share, &server));
	CHECK(!connect(ends[0], &shared->address, sizeof(shared->address)));
	CHECK(!pthread_join(thread, NULL));
	put(ends[0], 0, 10);
	await_child(server);
}

/* The process that relays execs, which ends the connection and must not wait. */
static void the_end_of_a_relay_is_a_reset(void)
{
	int verdict[2];
	pid_t owner;

	CHECK(!pipe(verdict));
	if (!(owner = fork())) {
		open_pair(NATIVE, ends);
		if (!fork()) {
			expect_reset(ends[1]);
			_exit(write(verdict[1], "", 1) != 1);
		}
		alarm(8);
		execlp("true", "true", (char *)NULL);
	}
	await_child(owner);
	CHECK(!close(verdict[1]) && read(verdict[0], &(char){ 0 }, 1) == 1);
}

int main(void)
{
#define NAMED(name) \
	{ \
#name, name \
	}
	static const struct {
		const char *name;
		void (*run)(void);
	} cases[] = {
		NAMED(a_killed_writer_loses_nothing),
		NAMED(a_killed_relay_loses_none_of_its_own),
		NAMED(exit_needs_nothing_of_a_stopped_reader),
		NAMED(closing_unknown_descriptors_does_no_harm),
		NAMED(dup2_and_a_signal_end_a_read),
		NAMED(stdio_and_vector_calls_keep_their_place),
		NAMED(a_relay_passes_on_a_reset),
		NAMED(a_relay_carries_bulk_through_a_small_buffer),
		NAMED(a_relay_rests_while_its_peer_is_stopped),
		NAMED(a_relay_refuses_urgent_data),
		NAMED(sharing_does_not_fail_a_connect),
		NAMED(the_end_of_a_relay_is_a_reset),
	};

	shared = mmap(NULL, sizeof(*shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1,
		      0);
	CHECK(shared != MAP_FAILED);
	for (size_t i = 0; i < sizeof(cases) / sizeof(cases[0]); i++) {
		pid_t child;

		note("%s", cases[i].name);
		shared->accepted = 0;
		if (!(child = fork())) {
			alarm(30);
			cases[i].run();
			exit(0);
		}
		await_child(child);
	}
	return 0;
}
