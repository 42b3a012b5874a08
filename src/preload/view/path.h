/* The devices as programs expect to find them in /sys and /dev. Calls on those paths are sent to
 * ordinary files in the fabric directory, which the first such call writes. */
#pragma once

#include <stdbool.h>

/* For a string, or NULL, that is freed at the end of its block. */
#define ANYV_FREED __attribute__((cleanup(anyv_free_text)))
void anyv_free_text(char **text);

/* For a path that is relative to `at`: its stand-in, which the caller frees. NULL if the path lies
 * outside the view, and then safe in a signal handler; or if there is no device to show, for a
 * reason that libibverbs will give. Keeps errno. */
char *anyv_view_redirect(int at, const char *path);

/* If the pattern names the view, finds its stand-in now for all of this thread's paths, until the
 * next call. glob() leaves too little of a small stack to do that from inside. NULL only lets go.
 */
void anyv_view_hold(const char *pattern);

/* Sees the argument of chdir(), and gives it back. */
const char *anyv_view_enter(const char *path, bool was_redirected);

/* Turns a result of getcwd() or realpath(), which may be NULL, into what the program should get. */
char *anyv_view_show(char *path, bool was_redirected);

/* Whether a stand-in is a device node. The other files cannot be written. */
bool anyv_view_is_node(const char *stand_in);

/* Where a descriptor or AT_FDCWD leads, in `buffer` of `size` bytes. False if that is not known. */
bool anyv_view_locate(int fd, char *buffer, unsigned size);

/* The path in the view that a stand-in is for, which is its end; or NULL if it is none. */
const char *anyv_view_path_of(const char *stand_in);
