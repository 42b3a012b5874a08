/* What libibverbs does on being loaded. */
#include "base/descriptor.h"
#include "cm/news.h"
#include "core/fork.h"
#include "device/interfaces.h"
#include "device/pages_maps.h"
#include "device/stale.h"
#include "device/unseen.h"
#include "link/acks.h"
#include "observe/check/check.h"

/* The preloaded library may be absent. */
#pragma weak anyverbs_interposed

static void will_exit(void)
{
	anyv_acks_await_last();
	anyv_cm_tell_the_wire();
}

__attribute__((constructor)) static void introduce_library(void)
{
	static const struct anyv_interposed interposed = {
		.memory_will_change = anyv_memory_will_change,
		.memory_has_changed = anyv_memory_has_changed,
		.is_registered = anyv_memory_is_registered,
		.cut_file = anyv_memory_cut_file,
		.segment_length = anyv_maps_segment_length,
		.note_load = anyv_unseen_note_load,
		.surrender_fds = anyv_fds_surrender,
		.identify = anyv_interfaces_identify,
		.will_exit = will_exit,
		.checking = &anyv_checking,
		.keep_block = anyv_memory_keep_block,
		.is_private = anyv_maps_is_private,
	};

	anyv_fork_install_handlers();
	anyv_memory_identify_allocator();
	anyv_unseen_prepare();
	if (&anyverbs_interposed)
		anyv_release(&anyverbs_interposed, &interposed);
}
