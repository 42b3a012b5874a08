/* The devices as programs expect to find them in /sys and /dev. Calls on those paths are sent to
 * ordinary files in the fabric directory, which the first such call writes. */
#pragma once

#include <stdbool.h>

/* Whether `path`, which may be NULL, is in the view. Safe in a signal handler. */
bool anyv_view_covers(const char *path);

/* For a covered path: its stand-in, in `buffer` of PATH_MAX bytes; or `path` itself if there is no
 * device to show, for a reason that libibverbs will give. Keeps errno. */
const char *anyv_view_redirect(const char *path, char *buffer);
