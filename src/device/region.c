#include "device/region.h"

#include "base/settings.h"
#include "device/link.h"
#include "device/spans.h"
#include "observe/check/check.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>
#include <valgrind/memcheck.h>

#define WRITE_ACCESS \
	(IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC | \
	 IBV_ACCESS_MW_BIND)
#define KNOWN_ACCESS \
	(WRITE_ACCESS | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_ZERO_BASED | IBV_ACCESS_ON_DEMAND | \
	 IBV_ACCESS_HUGETLB)

/* IBV_ACCESS_FLUSH_GLOBAL and _PERSISTENT, of newer headers. */
#define FLUSH_ACCESS (1 << 8 | 1 << 9)

/* Drops the flags that a device may ignore. */
static int check_access(unsigned *access)
{
	*access &= ~(unsigned)IBV_ACCESS_OPTIONAL_RANGE;
	if (*access & ~(unsigned)KNOWN_ACCESS)
		return anyv_refuse(*access & ~(unsigned)(KNOWN_ACCESS | FLUSH_ACCESS) ? EINVAL
										      : EOPNOTSUPP,
				   "reg_mr: access is %#x; the supported flags are %#x", *access,
				   KNOWN_ACCESS);
	if ((*access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)) &&
	    !(*access & IBV_ACCESS_LOCAL_WRITE))
		return anyv_fail(
			EINVAL,
			"reg_mr: access is %#x; remote write and atomic need IBV_ACCESS_LOCAL_WRITE",
			*access);
	return 0;
}

/* Valgrind would object to the bytes before `start`, which may belong to no block. */
static bool is_mapped(uint64_t start, uint64_t length)
{
	uint64_t lead = start % (uint64_t)getpagesize();
	bool mapped;

	VALGRIND_DISABLE_ERROR_REPORTING;
	mapped = !msync(anyv_pointer(start - lead), length + lead, MS_ASYNC);
	VALGRIND_ENABLE_ERROR_REPORTING;
	return mapped;
}

/* An adapter would fault in every page. Trying only the first and the last keeps the cost of a
 * registration from growing with its size. */
static int check_memory(const struct anyv_registration *wanted)
{
	uint64_t start = (uintptr_t)wanted->address, length = wanted->length;
	bool writes = wanted->access & WRITE_ACCESS;

	if (!length || start + length < start || wanted->iova + (length - 1) < wanted->iova)
		return anyv_fail(
			EINVAL,
			"reg_mr: addr is %p and length %zu; a region is not empty and does not wrap",
			wanted->address, wanted->length);
	if (wanted->access & IBV_ACCESS_ON_DEMAND)
		return 0;
	if (!is_mapped(start, length) || !anyv_memory_touch(start, 1, writes) ||
	    !anyv_memory_touch(start + length - 1, 1, writes))
		return anyv_fail(
			EFAULT,
			"reg_mr: addr is %p and length %zu; that memory must be mapped and %s",
			wanted->address, wanted->length, writes ? "writable" : "readable");
	return 0;
}

/* While pages move, a peer's write could land in the copy that is being thrown away. */
static void pause_peers(void)
{
	anyv_arena_bar(ANYV_PAUSED, true);
	anyv_link_fence();
}

static void share_pages(struct anyv_region *region, const struct anyv_registration *wanted)
{
	if (anyv_settings()->memory != ANYV_MEMORY_MAPPED || wanted->length < (size_t)getpagesize())
		return;
	pause_peers();
	region->pages = anyv_pages_share((uintptr_t)wanted->address, wanted->length);
	anyv_arena_bar(ANYV_PAUSED, false);
}

static void publish(struct anyv_region *region, const struct anyv_registration *wanted,
		    unsigned flags)
{
	struct anyv_shared_key *entry = region->entry;

	if (!(flags & ANYV_KEY_NULL) && !(wanted->access & IBV_ACCESS_ON_DEMAND)) {
		flags |= ANYV_KEY_DIRECT | (anyv_checking ? ANYV_KEY_GUARDED : 0);
		if (!region->device_memory)
			share_pages(region, wanted);
		/* Valgrind cannot see what peers write. */
		if (wanted->access & WRITE_ACCESS)
			VALGRIND_MAKE_MEM_DEFINED_IF_ADDRESSABLE(wanted->address, wanted->length);
	}
	if (region->pages || region->device_memory)
		flags |= ANYV_KEY_SHAREABLE;
	region->verbs.pd = wanted->pd;
	region->verbs.addr = region->device_memory ? NULL : wanted->address;
	region->verbs.length = wanted->length;
	anyv_pd_of(wanted->pd)->users++;
	entry->pd = wanted->pd->handle;
	entry->region = anyv_key_index(entry);
	entry->serial++;
	entry->iova = wanted->access & IBV_ACCESS_ZERO_BASED ? 0 : wanted->iova;
	entry->length = wanted->length;
	entry->address = (uintptr_t)wanted->address;
	anyv_release(&entry->access, wanted->access | flags | ANYV_LOCAL_READ);
}

