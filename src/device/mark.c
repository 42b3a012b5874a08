/* The mark is a userfaultfd that catches no fault. Containers often refuse that, and there it is
 * MADV_RANDOM, which for anonymous memory only bears on swapping. */
#include "device/mark.h"

#include "base/descriptor.h"
#include "device/state.h"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sys/auxv.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static struct anyv_mapping_marks *marks(void)
{
	return &anyv_devices()->own.marks;
}

/* Lifting a write protection that was never set only fails where nothing is registered. */
static bool has_userfaultfd(uint64_t start, uint64_t end)
{
	struct uffdio_writeprotect lift = { { start, end - start },
					    UFFDIO_WRITEPROTECT_MODE_DONTWAKE };

	return !ioctl(marks()->fd, UFFDIO_WRITEPROTECT, &lift) || errno != ENOENT;
}

/* Whether one mapping has all of it. Growing that past the main stack always fails, but
 * not with EFAULT. */
static bool is_one_mapping(uint64_t start, uint64_t length)
{
	return syscall(SYS_mremap, start, length, getauxval(AT_RANDOM), 0L) < 0 && errno != EFAULT;
}

static bool joins_next(uint64_t page)
{
	return is_one_mapping(page, 2 * (uint64_t)getpagesize());
}

static bool advise(uint64_t start, uint64_t length, int advice)
{
	return !madvise(anyv_pointer(start), length, advice);
}

/* For a page with no neighbour. Once locked, as an adapter's would be, it is quick to recognise. */
static bool has_advice_alone(uint64_t page)
{
	uint64_t size = (uint64_t)getpagesize();

	if (syscall(SYS_msync, page, size, (long)MS_INVALIDATE) && errno == EBUSY)
		return true;
	if (!anyv_maps_is_advised(page))
		return false;
	syscall(SYS_mlock2, page, size, (long)MLOCK_ONFAULT);
	return true;
}

/* Reading the advice is slow. But giving it to a neighbour splits a mapping that lacks it, so
 * a page that stays joined has it. Hold the lock. */
static bool has_advice(uint64_t page)
{
	uint64_t size = (uint64_t)getpagesize();
	uint64_t first = joins_next(page) ? page : page - size;
	uint64_t neighbour = first == page ? page + size : first;

	if (first != page && !joins_next(first))
		return has_advice_alone(page);
	if (!advise(neighbour, size, MADV_RANDOM))
		return anyv_maps_is_advised(page);
	if (joins_next(first) || anyv_maps_is_advised(page))
		return true;
	advise(neighbour, size, MADV_NORMAL);
	return false;
}

/* Emulators of Linux may ignore it. */
static bool advice_shows(void)
{
	uint64_t size = (uint64_t)getpagesize();
	void *pages = mmap(NULL, 2 * size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	uint64_t page = (uintptr_t)pages;
	bool shows = pages != MAP_FAILED && joins_next(page) && advise(page, size, MADV_RANDOM) &&
		     !joins_next(page);

	munmap(pages, 2 * size);
	return shows;
}

bool anyv_mark_fits(const struct anyv_mapping *mapping)
{
	if (!marks()->is_prepared) {
		marks()->is_prepared = true;
		marks()->fd = anyv_fd_keep(
			(int)syscall(SYS_userfaultfd, (long)(O_CLOEXEC | UFFD_USER_MODE_ONLY)));
		if (ioctl(marks()->fd, UFFDIO_API, &(struct uffdio_api){ .api = UFFD_API }))
			anyv_fd_drop(&marks()->fd);
		marks()->advises = marks()->fd < 0 && advice_shows();
	}
	return marks()->advises ? mapping->backing == ANYV_BACKING_ANONYMOUS : marks()->fd >= 0;
}

bool anyv_mark_set(const struct anyv_mapping *mapping)
{
	struct uffdio_register whole = { .range = { mapping->start, anyv_mapping_length(mapping) },
					 .mode = UFFDIO_REGISTER_MODE_WP };
	bool is_set;

	anyv_lock(&marks()->lock);
	is_set = marks()->advises ? advise(whole.range.start, whole.range.len, MADV_RANDOM)
				  : !ioctl(marks()->fd, UFFDIO_REGISTER, &whole);
	anyv_unlock(&marks()->lock);
	return is_set;
}

bool anyv_mark_is_on(uint64_t start, uint64_t end)
{
	uint64_t size = (uint64_t)getpagesize();

	if (!marks()->advises && has_userfaultfd(start, end))
		return true;
	anyv_lock(&marks()->lock);
	if (marks()->advises && end - start > size && is_one_mapping(start, end - start))
		end = start + size;
	/* Before Linux 6.4 the call above also fails for a range that spans two mappings. */
	while (start < end &&
	       (marks()->advises ? has_advice(start) : has_userfaultfd(start, start + size)))
		start += size;
	anyv_unlock(&marks()->lock);
	return start >= end;
}
