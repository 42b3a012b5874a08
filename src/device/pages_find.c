/* Finds memory that a peer can map. */
#include "base/descriptor.h"
#include "base/proc.h"
#include "device/pages.h"
#include "device/pages_move.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

struct search {
	uintptr_t start, end;
	size_t page;
	struct anyv_mapping run; /* neighbours that continue one file */
	struct anyv_extent best;
};

static bool is_file_of(int fd, const struct anyv_mapping *mapping, struct stat *status)
{
	return fstat(fd, status) == 0 && status->st_ino == mapping->inode &&
	       status->st_dev == mapping->device;
}

/* A new descriptor for the mapping's file, or -1. It is checked again once it is ours, since the
 * program may close its own at any moment. */
static int reopen(const struct anyv_mapping *mapping, struct stat *status)
{
	int listing = anyv_proc_open("thread-self/fd", O_RDONLY | O_DIRECTORY);
	DIR *directory = listing < 0 ? NULL : fdopendir(listing);
	int found = -1;

	if (!directory) {
		anyv_fd_drop(&listing);
		return -1;
	}
	for (struct dirent *entry; found < 0 && (entry = readdir(directory));) {
		int fd = (int)strtol(entry->d_name, NULL, 10);

		if (entry->d_name[0] == '.' || !is_file_of(fd, mapping, status))
			continue;
		found = fcntl(fd, F_DUPFD_CLOEXEC, 0);
		if (found >= 0 && (!is_file_of(found, mapping, status) ||
				   (fcntl(found, F_GETFL) & O_ACCMODE) != O_RDWR)) {
			close(found);
			found = -1;
		}
	}
	closedir(directory);
	return found;
}

static bool is_sealed(int fd)
{
	int seals = fcntl(fd, F_GET_SEALS);

	return seals > 0 && (seals & F_SEAL_SHRINK);
}

bool anyv_pages_are_sealed(const struct anyv_mapping *mapping)
{
	int fd = reopen(mapping, &(struct stat){ 0 });
	bool sealed = is_sealed(fd);

	anyv_fd_drop(&fd);
	return sealed;
}

static void consider_run(struct search *search)
{
	const struct anyv_mapping *run = &search->run;
	struct statfs filesystem;
	struct stat status;

	if (anyv_mapping_length(run) <= search->best.length)
		return;
	int fd = reopen(run, &status);

	if (fd < 0)
		return;
	/* A peer would take SIGBUS past the end of the file, and huge pages map only whole. */
	uint64_t size = anyv_align_up((uint64_t)status.st_size, search->page);
	size_t length =
		size > run->offset ? ANYV_MIN(size - run->offset, anyv_mapping_length(run)) : 0;

	if (length <= search->best.length || !is_sealed(fd) || fstatfs(fd, &filesystem) ||
	    filesystem.f_type != TMPFS_MAGIC) {
		close(fd);
		return;
	}
	if (search->best.length)
		close(search->best.fd);
	search->best = (struct anyv_extent){
		.fd = fd,
		.file_offset = run->offset,
		.start = run->start,
		.length = length,
		.writable = (run->protection & PROT_WRITE) &&
			    !(fcntl(fd, F_GET_SEALS) & F_SEAL_FUTURE_WRITE),
	};
}

static bool continues(const struct anyv_mapping *run, const struct anyv_mapping *part)
{
	return run->end == part->start && run->inode == part->inode &&
	       run->device == part->device && run->protection == part->protection &&
	       run->offset + anyv_mapping_length(run) == part->offset;
}

static bool visit(const struct anyv_mapping *mapping, void *context)
{
	struct search *search = context;

	if (mapping->backing == ANYV_BACKING_MEMFD && mapping->shared &&
	    (mapping->protection & PROT_READ)) {
		/* A moved page that the range only touches is another region's, and goes when
		 * that one does. The program's own pages stay. */
		size_t mask = search->page - 1, inward = anyv_pages_in_store(mapping) ? mask : 0;
		struct anyv_mapping part =
			anyv_mapping_clip(mapping, (search->start + inward) & ~mask,
					  (search->end + mask - inward) & ~mask);

		if (continues(&search->run, &part)) {
			search->run.end = part.end;
		} else {
			consider_run(search);
			search->run = part;
		}
	}
	return true;
}

int anyv_pages_find(uintptr_t start, size_t length, struct anyv_extent *extent)
{
	struct search search = { .start = start, .page = (size_t)getpagesize() };
	uintptr_t top = UINTPTR_MAX - search.page;

	if (!length || start >= top)
		return -ENOENT;
	search.end = start + ANYV_MIN(length, top - start);
	/* If the listing breaks off, what it gave so far is still true. */
	anyv_maps_each(start, search.end, visit, &search);
	consider_run(&search);
	if (!search.best.length)
		return -ENOENT;
	*extent = search.best;
	return 0;
}
