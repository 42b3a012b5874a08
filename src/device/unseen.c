#include "device/unseen.h"

#include "base/sanitizer.h"
#include "device/machine_code.h"
#include "device/mark.h"
#include "device/stale.h"
#include "observe/log.h"

#include <link.h>
#include <signal.h>
#include <unistd.h>

#pragma weak anyverbs_loads

/* These unmap only what is their own, or what the interposers have announced. */
static bool is_trusted(const char *path)
{
	static const char *const names[] = { "libc.so",	 "ld-linux",   "liburing",
					     "libasan.", "libhwasan.", "liblsan.",
					     "libtsan.", "libubsan.",  "libclang_rt." };

	for (size_t i = 0; i < ANYV_COUNT(names); i++)
		if (!strncmp(basename(path), names[i], strlen(names[i])))
			return true;
	return false;
}

static bool object_may_unmap(const struct dl_phdr_info *object)
{
	for (const Elf64_Phdr *segment = object->dlpi_phdr;
	     segment < object->dlpi_phdr + object->dlpi_phnum; segment++) {
		uintptr_t start = object->dlpi_addr + segment->p_vaddr;

		if (segment->p_type == PT_LOAD && segment->p_flags == (PF_R | PF_X) &&
		    (uintptr_t)anyv_sanitizer() - start >= segment->p_filesz &&
		    anyv_code_may_unmap(anyv_pointer(start), segment->p_filesz))
			return true;
	}
	return false;
}

/* New objects join the end of the list. */
static int read_object(struct dl_phdr_info *object, size_t size, void *position)
{
	struct anyv_code_read *read = &anyv_devices()->code_read;

	(void)size;
	read->objects -= ANYV_MIN(read->objects, object->dlpi_subs - read->removals);
	read->removals = object->dlpi_subs;
	if (++*(uint64_t *)position <= read->objects)
		return 0;
	if (!is_trusted(object->dlpi_name) && object_may_unmap(object)) {
		anyv_detail("%s can unmap without libc, so requests go as packets",
			    *object->dlpi_name ? object->dlpi_name : "the program");
		return 1;
	}
	read->objects++;
	return 0;
}

/* A handler that forked or registered meanwhile would wait for this thread. */
static bool new_code_may_unmap(void)
{
	sigset_t all, saved;
	bool may;

	sigfillset(&all);
	pthread_sigmask(SIG_BLOCK, &all, &saved);
	anyv_mutex_lock(&anyv_devices()->code_read.lock);
	may = dl_iterate_phdr(read_object, &(uint64_t){ 0 });
	anyv_mutex_unlock(&anyv_devices()->code_read.lock);
	pthread_sigmask(SIG_SETMASK, &saved, NULL);
	return may;
}

/* For regions that were registered before it could be known. */
static bool begin_guarding(uintptr_t start, size_t length)
{
	if (!anyv_memory_will_change(start, length, ANYV_MEMORY_UNMAPPED))
		return false;
	anyv_regions_mark(start, length);
	return true;
}

static void read_code(void)
{
	struct anyv_device_state *state = anyv_devices();

	if (anyv_load(&state->unmaps_unseen))
		return;
	if (anyv_load(&anyverbs_loads.bypass_interposers))
		anyv_detail(
			"the program can call libc past the preloaded library, so requests go as packets");
	else if (!new_code_may_unmap())
		return;
	anyv_loop_lock();
	anyv_store(&state->unmaps_unseen, true);
	anyv_loop_unlock();
	if (begin_guarding(0, SIZE_MAX))
		anyv_memory_has_changed(0, 0, "dlopen");
}

void anyv_unseen_prepare_to_register(void)
{
	struct anyv_code_read *read = &anyv_devices()->code_read;
	unsigned loads = &anyverbs_loads ? anyv_load(&anyverbs_loads.count) + 1 : 0;

	if (anyv_acquire(&read->loads) == loads)
		return;
	read->has_begun = true;
	read_code();
	anyv_release(&read->loads, loads);
}

void anyv_unseen_note_load(void)
{
	if (anyv_devices()->code_read.has_begun && !anyv_loop_held())
		read_code();
}

/* glibc discards all but the top of a stack of its own, which has a guard. It keeps that for the
 * next thread, and programs cache registrations across threads; but it may unmap it at any time. */
