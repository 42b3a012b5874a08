/* This process's mappings, from /proc/self/maps. Nothing here allocates. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

enum anyv_backing {
	ANYV_BACKING_ANONYMOUS, /* the heap too, but not the main stack */
	ANYV_BACKING_MEMFD,
	ANYV_BACKING_FILE, /* any other that a program can open */
	ANYV_BACKING_OTHER,
};

struct anyv_mapping {
	uintptr_t start, end;
	uint64_t offset, inode;
	dev_t device;
	int protection; /* PROT_* */
	bool shared;
	enum anyv_backing backing;
	bool is_advised; /* only from smaps */
};

struct anyv_maps_reader {
	/* Called in address order. Returns false to stop. */
	bool (*visit)(const struct anyv_mapping *mapping, void *context);
	void *context;
	bool is_smaps; /* whose mappings each end with a line of flags */
	struct anyv_mapping mapping;
	char line[160]; /* the rest of a long path is of no interest */
	size_t used;
};

/* Takes the text in pieces of any size. 0 for more, 1 if the visitor stopped, or -EPROTO. */
int anyv_maps_feed(struct anyv_maps_reader *reader, const char *text, size_t length);

/* Visits those that overlap [start, end). 0 or -errno. */
int anyv_maps_each(uintptr_t start, uintptr_t end,
		   bool (*visit)(const struct anyv_mapping *, void *), void *context);

/* The same through a descriptor of that file that stays open, which is far quicker. False if it
 * stopped short, as it does at once before Linux 6.11. */
bool anyv_maps_query(int fd, uintptr_t start, uintptr_t end,
		     bool (*visit)(const struct anyv_mapping *, void *), void *context);

/* How far the shared file that is mapped from `start` on goes unbroken; or 0. */
size_t anyv_maps_segment_length(uintptr_t start);

/* Whether the range has mappings, and none of them is shared. */
bool anyv_maps_is_private(uintptr_t start, size_t length);

/* False only if the address is known to lack MADV_RANDOM, and MADV_SEQUENTIAL, which replaces it.
 * It is slow. Not a cancellation point. */
bool anyv_maps_is_advised(uintptr_t address);

/* The part of a mapping within [start, end). It has start == end if there is none. */
struct anyv_mapping anyv_mapping_clip(const struct anyv_mapping *mapping, uintptr_t start,
				      uintptr_t end);

static inline size_t anyv_mapping_length(const struct anyv_mapping *mapping)
{
	return mapping->end - mapping->start;
}
