#include "device/unseen.h"

#include "device/mark.h"
#include "device/stale.h"
#include "observe/log.h"

#include <link.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The sanitizers' runtimes unmap only their own memory, and report any use of what is freed. */
void __sanitizer_print_stack_trace(void) __attribute__((weak));

static bool has_go_note(const uint8_t *notes, size_t length)
{
	/* The sizes of a note's name and text come before these: its type, and the name. */
	static const struct {
		uint32_t type;
		char name[4];
	} build_id = { 4, "Go" };

	return memmem(notes, length, &build_id, sizeof(build_id));
}

/* The first is the executable. */
static int look_at_object(struct dl_phdr_info *object, size_t size, void *unused)
{
	(void)size, (void)unused;
	if (!anyv_devices()->unread_program.dlpi_phdr)
		anyv_devices()->unread_program = *object;
	for (const Elf64_Phdr *segment = object->dlpi_phdr;
	     segment < object->dlpi_phdr + object->dlpi_phnum; segment++)
		if (segment->p_type == PT_NOTE &&
		    has_go_note(anyv_pointer(object->dlpi_addr + segment->p_vaddr),
				segment->p_memsz))
			return 1;
	return 0;
}

/* The system call instruction, and how long before it its number may be loaded. A wider gap would
 * match other instructions by chance. */
#ifdef __x86_64__
static const uint8_t system_call[] = { 0x0f, 0x05 };
enum { REACH = 25 };

/* A move to eax or to rax, or a push and a pop. */
static bool loads_number(const uint8_t *code, size_t length, uint8_t number)
{
	return memmem(code, length, (uint8_t[]){ 0xb8, number, 0, 0, 0 }, 5) ||
	       memmem(code, length, (uint8_t[]){ 0x48, 0xc7, 0xc0, number, 0, 0, 0 }, 7) ||
	       memmem(code, length, (uint8_t[]){ 0x6a, number, 0x58 }, 3);
}
#else
static const uint8_t system_call[] = { 0x01, 0x00, 0x00, 0xd4 };
enum { REACH = 32 };

/* A move to w8 or to x8, which differ in the last byte. */
static bool loads_number(const uint8_t *code, size_t length, uint8_t number)
{
	return memmem(code, length, &(uint32_t){ 0x800008 | (uint32_t)number << 5 }, 3);
}
#endif

static bool code_unmaps(const uint8_t *code, size_t length)
{
	static const uint8_t numbers[] = { SYS_munmap, SYS_mremap, SYS_mprotect };
	const uint8_t *end = code + length;

	for (const uint8_t *at = code;
	     (at = memmem(at, (size_t)(end - at), system_call, sizeof(system_call))); at++) {
		size_t reach = ANYV_MIN((size_t)(at - code), (size_t)REACH);

		for (size_t i = 0; i < ANYV_COUNT(numbers); i++)
			if (loads_number(at - reach, reach, numbers[i]))
				return true;
	}
	return false;
}

bool anyv_unseen_may_unmap(void)
{
	struct anyv_device_state *state = anyv_devices();
	struct dl_phdr_info *program = &state->unread_program;

	while (program->dlpi_phnum && !state->unmaps_unseen) {
		const Elf64_Phdr *segment = &program->dlpi_phdr[--program->dlpi_phnum];
		uintptr_t start = program->dlpi_addr + segment->p_vaddr;

		if (segment->p_type != PT_LOAD || segment->p_flags != (PF_R | PF_X) ||
		    (uintptr_t)__sanitizer_print_stack_trace - start < segment->p_filesz ||
		    !code_unmaps(anyv_pointer(start), segment->p_filesz))
			continue;
		anyv_detail("the program can unmap without libc, so its requests go as packets");
		state->unmaps_unseen = true;
	}
	return state->unmaps_unseen;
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
	if (!anyv_memory_will_change(start, length, ANYV_MEMORY_UNMAPPED))
		return;
	anyv_regions_mark(start, length);
	kept -= kept % (size_t)getpagesize();
	anyv_memory_has_changed(start, guard && kept > start ? kept - start : 0, "pthread_exit");
}

void anyv_unseen_prepare(bool has_preload)
{
	struct anyv_device_state *state = anyv_devices();

	state->unmaps_unseen = !has_preload || dl_iterate_phdr(look_at_object, NULL);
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
