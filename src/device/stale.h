/* Registered memory that the program frees, protects or unmaps. An adapter has pinned the pages, so
 * on one the program comes to no harm, and no new mapping is reached through the old key. Here the
 * pages of such a region go stale, and a request that touches one fails. */
#pragma once

#include "base/interposed.h"
#include "device/region.h"

/* Starts and stops watching the region's addresses. Hold the loop lock. The first needs the third
 * to have succeeded. */
void anyv_region_watch(struct anyv_region *region);
void anyv_region_unwatch(struct anyv_region *region);
bool anyv_regions_prepare_to_watch(void);

/* The first on loading, and the second in a forked child. */
void anyv_memory_identify_allocator(void);
void anyv_regions_forget(void);

/* See unseen.h. The first marks the regions there, the second says whether any is marked, and the
 * third makes those pages of marked regions stale. Hold the loop lock. */
void anyv_regions_mark(uintptr_t start, size_t length);
bool anyv_regions_have_mark(uintptr_t start, size_t length);
void anyv_regions_lose_mark(uintptr_t start, size_t length);

/* Any thread that has checked a key of the region. */
bool anyv_region_is_stale(const struct anyv_region *region, uint64_t address, uint64_t length);

/* As in struct anyv_interposed. Any thread. */
bool anyv_memory_will_change(uintptr_t start, size_t length, enum anyv_memory_change change);
void anyv_memory_has_changed(uintptr_t start, size_t unmapped, const char *call);
bool anyv_memory_cut_file(const struct anyv_file_cut *cut, enum anyv_memory_change change);
bool anyv_memory_keep_block(void *block, size_t length, const char *call);
bool anyv_memory_is_registered(uintptr_t start, size_t length);
