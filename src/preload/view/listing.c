#include "preload/view/listing.h"

#include "base/lock.h"
#include "preload/view/path.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MOST_STREAMS 64 /* of these directories, open at once */

static const struct parent {
	const char *path;
	const char *usual; /* an entry that it always has, so that other listings cost nothing */
	const char *roots[4];
} parents[] = {
	{ "/sys/class", "net", { "infiniband", "infiniband_mad", "infiniband_verbs" } },
	{ "/dev", "null", { "infiniband" } },
};

static struct listing {
	void *_Atomic stream;
	const struct parent *parent;
	unsigned next_root;
	struct dirent entry;
} listings[MOST_STREAMS];

static atomic_uint listing_count;

static bool is_parent(int at, const char *path, const struct parent *parent)
{
	int saved_errno = errno;
	struct stat given, wanted;
	bool same = !fstatat(at, path, &given, AT_EMPTY_PATH) && !stat(parent->path, &wanted) &&
		    given.st_dev == wanted.st_dev && given.st_ino == wanted.st_ino;

	errno = saved_errno;
	return same;
}

/* False if the view lacks it, or the kernel has listed one of that name. */
static bool describe(const struct parent *parent, const char *root, struct dirent *entry)
{
	int saved_errno = errno;
	struct stat status;
	char path[32];
	bool is_missing;

	(void)snprintf(path, sizeof(path), "%s/%s", parent->path, root);
	is_missing = syscall(SYS_faccessat, AT_FDCWD, path, F_OK) && !stat(path, &status);
	errno = saved_errno;
	if (!is_missing)
		return false;
	*entry = (struct dirent){ .d_ino = status.st_ino,
				  .d_reclen = sizeof(*entry),
				  .d_type = DT_DIR };
	memcpy(entry->d_name, root, strlen(root));
	return true;
}

static struct listing *find(const void *stream)
{
	for (size_t i = 0; i < MOST_STREAMS && anyv_load(&listing_count); i++)
		if (anyv_load(&listings[i].stream) == stream)
			return &listings[i];
	return NULL;
}

/* Or begins again, after a rewind. */
static void begin(void *stream, const struct parent *parent)
{
	struct listing *listing = find(stream);

	for (size_t i = 0; i < MOST_STREAMS && !listing; i++) {
		if (atomic_compare_exchange_strong(&listings[i].stream, &(void *){ NULL },
						   stream)) {
			listing = &listings[i];
			atomic_fetch_add(&listing_count, 1);
		}
	}
	if (listing) {
		listing->parent = parent;
		listing->next_root = 0;
	}
}

struct dirent *anyv_listing_next(void *stream, struct dirent *entry)
{
	struct listing *listing = entry ? NULL : find(stream);

	for (size_t i = 0; entry && i < ANYV_COUNT(parents); i++)
		if (!strcmp(entry->d_name, parents[i].usual) &&
		    is_parent(dirfd(stream), "", &parents[i]))
			begin(stream, &parents[i]);
	while (listing && listing->parent->roots[listing->next_root])
		if (describe(listing->parent, listing->parent->roots[listing->next_root++],
			     &listing->entry))
			return &listing->entry;
	return entry;
}

void anyv_listing_close(void *stream)
{
	struct listing *listing = stream ? find(stream) : NULL;

	if (!listing)
		return;
	anyv_release(&listing->stream, NULL);
	atomic_fetch_sub(&listing_count, 1);
}

static bool append(struct dirent ***list, int count, const struct dirent *entry)
{
	struct dirent **longer = reallocarray(*list, (size_t)count + 1, sizeof(struct dirent *));

	if (!longer)
		return false;
	*list = longer;
	longer[count] = malloc(sizeof(*entry));
	return longer[count] && memcpy(longer[count], entry, sizeof(*entry));
}

int anyv_listing_extend(int at, const char *path, struct dirent ***list, int count,
			int (*filter)(const struct dirent *),
			int (*order)(const struct dirent **, const struct dirent **))
{
	struct dirent entry;

	for (const struct parent *parent = parents;
	     parent < parents + ANYV_COUNT(parents) && count >= 0; parent++) {
		if (!is_parent(at, path, parent))
			continue;
		for (const char *const *root = parent->roots; *root; root++)
			count += describe(parent, *root, &entry) && (!filter || filter(&entry)) &&
				 append(list, count, &entry);
		if (order && count)
			qsort(*list, (size_t)count, sizeof(struct dirent *),
			      (comparison_fn_t)(void (*)(void))order);
	}
	return count;
}

static void *open_stream(const char *path)
{
	return opendir(path);
}

static struct dirent *read_stream(void *stream)
{
	return readdir(stream);
}

static void close_stream(void *stream)
{
	closedir(stream);
}

int anyv_listing_glob(anyv_globber *next, const char *pattern, int flags, void *on_error,
		      void *found)
{
	glob_t *paths = found;
	int result;

	if (!paths || (flags & GLOB_ALTDIRFUNC))
		return next(pattern, flags, on_error, paths);
	paths->gl_opendir = open_stream;
	paths->gl_readdir = read_stream;
	paths->gl_closedir = close_stream;
	paths->gl_stat = stat;
	paths->gl_lstat = lstat;
	anyv_view_hold(pattern);
	result = next(pattern, flags | GLOB_ALTDIRFUNC, on_error, paths);
	anyv_view_hold(NULL);
	paths->gl_flags &= ~GLOB_ALTDIRFUNC;
	return result;
}
