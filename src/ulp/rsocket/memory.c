#include "ulp/rsocket/memory.h"

#include "base/sparse.h"
#include "base/util.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

/* No offset is used twice, so what a departed peer still writes reaches nobody. */
static struct {
	pid_t owner; /* 0 while there is no file */
	int fd;
	off_t size;
	size_t users;
} file;

static void close_file(void)
{
	close(file.fd);
	memset(&file, 0, sizeof(file));
}

int anyv_rs_memory_open(struct anyv_rs_memory *memory, size_t size)
{
	uint8_t *bytes = NULL;
	int error;

	if (file.owner != getpid()) {
		/* One that was inherited is the parent's, and a child may have closed it. */
		file = (typeof(file)){ .fd = anyv_sparse_file("anyverbs-rsocket", 0) };
		if (file.fd < 0)
			return -errno;
		file.owner = getpid();
	}
	size = anyv_align_up(size, (uint64_t)getpagesize());
	if (!ftruncate(file.fd, file.size + (off_t)size))
		bytes = anyv_sparse_map(size, PROT_READ | PROT_WRITE, MAP_SHARED, file.fd,
					(uint64_t)file.size);
	if (!bytes) {
		error = -errno;
		if (!file.users)
			close_file();
		return error;
	}
	*memory = (struct anyv_rs_memory){ bytes, size, file.size };
	file.size += (off_t)size;
	file.users++;
	return 0;
}

void anyv_rs_memory_close(struct anyv_rs_memory *memory)
{
	if (!memory->bytes)
		return;
	munmap(memory->bytes, memory->size);
	fallocate(file.fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, memory->offset,
		  (off_t)memory->size);
	*memory = (struct anyv_rs_memory){ 0 };
	if (!--file.users)
		close_file();
}
