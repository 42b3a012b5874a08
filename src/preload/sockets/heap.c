#include "preload/sockets/heap.h"

#include "base/lock.h"

#include <errno.h>
#include <sys/mman.h>
#include <unistd.h>

void __lsan_register_root_region(const void *start, size_t length) __attribute__((weak));

enum { ORDERS = 40, FIRST_EXTENT = 256 << 10, STAGGER = 2048 };

/* Large slots that are free keep this much in pages, since faulting them in again is slow. */
enum { LARGE = 128 << 10, MOST_KEPT = 32 << 20 };

/* Just before a block. memory_calls.c takes the last word for glibc's, so its low bits are 0. */
struct header {
	size_t offset; /* of the block in its slot */
	size_t slot_size;
};

struct free_slot {
	struct free_slot *next;
	size_t kept; /* its part of heap.kept */
};

static struct {
	/* For takers, so that a slot cannot leave a list and come back during another's pop. */
	atomic_bool is_locked;
	pid_t pid;
	struct free_slot *_Atomic lists[ORDERS];
	/* Each is at least twice as long as the last, and none is ever unmapped. */
	struct heap_extent {
		char *start;
		size_t length, used;
	} extents[ORDERS];
	atomic_uint extent_count;
	atomic_size_t kept;
} heap;

static const struct header *header_of(const void *block)
{
	return (const struct header *)block - 1;
}

static char *carve(size_t size)
{
	unsigned count = anyv_load(&heap.extent_count);
	struct heap_extent *extent = &heap.extents[count ? count - 1 : 0];
	size_t start = anyv_align_up(extent->used, ANYV_MIN(size, (size_t)getpagesize()));

	if (start + size > extent->length) {
		size_t length = ANYV_MAX(count ? 2 * extent->length : FIRST_EXTENT, size);
		char *pages = mmap(NULL, length, PROT_READ | PROT_WRITE,
				   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

		if (pages == MAP_FAILED)
			return NULL;
		/* A leak checker must see what the blocks point to. */
		if (__lsan_register_root_region)
			__lsan_register_root_region(pages, length);
		extent = &heap.extents[count];
		*extent = (struct heap_extent){ pages, length, start = 0 };
		anyv_release(&heap.extent_count, count + 1);
	}
	extent->used = start + size;
	return extent->start + start;
}

/* A taker that a fork has cut short has at worst lost its slot. */
static void adopt(void)
{
	heap.pid = getpid();
	anyv_store(&heap.is_locked, false);
}

static void lock(void)
{
	for (unsigned attempt = 0; atomic_exchange(&heap.is_locked, true); attempt++) {
		if (heap.pid && heap.pid != getpid()) /* in a fork handler that precedes ours */
			adopt();
		anyv_back_off(attempt);
	}
}

void *anyv_heap_take(size_t alignment, size_t size, bool zeroes)
{
	size_t offset = ANYV_MAX(alignment, sizeof(struct header));
	struct free_slot *slot;
	unsigned order;
	char *start;

	if (size >> (ORDERS - 2)) {
		errno = ENOMEM;
		return NULL;
	}
	order = 64 - (unsigned)__builtin_clzl(offset + (size ? size - 1 : 0));
	/* Copies are slow between addresses that nearly agree in their low 12 bits. */
	if (offset < STAGGER && STAGGER + size < 1UL << order)
		offset = STAGGER;
	lock();
	slot = anyv_acquire(&heap.lists[order]);
	while (slot && !atomic_compare_exchange_weak(&heap.lists[order], &slot, slot->next))
		continue;
	start = slot ? (char *)slot : carve(1UL << order);
	anyv_release(&heap.is_locked, false);
	if (!start)
		return NULL;
	if (slot && slot->kept)
		heap.kept -= slot->kept;
	((struct header *)(start + offset))[-1] = (struct header){ offset, 1UL << order };
	return zeroes && slot ? memset(start + offset, 0, size) : start + offset;
}

void anyv_heap_give(void *block)
{
	size_t size = header_of(block)->slot_size;
	struct free_slot *slot = (struct free_slot *)((char *)block - header_of(block)->offset);
	struct free_slot *_Atomic *list = &heap.lists[__builtin_ctzl(size)];
	struct free_slot *first = anyv_load(list);
	size_t kept = size >= LARGE && anyv_load(&heap.kept) + size <= MOST_KEPT ? size : 0;

	if (kept)
		heap.kept += kept;
	else if (size >= LARGE)
		madvise(slot, size, MADV_DONTNEED);
	slot->kept = kept;
	do
		slot->next = first;
	while (!atomic_compare_exchange_weak(list, &first, slot));
}

void *anyv_heap_resize(void *block, size_t size)
{
	void *moved;

	if (block && size <= anyv_heap_usable(block))
		return block;
	moved = anyv_heap_take(0, size, false);
	if (moved && block) {
		memcpy(moved, block, anyv_heap_usable(block));
		anyv_heap_give(block);
	}
	return moved;
}

bool anyv_heap_has(const void *block)
{
	for (unsigned i = anyv_acquire(&heap.extent_count); i--;)
		if ((uintptr_t)block - (uintptr_t)heap.extents[i].start < heap.extents[i].length)
			return true;
	return false;
}

size_t anyv_heap_usable(const void *block)
{
	return header_of(block)->slot_size - header_of(block)->offset;
}

__attribute__((constructor)) static void handle_fork(void)
{
	adopt();
	pthread_atfork(NULL, NULL, adopt);
}