static void withdraw(struct anyv_region *region)
{
	struct anyv_shared_key *entry = region->entry;

	/* Sends that have completed at their sender must still land, so they go before the key. */
	atomic_fetch_and(&entry->access, ~(unsigned)ANYV_KEY_DIRECT);
	anyv_link_fence();
	anyv_link_drain();
	anyv_store(&entry->access, 0);
	if (region->lent)
		anyv_link_region_gone(entry->region, entry->serial);
	region->lent = false;
	if (region->pages) {
		pause_peers();
		anyv_pages_unshare(region->pages, anyv_link_has_stalled_peer());
		anyv_arena_bar(ANYV_PAUSED, false);
	}
	region->pages = NULL;
}

void anyv_regions_escape_stalled(uint32_t qpn)
{
	if (anyv_settings()->memory != ANYV_MEMORY_MAPPED || !anyv_link_has_stalled_peer())
		return;
	pause_peers();
	/* A peer stopped in the work of another QP would lose that work, and believe it done. */
	for (uint32_t slot = 0, end = anyv_link_stalled_only_on(qpn) ? ANYV_MAX_KEYS : 0;
	     slot < end; slot++) {
		struct anyv_region *region = anyv_key_owner(slot);
		struct anyv_shared_key *entry = &anyv_arena->keys[slot];

		if (!region || !(anyv_load(&entry->access) & ANYV_KEY_REGION))
			continue;
		if (region->lent)
			anyv_link_region_gone(slot, entry->serial++);
		region->lent = false;
		anyv_pages_unshare(region->pages, true);
		region->pages = NULL;
	}
	anyv_arena_bar(ANYV_PAUSED, false);
}

static int destroy_region(struct anyv_object *object)
{
	struct anyv_region *region = ANYV_CONTAINER(object, struct anyv_region, object);

	if (region->windows)
		return anyv_refuse(EBUSY, "dereg_mr: %u windows are still bound to it",
				   region->windows);
	if (!anyv_is_inherited(object)) {
		withdraw(region);
		anyv_key_free(region->entry);
	}
	if (region->device_memory)
		region->device_memory->users--;
	anyv_pd_of(region->verbs.pd)->users--;
	anyv_object_remove(object);
	free(region);
	return 0;
}

static int create_region(const struct anyv_registration *wanted, unsigned flags,
			 struct anyv_device_memory *memory, struct ibv_mr **registered)
{
	struct anyv_region *region;
	int error = anyv_device_join();

	if (error)
		return error;
	region = calloc(1, sizeof(*region));
	if (!region || !(region->entry = anyv_key_allocate(region))) {
		free(region);
		return -ENOMEM;
	}
	region->verbs.context = wanted->pd->context;
	region->verbs.handle = anyv_key_index(region->entry);
	region->verbs.lkey = region->verbs.rkey = region->entry->key;
	region->device_memory = memory;
	if (memory)
		memory->users++;
	publish(region, wanted, flags);
	anyv_object_add(&region->object, region->verbs.context, destroy_region);
	*registered = &region->verbs;
	return 0;
}

int anyv_region_register(const struct anyv_registration *wanted, struct ibv_mr **registered)
{
	struct anyv_registration checked = *wanted;
	int error = check_access(&checked.access);

	if (!error)
		error = check_memory(&checked);
	return error ? error : create_region(&checked, 0, NULL, registered);
}

int anyv_region_register_null(struct ibv_pd *pd, struct ibv_mr **registered)
{
	struct anyv_registration all = { pd, NULL, SIZE_MAX, 0, IBV_ACCESS_LOCAL_WRITE };

	return create_region(&all, ANYV_KEY_NULL, NULL, registered);
}

int anyv_region_register_device(struct anyv_device_memory *memory, struct anyv_registration wanted,
				struct ibv_mr **registered)
{
	size_t offset = (uintptr_t)wanted.address;
	int error = check_access(&wanted.access);

	if (error)
		return error;
	if (anyv_is_inherited(&memory->object))
		return anyv_refuse_inherited("device memory");
	if ((wanted.access & (IBV_ACCESS_ZERO_BASED | IBV_ACCESS_ON_DEMAND)) !=
	    IBV_ACCESS_ZERO_BASED)
		return anyv_fail(
			EINVAL,
			"reg_dm_mr: access is %#x; it needs IBV_ACCESS_ZERO_BASED, and cannot be on demand",
			wanted.access);
	if (offset > memory->length || wanted.length > memory->length - offset)
		return anyv_fail(
			EINVAL,
			"reg_dm_mr: dm_offset is %zu and length %zu; the memory has %zu bytes",
			offset, wanted.length, memory->length);
	wanted.address = memory->bytes + offset;
	return create_region(&wanted, 0, memory, registered);
}

