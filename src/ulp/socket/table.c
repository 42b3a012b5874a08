/* Which descriptors are ours, and the life of the sockets behind them. */
#include "observe/log.h"
#include "ulp/reactor/kept.h"
#include "ulp/socket/layer.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

enum { PAGE = 1024, PAGES = 4096, NOT_A_SOCKET = ANYV_SOCKET_SHARDS, TAGS = 7 };

/* An entry is a pointer, tagged with its shard so that a reader without a lock need not follow it.
 */
typedef _Atomic uintptr_t entry;

static entry *_Atomic pages[PAGES];
static atomic_int end; /* above every descriptor that was ever ours */

struct anyv_list anyv_sockets;

static const struct anyv_socket_ops orphan_ops;
static struct anyv_socket retired = {
	.ops = &orphan_ops, .type = SOCK_STREAM, .fd = -1, .released = true, .references = 1
};

static uintptr_t look_up(int fd)
{
	entry *page = (unsigned)fd < PAGE * PAGES ? anyv_acquire(&pages[fd / PAGE]) : NULL;

	return page ? anyv_load(&page[fd % PAGE]) : 0;
}

static void set(int fd, const struct anyv_socket *socket)
{
	anyv_store(&anyv_load(&pages[fd / PAGE])[fd % PAGE],
		   socket ? (uintptr_t)socket | socket->shard | (socket->type ? 0 : NOT_A_SOCKET)
			  : 0);
}

bool anyv_fd_is_ours(int fd)
{
	return look_up(fd);
}

bool anyv_fd_is_socket(int fd)
{
	uintptr_t found = look_up(fd);

	return found && !(found & NOT_A_SOCKET);
}

struct anyv_socket *anyv_fd_find(int fd)
{
	return anyv_pointer(look_up(fd) & ~(uintptr_t)TAGS);
}

struct anyv_socket *anyv_fd_find_socket(int fd)
{
	uintptr_t found = look_up(fd);

	return found & NOT_A_SOCKET ? NULL : anyv_pointer(found & ~(uintptr_t)TAGS);
}

struct anyv_socket *anyv_fd_lock(int fd)
{
	uintptr_t found = look_up(fd);

	anyv_sockets_lock_shards(1U << found % ANYV_SOCKET_SHARDS);
	if (anyv_unlikely(look_up(fd) != found))
		anyv_sockets_hold(ANYV_ALL_SHARDS);
	return anyv_fd_find(fd);
}

int anyv_fd_next(int fd)
{
	for (; fd < anyv_load(&end); fd++)
		if (look_up(fd))
			return fd;
	return -1;
}

static void succeed(int fd, const struct anyv_socket *successor);

int anyv_fd_install(int fd, struct anyv_socket *socket)
{
	if (fd >= PAGE * PAGES)
		return -EMFILE;
	if (!anyv_load(&pages[fd / PAGE])) {
		entry *page = calloc(PAGE, sizeof(*page));

		if (!page)
			return -ENOMEM;
		anyv_release(&pages[fd / PAGE], page);
	}
	anyv_store(&end, ANYV_MAX(anyv_load(&end), fd + 1));
	succeed(fd, socket);
	if (!socket->descriptors++)
		socket->fd = fd;
	anyv_list_append(&anyv_sockets, &socket->node);
	return 0;
}

int anyv_fd_margin;

static int move_up(int fd, int flags)
{
	int higher = fd >= 0 && anyv_fd_margin
			     ? fcntl(fd, flags & SOCK_CLOEXEC ? F_DUPFD_CLOEXEC : F_DUPFD,
				     fd + anyv_fd_margin)
			     : -1;

	if (higher < 0)
		return fd;
	close(fd);
	return higher;
}

int anyv_fd_open(struct anyv_socket *opened, int flags)
{
	/* It looks like a socket to fstat(), and refuses any I/O that goes past us. */
	int fd = move_up(socket(AF_UNIX, SOCK_STREAM | (flags & (SOCK_NONBLOCK | SOCK_CLOEXEC)), 0),
			 flags);
	int error = fd < 0 ? -errno : anyv_fd_install(fd, opened);

	opened->nonblocking = flags & SOCK_NONBLOCK;
	if (!error)
		return fd;
	if (fd >= 0)
		close(fd);
	opened->ops->close(opened);
	return error;
}

static void finish(struct anyv_socket *socket)
{
	anyv_epoll_drop(socket, false);
	anyv_list_remove(&anyv_sockets, &socket->node);
	socket->ops->close(socket);
}

