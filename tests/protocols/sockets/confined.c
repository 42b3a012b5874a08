/* Cases of programs that give up rights, which must not find that they have our threads. */
#include "pairs.h"

#include <dirent.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

enum { NOBODY = 65534 };

static int ends[2];

/* The peer is plain, so only the TCP thread has started. */
static void unshare_finds_one_thread(enum kind kind)
{
	struct sockaddr_in address;
	int listener = open_listener(KERNEL, &address);

	ends[0] = open_socket(kind);
	CHECK(!connect(ends[0], &address, sizeof(address)));
	ends[1] = accept_one(KERNEL, listener);
	expect_no_move(ends);
	CHECK(!unshare(CLONE_THREAD));
}

static void unshare_finds_one_thread_after_a_move(enum kind kind)
{
	open_sdp_pair(kind, ends);
	put(ends[0], 0, 10);
	OK(unshare(CLONE_THREAD));
	expect(ends[1], 0, 10);
}

static atomic_int polls, held;

static void *poll_for_ever(void *unused)
{
	for (;; polls++)
		OK(poll(&(struct pollfd){ ends[1], POLLIN, 0 }, 1, 0));
	return unused;
}

static void stay(int number)
{
	held = number;
	pause();
}

/* The signal nearly always finds the other thread in the middle of its call. */
static void unshare_finds_one_thread_in_a_child(enum kind kind)
{
	CHECK(signal(SIGUSR1, stay) != SIG_ERR);
	for (int round = 0; round < 3; round++) {
		pthread_t thread;
		pid_t child;

		open_sdp_pair(kind, ends);
		polls = held = 0;
		OK(pthread_create(&thread, NULL, poll_for_ever, NULL));
		while (!polls)
			sched_yield();
		OK(pthread_kill(thread, SIGUSR1));
		while (!held)
			sched_yield();
		if (!(child = fork())) {
			unshare_finds_one_thread_after_a_move(kind);
			_exit(0);
		}
		await_child(child);
	}
}

/* In setpriv's order. libc aborts if setgid() fails in only some threads. */
void keep_capabilities(enum kind kind)
{
	struct __user_cap_header_struct header = { .version = _LINUX_CAPABILITY_VERSION_3 };
	struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {
		{ CAP_TO_MASK(CAP_SETGID), CAP_TO_MASK(CAP_SETGID), 0 }
	};

	open_sdp_pair(kind, ends);
	put(ends[0], 0, 10);
	OK(prctl(PR_SET_KEEPCAPS, 1));
	OK(setuid(NOBODY));
	OK(syscall(SYS_capset, &header, sets));
	OK(setgid(NOBODY));
	expect(ends[1], 0, 10);
	wait_for_sdp(ends);
}

static void repeat_and_hold(int number)
{
	(void)number;
	OK(prctl(PR_SET_KEEPCAPS, 1));
	if (gettid() == getpid())
		held = 0;
	else
		held++;
	while (held)
		syscall(SYS_sched_yield);
}

/* As libcap's psx does, by libc's signal for setuid(). The main thread comes last. */
static void every_thread_repeats_a_call(enum kind kind)
{
	const int number = __SIGRTMIN + 1;
	struct {
		void (*handler)(int number);
		long rest[3];
	} action;
	DIR *threads;

	open_sdp_pair(kind, ends);
	OK(sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = repeat_and_hold }, NULL));
	OK(syscall(SYS_rt_sigaction, SIGUSR1, NULL, &action, sizeof(uint64_t)));
	OK(syscall(SYS_rt_sigaction, number, &action, NULL, sizeof(uint64_t)));
	CHECK((threads = opendir("/proc/self/task")));
	for (struct dirent *entry; (entry = readdir(threads));) {
		int thread = (int)strtol(entry->d_name, NULL, 10), before = held;

		if (thread && thread != getpid() && !tgkill(getpid(), thread, number))
			while (held == before)
				sched_yield();
	}
	OK(closedir(threads));
	CHECK(kind == KERNEL || held);
	OK(tgkill(getpid(), getpid(), number));
	put(ends[0], 0, 10);
	expect(ends[1], 0, 10);
}

#define ALLOW(name) \
	BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_##name, 0, 1), \
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)

