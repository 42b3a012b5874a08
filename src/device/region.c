#include "device/region.h"

#include "base/settings.h"
#include "device/allowance.h"
#include "device/pause.h"
#include "device/pinning.h"
#include "device/spans.h"
#include "device/stale.h"
#include "device/unseen.h"
#include "observe/check/check.h"

#include <inttypes.h>
#include <stdlib.h>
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

static int check_memory(struct anyv_registration *wanted)
{
	uint64_t start = (uintptr_t)wanted->address, length = wanted->length;
	uint64_t page = (uint64_t)getpagesize();

	if (!length || start + length < start || wanted->iova + (length - 1) < wanted->iova)
		return anyv_fail(
			EINVAL,
			"reg_mr: addr is %p and length %zu; a region is not empty and does not wrap",
			wanted->address, wanted->length);
	if ((start ^ wanted->iova) % page)
		return anyv_fail(EINVAL,
				 "reg_mr: addr is %p and iova %#" PRIx64
				 "; both must have the same offset in a page",
				 wanted->address, wanted->iova);
	if ((wanted->access & IBV_ACCESS_ZERO_BASED) && wanted->iova)
		anyv_explain(
			"reg_mr: access has IBV_ACCESS_ZERO_BASED and iova is %#" PRIx64
			"; Linux ignores the flag, and only ibv_reg_mr_iova makes a region start at 0",
			wanted->iova);
	if (wanted->access & IBV_ACCESS_ON_DEMAND)
		return 0;
	if ((start % page + length - 1) / page >= UINT32_MAX ||
	    anyv_align_up(start + length, page) < start)
		return anyv_fail(
			EINVAL,
			"reg_mr: addr is %p and length %zu; Linux pins under 2^32 pages, and not the last of all",
			wanted->address, wanted->length);
	return anyv_pinning_check(start, length, wanted->access & WRITE_ACCESS, &wanted->backing);
}

/* Each registration counts in full, even where another has the same pages. */
static uint64_t pages_to_pin(const struct anyv_registration *wanted)
{
	uint64_t start = (uintptr_t)wanted->address, page = (uint64_t)getpagesize();

	if (wanted->access & IBV_ACCESS_ON_DEMAND)
		return 0;
	return (start + wanted->length - 1) / page - start / page + 1;
}

/* `released` pages make way for it. */
static int check_adapter(const struct anyv_registration *wanted, uint64_t released)
{
	const struct ibv_context *context = wanted->pd->context;

	if (wanted->length > anyv_allowed(context, ANYV_LIMIT_MR_SIZE) && pages_to_pin(wanted))
		return anyv_allow(context, ANYV_LIMIT_MR_SIZE, "reg_mr: length", wanted->length);
	if (pages_to_pin(wanted))
		return anyv_allow_pinning(pages_to_pin(wanted), released);
	if (wanted->length == SIZE_MAX)
		return anyv_allow_feature(context, ANYV_LIMIT_ODP, IBV_ODP_SUPPORT_IMPLICIT,
					  "reg_mr", "implicit on-demand paging");
	return anyv_allow_feature(context, ANYV_LIMIT_ODP, IBV_ODP_SUPPORT, "reg_mr",
				  "on-demand paging");
}

/* While pages move, a peer's write could land in the copy that is being thrown away. */
static void share_pages(struct anyv_region *region, const struct anyv_registration *wanted)
{
	if (anyv_settings()->memory != ANYV_MEMORY_MAPPED || wanted->length < (size_t)getpagesize())
		return;
	anyv_pause_peers();
	region->pages = anyv_pages_share((uintptr_t)wanted->address, wanted->length);
	anyv_resume_peers();
}

