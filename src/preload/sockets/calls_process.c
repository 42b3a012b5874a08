/* Fork, exec and exit. A QP or a ring stays with its process, so a socket that another will share
 * first becomes the kernel's. */
#include "base/interposed.h"
#include "preload/sockets/interpose.h"
#include "preload/sockets/proxy.h"
#include "preload/sockets/relay.h"
#include "preload/system_call.h"

#include <fcntl.h>
#include <sched.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

void anyv_hand_to_kernel(int fd)
{
	anyv_tcp_fall_back(fd);
	if (!anyv_serves(fd))
		return;
	anyv_sockets_lock();
	if (anyv_fd_is_socket(fd))
		anyv_relay_start(anyv_fd_find(fd));
	anyv_sockets_unlock();
}

static void before_fork(void)
{
	anyv_list_for_each (node, &anyv_sockets)
		anyv_relay_start(anyv_socket_of(node));
}

/* These need a process with one thread. */

INTERPOSE(int, unshare, (int flags))
{
	anyv_tcp_stop();
	return NEXT(unshare)(flags);
}

INTERPOSE(int, setns, (int fd, int type))
{
	anyv_tcp_stop();
	return NEXT(setns)(fd, type);
}

void anyv_will_be_confined(void)
{
	anyv_tcp_stop_for_good();
	anyv_proxy_look_once();
}

int prctl(int option, ...) __attribute__((no_sanitize("address")));
INTERPOSE(int, prctl, (int option, ...))
{
	long words[4];

	ANYV_READ_WORDS(words, option);
	if (option == PR_SET_SECCOMP)
		anyv_will_be_confined();
	return NEXT(prctl)(option, words[0], words[1], words[2], words[3]);
}

/* A flush needs one descriptor. */
#define SETS_LIMIT(name, parameters, ...) \
	INTERPOSE(int, name, parameters) \
	{ \
		if (resource == RLIMIT_NOFILE && !limit->rlim_cur) \
			anyv_tcp_stop(); \
		return NEXT(name)(__VA_ARGS__); \
	}

// clang-format off
SETS_LIMIT(setrlimit, (__rlimit_resource_t resource, const struct rlimit *limit), resource, limit)
SETS_LIMIT(setrlimit64, (__rlimit_resource_t resource, const struct rlimit64 *limit), resource, limit)
// clang-format on

/* It runs no fork handlers. */
INTERPOSE(pid_t, _Fork, (void))
{
	anyv_tcp_fall_back_all();
	return NEXT(_Fork)();
}

/* A child that shares our memory would change the table under us. */
pid_t vfork(void)
{
	return fork();
}

static bool survives_exec(int fd)
{
	return !(fcntl(fd, F_GETFD) & FD_CLOEXEC);
}

/* Returns whether it has kept the locks, so that no other thread sends between flush and exec. */
static bool before_new_program(bool replaces_us)
{
	bool keeps_locks = replaces_us && anyv_sockets_are_live();

	(replaces_us ? anyv_tcp_fall_back_all : anyv_tcp_fall_back_inherited)();
	if (anyv_caller.inside || (anyv_fd_next(0) < 0 && !replaces_us))
		return false;
	anyv_sockets_lock();
	for (int fd = 0; !replaces_us && (fd = anyv_fd_next(fd)) >= 0; fd++)
		if (survives_exec(fd))
			anyv_relay_start(anyv_fd_find(fd));
	if (replaces_us)
		anyv_relay_flush_for_exec();
	if (keeps_locks)
		anyv_signals_release(); /* or the new program might find one blocked */
	else
		anyv_sockets_unlock();
	return keeps_locks;
}

#define STARTS_PROGRAM(replaces_us, type, name, parameters, ...) \
	INTERPOSE(type, name, parameters) \
	{ \
		bool is_locked = before_new_program(replaces_us); \
		type result = NEXT(name)(__VA_ARGS__); \
\
		if (is_locked) { \
			anyv_signals_hold(); \
			anyv_caller.saved_errno = errno; \
			anyv_sockets_unlock(); \
		} \
		return result; \
	}

#define SPAWN_PARAMETERS \
	(pid_t * pid, const char *path, const posix_spawn_file_actions_t *actions, \
	 const posix_spawnattr_t *attributes, char *const argv[], char *const envp[])

// clang-format off
STARTS_PROGRAM(true, int, execv, (const char *path, char *const argv[]), path, argv)
STARTS_PROGRAM(true, int, execvp, (const char *path, char *const argv[]), path, argv)
STARTS_PROGRAM(true, int, execve, (const char *path, char *const argv[], char *const envp[]),
	       path, argv, envp)
STARTS_PROGRAM(true, int, execvpe, (const char *path, char *const argv[], char *const envp[]),
	       path, argv, envp)
STARTS_PROGRAM(true, int, fexecve, (int fd, char *const argv[], char *const envp[]), fd, argv, envp)
STARTS_PROGRAM(true, int, execveat,
	       (int at, const char *path, char *const argv[], char *const envp[], int flags),
	       at, path, argv, envp, flags)
STARTS_PROGRAM(false, int, posix_spawn, SPAWN_PARAMETERS, pid, path, actions, attributes, argv, envp)
STARTS_PROGRAM(false, int, posix_spawnp, SPAWN_PARAMETERS, pid, path, actions, attributes, argv, envp)
STARTS_PROGRAM(false, int, system, (const char *command), command)
STARTS_PROGRAM(false, FILE *, popen, (const char *command, const char *mode), command, mode)
// clang-format on

INTERPOSE(int, posix_spawn_file_actions_adddup2,
	  (posix_spawn_file_actions_t * actions, int fd, int copy))
{
	anyv_hand_to_kernel(fd);
	return NEXT(posix_spawn_file_actions_adddup2)(actions, fd, copy);
}

static int exec_list(int (*exec)(const char *, char *const[], char *const[]), const char *path,
		     const char *first, va_list rest, bool has_environment)
{
	size_t count = 1;
	va_list again;
	char **argv;

	va_copy(again, rest);
	while (va_arg(again, char *))
		count++;
	va_end(again);
	argv = __builtin_alloca((count + 1) * sizeof(*argv));
	argv[0] = (char *)first;
	for (size_t i = 1; i <= count; i++)
		argv[i] = va_arg(rest, char *);
	return exec(path, argv, has_environment ? va_arg(rest, char **) : environ);
}

#define EXEC_LIST(name, exec, has_environment) \
	int name(const char *path, const char *first, ...) \
	{ \
		va_list rest; \
		int result; \
\
		va_start(rest, first); \
		result = exec_list(exec, path, first, rest, has_environment); \
		va_end(rest); \
		return result; \
	}

EXEC_LIST(execl, execve, false)
EXEC_LIST(execle, execve, true)
EXEC_LIST(execlp, execvpe, false)

/* The kernel would deliver what a process has written, however it ends. */
void anyverbs_finish_sockets(void)
{
	anyv_tcp_fall_back_all();
	anyv_sockets_finish(anyv_relay_close_proxies);
}

INTERPOSE(void, _exit, (int status))
{
	anyverbs_finish_sockets();
	NEXT(_exit)(status);
	__builtin_unreachable();
}

ALIAS(_Exit, _exit);

__attribute__((destructor)) static void finish_at_exit(void)
{
	/* libc would flush its streams when our sockets have gone. This only flushes, as exit()
	 * does: without the locks that a blocked thread may hold. */
	if (anyv_sockets_are_live())
		fcloseall();
	anyverbs_finish_sockets();
}

__attribute__((constructor)) static void start(void)
{
	anyv_sockets_before_fork = before_fork;
}
