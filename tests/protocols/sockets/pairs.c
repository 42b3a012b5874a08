#include "pairs.h"

#include <linux/tcp.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>

const char *const kind_names[] = { "kernel", "moved", "native" };

uint64_t now_ms(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return (uint64_t)time.tv_sec * 1000 + (uint64_t)time.tv_nsec / 1000000;
}

int open_socket(enum kind kind)
{
	int fd = kind == KERNEL ? (int)syscall(SYS_socket, AF_INET, SOCK_STREAM, 0)
				: socket(kind == MOVED ? AF_INET : AF_INET_SDP, SOCK_STREAM, 0);

	CHECK(fd >= 0);
	CHECK(!setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int)));
	return fd;
}

int open_listener(enum kind kind, struct sockaddr_in *address)
{
	int fd = open_socket(kind);

	*address = (struct sockaddr_in){ .sin_family = AF_INET,
					 .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
	CHECK(!bind(fd, address, sizeof(*address)) && !listen(fd, 16));
	CHECK(!getsockname(fd, address, &(socklen_t){ sizeof(*address) }));
	return fd;
}

int accept_one(enum kind kind, int listener)
{
	int fd = kind == KERNEL ? (int)syscall(SYS_accept4, listener, NULL, NULL, 0)
				: accept(listener, NULL, NULL);

	CHECK(fd >= 0);
	return fd;
}

void open_pair(enum kind kind, int ends[2])
{
	struct sockaddr_in address;
	int listener = open_listener(kind, &address);

	ends[0] = open_socket(kind);
	CHECK(!connect(ends[0], &address, sizeof(address)));
	ends[1] = accept_one(kind, listener);
	CHECK(!close(listener));
}

uint64_t kernel_bytes(int fd)
{
	struct tcp_info info = { 0 };

	syscall(SYS_getsockopt, fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){ sizeof(info) });
	return info.tcpi_bytes_received;
}

void wait_for_sdp(const int ends[2])
{
	uint64_t deadline = now_ms() + PATIENCE_MS, before;

	do {
		CHECK(now_ms() < deadline);
		before = kernel_bytes(ends[0]) + kernel_bytes(ends[1]);
		for (int side = 0; side < 2; side++) {
			put(ends[side], 0, 1);
			await_events(ends[!side], POLLIN);
			expect(ends[!side], 0, 1);
		}
	} while (kernel_bytes(ends[0]) + kernel_bytes(ends[1]) != before);
}

void open_sdp_pair(enum kind kind, int ends[2])
{
	open_pair(kind, ends);
	if (kind != KERNEL)
		wait_for_sdp(ends);
}

void fill(void *to, uint64_t position, size_t length)
{
	for (size_t i = 0; i < length; i++)
		((uint8_t *)to)[i] = (uint8_t)((position + i) * 0x9e3779b97f4a7c15 >> 56);
}

void put(int fd, uint64_t position, size_t length)
{
	char *bytes = malloc(length);

	CHECK(bytes);
	fill(bytes, position, length);
	CHECK(write(fd, bytes, length) == (ssize_t)length);
	free(bytes);
}

void expect(int fd, uint64_t position, size_t length)
{
	char *bytes = malloc(2 * length);

	CHECK(bytes);
	fill(bytes + length, position, length);
	CHECK(recv(fd, bytes, length, MSG_WAITALL) == (ssize_t)length);
	CHECK(!memcmp(bytes, bytes + length, length));
	free(bytes);
}

void expect_end(int fd)
{
	CHECK(read(fd, &(char){ 0 }, 1) == 0);
}

void expect_no_move(const int ends[2])
{
	uint64_t before = kernel_bytes(ends[1]), sent = 0;

	for (uint64_t end = now_ms() + 100; now_ms() < end || sent < 100; sent++) {
		put(ends[sent & 1], sent, 1);
		expect(ends[!(sent & 1)], sent, 1);
	}
	CHECK(kernel_bytes(ends[1]) == before + (sent + 1) / 2);
}

short await_events(int fd, short events)
{
	struct pollfd polled = { .fd = fd, .events = events };

	CHECK(poll(&polled, 1, PATIENCE_MS) == 1);
	return polled.revents;
}

int with_client(enum kind kind, void (*client)(int fd), pid_t *pid)
{
	struct sockaddr_in address;
	int told[2], listener, fd;

	CHECK(!pipe(told));
	*pid = fork();
	if (!*pid) {
		CHECK(read(told[0], &address, sizeof(address)) == sizeof(address));
		fd = open_socket(kind);
		CHECK(!connect(fd, &address, sizeof(address)));
		client(fd);
		exit(0);
	}
	listener = open_listener(kind, &address);
	CHECK(write(told[1], &address, sizeof(address)) == sizeof(address));
	fd = accept_one(kind, listener);
	CHECK(!close(listener));
	return fd;
}

void __asan_unpoison_memory_region(const volatile void *start, size_t size) __attribute__((weak));

/* ASan does not see a cancellation, and would find the dead frames' red zones in later ones. */
static void forget_frames(void *top)
{
	const size_t depth = 64 << 10;

	if (__asan_unpoison_memory_region)
		__asan_unpoison_memory_region((char *)top - depth, depth);
}

static void *(*cancellable)(void *);

static void *run_cancellable(void *argument)
{
	pthread_cleanup_push(forget_frames, __builtin_frame_address(0));
	cancellable(argument);
	pthread_cleanup_pop(0);
	return NULL;
}

pthread_t start_cancellable(void *(*run)(void *), void *argument)
{
	pthread_t thread;

	cancellable = run;
	OK(pthread_create(&thread, NULL, run_cancellable, argument));
	return thread;
}

void fork_briefly(void)
{
	pid_t child = fork();

	if (!child)
		_exit(0);
	await_child(child);
}

void await_child(pid_t child)
{
	int status;

	CHECK(child > 0 && waitpid(child, &status, 0) == child && status == 0);
}
