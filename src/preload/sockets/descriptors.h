/* The process's open descriptors. */
#pragma once

#include <dirent.h>
#include <stdlib.h>

static inline void anyv_each_descriptor(void (*visit)(int fd, void *context), void *context)
{
	DIR *directory = opendir("/proc/self/fd");

	if (!directory)
		return;
	for (struct dirent *entry; (entry = readdir(directory));)
		if (entry->d_name[0] != '.')
			visit((int)strtol(entry->d_name, NULL, 10), context);
	closedir(directory);
}
