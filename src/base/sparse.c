#include "base/sparse.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

/* MCL_FUTURE locks a new mapping, and so fills it, but not the growth of one that is unlocked. */
void *anyv_sparse_map(size_t length, int protection, int flags, int fd, uint64_t offset)
{
	size_t page = (size_t)getpagesize();
	void *seed = mmap(NULL, page, protection, flags | MAP_NORESERVE, fd, (off_t)offset),
	     *mapping;

	if (seed == MAP_FAILED)
		return NULL;
	munlock(seed, page);
	mapping = mremap(seed, page, length, MREMAP_MAYMOVE);
	if (mapping == MAP_FAILED) {
		munmap(seed, page);
		return NULL;
	}
	madvise(mapping, length, MADV_DONTFORK);
	madvise(mapping, length, MADV_DONTDUMP);
	return mapping;
}

int anyv_sparse_file(const char *name, unsigned flags)
{
	int low = memfd_create(name, MFD_CLOEXEC | flags), fd;

	if (low < 0 || low > STDERR_FILENO)
		return low;
	fd = fcntl(low, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
	close(low);
	return fd;
}
