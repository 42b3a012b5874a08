/* Makes registered memory mappable by peers. Hold the loop lock for every call. */
#pragma once

#include "device/pages_maps.h"

/* For --memory mapped. Moves the whole private anonymous pages of the range onto a memfd, in place,
 * and counts a reference on them. Whatever cannot move safely stays as it is. The caller has
 * stopped peers and the library thread from reading or writing this process's memory. Returns a
 * handle, or NULL if nothing is held. */
struct anyv_pages *anyv_pages_share(uintptr_t start, size_t length);

/* Drops the references; pages with none left return to anonymous memory. Peers are stopped as for
 * sharing. `pages` may be NULL, or a handle from before a fork. */
void anyv_pages_unshare(struct anyv_pages *pages);

/* Around fork(): the child gets copies of the moved pages, as it would of any others. */
void anyv_pages_before_fork(void);
void anyv_pages_after_fork(bool in_child);

/* Whether this process has the mapping's memfd open, and nobody can shorten that. */
bool anyv_pages_are_sealed(const struct anyv_mapping *mapping);

struct anyv_extent {
	int fd; /* the caller closes it */
	uint64_t file_offset;
	uintptr_t start; /* whole pages, which may reach past the range that was asked for */
	size_t length;
	bool writable;
};

/* Finds the longest part of the range that is a shared mapping of such a memfd: ours or the
 * program's. 0, or -ENOENT. An extent of ours lasts while a handle covers it, and is for other
 * processes: a second mapping here would pass for pages that the program had moved. */
int anyv_pages_find(uintptr_t start, size_t length, struct anyv_extent *extent);
