/* Which pages move, and when they go back.
 *
 * Moved pages live in one sparse memfd, the store. The program may unmap, replace or mremap them at
 * any time, so nothing here remembers where they are: a handle is only a range of addresses, and
 * each step asks the kernel what is mapped. A page goes back when no handle covers its address.
 * No offset is used twice, so neither an old mapping nor a late peer can reach newer pages. */
#include "device/pages.h"

#include "base/descriptor.h"
#include "base/file_size.h"
#include "base/sparse.h"
#include "device/pages_move.h"
#include "device/state.h"
#include "observe/log.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define STORE_SIZE (1ULL << 62)
/* Left free after each move, so that a mapping grown by mremap finds zeros. */
#define STORE_GAP (1ULL << 36)
#define MAX_LENGTH (1ULL << 40)
/* A move makes up to three mappings of one. This leaves most of vm.max_map_count to the program. */
#define MAX_HANDLES 8192
/* Pages that have gone back never merge with their neighbours again. So every so many
 * deregistrations the mappings are counted, and beyond this nothing more moves. */
#define MAX_MAPPINGS 32768
#define COUNT_INTERVAL 1024
#define MAX_STACK_GUARD 65536

struct anyv_pages {
	struct anyv_pages *next; /* by rising start */
	uintptr_t start, end;
	bool was_refused; /* so it is no surprise if its pages are not in the store */
};

struct anyv_part {
	struct anyv_mapping mapping;
	void *copy; /* during a fork */
};

static struct anyv_store *store(void)
{
	return &anyv_devices()->store;
}

static void parts_free(struct anyv_parts *parts)
{
	if (parts->items)
		anyv_scratch_unmap(parts->items, parts->capacity * sizeof(struct anyv_part));
	*parts = (struct anyv_parts){ 0 };
}

static bool parts_add(struct anyv_parts *parts, const struct anyv_mapping *mapping)
{
	if (parts->count == parts->capacity) {
		struct anyv_parts larger = { .count = parts->count,
					     .capacity = 4 * parts->count + 64 };

		larger.items = anyv_scratch_map(larger.capacity * sizeof(struct anyv_part));
		if (!larger.items) {
			parts->incomplete = true;
			return false;
		}
		if (parts->count)
			memcpy(larger.items, parts->items, parts->count * sizeof(struct anyv_part));
		parts_free(parts);
		*parts = larger;
	}
	parts->items[parts->count++] = (struct anyv_part){ .mapping = *mapping };
	return true;
}

bool anyv_pages_in_store(const struct anyv_mapping *mapping)
{
	return store()->open && mapping->shared && mapping->inode == store()->inode &&
	       mapping->device == store()->device;
}

static bool collect_stored(const struct anyv_mapping *mapping, void *parts)
{
	return !anyv_pages_in_store(mapping) || parts_add(parts, mapping);
}

static struct anyv_parts stored_between(uintptr_t start, uintptr_t end)
{
	struct anyv_parts parts = { 0 };

	if (store()->open && anyv_maps_each(start, end, collect_stored, &parts))
		parts.incomplete = true;
	return parts;
}

static struct anyv_parts stored_parts(void)
{
	return stored_between(0, UINTPTR_MAX);
}

static void close_store(void)
{
	if (store()->open)
		anyv_fd_drop(&store()->fd);
	*store() = (struct anyv_store){ 0 };
}

/* The copies are made before the fork, or the parent's later writes would show in them. */
void anyv_pages_before_fork(void)
{
	struct anyv_parts *forking = &anyv_devices()->forking;

	*forking = stored_parts();
	for (size_t i = 0; i < forking->count; i++)
		forking->items[i].copy = anyv_move_copy(store()->fd, &forking->items[i].mapping);
}

static void drop_copies(struct anyv_parts *forking)
{
	for (size_t i = 0; i < forking->count; i++)
		if (forking->items[i].copy)
			anyv_scratch_unmap(forking->items[i].copy,
					   anyv_mapping_length(&forking->items[i].mapping));
	parts_free(forking);
}

static void install_copies(struct anyv_parts *forking)
{
	bool missed = forking->incomplete;

	for (size_t i = 0; i < forking->count; i++) {
		struct anyv_part *part = &forking->items[i];

		missed |= !part->copy || anyv_move_install(part->copy, &part->mapping);
	}
	parts_free(forking);
	if (missed) {
		/* Late copies, which at least keep this child's writes from its parent. */
		struct anyv_parts rest = stored_parts();

		for (size_t i = 0; i < rest.count; i++)
			anyv_move_detach(store()->fd, &rest.items[i].mapping);
		parts_free(&rest);
		anyv_explain(
			"fork: out of memory or descriptors while copying the pages that --memory mapped moved; the child may see its parent's later writes");
	}
	close_store();
	anyv_devices()->page_handles = NULL;
	anyv_devices()->page_handle_count = 0;
}

