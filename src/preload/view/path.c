#include "preload/view/path.h"

#include "preload/view/tree.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#define BUS "/sys/bus/anyverbs" /* where device/driver leads */

static const char *const roots[] = { "/sys/class/infiniband", "/sys/class/infiniband_verbs",
				     "/sys/class/infiniband_mad", "/dev/infiniband", BUS };

/* Of the latest way into a root. A walk of /sys or /dev will want to go back there by "..", as will
 * a program that works in the view. A walk of the fabric directory, which may be removing it, must
 * stay inside. */
static atomic_bool came_by_view;

static ANYV_THREAD_LOCAL char *held_tree;

void anyv_free_text(char **text)
{
	if (*text)
		free(*text);
}

/* What follows the root that the path is under, or NULL. */
static const char *past_root(const char *path)
{
	for (size_t i = 0; i < ANYV_COUNT(roots); i++) {
		size_t length = strlen(roots[i]);

		if (!strncmp(path, roots[i], length) && (!path[length] || path[length] == '/'))
			return path + length;
	}
	return NULL;
}

static bool may_enter(const char *path)
{
	return strstr(path, "infiniband") || strstr(path, BUS);
}

static bool goes_back(const char *path)
{
	return anyv_load(&came_by_view) && strstr(path, "..");
}

bool anyv_view_locate(int fd, char *buffer, unsigned size)
{
	char link[32];
	ssize_t length;

	if (fd == AT_FDCWD)
		return syscall(SYS_getcwd, buffer, size) > 0 && *buffer == '/';
	(void)snprintf(link, sizeof(link), "/proc/thread-self/fd/%d", fd);
	length = readlink(link, buffer, size - 1);
	buffer[ANYV_MAX(length, 0)] = '\0';
	return length > 0 && length < size - 1;
}

const char *anyv_view_path_of(const char *stand_in)
{
	for (const char *name = stand_in; (name = strstr(name, ANYV_TREE_PREFIX));) {
		name += strlen(ANYV_TREE_PREFIX);
		if (strspn(name, "0123456789abcdef") == ANYV_TREE_DIGITS &&
		    strcspn(name, "/") == ANYV_TREE_DIGITS)
			return name + ANYV_TREE_DIGITS;
	}
	return NULL;
}

bool anyv_view_is_node(const char *stand_in)
{
	const char *path = anyv_view_path_of(stand_in);

	return !path || (!strncmp(path, "/dev/", strlen("/dev/")) && !access(stand_in, F_OK));
}

/* Walks `path` from the directory in `place`, by its text alone. True if that starts in the view or
 * meets it. */
static bool follow(char *place, const char *path)
{
	size_t used = strcmp(place, "/") ? strlen(place) : 0;
	bool met = past_root(place);

	for (size_t length; *(path += strspn(path, "/")); path += length) {
		length = strcspn(path, "/");
		if (length == 2 && !strncmp(path, "..", 2)) {
			while (used && place[--used] != '/')
				continue;
		} else if (length > 1 || *path != '.') {
			if (used + length + sizeof("//") > PATH_MAX)
				return false;
			place[used++] = '/';
			memcpy(place + used, path, length);
			used += length;
		}
		place[used] = '\0';
		met |= past_root(place) != NULL;
	}
	/* A final slash follows a link. */
	if (!used || path[-1] == '/' || (path[-1] == '.' && path[-2] == '/'))
		memcpy(place + used, "/", sizeof("/"));
	return met;
}

static char *find_tree(void)
{
	/* A fabric inside the view would bring our own calls back here. */
	struct anyv_snapshot *snapshot =
		past_root(anyv_settings()->fabric)
			? NULL
			: anyv_snapshot_take(anyv_acquire(&anyverbs_interposed), false);
	char *tree = snapshot ? anyv_tree_find(snapshot) : NULL;

	anyv_snapshot_free(snapshot);
	return tree;
}

void anyv_view_hold(const char *pattern)
{
	int saved_errno = errno;

	anyv_free_text(&held_tree);
	held_tree = NULL;
	if (pattern && may_enter(pattern))
		held_tree = find_tree();
	errno = saved_errno;
}

/* Not by asprintf(), which takes much stack. */
static char *put_tree_in_front(const char *path)
{
	ANYV_FREED char *found = held_tree ? NULL : find_tree();
	const char *tree = held_tree ? held_tree : found;
	char *stand_in = tree ? malloc(strlen(tree) + strlen(path) + 1) : NULL;

	if (stand_in)
		stpcpy(stpcpy(stand_in, tree), path);
	return stand_in;
}

/* From `place` in a tree, which is the end of `buffer`. True if the path leads out of the view. */
static bool leave(char *buffer, const char *place, const char *path)
{
	if (!past_root(place)) {
		anyv_store(&came_by_view, false);
		return false;
	}
	memmove(buffer, place, strlen(place) + 1);
	return goes_back(path) && follow(buffer, path) && !past_root(buffer);
}

/* The absolute form of a path that enters or leaves the view, or NULL. Out of line, so that the
 * buffer is off the stack before a snapshot is taken: a thread may have only 16 KiB. */
static ANYV_OUT_OF_LINE char *resolve(int at, const char *path)
{
	bool is_relative = *path != '/';
	char buffer[is_relative ? PATH_MAX : strnlen(path, PATH_MAX) + sizeof("/")];
	const char *place;

	*buffer = '\0';
	if (is_relative && !anyv_view_locate(at, buffer, PATH_MAX))
		return NULL;
	place = anyv_view_path_of(buffer);
	if (place)
		return leave(buffer, place, path) ? strdup(buffer) : NULL;
	if (!may_enter(path) || !follow(buffer, path))
		return NULL;
	if (is_relative)
		anyv_store(&came_by_view, true);
	return strdup(buffer);
}

char *anyv_view_redirect(int at, const char *path)
{
	int saved_errno = errno;
	char *place = path && (may_enter(path) || goes_back(path)) ? resolve(at, path) : NULL;
	char *stand_in = place;

	if (place && past_root(place)) {
		stand_in = put_tree_in_front(place);
		free(place);
	}
	errno = saved_errno;
	return stand_in;
}

const char *anyv_view_enter(const char *path, bool was_redirected)
{
	if (was_redirected || (path && anyv_view_path_of(path)))
		anyv_store(&came_by_view, was_redirected);
	return path;
}

/* Only $PWD can tell which way led to the directory that a program starts in. */
__attribute__((constructor)) static void inherit_directory(void)
{
	const char *given = getenv("PWD");
	int saved_errno = errno;
	char buffer[PATH_MAX];

	if (anyv_view_locate(AT_FDCWD, buffer, PATH_MAX) && anyv_view_path_of(buffer))
		anyv_store(&came_by_view, !given || !anyv_view_path_of(given));
	errno = saved_errno;
}

char *anyv_view_show(char *path, bool was_redirected)
{
	const char *place = path && (was_redirected || anyv_load(&came_by_view))
				    ? anyv_view_path_of(path)
				    : NULL;

	return place && past_root(place) ? memmove(path, place, strlen(place) + 1) : path;
}
