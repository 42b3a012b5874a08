#include "base/directory.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static int system_error(const char *action, const char *path, char *why, size_t why_size)
{
	int error = errno;

	snprintf(why, why_size, "cannot %s the fabric directory %s: %s", action, path,
		 strerror(error));
	return -error;
}

/* Members can reach each other's memory, so nobody else may get in or choose the place. */
static int check_access(int fd, const char *path, char *why, size_t why_size)
{
	struct stat directory, name;

	if (fstat(fd, &directory) || lstat(path, &name))
		return system_error("examine", path, why, why_size);
	if (S_ISLNK(name.st_mode) && name.st_uid != geteuid() && name.st_uid != 0)
		snprintf(why, why_size, "the fabric directory %s is a link that user %u made", path,
			 name.st_uid);
	else if (directory.st_uid != geteuid())
		snprintf(
			why, why_size,
			"the fabric directory %s belongs to user %u, not to user %u; pick another with --fabric",
			path, directory.st_uid, geteuid());
	else if ((directory.st_mode & ACCESSPERMS) != S_IRWXU)
		snprintf(
			why, why_size,
			"the fabric directory %s has mode %03o, and needs 700; chmod it, or name a new one",
			path, directory.st_mode & ACCESSPERMS);
	else
		return 0;
	return -EACCES;
}

int anyv_directory_open(const char *path, char *why, size_t why_size)
{
	int fd, error;

	if (mkdir(path, S_IRWXU) && errno != EEXIST)
		return system_error("create", path, why, why_size);
	fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	if (fd < 0)
		return system_error("open", path, why, why_size);
	error = check_access(fd, path, why, why_size);
	if (error) {
		close(fd);
		return error;
	}
	return fd;
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk)
{
	(void)status;
	(void)type;
	(void)walk;
	return remove(path) && errno != ENOENT ? -1 : 0;
}

int anyv_directory_remove(const char *path)
{
	const int open_directories = 8;

	return nftw(path, remove_entry, open_directories, FTW_DEPTH | FTW_PHYS) ? -errno : 0;
}
