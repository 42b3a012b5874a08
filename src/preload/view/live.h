/* The view's files that change. Those that serve a wrapper keep errno. */
#pragma once

#include <stdbool.h>

#define ANYV_LIVE_NAME_SIZE 249 /* of a memfd */

/* The program has just opened `path` for reading. */
void anyv_live_opened(int fd, const char *path);

/* It had `fd`, which may be anything, when it started. */
void anyv_live_inherit(int fd);

/* It is about to read from the start, which on sysfs gives a new value. */
void anyv_live_rewound(int fd);

/* For a descriptor of such a file, its path in the view, in `name` of ANYV_LIVE_NAME_SIZE bytes;
 * otherwise NULL. The first is false for nearly every other. */
bool anyv_live_may_be(int fd);
const char *anyv_live_path_of(int fd, char *name);

/* Makes `fd` lead where `replacement` does, and closes that. It may be -1. */
bool anyv_replace_fd(int fd, int replacement);
