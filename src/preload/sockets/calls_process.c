/* Fork, exec and exit. A QP stays with its process, so connections first go back to the kernel. */
#include "preload/sockets/interpose.h"
#include "preload/sockets/relay.h"
#include "preload/sockets/tcp.h"

#include <fcntl.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* A connection that nobody has used can still move to SDP, in the process that is left with it. */
static bool share_unused(struct anyv_tcp *tcp)
{
	if (tcp->phase != ANYV_TCP_ACCEPTED || tcp->dials || tcp->socket.observers.first)
		return false;
	if (tcp->counts == &tcp->own_counts) {
		void *shared = mmap(NULL, sizeof(*tcp->counts), PROT_READ | PROT_WRITE,
				    MAP_SHARED | MAP_ANONYMOUS, -1, 0);

		if (shared == MAP_FAILED)
			return false;
		tcp->counts = memcpy(shared, tcp->counts, sizeof(*tcp->counts));
	}
	atomic_fetch_add(&tcp->counts->holders, 1);
	return true;
}

static void recall_for_sharing(struct anyv_tcp *tcp)
{
	tcp->shared = true;
	anyv_tcp_recall(tcp);
}

int anyv_hand_to_kernel(int fd)
{
	struct anyv_tcp *tcp;

	anyv_sockets_lock();
	if ((tcp = anyv_as_tcp(anyv_fd_find(fd))))
		recall_for_sharing(tcp);
	else if (anyv_fd_is_socket(fd))
		anyv_relay_start(anyv_fd_find(fd));
	anyv_tcp_await_recalls();
	if ((tcp = anyv_as_tcp(anyv_fd_find(fd))) && anyv_unread_size(&tcp->unread))
		fd = tcp->unread.fd;
	anyv_sockets_unlock();
	return fd;
}

static void before_fork(void)
{
	anyv_list_for_each (node, &anyv_sockets) {
		struct anyv_tcp *tcp = anyv_as_tcp(anyv_socket_of(node));

		if (tcp && (tcp->phase != ANYV_TCP_ACCEPTED || tcp->dials))
			recall_for_sharing(tcp);
	}
	anyv_tcp_await_recalls();
	/* Second, because serving the reactor may have started dials. */
	anyv_list_for_each (node, &anyv_sockets) {
		struct anyv_tcp *tcp = anyv_as_tcp(anyv_socket_of(node));

		if (!tcp)
			anyv_relay_start(anyv_socket_of(node));
		else if (!share_unused(tcp))
			recall_for_sharing(tcp);
	}
	anyv_tcp_await_recalls();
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

static void before_new_program(bool replaces_us)
{
	struct anyv_tcp *tcp;

	if (anyv_caller.inside || (anyv_fd_next(0) < 0 && !replaces_us))
		return;
	anyv_sockets_lock();
	for (int fd = 0; (fd = anyv_fd_next(fd)) >= 0; fd++) {
		tcp = anyv_as_tcp(anyv_fd_find(fd));
		if (!tcp && !replaces_us && survives_exec(fd))
			anyv_relay_start(anyv_fd_find(fd));
		if (!tcp || (!replaces_us && !survives_exec(fd)))
			continue;
		/* The new program holds it too, and will never say that it has let go. */
		if (survives_exec(fd))
			atomic_fetch_add(&tcp->counts->holders, 1);
		recall_for_sharing(tcp);
	}
	anyv_tcp_await_recalls();
	for (int fd = 0; (fd = anyv_fd_next(fd)) >= 0; fd++)
		if ((tcp = anyv_as_tcp(anyv_fd_find(fd))) && tcp->unread.fd >= 0 &&
		    survives_exec(fd))
			fcntl(tcp->unread.fd, F_SETFD, 0);
	if (replaces_us)
		anyv_sockets_flush();
	anyv_sockets_unlock();
}

#define STARTS_PROGRAM(replaces_us, type, name, parameters, ...) \
	INTERPOSE(type, name, parameters) \
	{ \
		before_new_program(replaces_us); \
		return NEXT(name)(__VA_ARGS__); \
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
	int source = anyv_serves(fd) ? anyv_hand_to_kernel(fd) : fd;

	if (source != fd)
		fcntl(source, F_SETFD, 0);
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
static void finish(void)
{
	if (!anyv_sockets_are_live())
		return;
	anyv_sockets_lock();
	/* Another thread's call keeps these from being closed. */
	anyv_list_for_each (node, &anyv_sockets) {
		struct anyv_tcp *tcp = anyv_as_tcp(anyv_socket_of(node));

		if (tcp && tcp->socket.references)
			anyv_tcp_recall(tcp);
	}
	anyv_tcp_await_recalls();
	anyv_relay_close_proxies();
	anyv_sockets_unlock();
	anyv_sockets_finish();
}

INTERPOSE(void, _exit, (int status))
{
	finish();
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
	finish();
}

static void take_unread(int socket, int file)
{
	FILE *input;

	anyv_tcp_adopt(socket, ANYV_TCP_PLAIN, file);
	if (socket == STDIN_FILENO && (input = fdopen(socket, "r")))
		stdin = input;
}

__attribute__((constructor)) static void start(void)
{
	int saved_errno = errno;

	anyv_sockets_before_fork = before_fork;
	anyv_unread_find(take_unread);
	errno = saved_errno;
}
