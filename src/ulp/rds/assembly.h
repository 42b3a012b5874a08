/* Follows the fragments of one connection. It does no I/O. */
#pragma once

#include "ulp/rds/wire.h"

/* Zero it and set the first. */
struct anyv_rds_assembly {
	uint32_t fragment_size;
	struct anyv_rds_envelope envelope; /* of the message at hand */
	uint32_t offset;		   /* of its next fragment; 0 between messages */
};

/* Such a fragment carries only an acknowledgement and credits, and may come inside a message. */
static inline bool anyv_rds_is_bare(const struct anyv_rds_envelope *envelope, size_t size)
{
	return !envelope->source && !envelope->destination && !size;
}

/* Accepts the next fragment, with `size` bytes of data, or returns the rule that it breaks. */
static inline const char *anyv_rds_assemble(struct anyv_rds_assembly *assembly,
					    const struct anyv_rds_envelope *next, uint32_t size)
{
	struct anyv_rds_envelope *first = &assembly->envelope;
	uint32_t left;

	if (!assembly->offset)
		*first = *next;
	else if (next->sequence != first->sequence || next->length != first->length ||
		 next->source != first->source || next->destination != first->destination)
		return "a message began inside another";
	if (first->flags & ANYV_RDS_MAP && first->length != ANYV_RDS_MAP_SIZE)
		return "a congestion map is not 8192 bytes";
	left = first->length - assembly->offset;
	if (size != (left < assembly->fragment_size ? left : assembly->fragment_size))
		return "a fragment's size disagrees with its message's";
	assembly->offset = size == left ? 0 : assembly->offset + size;
	return NULL;
}
