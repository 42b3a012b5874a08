#include "fabric/files.h"

#include "base/descriptor.h"
#include "base/directory.h"
#include "base/file_size.h"
#include "base/loop.h"
#include "base/random.h"
#include "base/settings.h"
#include "base/state.h"
#include "fabric/commons.h"
#include "fabric/table.h"
#include "observe/log.h"

#include <dirent.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

static int open_directory(int parent_fd, const char *name, mode_t mode)
{
	int fd;

	if (mkdirat(parent_fd, name, mode) && errno != EEXIST)
		return -1;
	fd = openat(parent_fd, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
	if (fd >= 0)
		fchmod(fd, mode);
	return fd;
}

static int open_members(int directory_fd)
{
	mode_t mode = anyv_settings()->has_group ? ANYV_FABRIC_DIRECTORY_MODE : S_IRWXU;
	int outer_fd = open_directory(directory_fd, ANYV_PRIVATE_DIRECTORY, mode);
	int fd = outer_fd < 0 ? -1 : open_directory(outer_fd, ANYV_OPEN_DIRECTORY, ACCESSPERMS);

	anyv_fd_drop(&outer_fd);
	return anyv_fd_keep_across_fork(fd);
}

static void close_fabric(struct anyv_fabric_state *fabric)
{
	anyv_table_close();
	fabric->ports = NULL;
	anyv_fd_drop(&fabric->directory_fd);
	anyv_fd_drop(&fabric->members_fd);
}

int anyv_fabric_open(void)
{
	struct anyv_fabric_state *fabric = anyv_process.fabric;
	static char why[PATH_MAX + 256]; /* the thread may have a small stack */
	struct stat status;
	int fd, error;

	/* A process that has not joined yet must not end up alone in a directory that was deleted.
	 */
	if (fabric->table &&
	    (anyv_member_self() || (!fstat(fabric->members_fd, &status) && status.st_nlink)))
		return 0;
	if (fabric->table)
		close_fabric(fabric);
	fd = anyv_directory_open(anyv_settings(), why, sizeof(why));
	if (fd < 0)
		return anyv_fail(-fd, "%s", why);
	/* systemd-tmpfiles, which deletes old files from /tmp, passes over a locked directory. */
	flock(fd, LOCK_SH | LOCK_NB);
	fabric->directory_fd = anyv_fd_keep_across_fork(fd);
	fabric->members_fd = fabric->directory_fd < 0 ? -1 : open_members(fabric->directory_fd);
	if (fabric->members_fd < 0)
		error = anyv_fail(errno, "cannot open %s/" ANYV_MEMBERS_DIRECTORY ": %s",
				  anyv_settings()->fabric, strerror(errno));
	else
		error = anyv_table_open(fabric->directory_fd);
	if (error)
		close_fabric(fabric);
	return error;
}

void anyv_draft_file(char name[ANYV_MEMBER_FILE_SIZE])
{
	char suffix[16];

	(void)snprintf(suffix, sizeof(suffix), "draft%08x", anyv_random());
	anyv_member_file(0, suffix, name);
}

/* It gets its name when it has its mode, or the umask would shut another user out for a moment. */
static bool try_to_create(const char *name)
{
	char draft[ANYV_MEMBER_FILE_SIZE];
	int files = anyv_fabric_fd(), error = 0;

	anyv_draft_file(draft);
	if (mknodat(files, draft, S_IFREG | ANYV_MEMBER_FILE_MODE, 0))
		return false;
	if (fchmodat(files, draft, ANYV_MEMBER_FILE_MODE, 0) ||
	    linkat(files, draft, files, name, 0))
		error = errno;
	unlinkat(files, draft, 0);
	errno = error;
	return !error || error == EEXIST || error == ENOENT;
}

int anyv_fabric_file_open(const char *name)
{
	int fd;

	do
		fd = openat(anyv_fabric_fd(), name, O_RDWR | O_CLOEXEC | O_NOFOLLOW);
	while (fd < 0 && errno == ENOENT && try_to_create(name));
	return fd;
}

void *anyv_fabric_file_map(const char *name, size_t size)
{
	int fd = anyv_fabric_file_open(name);
	int error = fd < 0 ? errno : anyv_file_allocate(fd, 0, size);
	void *mapping =
		error ? MAP_FAILED : mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

	if (error)
		errno = error;
	anyv_fd_drop(&fd);
	return mapping == MAP_FAILED ? NULL : mapping;
}

void anyv_member_file(anyv_member member, const char *suffix, char name[ANYV_MEMBER_FILE_SIZE])
{
	(void)snprintf(name, ANYV_MEMBER_FILE_SIZE, ANYV_MEMBER_FILE_PREFIX "%u.%s", member,
		       suffix);
}

struct attachment {
	long call;
	int fd, error;
	struct sockaddr_un address;
};

static int attach(struct attachment *attachment)
{
	return syscall(attachment->call, attachment->fd, &attachment->address,
		       sizeof(attachment->address))
		       ? -errno
		       : 0;
}

static int attach_from_inside(void *argument)
{
	struct attachment *attachment = argument;

	attachment->error = syscall(SYS_fchdir, anyv_fabric_fd()) ? -errno : attach(attachment);
	return 0;
}

/* There is no connectat(). A helper that shares all but our working directory stands in for it. */
static int attach_by_helper(struct attachment *attachment)
{
	enum { STACK_SIZE = 16384 };
	char *stack = malloc(STACK_SIZE);
	sigset_t all, saved;
	int helper;

	if (!stack)
		return -ENOMEM;
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &saved);
	helper = clone(attach_from_inside, stack + STACK_SIZE, CLONE_VM | CLONE_FILES | CLONE_VFORK,
		       attachment);
	if (helper < 0)
		attachment->error = -errno;
	else
		waitpid(helper, NULL, (int)__WCLONE);
	pthread_sigmask(SIG_SETMASK, &saved, NULL);
	free(stack);
	return attachment->error;
}

