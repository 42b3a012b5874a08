/* anyverbs doctor: tries what each fast path needs, as this user and in this container. */
#include "base/directory.h"
#include "base/util.h"
#include "cli/environment.h"
#include "device/shared.h"

#include <errno.h>
#include <fcntl.h>
#include <jansson.h>
#include <linux/userfaultfd.h>
#include <netinet/in.h>
#include <netinet/udp.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SOCKET_BUFFER = 16 << 20, ARENAS = 128, DESCRIPTORS = 1024 };

static char word;
static pid_t sibling;
static int sibling_memory;

/* Each probe runs in a child and returns 0 or an errno. */
static int try_memfd(void)
{
	return memfd_create("doctor", 0) < 0 ? errno : 0;
}

static int try_process_vm(void)
{
	struct iovec byte = { &word, 1 };

	return process_vm_writev(sibling, &byte, 1, &byte, 1, 0) < 0 ? errno : 0;
}

/* A peer opens its own memory, and passes the descriptor. */
static int try_proc_mem(void)
{
	if (sibling_memory < 0)
		return -sibling_memory;
	return pwrite(sibling_memory, &word, 1, (off_t)(uintptr_t)&word) < 0 ? errno : 0;
}

static int try_userfaultfd(void)
{
	if (syscall(SYS_userfaultfd, 0L) >= 0)
		return 0;
	return syscall(SYS_userfaultfd, (long)UFFD_USER_MODE_ONLY) < 0 ? errno : 0;
}

static int try_cores(void)
{
	cpu_set_t cores;

	return !sched_getaffinity(0, sizeof(cores), &cores) && CPU_COUNT(&cores) < 2 ? ERANGE : 0;
}

static int try_limit(int resource, rlim_t least)
{
	struct rlimit limit;

	if (getrlimit((__rlimit_resource_t)resource, &limit))
		return errno;
	return limit.rlim_cur < least ? ERANGE : 0;
}

static int try_address_space(void)
{
	return try_limit(RLIMIT_AS, (rlim_t)ARENAS * ANYV_SMALLEST_ARENA);
}

static int try_file_size(void)
{
	return try_limit(RLIMIT_FSIZE, ANYV_SMALLEST_ARENA);
}

static int try_descriptors(void)
{
	return try_limit(RLIMIT_NOFILE, DESCRIPTORS);
}

static int try_udp_offload(void)
{
	int fd = socket(AF_INET, SOCK_DGRAM, 0), size = 1024;

	if (fd < 0 || setsockopt(fd, SOL_UDP, UDP_SEGMENT, &size, sizeof(size)))
		return errno;
	return setsockopt(fd, SOL_UDP, UDP_GRO, &size, sizeof(size)) ? errno : 0;
}

static int try_udp_buffers(void)
{
	static const int options[] = { SO_RCVBUF, SO_SNDBUF };
	int fd = socket(AF_INET, SOCK_DGRAM, 0);

	for (size_t i = 0; i < ANYV_COUNT(options); i++) {
		int size = SOCKET_BUFFER;

		if (fd < 0 || setsockopt(fd, SOL_SOCKET, options[i], &size, sizeof(size)) ||
		    getsockopt(fd, SOL_SOCKET, options[i], &size, &(socklen_t){ sizeof(size) }))
			return errno;
		if (size < SOCKET_BUFFER)
			return ERANGE;
	}
	return 0;
}

static int try_tun(void)
{
	if (unshare(CLONE_NEWNET) && unshare(CLONE_NEWUSER | CLONE_NEWNET))
		return errno;
	return open("/dev/net/tun", O_RDWR) < 0 ? errno : 0;
}

enum { MEMFD, FILE_SIZE, PROCESS_VM, PROC_MEM, USERFAULTFD };

static const struct check {
	const char *name, *purpose, *advice;
	int (*probe)(void);
} checks[] = {
	[MEMFD] = { "memfd", "shared queues, without which nothing runs",
		    "allow memfd_create in the seccomp profile", try_memfd },
	[FILE_SIZE] = { "file_size", "their sparse file of 32 MiB or more, likewise",
			"ulimit -f unlimited", try_file_size },
	[PROCESS_VM] = { "process_vm", "the copy path at full speed",
			 "sysctl kernel.yama.ptrace_scope=0; in a container, --cap-add SYS_PTRACE",
			 try_process_vm },
	[PROC_MEM] = { "proc_mem",
		       "the copy path where process_vm is refused and between containers",
		       "mount /proc, and let processes write to their own /proc/self/mem",
		       try_proc_mem },
	[USERFAULTFD] = { "userfaultfd", "--memory mapped in programs with several threads",
			  "allow userfaultfd in the seccomp profile, or register a memfd",
			  try_userfaultfd },
	{ "cores", "two programs that poll at once",
	  "allow two cores (taskset, --cpuset-cpus), or wait for completion events", try_cores },
	{ "address_space", "many peers, each of which maps 32 MiB that it hardly uses",
	  "ulimit -v unlimited", try_address_space },
	{ "descriptors", "many peers, each of which takes up to four", "ulimit -n 1024, or more",
	  try_descriptors },
	{ "udp_offload", "--net with many packets for each system call", "use Linux 5.7 or later",
	  try_udp_offload },
	{ "udp_buffers", "--net without loss in bursts",
	  "sysctl net.core.rmem_max=16777216 net.core.wmem_max=16777216", try_udp_buffers },
	{ "tun", "anyverbs ipoib",
	  "allow user namespaces and /dev/net/tun; in a container, --device /dev/net/tun",
	  try_tun },
};

