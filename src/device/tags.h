/* The list of tagged receives of a tag matching SRQ. Hold the loop lock for every call. */
#pragma once

#include "device/srq.h"

struct anyv_tag {
	struct anyv_node node;
	uint64_t wr_id, tag, mask;
	uint32_t handle;
	uint64_t serial; /* 0 while it is free */
	unsigned num_sge;
	struct ibv_sge sges[ANYV_MAX_TAG_SGE];
};

struct anyv_tags {
	struct anyv_list posted, free; /* oldest first */
	uint32_t capacity;
	/* Unexpected messages: those that have come, and those that the program says it has seen.
	 * Adapters compare 16 bits, and programs count in as few. */
	uint16_t unexpected, seen;
	/* A tag above `matchable` was added behind an unexpected message that it might have
	 * matched. It waits until the program has caught up. */
	uint64_t last_serial, matchable;
	struct anyv_tag entries[];
};

int anyv_tags_open(struct anyv_srq *srq, const struct ibv_tm_cap *cap);
int anyv_tags_post(struct anyv_srq *srq, struct ibv_ops_wr *wr, struct ibv_ops_wr **bad_wr);

/* The oldest entry that takes a message with this tag, or NULL. */
struct anyv_tag *anyv_tags_find(const struct anyv_tags *tags, uint64_t tag);
void anyv_tags_remove(struct anyv_tags *tags, struct anyv_tag *entry);