static void publish(struct anyv_region *region, const struct anyv_registration *wanted,
		    unsigned flags)
{
	struct anyv_shared_key *entry = region->entry;
	bool is_unseen = anyv_load(&anyv_devices()->unmaps_unseen) && !(flags & ANYV_KEY_NULL) &&
			 !region->device_memory;

	if (is_unseen || (wanted->access & IBV_ACCESS_ON_DEMAND)) {
		flags |= ANYV_KEY_GUARDED;
	} else if (!(flags & ANYV_KEY_NULL)) {
		flags |= ANYV_KEY_DIRECT | wanted->backing | (anyv_checking ? ANYV_KEY_GUARDED : 0);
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
	entry->iova = wanted->iova;
	entry->length = wanted->length;
	entry->address = (uintptr_t)wanted->address;
	if (is_unseen && wanted->length && !(wanted->access & IBV_ACCESS_ON_DEMAND))
		anyv_unseen_mark(region);
	anyv_release(&entry->access, wanted->access | flags | ANYV_LOCAL_READ | ANYV_KEY_POSTABLE);
	if (!(flags & ANYV_KEY_NULL) && !region->device_memory) {
		region->pinned_pages = (uint32_t)pages_to_pin(wanted);
		anyv_devices()->own.pinned_pages += region->pinned_pages;
		anyv_region_watch(region);
		anyv_unseen_watch_stack(entry->address, entry->length);
	}
}

/* Queued requests, a peer's and our own, meet the region as it was. One may bind a window. */
static bool keeps_windows(const struct anyv_region *region)
{
	anyv_up.drain();
	return region->windows;
}

static void withdraw(struct anyv_region *region)
{
	struct anyv_shared_key *entry = region->entry;

	/* Sends that have completed at their sender must still land, so they go before the key. */
	atomic_fetch_and(&entry->access, ~(unsigned)(ANYV_KEY_DIRECT | ANYV_KEY_POSTABLE));
	anyv_await_peers();
	anyv_up.drain();
	anyv_store(&entry->access, 0);
	anyv_store(&entry->serial, anyv_load(&entry->serial) + 1);
	anyv_devices()->own.pinned_pages -= region->pinned_pages;
	anyv_region_unwatch(region);
	if (region->is_mapped_by_peer)
		anyv_up.recall_mappings();
	region->is_mapped_by_peer = false;
	if (region->pages) {
		anyv_pause_peers();
		anyv_pages_unshare(region->pages);
		anyv_resume_peers();
	}
	region->pages = NULL;
}

static int destroy_region(struct anyv_object *object)
{
	struct anyv_region *region = ANYV_CONTAINER(object, struct anyv_region, object);

	if (keeps_windows(region))
		return anyv_refuse(EBUSY, "dereg_mr: %u windows are still bound to it",
				   region->windows);
	if (anyv_is_inherited(object)) {
		anyv_region_unwatch(region);
	} else {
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
	int error = anyv_allow_another(wanted->pd->context, ANYV_LIMIT_MR, "reg_mr");

	if (error || (error = anyv_device_join()))
		return error;
	region = calloc(1, sizeof(*region));
	if (!region || !anyv_regions_prepare_to_watch() ||
	    !(region->entry = anyv_key_allocate(region))) {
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
	anyv_object_count(&region->object, ANYV_LIMIT_MR);
	*registered = &region->verbs;
	return 0;
}

int anyv_region_register(const struct anyv_registration *wanted, struct ibv_mr **registered)
{
	struct anyv_registration checked = *wanted;
	int error = check_access(&checked.access);

	if (!error)
		error = check_memory(&checked);
	if (!error)
		error = check_adapter(&checked, 0);
	return error ? error : create_region(&checked, 0, NULL, registered);
}

int anyv_region_register_null(struct ibv_pd *pd, struct ibv_mr **registered)
{
	struct anyv_registration all = { .pd = pd,
					 .length = SIZE_MAX,
					 .access = IBV_ACCESS_LOCAL_WRITE };

	return create_region(&all, ANYV_KEY_NULL, NULL, registered);
}

int anyv_region_register_device(struct anyv_device_memory *memory, struct anyv_registration wanted,
				struct ibv_mr **registered)
{
	size_t offset = (uintptr_t)wanted.address;
	int error = anyv_context_check_owns(wanted.pd->context, memory->verbs.context, "reg_dm_mr",
					    "dm");

	if (error || (error = check_access(&wanted.access)))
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

	if (!flags)
		return anyv_fail(EINVAL, "rereg_mr: flags is 0; it must name a change");
	if (region->device_memory)
		return anyv_fail(EINVAL, "rereg_mr: a region of device memory cannot change");
	if (keeps_windows(region))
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
	error = anyv_context_check_owns(region->verbs.context, wanted.pd->context, "rereg_mr",
					"pd");
	if (!error)
		error = check_access(&wanted.access);
	if (!error)
		error = check_memory(&wanted);
	if (!error)
		error = check_adapter(&wanted, region->pinned_pages);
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
	struct anyv_access access = { anyv_own_arena(), pd->handle, 0,
				      writes ? ANYV_LOCAL_WRITE : ANYV_LOCAL_READ };

	if (advice > IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT)
		return anyv_refuse(EOPNOTSUPP, "advise_mr: advice %u is unknown", advice);
	if (flags & ~(uint32_t)IBV_ADVISE_MR_FLAG_FLUSH)
		return anyv_fail(EINVAL, "advise_mr: flags is %#x; the only flag is FLUSH", flags);
	for (const struct ibv_sge *sge = sges; sge < sges + num_sge; sge++) {
		const struct anyv_shared_key *entry =
			anyv_own_arena() ? anyv_key_entry(anyv_own_arena(), sge->lkey) : NULL;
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

int anyv_region_share(uint32_t slot, uint32_t serial, struct anyv_extent *extent)
{
	const unsigned wanted = ANYV_KEY_REGION | ANYV_KEY_DIRECT;
	struct anyv_region *region = anyv_key_owner(slot);
	struct anyv_shared_key *entry = &anyv_own_arena()->keys[slot % ANYV_MAX_KEYS];

	if (!region || anyv_load(&entry->serial) != serial ||
	    (anyv_load(&entry->access) & wanted) != wanted)
		return -ENOENT;
	if (anyv_pages_find(entry->address, entry->length, extent)) {
		atomic_fetch_and(&entry->access, ~(unsigned)ANYV_KEY_SHAREABLE);
		return -ENOENT;
	}
	region->is_mapped_by_peer = true;
	return 0;
}
