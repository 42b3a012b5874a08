/* Pages that are cut from a file leave every mapping of it, and touching one past its end raises
 * SIGBUS. */
#include "device/pages_maps.h"
#include "device/stale.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

struct cutting {
	struct stat file;
	uint64_t start, end; /* whole pages of the file */
	enum anyv_memory_change change;
	const char *call;
	bool found;
};

static bool cut_mapping(const struct anyv_mapping *mapping, void *context)
{
	struct cutting *cutting = context;
	uint64_t start = ANYV_MAX(cutting->start, mapping->offset);
	uint64_t end = ANYV_MIN(cutting->end, mapping->offset + anyv_mapping_length(mapping));
	uintptr_t address = mapping->start + (start - mapping->offset);

	/* A private copy outlasts a hole, but not the end of the file. */
	if (mapping->inode != cutting->file.st_ino || mapping->device != cutting->file.st_dev ||
	    start >= end || (!mapping->shared && cutting->end <= INT64_MAX) ||
	    !anyv_memory_will_change(address, end - start, cutting->change))
		return true;
	anyv_memory_has_changed(address, cutting->change == ANYV_MEMORY_UNMAPPED ? end - start : 0,
				cutting->call);
	cutting->found = true;
	return true;
}

bool anyv_memory_cut_file(const struct anyv_file_cut *cut, enum anyv_memory_change change)
{
	uint64_t page = (uint64_t)getpagesize();
	struct cutting cutting = { .start = anyv_align_up(cut->start, page),
				   .end = cut->end / page * page,
				   .change = change,
				   .call = cut->call };
	int saved_errno = errno, cancel_state;

	if (!anyv_load(&anyv_devices()->own.regions) || anyv_loop_held())
		return false;
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	if (!fstatat(cut->fd, cut->path, &cutting.file, AT_EMPTY_PATH) &&
	    (change == ANYV_MEMORY_UNMAPPED || cutting.start < (uint64_t)cutting.file.st_size))
		anyv_maps_each(0, UINTPTR_MAX, cut_mapping, &cutting);
	pthread_setcancelstate(cancel_state, NULL);
	errno = saved_errno;
	return cutting.found;
}