int anyv_region_change(struct anyv_region *region, int flags, struct anyv_registration wanted)
{
	const struct anyv_shared_key *entry = region->entry;
	int error;

	if (anyv_is_inherited(&region->object))
		return anyv_refuse_inherited("region");
	if (region->device_memory || (anyv_load(&entry->access) & ANYV_KEY_NULL))
		return anyv_fail(EOPNOTSUPP,
				 "rereg_mr: a null or device memory region cannot change");
	if (region->windows)
		return anyv_fail(EBUSY, "rereg_mr: %u windows are still bound to it",
				 region->windows);
	if (!(flags & IBV_REREG_MR_CHANGE_PD))
		wanted.pd = region->verbs.pd;
	if (!(flags & IBV_REREG_MR_CHANGE_ACCESS))
		wanted.access = anyv_load(&entry->access) & KNOWN_ACCESS;
	if (!(flags & IBV_REREG_MR_CHANGE_TRANSLATION)) {
		wanted.address = region->verbs.addr;
		wanted.length = region->verbs.length;
		wanted.iova = entry->iova;
	}
	error = check_access(&wanted.access);
	if (!error)
		error = check_memory(&wanted);
	if (error)
		return error;
	withdraw(region);
	anyv_pd_of(region->verbs.pd)->users--;
	publish(region, &wanted, 0);
	return 0;
}

int anyv_regions_advise(struct ibv_pd *pd, uint32_t advice, uint32_t flags,
			const struct ibv_sge *sges, uint32_t num_sge)
{
	bool writes = advice == IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE;
	struct anyv_access access = { anyv_arena, pd->handle, 0,
				      writes ? ANYV_LOCAL_WRITE : ANYV_LOCAL_READ };

	if (advice > IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT)
		return anyv_refuse(EOPNOTSUPP, "advise_mr: advice %u is unknown", advice);
	if (flags & ~(uint32_t)IBV_ADVISE_MR_FLAG_FLUSH)
		return anyv_fail(EINVAL, "advise_mr: flags is %#x; the only flag is FLUSH", flags);
	for (const struct ibv_sge *sge = sges; sge < sges + num_sge; sge++) {
		const struct anyv_shared_key *entry =
			anyv_arena ? anyv_key_entry(anyv_arena, sge->lkey) : NULL;
		enum anyv_cause cause =
			entry ? anyv_key_check(&access, entry, sge) : ANYV_CAUSE_KEY;

		if (cause == ANYV_CAUSE_KEY)
			return anyv_fail(ENOENT, "advise_mr: lkey %#x names no region", sge->lkey);
		if (cause == ANYV_CAUSE_DOMAIN || cause == ANYV_CAUSE_PERMISSION)
			return anyv_fail(
				EPERM,
				"advise_mr: lkey %#x must be in this domain, and writable for PREFETCH_WRITE",
				sge->lkey);
		if (!(anyv_load(&entry->access) & IBV_ACCESS_ON_DEMAND))
			return anyv_fail(EINVAL, "advise_mr: lkey %#x lacks IBV_ACCESS_ON_DEMAND",
					 sge->lkey);
		/* Without FLUSH it is only a hint, which cannot fail for want of pages. */
		if (cause || (advice != IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT &&
			      !anyv_memory_touch(entry->address + (sge->addr - entry->iova),
						 sge->length, writes) &&
			      flags))
			return anyv_fail(
				EFAULT,
				"advise_mr: addr is %p and length %u; they must be mapped, within the region",
				anyv_pointer(sge->addr), sge->length);
	}
	return 0;
}

int anyv_region_lend(uint32_t slot, uint32_t serial, struct anyv_extent *extent)
{
	const unsigned wanted = ANYV_KEY_REGION | ANYV_KEY_DIRECT;
	struct anyv_region *region = anyv_key_owner(slot);
	struct anyv_shared_key *entry = &anyv_arena->keys[slot % ANYV_MAX_KEYS];

	if (!region || entry->serial != serial || (anyv_load(&entry->access) & wanted) != wanted)
		return -ENOENT;
	if (anyv_pages_find(entry->address, entry->length, extent)) {
		atomic_fetch_or(&entry->access, ANYV_KEY_UNMAPPABLE);
		return -ENOENT;
	}
	region->lent = true;
	return 0;
}
