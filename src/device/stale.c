/* Every free() in the process asks whether its block is registered, so the index must say no
 * quickly, and without a lock. A region is hashed by the granule that it starts in, and its size
 * class has granules at least as long as it is. */
#include "device/stale.h"

#include "device/pages_move.h"
#include "device/pause.h"
#include "device/unseen.h"
#include "observe/check/check.h"

#include <dlfcn.h>
#include <gnu/libc-version.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { BUCKET_BITS = 14, BUCKETS = 1 << BUCKET_BITS };
enum { SMALLEST_GRANULE_BITS = 8, BITS_PER_CLASS = 3, CLASSES = 20 };
enum { PAGES_PER_WORD = 64 };
enum staleness { NONE_STALE, SOME_STALE, ALL_STALE };

struct anyv_region_index {
	atomic_uint classes; /* a bit for each that has regions */
	atomic_bool used[BUCKETS];
	/* A change needs both this and the loop lock. */
	ANYV_LOCK(ANYV_RANK_LEAF) lock;
	unsigned counts[CLASSES];
	struct anyv_list buckets[BUCKETS];
};

struct range {
	uint64_t first, last;
};

/* Returns true to stop. */
typedef bool visitor(struct anyv_region *region, struct range overlap,
		     enum anyv_memory_change change);
static visitor make_stale;

// NOLINTNEXTLINE(*-reserved-identifier,cert-dcl*)
size_t __sanitizer_get_allocated_size(const void *block)
	__attribute__((weak, visibility("default")));

static struct range range_of(uint64_t start, uint64_t length)
{
	return (struct range){ start, start + ANYV_MIN(length - 1, UINT64_MAX - start) };
}

static uint64_t granule_of(unsigned class, uint64_t address)
{
	return class == CLASSES - 1 ? 0
				    : address >> (SMALLEST_GRANULE_BITS + class * BITS_PER_CLASS);
}

static unsigned class_of(const struct anyv_region *region)
{
	unsigned class = 0;

	while (granule_of(class, region->entry->length - 1))
		class ++;
	return class;
}

/* Neighbouring granules have neighbouring buckets, so a search reads few cache lines. */
static unsigned bucket_of(unsigned class, uint64_t granule)
{
	return (unsigned)(granule + class * 0x9e37U) % BUCKETS;
}

#pragma weak anyverbs_socket_heap

static void *object_of(void *function)
{
	Dl_info info;

	return dladdr(function, &info) ? info.dli_fbase : NULL;
}

/* glibc's and the sanitizers' pass no interposer. */
void anyv_memory_identify_allocator(void)
{
	void *allocator = object_of(dlsym(RTLD_DEFAULT, "malloc")); /* ours is wrapped */

	if (&anyverbs_socket_heap && allocator == object_of((void *)anyverbs_socket_heap.next_free))
		allocator = object_of(anyverbs_socket_heap.next_free());
	anyv_devices()->allocator_calls_libc = !__sanitizer_get_allocated_size && allocator &&
					       allocator != object_of((void *)gnu_get_libc_version);
}

bool anyv_regions_prepare_to_watch(void)
{
	struct anyv_region_index *index;

	if (anyv_load(&anyv_devices()->own.regions))
		return true;
	index = anyv_scratch_map(sizeof(*index));
	/* A child lacks the keys that it points to, and one of _Fork() runs no handler. */
	if (index)
		madvise(index, sizeof(*index), MADV_WIPEONFORK);
	anyv_release(&anyv_devices()->own.regions, index);
	return index;
}

void anyv_regions_forget(void)
{
	struct anyv_region_index *index = atomic_exchange(&anyv_devices()->own.regions, NULL);

	if (index)
		anyv_scratch_unmap(index, sizeof(*index));
}

static void set_watched(struct anyv_region *region, bool watched)
{
	struct anyv_region_index *index = anyv_load(&anyv_devices()->own.regions);
	unsigned class = class_of(region), classes = anyv_load(&index->classes) & ~(1U << class);
	unsigned bucket = bucket_of(class, granule_of(class, region->entry->address));

	anyv_lock(&index->lock);
	if (watched)
		anyv_list_append(&index->buckets[bucket], &region->watched);
	else
		anyv_list_remove(&index->buckets[bucket], &region->watched);
	index->counts[class] += watched ? 1U : -1U;
	anyv_store(&index->used[bucket], index->buckets[bucket].first);
	anyv_store(&index->classes, classes | (index->counts[class] ? 1U << class : 0));
	anyv_unlock(&index->lock);
}

