/* The directory that is a fabric. */
#pragma once

#include <stddef.h>

/* Creates it if missing, and checks that it is ours and closed to others. Returns a close-on-exec
 * descriptor, or -errno with the cause in `why`. */
int anyv_directory_open(const char *path, char *why, size_t why_size);

/* Removes a tree, without following links. 0 or -errno. */
int anyv_directory_remove(const char *path);
