/* What fork() does to the library. A child keeps its parent's contexts and protection domains, the
 * fault rules and the way into the fabric. It is no member until it joins by itself. */
#include "core/fork.h"

#include "base/descriptor.h"
#include "base/proc.h"
#include "cm/state.h"
#include "device/context.h"
#include "device/pages.h"
#include "device/stale.h"
#include "link/roce/wire.h"
#include "link/state.h"
#include "observe/rules.h"

#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>
#include <valgrind/memcheck.h>

static bool list_mapping(const struct anyv_mapping *mapping, void *list)
{
	return fwrite(mapping, sizeof(*mapping), 1, list);
}

/* Valgrind does not know MADV_DONTFORK, and a child's leak check would fault on every word of such
 * a mapping. So the child unmaps what it has not inherited. */
static void list_mappings(struct anyv_mapping_list *all)
{
	FILE *list = RUNNING_ON_VALGRIND ? open_memstream(&all->bytes, &all->length) : NULL;

	if (!list)
		return;
	anyv_maps_each(0, UINTPTR_MAX, list_mapping, list);
	(void)fclose(list);
}

static void drop_mappings(struct anyv_mapping_list *all, bool in_child)
{
	const struct anyv_mapping *mappings = (void *)all->bytes;

	for (size_t i = 0; in_child && i < all->length / sizeof(*mappings); i++)
		if (mappings[i].protection & PROT_WRITE &&
		    mincore(anyv_pointer(mappings[i].start), 1, &(unsigned char){ 0 }) &&
		    errno == ENOMEM)
			munmap(anyv_pointer(mappings[i].start), anyv_mapping_length(&mappings[i]));
	free(all->bytes);
	*all = (struct anyv_mapping_list){ 0 };
}

static void before_fork(void)
{
	if (!anyv_loop_held()) /* or a signal handler forks, and it is too late for this lock */
		anyv_mutex_lock(&anyv_devices()->code_read.lock);
	anyv_loop_lock();
	list_mappings(&anyv_devices()->before_fork);
	anyv_pages_before_fork();
	anyv_events_lock_all();
	anyv_lock(&anyv_process.base->timers.lock);
}

static void unlock_all(void)
{
	anyv_unlock(&anyv_process.base->timers.lock);
	anyv_events_unlock_all();
	anyv_loop_unlock();
	if (!anyv_loop_held())
		anyv_mutex_unlock(&anyv_devices()->code_read.lock);
}

static void after_fork_in_parent(void)
{
	anyv_pages_after_fork(false);
	drop_mappings(&anyv_devices()->before_fork, false);
	unlock_all();
}

static void forget_base(struct anyv_base_state *base)
{
	base->generation++;
	base->pid = getpid();
	base->random.left = 0;
	anyv_own_thread = 0;
	anyv_timers_forget();
	anyv_loop_forget();
	anyv_fds_drop_inherited();
}

static void forget_device(struct anyv_device_own *own)
{
	free(own->qp_numbers.objects);
	free(own->srq_numbers.objects);
	anyv_regions_forget();
	free(own->keys.slots);
	anyv_list_free(&own->heap.quarantine);
	for (unsigned i = 0; i < ANYV_MAX_GROUPS; i++)
		free(own->groups[i].qps);
	memset(own, 0, sizeof(*own));
	anyv_events_separate();
}

/* Sparse mappings, such as `local` and the arenas, are not inherited at all. */
static void forget_link(struct anyv_link_state *link)
{
	anyv_list_free(&link->sockets);
	anyv_list_free(&link->tap.held);
	anyv_list_free(&link->xrc.holders);
	anyv_list_free(&link->xrc.incoming);
	for (unsigned i = 0; i < ANYV_SHADOW_BUCKETS; i++)
		anyv_list_free(&link->xrc.shadows[i]);
	for (unsigned i = 0; i < ANYV_HOST_BUCKETS; i++)
		anyv_list_free(&link->hosts[i]);
	for (unsigned slot = 0; slot < ANYV_SLOTS; slot++)
		anyv_list_free(&link->relay.queues[slot].packets);
	memset(link, 0, sizeof(*link));
	anyv_wire_forget();
}

/* Moved pages go first: the heap may lie in them. The timers go before what holds them. */
static void after_fork_in_child(void)
{
	anyv_pages_after_fork(true);
	drop_mappings(&anyv_devices()->before_fork, true);
	forget_base(anyv_process.base);
	anyv_rules_count_afresh();
	memset(&anyv_process.observe->own, 0, sizeof(anyv_process.observe->own));
	memset(&anyv_process.fabric->own, 0, sizeof(anyv_process.fabric->own));
	forget_device(&anyv_process.device->own);
	forget_link(anyv_process.link);
	memset(anyv_process.cm, 0, sizeof(*anyv_process.cm));
	unlock_all();
}

void anyv_fork_install_handlers(void)
{
	pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}