static size_t stale_size(const struct anyv_region *region)
{
	return anyv_align_up(region->pinned_pages, PAGES_PER_WORD) / CHAR_BIT;
}

/* NULL if there was no memory for them. */
static _Atomic uint64_t *stale_words(const struct anyv_region *region)
{
	return region->pinned_pages > PAGES_PER_WORD ? region->stale.room
						     : (_Atomic uint64_t *)&region->stale.word;
}

void anyv_region_watch(struct anyv_region *region)
{
	if (region->pinned_pages > PAGES_PER_WORD)
		region->stale.room = malloc(stale_size(region));
	set_watched(region, true);
}

void anyv_region_unwatch(struct anyv_region *region)
{
	if (region->watched.linked && !anyv_is_inherited(&region->object))
		set_watched(region, false);
	if (region->pinned_pages > PAGES_PER_WORD)
		free(region->stale.room);
	anyv_store(&region->staleness, NONE_STALE);
	region->is_marked = false;
	region->pinned_pages = region->file_hash = 0;
}

static bool visit_bucket(struct anyv_list *bucket, struct range range, visitor *visit,
			 enum anyv_memory_change change)
{
	anyv_list_for_each (node, bucket) {
		struct anyv_region *region = ANYV_CONTAINER(node, struct anyv_region, watched);
		struct range its = range_of(region->entry->address, region->entry->length);
		struct range overlap = { ANYV_MAX(its.first, range.first),
					 ANYV_MIN(its.last, range.last) };

		if (overlap.first <= overlap.last && visit(region, overlap, change))
			return true;
	}
	return false;
}

/* A region may be visited more than once. */
static ANYV_ALWAYS_INLINE bool visit_overlapping(struct range range, visitor *visit,
						 enum anyv_memory_change change)
{
	struct anyv_region_index *index = anyv_acquire(&anyv_devices()->own.regions);
	bool stopped = false;

	anyv_for_each_bit (class, index ? anyv_load(&index->classes) : 0) {
		uint64_t before = granule_of(class, range.first) - 1;
		uint64_t count = ANYV_MIN(granule_of(class, range.last) - before + 1, BUCKETS);

		for (uint64_t i = 0; i < count && !stopped; i++) {
			unsigned bucket = bucket_of(class, before + i);
			bool locks;

			if (anyv_likely(!anyv_load(&index->used[bucket])))
				continue;
			/* A discard may make pages stale without the loop lock. */
			locks = !anyv_loop_held() || visit == make_stale;
			if (locks)
				anyv_lock(&index->lock);
			stopped = visit_bucket(&index->buckets[bucket], range, visit, change);
			if (locks)
				anyv_unlock(&index->lock);
		}
	}
	return stopped;
}

/* Counted from the region's first. */
static struct range pages_of(const struct anyv_region *region, struct range range)
{
	uint64_t size = (uint64_t)getpagesize(), first = region->entry->address / size;

	return (struct range){ range.first / size - first, range.last / size - first };
}

/* Whether any of those pages is stale, or with `stale` false, is not. */
static bool has_page(const struct anyv_region *region, struct range range, bool stale)
{
	enum staleness staleness = anyv_acquire(&region->staleness);
	const _Atomic uint64_t *words = stale_words(region);
	struct range pages = pages_of(region, range);

	if (staleness != SOME_STALE)
		return stale == (staleness == ALL_STALE);
	for (uint64_t page = pages.first; page <= pages.last; page++)
		if ((anyv_load(&words[page / PAGES_PER_WORD]) >> page % PAGES_PER_WORD & 1) ==
		    stale)
			return true;
	return false;
}

bool anyv_region_is_stale(const struct anyv_region *region, uint64_t address, uint64_t length)
{
	return has_page(region, range_of(address, length), true) ||
	       anyv_unseen_was_replaced(region, address, length);
}

/* The checker follows what the program frees, and not what the library does. */
static bool is_checked_free(void)
{
	return anyv_checking && !anyv_current_call();
}

static bool is_affected(struct anyv_region *region, struct range overlap,
			enum anyv_memory_change change)
{
	unsigned access = anyv_load(&region->entry->access);

	if (change != ANYV_MEMORY_FREED)
		return has_page(region, overlap, false);
	return !(access & ANYV_KEY_GUARDED) ||
	       (is_checked_free() && !(access & IBV_ACCESS_ON_DEMAND));
}

/* Freed memory stays within reach of peers, since programs cache registrations across free().
 * Under --check their requests come as packets, so that the owner sees them. */
