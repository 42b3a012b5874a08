/* Memory regions, and the device memory that they may cover. Hold the loop lock for every call;
 * those that take something away let go of it while they wait for peers. */
#pragma once

#include "device/domain.h"
#include "device/key.h"
#include "device/pages.h"

struct anyv_device_memory {
	struct ibv_dm verbs;
	struct anyv_object object;
	char *bytes; /* in the arena */
	size_t length;
	unsigned users;
};

struct anyv_region {
	struct ibv_mr verbs;
	struct anyv_object object;
	struct anyv_shared_key *entry;
	unsigned windows;
	uint32_t pinned_pages; /* that an adapter would pin */
	struct anyv_pages *pages;
	struct anyv_device_memory *device_memory;
	bool is_mapped_by_peer;
	_Atomic uint8_t staleness; /* see stale.c */
	bool is_marked;		   /* see unseen.h, also for the next */
	uint32_t file_hash;
	struct anyv_node watched;
	/* A bit for each page, while only some are stale. The room is taken beforehand, since the
	 * caller of munmap() may be the allocator, with its lock held. */
	union {
		_Atomic uint64_t word, *room;
	} stale;
};

struct anyv_registration {
	struct ibv_pd *pd;
	void *address;
	size_t length;
	uint64_t iova;
	unsigned access;
	unsigned backing; /* flags of its key, found on checking it; see pinning.h */
};

static inline struct anyv_region *anyv_region_of(struct ibv_mr *mr)
{
	return (struct anyv_region *)mr;
}

int anyv_region_register(const struct anyv_registration *wanted, struct ibv_mr **registered);
int anyv_region_register_null(struct ibv_pd *pd, struct ibv_mr **registered);

/* `wanted.address` is an offset into the device memory. */
int anyv_region_register_device(struct anyv_device_memory *memory, struct anyv_registration wanted,
				struct ibv_mr **registered);

/* Keeps the keys. `flags` picks what is taken from `wanted`. A failure changes nothing. The region
 * is neither null nor inherited. */
int anyv_region_change(struct anyv_region *region, int flags, struct anyv_registration wanted);

int anyv_regions_advise(struct ibv_pd *pd, uint32_t advice, uint32_t flags,
			const struct ibv_sge *sges, uint32_t num_sge);

/* Finds what a peer may map of the registration `serial` in `slot`. 0 or -ENOENT. */
int anyv_region_share(uint32_t slot, uint32_t serial, struct anyv_extent *extent);

int anyv_device_memory_create(struct ibv_context *context, const struct ibv_alloc_dm_attr *attr,
			      struct ibv_dm **created);
