#include "device/arena.h"

#include "base/loop.h"
#include "base/sparse.h"
#include "device/link.h"
#include "observe/log.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>
#include <valgrind/memcheck.h>

enum { SIZE_CLASSES = 31, MIN_PAGE_SIZE = 4096, PAGE_ALIGNMENT = 1 << 16 };

struct anyv_arena *anyv_arena;

/* Blocks are powers of two. A free block begins with the offset of the next. */
static struct heap {
	int fd;
	uint32_t top;
	uint32_t free[SIZE_CLASSES];
} heap = { .fd = -1 };

static void forget_arena(void)
{
	if (heap.fd >= 0)
		close(heap.fd);
	heap = (struct heap){ .fd = -1 };
	anyv_arena = NULL;
}

struct anyv_arena *anyv_arena_map(int fd)
{
	void *mapping =
		anyv_sparse_map(ANYV_ARENA_MAPPED_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

	if (mapping)
		madvise(mapping, ANYV_ARENA_MAPPED_SIZE, MADV_NOHUGEPAGE);
	return mapping;
}

void anyv_arena_hide_untouched(struct anyv_arena *arena)
{
	unsigned char resident[PAGE_ALIGNMENT / MIN_PAGE_SIZE];

	for (uint32_t offset = 0; offset < ANYV_ARENA_SIZE; offset += PAGE_ALIGNMENT) {
		void *chunk = anyv_arena_at(arena, offset);

		memset(resident, 0, sizeof(resident));
		if (!mincore(chunk, PAGE_ALIGNMENT, resident) &&
		    !memchr(resident, 1, sizeof(resident)))
			VALGRIND_MAKE_MEM_NOACCESS(chunk, PAGE_ALIGNMENT);
	}
}

int anyv_arena_open(void)
{
	static struct anyv_fork_hook hook = { .child = forget_arena };
	struct rlimit file_size;
	int error;

	if (anyv_arena)
		return 0;
	/* The limit covers a memfd too, and passing it would raise SIGXFSZ. */
	if (!getrlimit(RLIMIT_FSIZE, &file_size) && file_size.rlim_cur < ANYV_ARENA_MAPPED_SIZE)
		return anyv_fail(
			EFBIG,
			"cannot make a sparse file of just over 1 GiB for queues; raise ulimit -f");
	anyv_loop_on_fork(&hook);
	heap.top = ANYV_HEAP_OFFSET;
	heap.fd = anyv_sparse_file("anyverbs-arena", 0);
	if (heap.fd >= 0 && !ftruncate(heap.fd, ANYV_ARENA_MAPPED_SIZE))
		anyv_arena = anyv_arena_map(heap.fd);
	if (anyv_arena)
		return 0;
	error = errno;
	forget_arena();
	return anyv_fail(error, "cannot reserve 1 GiB of address space for queues: %s%s",
			 strerror(error), error == ENOMEM ? "; raise ulimit -v" : "");
}

int anyv_arena_fd(void)
{
	return heap.fd;
}

void anyv_arena_release(void *start, size_t size)
{
	fallocate(heap.fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, anyv_arena_offset(start),
		  (off_t)size);
}

static uint32_t block_size(size_t size)
{
	return anyv_power_of_two_above((uint32_t)ANYV_MAX(size, ANYV_CACHE_LINE));
}

static void add_to_free(uint32_t offset, uint32_t size)
{
	uint32_t *first = &heap.free[__builtin_ctz(size)];

	*(uint32_t *)anyv_arena_at(anyv_arena, offset) = *first;
	*first = offset;
}

void *anyv_arena_alloc(size_t size)
{
	uint32_t rounded = block_size(size), *first = &heap.free[__builtin_ctz(rounded)];
	/* Small blocks come a page at a time, or each would have a page between two rings. */
	uint32_t taken = ANYV_MAX(rounded, MIN_PAGE_SIZE);
	uint32_t offset = (uint32_t)anyv_align_up(heap.top, ANYV_MIN(taken, PAGE_ALIGNMENT));

	if (*first) {
		uint32_t *block = anyv_arena_at(anyv_arena, *first);

		*first = *block;
		*block = 0;
		return block;
	}
	if (taken > ANYV_ARENA_SIZE - offset) {
		anyv_explain(
			"no room for %zu more bytes: a process has %u MiB for receive queues and device memory",
			size, (ANYV_ARENA_SIZE - ANYV_HEAP_OFFSET) >> 20);
		return NULL;
	}
	heap.top = offset + taken;
	for (uint32_t spare = heap.top - rounded; spare > offset; spare -= rounded)
		add_to_free(spare, rounded);
	return anyv_arena_at(anyv_arena, offset);
}

void anyv_arena_free(void *block, size_t size)
{
	uint32_t rounded = block_size(size);

	/* A peer that was stopped in mid-request may yet store to it, so it is never reused. */
	if (!block || anyv_link_has_stalled_peer())
		return;
	if (rounded >= PAGE_ALIGNMENT)
		anyv_arena_release(block, rounded);
	else
		memset(block, 0, rounded);
	add_to_free(anyv_arena_offset(block), rounded);
}
