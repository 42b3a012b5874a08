/* The descriptor of a live file is made to lead to a memfd with the value of that moment, so
 * readers share nothing. The memfd is named like the stand-in, and so says which file it is. */
#include "preload/view/live.h"

#include "base/file_size.h"
#include "preload/view/marks.h"
#include "preload/view/path.h"
#include "preload/view/sysfs.h"
#include "preload/view/tree.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

struct search {
	const char *path;
	int fd;
};

bool anyv_replace_fd(int fd, int replacement)
{
	int flags = fcntl(fd, F_GETFD) & FD_CLOEXEC ? O_CLOEXEC : 0;
	bool replaced = replacement >= 0 && syscall(SYS_dup3, replacement, fd, flags) >= 0;

	if (replacement >= 0)
		close(replacement);
	return replaced;
}

static void write_if_found(void *context, enum anyv_sysfs_type type, const char *path,
			   const char *text)
{
	struct search *search = context;
	char name[ANYV_LIVE_NAME_SIZE];

	if (type != ANYV_SYSFS_FILE || strcmp(path, search->path) != 0 ||
	    !anyv_file_size_is_allowed(strlen(text)))
		return;
	(void)snprintf(name, sizeof(name), ANYV_TREE_NAME "%s", UINT64_C(0), path);
	search->fd = memfd_create(name, MFD_CLOEXEC);
	if (search->fd >= 0)
		(void)!pwrite(search->fd, text, strlen(text), 0);
}

/* Out of line, so that the buffer is off the stack before a snapshot is taken. */
ANYV_OUT_OF_LINE const char *anyv_live_path_of(int fd, char *name)
{
	int saved_errno = errno;
	char buffer[PATH_MAX];
	char *path =
		anyv_view_locate(fd, buffer, PATH_MAX) ? (char *)anyv_view_path_of(buffer) : NULL;
	char *deleted = path ? strstr(path, " (deleted)") : NULL;

	errno = saved_errno;
	if (deleted)
		*deleted = '\0';
	if (path && *path && anyv_sysfs_is_live(strrchr(path, '/') + 1) &&
	    memccpy(name, path, '\0', ANYV_LIVE_NAME_SIZE))
		return name;
	anyv_unmark(ANYV_MARK_LIVE_FILE, fd);
	return NULL;
}

static void refresh(int fd)
{
	int saved_errno = errno;
	char name[ANYV_LIVE_NAME_SIZE];
	struct search search = { anyv_live_path_of(fd, name), -1 };
	struct anyv_snapshot *snapshot =
		search.path ? anyv_snapshot_take(anyv_acquire(&anyverbs_interposed), true) : NULL;

	if (snapshot)
		anyv_sysfs_walk(snapshot, write_if_found, &search);
	anyv_snapshot_free(snapshot);
	if (anyv_replace_fd(fd, search.fd))
		anyv_mark(ANYV_MARK_LIVE_FILE, fd);
	/* The stand-in's own value is from when the tree was made. Reading must rather fail. */
	else if (search.path)
		anyv_replace_fd(fd, open("/", O_PATH | O_CLOEXEC));
	errno = saved_errno;
}

void anyv_live_opened(int fd, const char *path)
{
	const char *slash = strrchr(path, '/');

	if (anyv_sysfs_is_live(slash ? slash + 1 : path))
		refresh(fd);
}

void anyv_live_inherit(int fd)
{
	char name[ANYV_LIVE_NAME_SIZE];

	if (anyv_live_path_of(fd, name))
		anyv_mark(ANYV_MARK_LIVE_FILE, fd);
}

bool anyv_live_may_be(int fd)
{
	return anyv_is_marked(ANYV_MARK_LIVE_FILE, fd);
}

void anyv_live_rewound(int fd)
{
	if (anyv_live_may_be(fd))
		refresh(fd);
}
