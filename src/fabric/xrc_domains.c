/* A hold is a read lock on the domain's byte of one empty file. The kernel drops such a lock when
 * its process ends, and a forked child does not inherit it. */
#include "fabric/xrc_domains.h"

#include "base/hash.h"
#include "base/lock.h"
#include "base/loop.h"
#include "fabric/member.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

/* A creator has its write lock for one system call, unless it has been stopped. */
enum { MAX_ATTEMPTS = 2000 };

static int locks_fd = -1;

uint64_t anyv_xrc_domain_of_file(const struct stat *file)
{
	uint64_t hash = anyv_hash(ANYV_HASH_START, &file->st_dev, sizeof(file->st_dev));

	return (anyv_hash(hash, &file->st_ino, sizeof(file->st_ino)) >> 2) + 1;
}

static void forget_locks(void)
{
	if (locks_fd >= 0)
		close(locks_fd);
	locks_fd = -1;
}

static struct flock byte_of(uint64_t domain, short type)
{
	return (struct flock){
		.l_type = type, .l_whence = SEEK_SET, .l_start = (off_t)domain, .l_len = 1
	};
}

static int lock(uint64_t domain, short type)
{
	struct flock byte = byte_of(domain, type);

	if (!fcntl(locks_fd, F_SETLK, &byte))
		return 0;
	return errno == EAGAIN || errno == EACCES ? -EEXIST : -errno;
}

int anyv_xrc_domain_hold(uint64_t domain, int flags)
{
	static struct anyv_fork_hook hook = { .child = forget_locks };
	struct flock other = byte_of(domain, F_WRLCK);
	int error;

	anyv_loop_on_fork(&hook);
	if (locks_fd < 0)
		locks_fd =
			openat(anyv_fabric_fd(), "xrc-domains", O_RDWR | O_CREAT | O_CLOEXEC, 0600);
	if (locks_fd < 0 || fcntl(locks_fd, F_GETLK, &other))
		return -errno;
	if (!(flags & O_CREAT) && other.l_type == F_UNLCK)
		return -ENOENT;
	if ((flags & O_EXCL) && (error = lock(domain, F_WRLCK)))
		return error;
	for (unsigned attempt = 0; (error = lock(domain, F_RDLCK)) == -EEXIST; attempt++) {
		if (attempt == MAX_ATTEMPTS)
			return -EBUSY;
		anyv_back_off(attempt);
	}
	return error;
}

void anyv_xrc_domain_release(uint64_t domain)
{
	lock(domain, F_UNLCK);
}
