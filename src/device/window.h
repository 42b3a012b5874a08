/* Memory windows. Hold the loop lock for every call. */
#pragma once

#include "device/region.h"

struct anyv_window {
	struct ibv_mw verbs;
	struct anyv_object object;
	struct anyv_shared_key *entry;
	struct anyv_region *region; /* NULL while unbound */
};

/* A bind as it waits in a send queue: by keys, since either object may be gone when its turn comes.
 */
struct anyv_bind {
	uint64_t address, length;
	uint32_t window_key, new_key, region_key, access;
};

int anyv_window_create(struct ibv_pd *pd, enum ibv_mw_type type, struct ibv_mw **created);
enum anyv_cause anyv_window_bind(const struct anyv_bind *bind, uint32_t pd, uint32_t qpn);

/* `qpn` is 0 for a local invalidation, which any QP of the domain may make. */
enum anyv_cause anyv_window_invalidate(uint32_t key, uint32_t pd, uint32_t qpn);
