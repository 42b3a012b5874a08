/* Reading sysfs. The preloaded view answers for our devices' files. */
#include "abi/verbs/exports.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

const char *ibv_get_sysfs_path(void)
{
	return "/sys";
}

/* Gives the length without the final newline, or -1; text that does not fit is an error. */
int ibv_read_sysfs_file(const char *directory, const char *file, char *buffer, size_t size)
{
	char path[PATH_MAX];

	if (snprintf(path, sizeof(path), "%s/%s", directory, file) >= (int)sizeof(path)) {
		errno = ENAMETOOLONG;
		return -1;
	}
	int fd = open(path, O_RDONLY | O_CLOEXEC);

	if (fd < 0)
		return -1;
	ssize_t length = read(fd, buffer, size);

	close(fd);
	if (length < 0)
		return -1;
	if (length && buffer[length - 1] == '\n')
		length--;
	if ((size_t)length == size) {
		errno = EOVERFLOW;
		return -1;
	}
	buffer[length] = '\0';
	return (int)length;
}
