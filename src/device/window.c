#include "device/window.h"

#include "device/allowance.h"

#include <inttypes.h>
#include <stdlib.h>

static void unbind(struct anyv_window *window)
{
	if (!window->region)
		return;
	window->region->windows--;
	window->region = NULL;
	if (!anyv_is_inherited(&window->object))
		anyv_store(&window->entry->access, 0);
}

static int destroy_window(struct anyv_object *object)
{
	struct anyv_window *window = ANYV_CONTAINER(object, struct anyv_window, object);

	unbind(window);
	if (!anyv_is_inherited(object))
		anyv_key_free(window->entry);
	anyv_pd_of(window->verbs.pd)->users--;
	anyv_object_remove(object);
	free(window);
	return 0;
}

int anyv_window_create(struct ibv_pd *pd, enum ibv_mw_type type, struct ibv_mw **created)
{
	struct anyv_window *window;
	int error;

	if (type != IBV_MW_TYPE_1 && type != IBV_MW_TYPE_2)
		return anyv_fail(EINVAL, "alloc_mw: type is %d; it must be 1 or 2", type);
	error = anyv_allow_another(pd->context, ANYV_LIMIT_MW, "alloc_mw");
	if (!error && type == IBV_MW_TYPE_2)
		error = anyv_allow_feature(pd->context, ANYV_LIMIT_FLAGS,
					   IBV_DEVICE_MEM_WINDOW_TYPE_2B, "alloc_mw",
					   "windows of type 2");
	if (error || (error = anyv_device_join()))
		return error;
	window = calloc(1, sizeof(*window));
	if (!window || !(window->entry = anyv_key_allocate(window))) {
		free(window);
		return -ENOMEM;
	}
	window->entry->pd = pd->handle;
	window->verbs = (struct ibv_mw){ pd->context, pd, window->entry->key,
					 anyv_key_index(window->entry), type };
	anyv_pd_of(pd)->users++;
	anyv_object_add(&window->object, pd->context, destroy_window);
	anyv_object_count(&window->object, ANYV_LIMIT_MW);
	*created = &window->verbs;
	return 0;
}

/* Whatever its tag. */
static struct anyv_window *find_window(uint32_t key, uint32_t pd)
{
	const struct anyv_shared_key *entry = anyv_key_entry(anyv_own_arena(), key);

	if ((anyv_load(&entry->access) & ANYV_KEY_REGION) || entry->key >> 8 != key >> 8 ||
	    entry->pd != pd)
		return NULL;
	return anyv_key_owner(anyv_key_index(entry));
}

static bool region_admits(const struct anyv_bind *bind, uint32_t pd)
{
	bool writes = bind->access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC);
	const struct anyv_shared_key *entry = anyv_key_entry(anyv_own_arena(), bind->region_key);
	struct anyv_access access = { anyv_own_arena(), pd, 0,
				      IBV_ACCESS_MW_BIND | ANYV_KEY_POSTABLE |
					      (writes ? ANYV_LOCAL_WRITE : ANYV_LOCAL_READ) };

	/* A window may be longer than an SGE can say, so the end is checked here. */
	return !anyv_key_check(&access, entry,
			       &(struct ibv_sge){ bind->address, 0, bind->region_key }) &&
	       bind->length <= entry->length - (bind->address - entry->iova);
}

/* A window is never ANYV_KEY_DIRECT. So only the responder uses it, with the loop lock, and an
 * invalidation has no peer to wait for. */
static void open_window(struct anyv_window *window, const struct anyv_bind *bind, uint32_t qpn)
{
	const struct anyv_shared_key *under = anyv_key_entry(anyv_own_arena(), bind->region_key);
	struct anyv_shared_key *entry = window->entry;

	window->region = anyv_key_owner(under->region);
	window->region->windows++;
	entry->qpn = window->verbs.type == IBV_MW_TYPE_2 ? qpn : 0;
	entry->region = under->region;
	entry->iova = bind->access & IBV_ACCESS_ZERO_BASED ? 0 : bind->address;
	entry->length = bind->length;
	entry->address = under->address + (bind->address - under->iova);
	anyv_release(&entry->access, (bind->access & ANYV_REMOTE_ACCESS) | ANYV_KEY_VALID);
}

enum anyv_cause anyv_window_bind(const struct anyv_bind *bind, uint32_t pd, uint32_t qpn)
{
	struct anyv_window *window = find_window(bind->window_key, pd);
	bool type_2 = window && window->verbs.type == IBV_MW_TYPE_2;

	if (!window)
		return anyv_because(ANYV_CAUSE_BIND, "rkey %#x names no window in PD %u",
				    bind->window_key, pd);
	if (type_2 && window->region)
		return anyv_because(ANYV_CAUSE_BIND, "window %#x is bound already",
				    window->entry->key);
	if (!type_2 && (bind->access & IBV_ACCESS_ZERO_BASED))
		return anyv_because(
			ANYV_CAUSE_BIND,
			"mw_access_flags has IBV_ACCESS_ZERO_BASED, which only type 2 allows");
	if (type_2 && !bind->length)
		return anyv_because(ANYV_CAUSE_BIND, "length is 0, which only type 1 allows");
	if (bind->length && !region_admits(bind, pd))
		return anyv_because(ANYV_CAUSE_BIND,
				    "addr is %#" PRIx64 ", length %" PRIu64
				    ", mw_access_flags %#x and the region's lkey %#x",
				    bind->address, bind->length, bind->access, bind->region_key);
	unbind(window);
	window->entry->key = (bind->window_key & ~0xffU) | (bind->new_key & 0xff);
	if (bind->length)
		open_window(window, bind, qpn);
	return ANYV_FINE;
}

enum anyv_cause anyv_window_invalidate(uint32_t key, uint32_t pd, uint32_t qpn)
{
	struct anyv_window *window = find_window(key, pd);

	if (!window || window->verbs.type != IBV_MW_TYPE_2 || !window->region ||
	    window->entry->key != key || (qpn && window->entry->qpn != qpn))
		return anyv_because(ANYV_CAUSE_INVALIDATE, "invalidate_rkey is %#x", key);
	unbind(window);
	return ANYV_FINE;
}
