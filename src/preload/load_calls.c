/* Tells the device of code that is loaded later, which may unmap memory unseen; see
 * device/unseen.h. */
#include "base/interposed.h"
#include "preload/next.h"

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

/* The loader searches the RUNPATH of whatever the return address is in. So these end in a tail
 * call, and can do nothing afterwards. */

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
