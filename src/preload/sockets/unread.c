#include "preload/sockets/unread.h"

#include "base/lock.h"
#include "preload/sockets/descriptors.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#define NAME "anyverbs-unread-" /* and the socket's inode number */
#define LINK "/memfd:" NAME

/* Above the numbers that shells and daemons choose for themselves. */
enum { LOWEST_FD = 256, GUARDED = 65536 };

static atomic_bool guarded[GUARDED];
static atomic_int guarded_end;

bool anyv_unread_guards(int fd)
{
	return fd >= LOWEST_FD && fd < anyv_load(&guarded_end) && anyv_load(&guarded[fd]);
}

int anyv_unread_next(int fd)
{
	for (; fd < anyv_load(&guarded_end); fd++)
		if (anyv_unread_guards(fd))
			return fd;
	return -1;
}

static void guard(int fd, bool on)
{
	if (fd >= GUARDED)
		return;
	anyv_store(&guarded[fd], on);
	anyv_store(&guarded_end, ANYV_MAX(anyv_load(&guarded_end), fd + 1));
}

static int create(int socket)
{
	struct stat status;
	char name[64];
	int fd, high;

	if (fstat(socket, &status))
		return -errno;
	snprintf(name, sizeof(name), NAME "%ju", (uintmax_t)status.st_ino);
	fd = memfd_create(name, MFD_CLOEXEC);
	if (fd < 0)
		return -errno;
	high = fcntl(fd, F_DUPFD_CLOEXEC, LOWEST_FD);
	if (high >= 0) {
		close(fd);
		fd = high;
	}
	guard(fd, true);
	return fd;
}

int anyv_unread_append(struct anyv_unread *unread, int socket, const void *data, size_t length)
{
	struct stat status;

	if (unread->fd < 0) {
		int fd = create(socket);

		if (fd < 0)
			return fd;
		unread->fd = fd;
	}
	if (fstat(unread->fd, &status))
		return -errno;
	return pwrite(unread->fd, data, length, status.st_size) == (ssize_t)length ? 0 : -ENOMEM;
}

size_t anyv_unread_size(const struct anyv_unread *unread)
{
	struct stat status;
	off_t position;

	if (unread->fd < 0 || fstat(unread->fd, &status))
		return 0;
	position = lseek(unread->fd, 0, SEEK_CUR);
	return position >= 0 && position < status.st_size ? (size_t)(status.st_size - position) : 0;
}

size_t anyv_unread_take(struct anyv_unread *unread, struct anyv_io *io)
{
	off_t start = lseek(unread->fd, 0, SEEK_CUR);
	size_t total = 0;

	if (io->flags & MSG_TRUNC) {
		total = anyv_io_skip(io, anyv_unread_size(unread));
		if (!(io->flags & MSG_PEEK))
			lseek(unread->fd, (off_t)total, SEEK_CUR);
	}
	while (io->left && !(io->flags & MSG_TRUNC)) {
		struct iovec span = anyv_io_span(io);
		ssize_t got = io->flags & MSG_PEEK
				      ? preadv(unread->fd, &span, 1, start + (off_t)total)
				      : readv(unread->fd, &span, 1);

		if (got <= 0)
			break;
		total += anyv_io_skip(io, (size_t)got);
	}
	if (!anyv_unread_size(unread))
		anyv_unread_close(unread);
	return total;
}

void anyv_unread_close(struct anyv_unread *unread)
{
	if (unread->fd < 0)
		return;
	guard(unread->fd, false);
	close(unread->fd);
	unread->fd = -1;
}

struct search {
	void (*found)(int socket, int file);
	int file;
	ino_t inode;
};

static void check_socket(int fd, void *context)
{
	const struct search *search = context;
	struct stat status;

	if (fstat(fd, &status) || !S_ISSOCK(status.st_mode) || status.st_ino != search->inode)
		return;
	guard(search->file, true);
	search->found(fd, search->file);
}

static void check_file(int fd, void *context)
{
	struct search *search = context;
	char path[32], target[64] = "";

	snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
	if (fd < LOWEST_FD || readlink(path, target, sizeof(target) - 1) < 0 ||
	    strncmp(target, LINK, strlen(LINK)) != 0)
		return;
	search->file = fd;
	search->inode = strtoull(target + strlen(LINK), NULL, 10);
	anyv_each_descriptor(check_socket, search);
}

void anyv_unread_find(void (*found)(int socket, int file))
{
	anyv_each_descriptor(check_file, &(struct search){ .found = found });
}
