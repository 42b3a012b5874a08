#include "device/pinning.h"

#include "base/descriptor.h"
#include "base/proc.h"
#include "device/pages.h"
#include "device/spans.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/sysmacros.h>
#include <sys/utsname.h>
#include <unistd.h>

/* An adapter faults in every page. Beyond these, the kernel's list of mappings answers instead, so
 * that the cost of a registration does not grow with its size. */
#define MOST_BYTES_TRIED (16U << 10)

struct pinning_survey {
	uintptr_t reached;
	int protection;
	bool refuses_files, found_file;
	unsigned flags;
};

static struct anyv_pinning *pinning(void)
{
	return &anyv_devices()->own.pinning;
}

static bool copy_mapping(const struct anyv_mapping *mapping, void *copy)
{
	*(struct anyv_mapping *)copy = *mapping;
	return false;
}

static void prepare(void)
{
	struct utsname system = { 0 };

	anyv_maps_each(getauxval(AT_PHDR), UINTPTR_MAX, copy_mapping, &pinning()->program);
	(void)uname(&system);
	/* A device's stores would bypass the file system, which must know the dirty pages. */
	pinning()->refuses_files = strverscmp(system.release, "6.5") >= 0;
	pinning()->maps_fd = strverscmp(system.release, "6.11") >= 0
				     ? anyv_fd_keep(anyv_proc_open("thread-self/maps", O_RDONLY))
				     : -1;
	anyv_store(&pinning()->pid, getpid());
	pinning()->is_prepared = true;
}

/* `line` is one of mountinfo. */
static bool is_mount_of_files(const char *line)
{
	static const char *const in_memory[] = { " - tmpfs ", " - devtmpfs ", " - rootfs ",
						 " - hugetlbfs " };

	for (size_t i = 0; i < ANYV_COUNT(in_memory); i++)
		if (strstr(line, in_memory[i]))
			return false;
	return true;
}

/* The kernel's own file systems, such as the one of shared anonymous memory, are not listed. */
static bool tracks_dirty_pages(dev_t device)
{
	char number[32], *line = NULL;
	bool tracks = false;
	size_t size = 0;
	FILE *mounts;
	int fd;

	if (major(device))
		return true;
	if (device == pinning()->last_untracked)
		return false;
	fd = anyv_proc_open("thread-self/mountinfo", O_RDONLY);
	if (fd < 0)
		return false;
	mounts = fdopen(fd, "r");
	if (!mounts) {
		close(fd);
		return false;
	}
	(void)snprintf(number, sizeof(number), " 0:%u ", minor(device));
	while (!tracks && getline(&line, &size, mounts) > 0)
		tracks = strstr(line, number) && is_mount_of_files(line);
	free(line);
	(void)fclose(mounts);
	if (!tracks)
		pinning()->last_untracked = device;
	return tracks;
}

static bool has_same_file(const struct anyv_mapping *a, const struct anyv_mapping *b)
{
	return a->inode == b->inode && a->device == b->device;
}

/* Linux lets nobody write to a program that runs, and never lifts a seal. */
static bool can_be_shortened(const struct anyv_mapping *mapping)
{
	if (has_same_file(mapping, &pinning()->program) ||
	    has_same_file(mapping, &pinning()->last_sealed))
		return false;
	if (mapping->backing != ANYV_BACKING_MEMFD || !anyv_pages_are_sealed(mapping))
		return mapping->backing == ANYV_BACKING_MEMFD ||
		       mapping->backing == ANYV_BACKING_FILE;
	pinning()->last_sealed = *mapping;
	return false;
}

static bool survey_mapping(const struct anyv_mapping *mapping, void *context)
{
	struct pinning_survey *survey = context;

	if (mapping->start > survey->reached || !(mapping->protection & survey->protection))
		return false;
	survey->reached = mapping->end;
	/* Past the end of a file, the CPU would raise SIGBUS. */
	if (can_be_shortened(mapping))
		survey->flags |= ANYV_KEY_MAY_SHRINK | ANYV_KEY_GUARDED;
	else if (mapping->shared && mapping->backing == ANYV_BACKING_MEMFD)
		survey->flags |= ANYV_KEY_SHAREABLE;
	survey->found_file = survey->refuses_files && mapping->shared &&
			     mapping->backing != ANYV_BACKING_MEMFD &&
			     tracks_dirty_pages(mapping->device);
	return !survey->found_file;
}

static bool survey_quickly(uint64_t start, uint64_t length, struct pinning_survey *survey)
{
	return pinning()->maps_fd >= 0 &&
	       anyv_maps_query(pinning()->maps_fd, start, start + length, survey_mapping, survey);
}

static bool is_accessible(uint64_t start, uint64_t length, struct pinning_survey *survey)
{
	bool writes = survey->protection == PROT_WRITE;

	if (length <= MOST_BYTES_TRIED) {
		if (!anyv_memory_touch(start, length, writes))
			return false;
		if (!survey_quickly(start, length, survey))
			anyv_maps_each(start, start + length, survey_mapping, survey);
		return true;
	}
	if (!survey_quickly(start, length, survey) &&
	    anyv_maps_each(start, start + length, survey_mapping, survey))
		return anyv_memory_touch(start, length, writes);
	/* The last page may lie beyond the end of a file, which the list does not show. */
	return survey->reached >= start + length &&
	       anyv_memory_touch(start + length - 1, 1, writes);
}

int anyv_pinning_check(uint64_t start, uint64_t length, bool writes, unsigned *flags)
{
	struct pinning_survey survey = { .reached = start,
					 .protection = writes ? PROT_WRITE : PROT_READ };
	bool accessible;

	if (!pinning()->is_prepared)
		prepare();
	survey.refuses_files = writes && pinning()->refuses_files;
	accessible = is_accessible(start, length, &survey);
	*flags = survey.flags;
	/* For where process_vm_readv is not allowed. */
	if ((survey.flags & ANYV_KEY_MAY_SHRINK) && anyv_load(&pinning()->memory_fd) <= 0)
		anyv_release(&pinning()->memory_fd,
			     anyv_fd_keep(anyv_proc_open("thread-self/mem", O_RDWR)));
	if (survey.found_file)
		return anyv_fail(
			EFAULT,
			"reg_mr: addr is %p and length %" PRIu64
			"; Linux will not pin a shared mapping of a file for writing: put the file on tmpfs, or use IBV_ACCESS_ON_DEMAND",
			anyv_pointer(start), length);
	if (!accessible)
		return anyv_fail(EFAULT,
				 "reg_mr: addr is %p and length %" PRIu64
				 "; that memory must be mapped and %s",
				 anyv_pointer(start), length, writes ? "writable" : "readable");
	return 0;
}