static int next_of(const struct anyv_socket *socket, int fd)
{
	while ((fd = anyv_fd_next(fd)) >= 0 && anyv_fd_find(fd) != socket)
		fd++;
	return fd;
}

static void replace_all(const struct anyv_socket *socket, const struct anyv_socket *successor)
{
	if (socket->descriptors == 1)
		set(socket->fd, successor);
	else
		for (int fd = 0; (fd = next_of(socket, fd)) >= 0; fd++)
			set(fd, successor);
}

/* In one step, so that no call meanwhile takes the descriptor for the kernel's. */
static void succeed(int fd, const struct anyv_socket *successor)
{
	struct anyv_socket *socket = anyv_fd_find(fd);

	set(fd, successor);
	if (!socket)
		return;
	if (!--socket->descriptors && !socket->references) {
		finish(socket);
		return;
	}
	if (socket->fd != fd)
		return;
	/* As in the kernel, a call in progress keeps it open. An epoll set needs a number for that.
	 */
	socket->fd = socket->descriptors ? next_of(socket, 0)
		     : socket->type	 ? -1
					 : anyv_kept_open(fcntl(fd, F_DUPFD_CLOEXEC, 0));
}

void anyv_fd_forget(int fd)
{
	if (anyv_fd_is_ours(fd))
		succeed(fd, NULL);
}

int anyv_fd_replace(int fd, struct anyv_socket *successor)
{
	struct anyv_socket *socket = anyv_fd_find_socket(fd);

	if (socket) {
		socket->replaced = true;
		anyv_wait_end(socket, socket->shard);
	}
	if (successor)
		return anyv_fd_install(fd, successor);
	anyv_fd_forget(fd);
	return 0;
}

void anyv_socket_put(struct anyv_socket *socket)
{
	if (anyv_unlikely(!socket->descriptors || socket->released))
		anyv_sockets_hold(ANYV_ALL_SHARDS);
	if (--socket->references)
		return;
	if (!socket->descriptors) {
		anyv_kept_close(&socket->fd);
		finish(socket);
	} else if (socket->released) {
		anyv_socket_release(socket);
	}
}

void anyv_fd_retire(int fd)
{
	(void)anyv_fd_install(fd, &retired);
}

void anyv_socket_release(struct anyv_socket *socket)
{
	socket->released = true;
	if (socket->references)
		return;
	anyv_socket_changed(socket, ANYV_POLL_ALL);
	replace_all(socket, &retired);
	finish(socket);
}

void anyv_socket_substitute(struct anyv_socket *socket, int fd)
{
	for (int ours = 0; (ours = next_of(socket, ours)) >= 0; ours++)
		dup3(fd, ours, fcntl(ours, F_GETFD) & FD_CLOEXEC ? O_CLOEXEC : 0);
	anyv_epoll_drop(socket, true);
	anyv_socket_changed(socket, ANYV_POLL_ALL);
	replace_all(socket, NULL);
	anyv_list_remove(&anyv_sockets, &socket->node);
	socket->descriptors = 0;
	socket->fd = -1;
	socket->substituted = true;
}

/* What a forked child has in place of a socket that is its parent's. */

static ssize_t orphan_transfer(struct anyv_socket *socket, struct anyv_io *io)
{
	(void)socket, (void)io;
	return anyv_fail(EOPNOTSUPP,
			 "an RDMA socket that was in use before fork() is the parent's");
}

static int orphan_accept(struct anyv_socket *socket, struct anyv_socket **child)
{
	(void)child;
	return (int)orphan_transfer(socket, NULL);
}

static unsigned orphan_poll(struct anyv_socket *socket)
{
	(void)socket;
	return POLLERR | POLLHUP;
}

static void orphan_close(struct anyv_socket *socket)
{
	(void)socket;
}

static const struct anyv_socket_ops orphan_ops = { .accept = orphan_accept,
						   .send = orphan_transfer,
						   .receive = orphan_transfer,
						   .poll = orphan_poll,
						   .close = orphan_close };

void anyv_table_after_fork(void)
{
	anyv_list_remove(&anyv_sockets, &retired.node);
	anyv_list_for_each (node, &anyv_sockets) {
		struct anyv_socket *socket = anyv_socket_of(node);

		socket->references = 0;
		socket->waiters = 0;
		if (!socket->ops->inherit || !socket->ops->inherit(socket)) {
			socket->ops = &orphan_ops;
			socket->linger.l_onoff = 0;
			anyv_epoll_drop(socket, false);
		}
		if (!socket->descriptors) {
			socket->references = 1;
			anyv_socket_put(socket);
		} else if (socket->released) {
			anyv_socket_release(socket);
		}
	}
}
