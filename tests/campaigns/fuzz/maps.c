/* The input is the text of /proc/self/maps or smaps. It must read the same whole and in pieces. */
#include "base/util.h"
#include "device/pages_maps.h"

#include <stdlib.h>

static bool digest(const struct anyv_mapping *mapping, void *context)
{
	uint64_t *sum = context;
	const uint64_t fields[] = { mapping->start,	mapping->end,
				    mapping->offset,	mapping->inode,
				    mapping->device,	(uint64_t)mapping->protection,
				    mapping->shared,	mapping->backing,
				    mapping->is_advised };

	if (mapping->start >= mapping->end ||
	    (mapping->backing == ANYV_BACKING_ANONYMOUS && mapping->inode))
		abort();
	for (size_t i = 0; i < ANYV_COUNT(fields); i++)
		*sum = *sum * 31 + fields[i];
	return true;
}

static uint64_t read_in_pieces(const uint8_t *data, size_t size, size_t piece, bool is_smaps)
{
	uint64_t sum = 1;
	struct anyv_maps_reader reader = { .visit = digest, .context = &sum, .is_smaps = is_smaps };
	int result = 0;

	for (size_t at = 0; at < size && !result; at += piece)
		result = anyv_maps_feed(&reader, (const char *)data + at,
					ANYV_MIN(piece, size - at));
	return sum + (uint64_t)result;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	for (int is_smaps = 0; is_smaps < 2; is_smaps++)
		if (read_in_pieces(data, size, size, is_smaps) !=
		    read_in_pieces(data, size, size % 13 + 1, is_smaps))
			abort();
	return 0;
}