void anyv_pages_after_fork(bool in_child)
{
	(in_child ? install_copies : drop_copies)(&anyv_devices()->forking);
}

static int open_store(void)
{
	struct stat status;

	if (store()->open)
		return 0;
	if (!anyv_file_size_is_allowed(STORE_SIZE))
		return -EFBIG;
	int fd = anyv_fd_keep_across_fork(anyv_sparse_file("anyverbs-pages", MFD_ALLOW_SEALING));

	if (fd < 0)
		return -errno;
	if (ftruncate(fd, STORE_SIZE) || fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL) ||
	    fstat(fd, &status)) {
		int error = -errno;

		anyv_fd_drop(&fd);
		return error;
	}
	*store() = (struct anyv_store){
		.open = true, .fd = fd, .device = status.st_dev, .inode = status.st_ino
	};
	return 0;
}

static void discard(uint64_t offset, uint64_t length)
{
	if (length)
		fallocate(store()->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset,
			  (off_t)length);
}

static int move_in(struct anyv_mapping *part)
{
	size_t length = anyv_mapping_length(part);
	int error = open_store();

	if (error)
		return error;
	if (STORE_SIZE - store()->next_offset < length + STORE_GAP)
		return -ENOSPC;
	part->offset = store()->next_offset;
	error = anyv_move_in(store()->fd, part);
	if (error) {
		discard(part->offset, length);
		return error;
	}
	store()->next_offset += length + STORE_GAP;
	store()->mapped += length;
	return 0;
}

struct survey {
	uintptr_t start, end;
	struct anyv_parts movable;
};

static bool note_guard(const struct anyv_mapping *mapping, void *is_guard)
{
	*(bool *)is_guard =
		mapping->protection == PROT_NONE && anyv_mapping_length(mapping) <= MAX_STACK_GUARD;
	return false;
}

/* Only the main stack is named. Another thread's is known by the small guard below it. */
static bool is_stack(const struct anyv_mapping *mapping)
{
	uintptr_t frame = (uintptr_t)__builtin_frame_address(0);
	bool has_guard = false;

	return (mapping->start <= frame && frame < mapping->end) ||
	       anyv_maps_each(mapping->start - 1, mapping->start, note_guard, &has_guard) ||
	       has_guard;
}

static bool collect_movable(const struct anyv_mapping *mapping, void *context)
{
	struct survey *survey = context;
	struct anyv_parts *parts = &survey->movable;
	struct anyv_mapping part = anyv_mapping_clip(mapping, survey->start, survey->end);
	bool movable = part.start < part.end && part.backing == ANYV_BACKING_ANONYMOUS &&
		       !part.shared && part.protection == (PROT_READ | PROT_WRITE) &&
		       !is_stack(mapping) && !anyv_move_needs(&part);

	if (!movable)
		return true;
	/* Neighbours move together, and so make one extent. */
	if (parts->count && parts->items[parts->count - 1].mapping.end == part.start) {
		parts->items[parts->count - 1].mapping.end = part.end;
		return true;
	}
	return parts_add(parts, &part);
}

static int move_range(uintptr_t start, uintptr_t end)
{
	struct survey survey = { .start = start, .end = end };
	int error = anyv_maps_each(start, end, collect_movable, &survey);

	if (survey.movable.count && (anyv_devices()->page_handle_count > MAX_HANDLES ||
				     anyv_devices()->mapping_count > MAX_MAPPINGS))
		error = -EMLINK;
	for (size_t i = 0; i < survey.movable.count && !error; i++)
		error = move_in(&survey.movable.items[i].mapping);
	parts_free(&survey.movable);
	return error;
}

static const char *obstacle(int error)
{
	switch (-error) {
	case EBUSY:
		return "the program has several threads and userfaultfd is refused";
	case EFBIG:
		return "a file size limit is set (ulimit -f)";
	case EMLINK:
		return "too many regions have moved already, or the process has too many mappings";
	default:
		return strerror(-error);
	}
}

struct anyv_pages *anyv_pages_share(uintptr_t start, size_t length)
{
	size_t page = (size_t)getpagesize();

	if (length < page || length > MAX_LENGTH || start > UINTPTR_MAX - length)
		return NULL;
	struct anyv_pages range = { .start = anyv_align_up(start, page),
				    .end = (start + length) & ~(page - 1) };
	struct anyv_pages *pages = range.start < range.end ? malloc(sizeof(*pages)) : NULL;
	struct anyv_pages **link = &anyv_devices()->page_handles;

	if (!pages)
		return NULL;
	/* The handle stands even if nothing moves now: a later registration may move these pages,
	 * and peers of this one may then map them. */
	while (*link && (*link)->start < range.start)
		link = &(*link)->next;
	range.next = *link;
	*pages = range;
	*link = pages;
	anyv_devices()->page_handle_count++;

	int error = move_range(range.start, range.end);

