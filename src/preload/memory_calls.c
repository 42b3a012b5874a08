/* Wrappers for the libc functions that take memory away. The device hears first, since the memory
 * may be registered; see device/stale.h.
 *
 * As in view_calls.c, libc's own declarations stay out of this file. */
#include "base/interposed.h"
#include "preload/next.h"
#include "preload/system_call.h"

#include <asm/shmbuf.h>
#include <errno.h>
#include <gnu/libc-version.h>
#include <link.h>
#include <linux/falloc.h>
#include <linux/fcntl.h>
#include <linux/ipc.h>
#include <linux/mman.h>
#include <stdarg.h>
#include <string.h>
#include <sys/types.h>

#define FAILED ((void *)-1) // NOLINT(performance-no-int-to-ptr)

void *malloc(size_t size);
size_t malloc_usable_size(void *block);
int getpagesize(void);
void *__sbrk(intptr_t increment);
extern void *__curbrk;

const struct anyv_interposed *_Atomic anyverbs_interposed;

static const struct anyv_interposed *device(void)
{
	return atomic_load_explicit(&anyverbs_interposed, memory_order_acquire);
}

struct change {
	bool begun;
	uintptr_t start;
	size_t unmaps;
};

static struct change begin(uintptr_t start, size_t length, enum anyv_memory_change change)
{
	return (struct change){ device() && length &&
					device()->memory_will_change(start, length, change),
				start, change >= ANYV_MEMORY_UNMAPPED ? length : 0 };
}

static void end(struct change change, bool succeeded, const char *call)
{
	if (change.begun)
		device()->memory_has_changed(change.start, succeeded ? change.unmaps : 0, call);
}

static size_t whole_pages(size_t length)
{
	size_t mask = (size_t)getpagesize() - 1;

	return (length + mask) & ~mask;
}

/* The kernel refuses an address that does not start a page. */
static struct change begin_pages(const void *address, size_t length, enum anyv_memory_change change)
{
	uintptr_t start = (uintptr_t)address;

	return begin(start, start == whole_pages(start) ? whole_pages(length) : 0, change);
}

static bool replaces(int flags)
{
	return (flags & (MAP_FIXED | MAP_FIXED_NOREPLACE)) == MAP_FIXED;
}

static size_t segment_length(const void *address)
{
	return device() ? device()->segment_length((uintptr_t)address) : 0;
}

/* What shmat() takes over. Only SHM_RND lets it take an address inside a page. */
static struct change begin_attaching(int id, const void *address, int flags)
{
	const int shm_rnd = 020000, shm_remap = 040000;
	uintptr_t start = (uintptr_t)address;
	struct shmid64_ds segment = { 0 };

	if (flags & shm_remap)
		anyv_next_syscall(SYS_shmctl,
				  (long[ANYV_SYSCALL_WORDS]){ id, IPC_STAT, (long)&segment });
	return begin(flags & shm_rnd ? start & -(uintptr_t)getpagesize() : start,
		     whole_pages(segment.shm_segsz), ANYV_MEMORY_UNMAPPED);
}

/* Any thread may be denied a protection key. */
static bool protects(int protection, int key)
{
	return !(protection & PROT_WRITE) || key > 0;
}

/* An adapter keeps the old pages. A shared mapping gets the same ones back, unless they are
 * removed. Pinned pages outlast MADV_FREE, which only the checker objects to. */
static bool discards(const void *address, size_t length, int advice)
{
	const int dontneed_locked = 24, guard_install = 102; /* of Linux 5.18 and 6.13 */
	bool removes = advice == MADV_REMOVE || advice == guard_install;

	return device() &&
	       (advice == MADV_DONTNEED || advice == dontneed_locked || removes ||
		(advice == MADV_FREE && *device()->checking)) &&
	       device()->is_registered((uintptr_t)address, length) &&
	       (removes || device()->is_private((uintptr_t)address, length));
}