/* Any call but the program's own ends it, except that fork handlers may ask who they are. */
static void allow_only_own_calls(bool by_prctl)
{
	struct sock_filter rules[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
#ifdef SYS_poll
		ALLOW(poll),
		ALLOW(epoll_wait),
#else
		ALLOW(ppoll),
		ALLOW(epoll_pwait),
#endif
		ALLOW(getpid),
		ALLOW(gettid),
		ALLOW(accept4),
		ALLOW(clone),
		ALLOW(set_robust_list),
		ALLOW(wait4),
		ALLOW(epoll_ctl),
		ALLOW(write),
		ALLOW(recvfrom),
		ALLOW(shutdown),
		ALLOW(close),
		ALLOW(exit_group),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
	};
	struct sock_fprog program = { sizeof(rules) / sizeof(*rules), rules };

	OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	OK(by_prctl ? prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program)
		    : syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &program));
}

static void use_under_the_filter(int epoll)
{
	struct epoll_event event = { .events = EPOLLIN };

	OK(epoll_ctl(epoll, EPOLL_CTL_ADD, ends[1], &event));
	for (int i = 0; i < 50; i++) {
		CHECK(write(ends[0], "1", 1) == 1 && await_events(ends[1], POLLIN));
		CHECK(epoll_wait(epoll, &event, 1, -1) == 1);
		CHECK(recv(ends[1], &(char){ 0 }, 1, MSG_WAITALL) == 1);
	}
	CHECK(!shutdown(ends[0], SHUT_WR) && !close(ends[0]) && !close(ends[1]));
}

static void a_filter_meets_no_call_of_ours(enum kind kind)
{
	for (int by_prctl = 0; by_prctl < 2; by_prctl++) {
		struct sockaddr_in address;
		int listener, later, epoll;
		pid_t child = fork();

		if (child) {
			await_child(child);
			continue;
		}
		epoll = epoll_create1(0);
		listener = open_listener(kind, &address);
		later = open_socket(kind);
		OK(connect(later, &address, sizeof(address)));
		open_sdp_pair(kind, ends);
		allow_only_own_calls(by_prctl);
		use_under_the_filter(epoll);
		if (!(child = fork())) {
			ends[0] = later;
			ends[1] = accept4(listener, NULL, NULL, 0);
			use_under_the_filter(epoll);
			_exit(0);
		}
		await_child(child);
		_exit(0);
	}
}

/* The kernel refuses to poll more descriptors than the limit. Calls keep this connection busy, so
 * only the peer's death can end its move. */
static void a_death_shows_under_a_low_limit(enum kind kind)
{
	struct sockaddr_in address;
	int listener = open_listener(kind, &address);
	pid_t child = fork();
	uint64_t deadline;
	char byte;

	if (!child) {
		ends[0] = open_socket(kind);
		OK(connect(ends[0], &address, sizeof(address)));
		while (read(ends[0], &byte, 1) == 1 && byte)
			CHECK(write(ends[0], &byte, 1) == 1);
		raise(SIGKILL);
	}
	ends[1] = accept_one(kind, listener);
	for (int i = 0; i < 2; i++)
		open_sdp_pair(kind, (int[2]){ 0 });
	deadline = now_ms() + PATIENCE_MS;
	for (uint64_t before = UINT64_MAX; kind == MOVED && before != kernel_bytes(ends[1]);) {
		before = kernel_bytes(ends[1]);
		CHECK(now_ms() < deadline && write(ends[1], "1", 1) == 1);
		CHECK(read(ends[1], &byte, 1) == 1);
	}
	OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 3, 3 }));
	CHECK(write(ends[1], "", 1) == 1);
	while (recv(ends[1], &byte, 1, MSG_DONTWAIT))
		CHECK(errno == EAGAIN && now_ms() < deadline && !usleep(1000));
}

const struct test_case confined_cases[] = {
	TCP_CASE(unshare_finds_one_thread),
	TCP_CASE(unshare_finds_one_thread_after_a_move),
	CASE(every_thread_repeats_a_call),
	TCP_CASE(a_filter_meets_no_call_of_ours),
	TCP_CASE(unshare_finds_one_thread_in_a_child),
	TCP_CASE(a_death_shows_under_a_low_limit),
	{ 0 },
};