/* The fabric's own path may not fit a socket address, or may be out of reach. */
int anyv_member_socket_attach(int fd, anyv_member member)
{
	bool binds = member == anyv_member_self();
	struct attachment attachment = {
		binds ? SYS_bind : SYS_connect, fd, 0, { .sun_family = AF_UNIX }
	};
	char name[ANYV_MEMBER_FILE_SIZE], *path = attachment.address.sun_path;
	int error;

	anyv_member_file(member, "socket", name);
	if (binds)
		unlinkat(anyv_fabric_fd(), name, 0);
	(void)snprintf(path, sizeof(attachment.address.sun_path), "/proc/thread-self/fd/%d/%s",
		       anyv_fabric_fd(), name);
	error = attach(&attachment);
	if (error && access("/proc/thread-self", F_OK)) {
		memcpy(path, name, sizeof(name));
		error = attach_by_helper(&attachment);
	}
	if (!error && binds)
		fchmodat(anyv_fabric_fd(), name, ANYV_MEMBER_FILE_MODE, 0);
	return error;
}

static void sweep(int directory_fd, bool own_too)
{
	int fd = openat(directory_fd, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	DIR *directory = fd < 0 ? NULL : fdopendir(fd);

	if (!directory) {
		anyv_fd_drop(&fd);
		return;
	}
	for (struct dirent *entry; (entry = readdir(directory));) {
		char *end;
		anyv_member owner;

		anyv_commons_sweep(directory_fd, entry->d_name);
		if (strncmp(entry->d_name, ANYV_MEMBER_FILE_PREFIX,
			    strlen(ANYV_MEMBER_FILE_PREFIX)) != 0)
			continue;
		owner = (anyv_member)strtoul(entry->d_name + strlen(ANYV_MEMBER_FILE_PREFIX), &end,
					     10);
		if (*end == '.' &&
		    (owner == anyv_member_self() ? own_too : !anyv_member_alive(owner)))
			unlinkat(directory_fd, entry->d_name, 0);
	}
	closedir(directory);
}

void anyv_member_files_sweep(bool own_too)
{
	sweep(anyv_process.fabric->directory_fd, own_too);
	sweep(anyv_fabric_fd(), own_too);
}

bool anyv_member_left_files(anyv_member member)
{
	char name[ANYV_MEMBER_FILE_SIZE];

	anyv_member_file(member, "socket", name);
	return !faccessat(anyv_fabric_fd(), name, F_OK, 0);
}

/* The pid tells a child of vfork() or of a raw clone, in which no fork handler ran. The lock is
 * for threads that are still making files. */
__attribute__((destructor)) static void remove_own_files(void)
{
	bool locked;

	if (!anyv_member_self() || anyv_process.base->pid != getpid())
		return;
	locked = anyv_loop_lock_anywhere();
	anyv_member_files_sweep(true);
	if (locked)
		anyv_loop_unlock();
}