	pages->was_refused = error;
	if (error)
		anyv_explain("reg_mr: --memory mapped leaves %zu bytes at %p on the copy path: %s",
			     length, anyv_pointer(start), obstacle(error));
	return pages;
}

/* A part that fails both ways stays in the store, and the next sweep tries again. */
static void move_out(const struct anyv_mapping *part)
{
	int result = anyv_move_out(store()->fd, part);

	if (result)
		result = anyv_move_detach(store()->fd, part);
	if (result < 0)
		return;
	store()->mapped -= anyv_mapping_length(part);
	if (result)
		store()->is_read_privately = true;
	else
		discard(part->offset, anyv_mapping_length(part));
}

/* Both lists rise by address, so one pass finds what no handle covers. */
static void move_out_uncovered(const struct anyv_parts *stored)
{
	const struct anyv_pages *next = anyv_devices()->page_handles;
	uintptr_t covered = 0;

	for (size_t i = 0; i < stored->count; i++) {
		const struct anyv_mapping *mapping = &stored->items[i].mapping;

		while (covered < mapping->end) {
			struct anyv_mapping bare = anyv_mapping_clip(
				mapping, covered, next ? next->start : UINTPTR_MAX);

			if (bare.start < bare.end)
				move_out(&bare);
			if (!next || next->start >= mapping->end)
				break;
			covered = ANYV_MAX(covered, next->end);
			next = next->next;
		}
	}
}

static uint64_t total_length(const struct anyv_parts *parts)
{
	uint64_t total = 0;

	for (size_t i = 0; i < parts->count; i++)
		total += anyv_mapping_length(&parts->items[i].mapping);
	return total;
}

static int by_offset(const void *left, const void *right)
{
	uint64_t a = ((const struct anyv_part *)left)->mapping.offset;
	uint64_t b = ((const struct anyv_part *)right)->mapping.offset;

	return (a > b) - (a < b);
}

static void discard_between(struct anyv_parts *stored)
{
	uint64_t from = 0;

	if (stored->count)
		qsort(stored->items, stored->count, sizeof(struct anyv_part), by_offset);
	for (size_t i = 0; i < stored->count; i++) {
		const struct anyv_mapping *mapping = &stored->items[i].mapping;

		if (mapping->offset > from)
			discard(from, mapping->offset - from);
		from = ANYV_MAX(from, mapping->offset + anyv_mapping_length(mapping));
	}
	discard(from, STORE_SIZE - from);
}

/* Frees the pages that the program has unmapped. One listing can miss a mapping that another thread
 * is moving with mremap, so a second must find the same `total`. */
static void discard_unmapped(uint64_t total)
{
	struct anyv_parts stored = stored_parts();

	if (!stored.incomplete && total_length(&stored) == total) {
		store()->mapped = total;
		if (!store()->is_read_privately)
			discard_between(&stored);
	}
	parts_free(&stored);
}

static void sweep(void)
{
	struct anyv_parts stored = stored_parts();

	if (!stored.incomplete && total_length(&stored) != store()->mapped)
		discard_unmapped(total_length(&stored));
	move_out_uncovered(&stored);
	parts_free(&stored);
}

/* False if some of its pages are not where they were put. They may then be anywhere. What the
 * program has grown the mapping by goes too. */
static bool move_out_in_place(const struct anyv_pages *range)
{
	struct anyv_parts stored = stored_between(range->start, range->end + 1);
	size_t found = 0;
	bool in_place;

	for (size_t i = 0; i < stored.count; i++) {
		struct anyv_mapping part =
			anyv_mapping_clip(&stored.items[i].mapping, range->start, range->end);

		found += anyv_mapping_length(&part);
	}
	in_place = found == range->end - range->start || range->was_refused;
	if (in_place)
		move_out_uncovered(&stored);
	parts_free(&stored);
	return in_place;
}

static bool count_mapping(const struct anyv_mapping *mapping, void *count)
{
	(void)mapping;
	return ++*(unsigned *)count <= MAX_MAPPINGS;
}

void anyv_pages_unshare(struct anyv_pages *pages)
{
	struct anyv_pages **link = &anyv_devices()->page_handles;

	while (*link && *link != pages)
		link = &(*link)->next;
	/* A handle from before a fork is not on the list. */
	if (*link) {
		*link = pages->next;
		anyv_devices()->page_handle_count--;
		if (store()->open && (!move_out_in_place(pages) ||
				      (!anyv_devices()->page_handles && store()->mapped)))
			sweep();
		if (!anyv_devices()->page_handles && !store()->mapped)
			close_store();
		if (++anyv_devices()->pages_unshared % COUNT_INTERVAL == 0) {
			anyv_devices()->mapping_count = 0;
			anyv_maps_each(0, UINTPTR_MAX, count_mapping,
				       &anyv_devices()->mapping_count);
		}
	}
	free(pages);
}