static pid_t start_child(void)
{
	pid_t child = fork();

	if (child < 0)
		anyv_cli_fail("cannot start a process: %s", strerror(errno));
	return child;
}

/* Returns NULL, or why the probe failed. A seccomp filter may answer by killing it. */
static const char *run_probe(const struct check *check)
{
	pid_t child = start_child();
	int status;

	if (!child)
		_exit(check->probe());
	waitpid(child, &status, 0);
	if (!WIFEXITED(status))
		return strsignal(WTERMSIG(status));
	if (WEXITSTATUS(status) == ERANGE)
		return "the limit is too low";
	return WEXITSTATUS(status) ? strerror(WEXITSTATUS(status)) : NULL;
}

static json_t *run_checks(void)
{
	json_t *results = json_array();
	int hold[2];

	signal(SIGCHLD, SIG_DFL);
	/* The probes, as children, stand for the peer that is given this. */
	sibling_memory = open("/proc/self/mem", O_RDWR | O_CLOEXEC);
	if (sibling_memory < 0)
		sibling_memory = -errno;
	if (pipe(hold))
		anyv_cli_fail("cannot make a pipe: %s", strerror(errno));
	/* Yama lets a process reach its descendants, and peers are seldom those. */
	sibling = start_child();
	if (!sibling) {
		close(hold[1]);
		_exit((int)read(hold[0], &word, 1));
	}
	for (const struct check *check = checks; check < checks + ANYV_COUNT(checks); check++) {
		const char *cause = run_probe(check);

		json_array_append_new(results,
				      json_pack("{ss sb ss ss? ss?}", "name", check->name, "ok",
						!cause, "purpose", check->purpose, "cause", cause,
						"advice", cause ? check->advice : NULL));
	}
	close(hold[1]);
	waitpid(sibling, NULL, 0);
	return results;
}

static const char *cause_of(const json_t *results, size_t check)
{
	return json_string_value(json_object_get(json_array_get(results, check), "cause"));
}

struct route {
	const char *path, *means;
};

/* process_vm_writev takes a pid, so it reaches only a peer `in_our_namespace`. */
static struct route choose_route(const json_t *results, enum anyv_memory_path wanted,
				 bool in_our_namespace)
{
	if (wanted == ANYV_MEMORY_MAPPED)
		return (struct route){ "mapped", "shared memory" };
	if (wanted == ANYV_MEMORY_COPY && in_our_namespace && !cause_of(results, PROCESS_VM))
		return (struct route){ "copy", "process_vm_writev" };
	if (wanted == ANYV_MEMORY_COPY && !cause_of(results, PROC_MEM))
		return (struct route){ "copy", "/proc/self/mem" };
	return (struct route){ "ring", "shared memory" };
}

static void print_checks(const json_t *results)
{
	for (size_t i = 0; i < ANYV_COUNT(checks); i++) {
		const char *cause = cause_of(results, i);

		printf("%-4s%-15s%s\n", cause ? "NO" : "ok", checks[i].name, checks[i].purpose);
		if (cause)
			printf("%19sCause: %s\n%19sTo get it: %s\n", "", cause, "",
			       checks[i].advice);
	}
}

static void print_routes(const json_t *results, enum anyv_memory_path wanted)
{
	struct route near = choose_route(results, wanted, true),
		     far = choose_route(results, wanted, false);
	const char *refusal = cause_of(results, PROCESS_VM);

	printf("\nThe memory path in use is %s, through %s.\n", near.path, near.means);
	if (strcmp(near.means, far.means) != 0)
		printf("To a peer in another container it is %s, through %s.\n", far.path,
		       far.means);
	if (wanted != ANYV_MEMORY_RING && refusal && !strcmp(refusal, strsignal(SIGSYS)))
		puts("But the seccomp filter kills a program that tries process_vm: give --memory ring.");
	else if (wanted != ANYV_MEMORY_MAPPED)
		puts("The fastest is mapped: give --memory mapped, or register a memfd.");
	else if (cause_of(results, USERFAULTFD))
		puts("A program with several threads stays on copy, for want of userfaultfd.");
}

static void print_json(json_t *results, enum anyv_memory_path wanted)
{
	json_t *report = json_pack("{ss sO}", "memory_path",
				   choose_route(results, wanted, true).path, "checks", results);

	json_dumpf(report, stdout, JSON_INDENT(2));
	json_decref(report);
	putchar('\n');
}

static noreturn void doctor(const struct anyv_command *command, char **arguments)
{
	struct anyv_options options;
	json_t *results;
	bool as_json, usable;

	anyv_options_parse(&options, command, arguments);
	as_json = options.own;
	if (options.operands[0])
		anyv_cli_fail("doctor takes only --json and the flags of `anyverbs run`");
	free(anyv_find_libraries());
	options.keeps_capture = true;
	anyv_options_prepare(&options);
	if (options.settings.private_fabric)
		anyv_directory_remove(options.settings.fabric);

	results = run_checks();
	if (as_json) {
		print_json(results, options.settings.memory);
	} else {
		print_checks(results);
		print_routes(results, options.settings.memory);
	}
	usable = !cause_of(results, MEMFD) && !cause_of(results, FILE_SIZE);
	json_decref(results);
	if (!usable)
		exit(EXIT_FAILURE);
	anyv_cli_finish();
}

const struct anyv_command anyv_doctor_command = {
	.name = "doctor",
	.usage = "[--json] [FLAG...]",
	.summary = "Say which fast paths this machine allows",
	.own = { "json", NULL, "Print the findings as JSON" },
	.run = doctor,
};