static bool guard(struct anyv_region *region, struct range overlap, enum anyv_memory_change change)
{
	(void)overlap;
	atomic_fetch_or(&region->entry->access, ANYV_KEY_GUARDED);
	if (change != ANYV_MEMORY_FREED || (anyv_loop_held() && is_checked_free()))
		atomic_fetch_and(&region->entry->access, ~(unsigned)ANYV_KEY_DIRECT);
	return false;
}

static bool make_stale(struct anyv_region *region, struct range overlap,
		       enum anyv_memory_change change)
{
	enum staleness before = anyv_load(&region->staleness);
	_Atomic uint64_t *words = stale_words(region);
	struct range pages = pages_of(region, overlap);
	bool is_part = words && pages.last - pages.first + 1 < region->pinned_pages;

	/* An on-demand region follows the mapping. */
	if ((anyv_load(&region->entry->access) & IBV_ACCESS_ON_DEMAND) || before == ALL_STALE)
		return false;
	guard(region, overlap, change);
	if (is_part && before == NONE_STALE)
		memset(words, 0, stale_size(region));
	for (uint64_t page = pages.first; is_part && page <= pages.last; page++)
		atomic_fetch_or(&words[page / PAGES_PER_WORD], 1ULL << page % PAGES_PER_WORD);
	anyv_release(&region->staleness, is_part ? SOME_STALE : ALL_STALE);
	return false;
}

static bool mark(struct anyv_region *region, struct range overlap, enum anyv_memory_change change)
{
	(void)overlap, (void)change;
	/* An on-demand region pins none. */
	if (region->pinned_pages && !region->is_marked)
		anyv_unseen_mark(region);
	return false;
}

void anyv_regions_mark(uintptr_t start, size_t length)
{
	visit_overlapping(range_of(start, length), mark, ANYV_MEMORY_UNMAPPED);
}

static bool is_marked(struct anyv_region *region, struct range overlap,
		      enum anyv_memory_change change)
{
	(void)overlap, (void)change;
	return region->is_marked;
}

bool anyv_regions_have_mark(uintptr_t start, size_t length)
{
	return visit_overlapping(range_of(start, length), is_marked, ANYV_MEMORY_UNMAPPED);
}

static bool make_stale_if_marked(struct anyv_region *region, struct range overlap,
				 enum anyv_memory_change change)
{
	return region->is_marked && make_stale(region, overlap, change);
}

void anyv_regions_lose_mark(uintptr_t start, size_t length)
{
	visit_overlapping(range_of(start, length), make_stale_if_marked, ANYV_MEMORY_UNMAPPED);
}

/* Returns with the loop lock. But a signal handler that calls exit() may have interrupted the
 * library, and can wait for nobody. */
static ANYV_COLD bool prepare_for(struct range range, enum anyv_memory_change change)
{
	int saved_errno = errno;

	if (anyv_inner_locks)
		return visit_overlapping(range, guard, change);
	/* Nor can an allocator. Some discard with a lock that the loop lock's holder may need. */
	if (change == ANYV_MEMORY_DISCARDED && anyv_devices()->allocator_calls_libc)
		return visit_overlapping(range, make_stale, change);
	anyv_loop_lock();
	/* Queued requests, a peer's and our own, meet the memory as it was. */
	anyv_up.drain();
	visit_overlapping(range, guard, change);
	anyv_await_peers();
	/* Sends that have completed at their sender land first. */
	anyv_up.drain();
	errno = saved_errno;
	return true;
}

/* What the holder of the loop lock frees or unmaps is the library's own. */
bool anyv_memory_will_change(uintptr_t start, size_t length, enum anyv_memory_change change)
{
	return length && !anyv_loop_held() &&
	       visit_overlapping(range_of(start, length), is_affected, change) &&
	       prepare_for(range_of(start, length), change);
}

void anyv_memory_has_changed(uintptr_t start, size_t unmapped, const char *call)
{
	int saved_errno = errno;

	if (unmapped)
		visit_overlapping(range_of(start, unmapped), make_stale, ANYV_MEMORY_UNMAPPED);
	if (unmapped && anyv_checking)
		anyv_check_released(start, unmapped, call, false);
	anyv_loop_unlock();
	errno = saved_errno;
}

bool anyv_memory_keep_block(void *block, size_t length, const char *call)
{
	return is_checked_free() && anyv_check_released((uintptr_t)block, length, call, true);
}

/* Fork handlers hold the loop lock too, and a child lacks the keys that the index points to. */
bool anyv_memory_is_registered(uintptr_t start, size_t length)
{
	return length && !anyv_loop_held() &&
	       visit_overlapping(range_of(start, length), is_affected, ANYV_MEMORY_UNMAPPED);
}