#define WRAP(type, name, parameters, length, kind, ...) \
	DECLARE_NEXT(name) \
	type name parameters \
	{ \
		struct change change = begin_pages(address, length, ANYV_MEMORY_##kind); \
		type result = NEXT(name)(__VA_ARGS__); \
\
		end(change, (intptr_t)result != -1, #name); \
		return result; \
	}

#define WRAP_MMAP(name) \
	WRAP(void *, name, \
	     (void *address, size_t length, int protection, int flags, int fd, off_t offset), \
	     replaces(flags) ? length : 0, UNMAPPED, address, length, protection, flags, fd, \
	     offset)

// clang-format off
WRAP_MMAP(mmap)
WRAP_MMAP(mmap64)
WRAP(int, munmap, (void *address, size_t length), length, UNMAPPED, address, length)
WRAP(int, mprotect, (void *address, size_t length, int protection),
     protects(protection, -1) ? length : 0, PROTECTED, address, length, protection)
WRAP(int, pkey_mprotect, (void *address, size_t length, int protection, int key),
     protects(protection, key) ? length : 0, PROTECTED, address, length, protection, key)
WRAP(int, madvise, (void *address, size_t length, int advice),
     discards(address, length, advice) ? length : 0, DISCARDED, address, length, advice)
WRAP(int, shmdt, (const void *address), segment_length(address), UNMAPPED, address)
// clang-format on

DECLARE_NEXT(shmat)
void *shmat(int id, const void *address, int flags)
{
	struct change change = begin_attaching(id, address, flags);
	void *result = NEXT(shmat)(id, address, flags);

	end(change, result != FAILED, "shmat");
	return result;
}

static struct anyv_file_cut truncation(int fd, const char *path, off_t length, const char *call)
{
	return (struct anyv_file_cut){ fd, path, call, (uint64_t)length, UINT64_MAX };
}

static struct anyv_file_cut hole(int fd, int mode, off_t offset, off_t length, const char *call)
{
	uint64_t start = (uint64_t)offset,
		 size = mode & FALLOC_FL_PUNCH_HOLE ? (uint64_t)length : 0;

	return (struct anyv_file_cut){ fd, "", call, start, start + size };
}

static bool begin_cut(const struct anyv_file_cut *cut)
{
	return device() && cut->start < cut->end && device()->cut_file(cut, ANYV_MEMORY_PROTECTED);
}

static long end_cut(const struct anyv_file_cut *cut, bool begun, long result)
{
	if (begun && !result)
		device()->cut_file(cut, ANYV_MEMORY_UNMAPPED);
	return result;
}

#define WRAP_CUT(name, parameters, what, ...) \
	DECLARE_NEXT(name) \
	int name parameters \
	{ \
		struct anyv_file_cut cut = what; \
		bool begun = begin_cut(&cut); \
\
		return (int)end_cut(&cut, begun, NEXT(name)(__VA_ARGS__)); \
	}

#define WRAP_CUTS(bits) \
	WRAP_CUT(ftruncate##bits, (int fd, off_t length), truncation(fd, "", length, "ftruncate"), \
		 fd, length) \
	WRAP_CUT(truncate##bits, (const char *path, off_t length), \
		 truncation(AT_FDCWD, path, length, "truncate"), path, length) \
	WRAP_CUT(fallocate##bits, (int fd, int mode, off_t offset, off_t length), \
		 hole(fd, mode, offset, length, "fallocate"), fd, mode, offset, length)

WRAP_CUTS()
WRAP_CUTS(64)

long anyv_file_syscall(long number, const long *words)
{
	const char *path = (const char *)words[0]; // NOLINT(performance-no-int-to-ptr)
	struct anyv_file_cut cut =
		number == SYS_fallocate
			? hole((int)words[0], (int)words[1], words[2], words[3], "syscall")
		: number == SYS_truncate ? truncation(AT_FDCWD, path, words[1], "syscall")
					 : truncation((int)words[0], "", words[1], "syscall");
	bool begun = begin_cut(&cut);

	return end_cut(&cut, begun, anyv_next_syscall(number, words));
}

typedef void *remapper(void *address, size_t length, size_t new_length, int flags, ...);

static void *remap(remapper *next, void *address, size_t length, size_t new_length, int flags,
		   void *target)
{
	bool moves = flags & (MREMAP_FIXED | MREMAP_DONTUNMAP);
	size_t kept = moves ? 0 : whole_pages(new_length);
	struct change change;
	void *result;

	/* Pages that grow in place stay what they were. Only trying tells. */
	if (!moves && (flags & MREMAP_MAYMOVE) && new_length > length && device() &&
	    device()->is_registered((uintptr_t)address, length)) {
		result = next(address, length, new_length, 0, NULL);
		if (result != FAILED || errno != ENOMEM)
			return result;
		kept = 0;
	}
	if (flags & MREMAP_FIXED)
		end(begin_pages(target, new_length, ANYV_MEMORY_UNMAPPED), true, "mremap");
	change = begin_pages((char *)address + kept, kept < length ? length - kept : 0,
			     ANYV_MEMORY_UNMAPPED);
	result = next(address, length, new_length, flags, target);
	end(change, result != FAILED, "mremap");
	return result;
}

static void *last_pointer(va_list rest, int flags)
{
	return flags & (MREMAP_FIXED | MREMAP_DONTUNMAP) ? va_arg(rest, void *) : NULL;
}

remapper mremap;
DECLARE_NEXT(mremap)
void *mremap(void *address, size_t length, size_t new_length, int flags, ...)
{
	va_list rest;
	void *target;

	va_start(rest, flags);
	target = last_pointer(rest, flags);
	va_end(rest);
	return remap(NEXT(mremap), address, length, new_length, flags, target);
}

static void *remap_by_number(void *address, size_t length, size_t new_length, int flags, ...)
{
	va_list rest;
	void *target;

	va_start(rest, flags);
	target = last_pointer(rest, flags);
	va_end(rest);
	// NOLINTNEXTLINE(performance-no-int-to-ptr)
	return (void *)anyv_next_syscall(
		SYS_mremap, (long[ANYV_SYSCALL_WORDS]){ (long)address, (long)length,
							(long)new_length, flags, (long)target });
}

/* It cannot go by way of libc's functions: UCX patches those to come back here. */
long anyv_memory_syscall(long number, const long *words)
{
	void *address = (void *)words[0]; // NOLINT(performance-no-int-to-ptr)
	bool is_protection = number == SYS_mprotect || number == SYS_pkey_mprotect;
	int key = number == SYS_pkey_mprotect ? (int)words[3] : -1;
	size_t length = (size_t)words[1];
	struct change change;
	long result;

	if (number == SYS_mremap)
		return (long)remap(remap_by_number, address, length, (size_t)words[2],
				   (int)words[3],
				   (void *)words[4]); // NOLINT(performance-no-int-to-ptr)
	if (number == SYS_shmdt)
		length = segment_length(address);
	else if (number == SYS_madvise)
		length = discards(address, length, (int)words[2]) ? length : 0;
	else if ((is_protection && !protects((int)words[2], key)) ||
		 (number == SYS_mmap && !replaces((int)words[3])))
		length = 0;
	if (number == SYS_shmat)
		// NOLINTNEXTLINE(performance-no-int-to-ptr)
		change = begin_attaching((int)words[0], (void *)words[1], (int)words[2]);
	else
		change = begin_pages(address, length,
				     is_protection	     ? ANYV_MEMORY_PROTECTED
				     : number == SYS_madvise ? ANYV_MEMORY_DISCARDED
							     : ANYV_MEMORY_UNMAPPED);
	result = anyv_next_syscall(number, words);
	end(change, result != -1, "syscall");
	return result;
}

struct library {
	const struct link_map *map;
	uintptr_t start, end;
};

static int find_library(struct dl_phdr_info *object, size_t size, void *context)
{
	struct library *library = context;

	(void)size;
	if (object->dlpi_name != library->map->l_name)
		return 0;
	for (const Elf64_Phdr *segment = object->dlpi_phdr;
	     segment < object->dlpi_phdr + object->dlpi_phnum; segment++) {
		if (segment->p_type != PT_LOAD)
			continue;
		if (!library->start)
			library->start = object->dlpi_addr + segment->p_vaddr;
		library->end = whole_pages(object->dlpi_addr + segment->p_vaddr + segment->p_memsz);
	}
	return 1;
}

/* Nothing says beforehand whether the library will go. Its destructors may call verbs. */
DECLARE_NEXT(dlclose)
int dlclose(void *handle)
{
	struct library library = { 0 };
	size_t length;
	int result;

	if (device() && !dlinfo(handle, RTLD_DI_LINKMAP, &library.map))
		dl_iterate_phdr(find_library, &library);
	length = library.end - library.start;
	/* What is registered there only afterwards is another thread's new mapping. */
	if (!length || !device()->is_registered(library.start, length))
		return NEXT(dlclose)(handle);
	end(begin(library.start, length, ANYV_MEMORY_FREED), true, "dlclose");
	result = NEXT(dlclose)(handle);
	if (!dladdr((void *)library.start, &(Dl_info){ 0 })) // NOLINT(performance-no-int-to-ptr)
		end(begin(library.start, length, ANYV_MEMORY_UNMAPPED), true, "dlclose");
	return result;
}

static uintptr_t heap_end(void)
{
	return (uintptr_t)__atomic_load_n(&__curbrk, __ATOMIC_RELAXED);
}

static struct change begin_break(uintptr_t wanted)
{
	uintptr_t start = whole_pages(wanted), top = whole_pages(heap_end());

	return begin(start, wanted && wanted < top ? top - start : 0, ANYV_MEMORY_UNMAPPED);
}

/* Linux answers a break that is too low with the present one, which libc takes for success. */
static void end_break(struct change change, const char *call)
{
	end(change, heap_end() <= change.start, call);
}

DECLARE_NEXT(brk)
int brk(void *address)
{
	struct change change = begin_break((uintptr_t)address);
	int result = NEXT(brk)(address);

	end_break(change, "brk");
	return result;
}

/* An allocator's first call may come here, and dlsym() may allocate. */
void *sbrk(intptr_t increment);
void *sbrk(intptr_t increment)
{
	struct change change = begin_break(increment < 0 ? heap_end() + (uintptr_t)increment : 0);
	void *result = __sbrk(increment);

	end_break(change, "sbrk");
	return result;
}

/* Nothing says beforehand that glibc will shrink the heap. What it loses has been freed, and so
 * guarded. */
static void note_break(uintptr_t before)
{
	uintptr_t after = heap_end();

	if (after >= before || (after = whole_pages(after)) >= before ||
	    !begin(after, before - after, ANYV_MEMORY_UNMAPPED).begun)
		return;
	/* Another thread may have grown it again, and registered that. */
	after = whole_pages(heap_end());
	device()->memory_has_changed(after, after < before ? before - after : 0, "brk");
}

void free(void *block);
DECLARE_NEXT(free)

/* glibc gives a large block a mapping of its own, and says so in the size word before it. Other
 * allocators unmap through the functions above. */
static bool is_glibc;

#pragma weak anyverbs_socket_heap

__attribute__((constructor)) static void identify_allocator(void)
{
	void *programs =
		&anyverbs_socket_heap ? anyverbs_socket_heap.next_free() : (void *)NEXT(free);
	Dl_info allocator, libc;

	is_glibc = dladdr(programs, &allocator) && dladdr((void *)gnu_get_libc_version, &libc) &&
		   allocator.dli_fbase == libc.dli_fbase;
}

__attribute__((no_sanitize_address)) static bool has_own_mapping(const void *block)
{
	return ((const size_t *)block)[-1] & 2;
}

static inline void release(void *block, const char *call)
{
	uintptr_t before = heap_end();
	struct change change = { 0 };

	if (!HAS_NEXT(free))
		return;
	if (block && device() && is_glibc)
		change = begin((uintptr_t)block, malloc_usable_size(block),
			       has_own_mapping(block) ? ANYV_MEMORY_UNMAPPED : ANYV_MEMORY_FREED);
	if (!change.begun || change.unmaps ||
	    !device()->keep_block(block, malloc_usable_size(block), call))
		NEXT(free)(block);
	end(change, true, call);
	note_break(before);
}

void free(void *block)
{
	release(block, "free");
}

DECLARE_NEXT(realloc)
void *realloc(void *block, size_t size)
{
	size_t old_size = block && device() && is_glibc ? malloc_usable_size(block) : 0;
	uintptr_t before = heap_end();
	void *moved;

	/* Whether glibc would move a mapping cannot be known in time, so it moves for certain.
	 * Under --check any block does, as it might on another day. */
	if (old_size && size && (has_own_mapping(block) || *device()->checking) &&
	    device()->is_registered((uintptr_t)block, old_size)) {
		moved = malloc(size);
		if (moved) {
			memcpy(moved, block, size < old_size ? size : old_size);
			release(block, "realloc");
		}
		return moved;
	}
	if (old_size)
		end(begin((uintptr_t)block, old_size,
			  has_own_mapping(block) ? ANYV_MEMORY_UNMAPPED : ANYV_MEMORY_FREED),
		    true, "realloc");
	moved = NEXT(realloc)(block, size);
	note_break(before);
	return moved;
}

DECLARE_NEXT(malloc_trim)
int malloc_trim(size_t pad)
{
	uintptr_t before = heap_end();
	int result = NEXT(malloc_trim)(pad);

	note_break(before);
	return result;
}
