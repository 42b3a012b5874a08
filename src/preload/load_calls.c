/* Tells the device of code that is loaded later, which may unmap memory unseen; see
 * device/unseen.h. */
#include "base/interposed.h"
#include "preload/next.h"

#include <string.h>

struct anyv_loads anyverbs_loads;

/* Each library's start-up code calls this hook of the profiler's, if anything defines it. */
void __gmon_start__(void);
void __gmon_start__(void)
{
	const struct anyv_interposed *device =
		atomic_load_explicit(&anyverbs_interposed, memory_order_acquire);

	if (device)
		device->note_load();
}

static void count(bool bypasses)
{
	if (bypasses) {
		anyverbs_loads.bypass_interposers = true;
		__gmon_start__();
	}
	anyverbs_loads.count++;
}

static bool takes_memory(const char *name)
{
	static const char *const names[] = { "free",	 "madvise", "mmap",   "mmap64",
					     "mprotect", "mremap",  "munmap", "pkey_mprotect",
					     "realloc",	 "shmdt",   "syscall" };

	for (size_t i = 0; i < sizeof(names) / sizeof(*names); i++)
		if (!strcmp(name, names[i]))
			return true;
	return false;
}

/* The loader's search begins at whatever the return address is in. So these end in a tail call,
 * and can do nothing afterwards. */

/* A foreign function interface, such as Python's ctypes, asks libc itself. */
void *dlsym(void *handle, const char *name)
{
	static __typeof__(dlsym) *_Atomic next;

	if (!next) {
		/* That passes over other interposers, which have no version. */
		__typeof__(dlsym) *libcs = dlvsym(RTLD_NEXT, "dlsym", FIRST_GLIBC);

		next = libcs(RTLD_NEXT, "dlsym");
	}
	if (handle != RTLD_DEFAULT && handle != RTLD_NEXT && takes_memory(name) &&
	    next(handle, name))
		count(next(handle, name) != next(RTLD_DEFAULT, name));
	return next(handle, name);
}

DECLARE_NEXT(dlopen)
void *dlopen(const char *file, int mode)
{
	count((mode & (RTLD_DEEPBIND | RTLD_NOLOAD)) == RTLD_DEEPBIND);
	return NEXT(dlopen)(file, mode);
}

DECLARE_NEXT(dlmopen)
void *dlmopen(Lmid_t nsid, const char *file, int mode)
{
	count(nsid != LM_ID_BASE || mode & RTLD_DEEPBIND);
	return NEXT(dlmopen)(nsid, file, mode);
}