static void lose_stack(void *unused)
{
	uintptr_t kept = (uintptr_t)__builtin_frame_address(0) - (size_t)PTHREAD_STACK_MIN;
	size_t length = 0, guard = 0;
	pthread_attr_t attributes;
	void *stack = NULL;
	uintptr_t start;

	(void)unused;
	if (pthread_getattr_np(pthread_self(), &attributes))
		return;
	pthread_attr_getstack(&attributes, &stack, &length);
	pthread_attr_getguardsize(&attributes, &guard);
	pthread_attr_destroy(&attributes);
	start = (uintptr_t)stack;
	if (!begin_guarding(start, length))
		return;
	kept -= kept % (size_t)getpagesize();
	anyv_memory_has_changed(start, guard && kept > start ? kept - start : 0, "pthread_exit");
}

void anyv_unseen_prepare(void)
{
	struct anyv_device_state *state = anyv_devices();

	state->unmaps_unseen = !&anyverbs_loads;
	state->has_stack_key = !pthread_key_create(&state->stack_key, lose_stack);
}

/* glibc keeps a thread's descriptor at the top of its stack. The main thread's lies below. */
void anyv_unseen_watch_stack(uintptr_t start, size_t length)
{
	if (anyv_devices()->has_stack_key &&
	    ANYV_MAX(start, (uintptr_t)__builtin_frame_address(0)) <
		    ANYV_MIN(start + length, (uintptr_t)pthread_self()))
		pthread_setspecific(anyv_devices()->stack_key, anyv_devices());
}

struct marking {
	uint64_t first_page; /* of the region */
	bool is_whole;
};

static bool mark_mapping(const struct anyv_mapping *mapping, void *context)
{
	struct marking *marking = context;
	size_t length = anyv_mapping_length(mapping);
	/* Another thread may be replacing any page outside the region. */
	uint64_t page = ANYV_MAX(mapping->start, marking->first_page);

	if (!anyv_mark_fits(mapping))
		return marking->is_whole = false;
	if (anyv_regions_have_mark(mapping->start, length)) {
		if (anyv_mark_is_on(page, page + (uint64_t)getpagesize()))
			return true;
		/* Older regions at these addresses would take the new mark for their own. */
		anyv_regions_lose_mark(mapping->start, length);
	}
	return marking->is_whole = anyv_mark_set(mapping);
}

/* Of the file, and of where it lies. 0 for memory that has none. */
static uint32_t hash_file(const struct anyv_mapping *mapping)
{
	const uint64_t odd = 0x9e3779b97f4a7c15;
	uint64_t sum = ((mapping->start - mapping->offset) * odd + mapping->inode) * odd;

	return mapping->inode ? (uint32_t)((sum + mapping->device) * odd >> 32) | 1 : 0;
}

enum { NO_HASH_YET = 2 }; /* a file's is odd */

/* The hash that they all have, or 0. */
static bool hash_files(const struct anyv_mapping *mapping, void *common)
{
	uint32_t *hash = common;

	*hash = *hash == NO_HASH_YET || *hash == hash_file(mapping) ? hash_file(mapping) : 0;
	return *hash;
}

void anyv_unseen_mark(struct anyv_region *region)
{
	uint64_t start = region->entry->address;
	struct marking marking = { start - start % (uint64_t)getpagesize(), true };

	region->is_marked =
		!anyv_maps_each(start, start + region->entry->length, mark_mapping, &marking) &&
		marking.is_whole;
	if (!region->is_marked) {
		uint32_t hash = NO_HASH_YET;

		anyv_maps_each(start, start + region->entry->length, hash_files, &hash);
		region->file_hash = hash == NO_HASH_YET ? 0 : hash;
	}
}

bool anyv_unseen_was_replaced(const struct anyv_region *region, uint64_t address, uint64_t length)
{
	uint64_t size = (uint64_t)getpagesize(), page = address / size * size;
	uint64_t end = (address + length + size - 1) / size * size;
	uint32_t hash = region->file_hash;

	if (hash)
		return !anyv_maps_each(page, end, hash_files, &hash) && !hash;
	return region->is_marked && !anyv_mark_is_on(page, end);
}
