/* Unmapping that passes no interposer: in a process without the preloaded library, by code that
 * makes its own system calls or is bound straight to libc, and of a thread's stack, which glibc
 * does.
 *
 * Each region of such a process is guarded, so that a mapping that has gone does no harm. Its
 * mappings are also marked, to tell them from new ones. Where that fails, a file is known by its
 * inode. */
#pragma once

#include "device/region.h"

void anyv_unseen_prepare(void);
/* These read the code that is new, to learn whether this is such a process. Call them without the
 * loop lock: the loader calls free() with its own lock. */
void anyv_unseen_prepare_to_register(void);
void anyv_unseen_note_load(void);

/* If the range reaches into the calling thread's stack, the regions there become such regions when
 * the thread ends. */
void anyv_unseen_watch_stack(uintptr_t start, size_t length);

/* For a region that is guarded, and has no mark yet. Hold the loop lock. */
void anyv_unseen_mark(struct anyv_region *region);

/* Whether some of those bytes of the region are no longer in the mappings that it had. */
bool anyv_unseen_was_replaced(const struct anyv_region *region, uint64_t address, uint64_t length);
