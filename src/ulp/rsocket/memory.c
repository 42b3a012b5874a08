#include "ulp/rsocket/memory.h"

#include "base/sparse.h"
#include "base/util.h"
#include "ulp/reactor/kept.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

/* No offset is used twice, so what a departed peer still writes reaches nobody. */
static struct {
	pid_t owner; /* 0 while there is no file */
	int fd;
	uint64_t size;
} file;

static int make_room(size_t size)
{
	struct rlimit limit;

	/* An inherited file is the parent's, and growing past the limit would raise SIGXFSZ.
	 * Mappings keep the old file alive. */
	if (file.owner && (file.owner != getpid() || (!getrlimit(RLIMIT_FSIZE, &limit) &&
						      file.size + size > limit.rlim_cur))) {
		anyv_kept_close(&file.fd);
		file.owner = 0;
	}
	if (!file.owner) {
		file = (typeof(file)){ .fd = anyv_kept_open(anyv_sparse_file("anyverbs-rsocket",
									     MFD_ALLOW_SEALING)) };
		if (file.fd < 0)
			return -errno;
		file.owner = getpid();
		fcntl(file.fd, F_ADD_SEALS, F_SEAL_SHRINK); /* so that peers may map it */
	}
	return ftruncate(file.fd, (off_t)(file.size + size)) ? -errno : 0;
}

int anyv_rs_memory_open(struct anyv_rs_memory *memory, size_t size)
{
	int error;

	memory->size = anyv_align_up(size, (uint64_t)getpagesize());
	error = make_room(memory->size);
	if (error)
		return error;
	memory->bytes = anyv_sparse_map(memory->size, PROT_READ | PROT_WRITE, MAP_SHARED, file.fd,
					file.size);
	file.size += memory->size;
	return memory->bytes ? 0 : -errno;
}

void anyv_rs_memory_close(struct anyv_rs_memory *memory)
{
	if (!memory->bytes)
		return;
	madvise(memory->bytes, memory->size, MADV_REMOVE);
	munmap(memory->bytes, memory->size);
	memory->bytes = NULL;
}
