/* Wrappers for the libc functions that look a path up.
 *
 * libc's own declarations stay out of this file: they redirect some of these names, and promise
 * that a path is never NULL, yet programs probe for statx with one. */
#include "preload/next.h"
#include "preload/view.h"

#include <linux/fcntl.h>
#include <linux/limits.h>
#include <stdarg.h>
#include <sys/types.h>

/* Other paths use no extra stack. */
#define VIEWED(path) \
	(anyv_view_covers(path) ? anyv_view_redirect(path, __builtin_alloca(PATH_MAX)) : (path))

#define WRAP(type, name, parameters, ...) \
	DECLARE_NEXT(name) \
	type name parameters \
	{ \
		path = VIEWED(path); \
		return NEXT(name)(__VA_ARGS__); \
	}

#define WRAP_OPEN(name, parameters, ...) \
	DECLARE_NEXT(name) \
	int name parameters \
	{ \
		mode_t mode = 0; \
		va_list rest; \
\
		va_start(rest, flags); \
		if (flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE) \
			mode = va_arg(rest, mode_t); \
		va_end(rest); \
		path = VIEWED(path); \
		return NEXT(name)(__VA_ARGS__, mode); \
	}

// clang-format off
WRAP_OPEN(open, (const char *path, int flags, ...), path, flags)
WRAP_OPEN(open64, (const char *path, int flags, ...), path, flags)
WRAP_OPEN(openat, (int at, const char *path, int flags, ...), at, path, flags)
WRAP_OPEN(openat64, (int at, const char *path, int flags, ...), at, path, flags)
WRAP(int, __open_2, (const char *path, int flags), path, flags)
WRAP(int, __open64_2, (const char *path, int flags), path, flags)
WRAP(int, __openat_2, (int at, const char *path, int flags), at, path, flags)
WRAP(int, __openat64_2, (int at, const char *path, int flags), at, path, flags)
WRAP(void *, fopen, (const char *path, const char *mode), path, mode)
WRAP(void *, fopen64, (const char *path, const char *mode), path, mode)

WRAP(int, stat, (const char *path, void *status), path, status)
WRAP(int, stat64, (const char *path, void *status), path, status)
WRAP(int, lstat, (const char *path, void *status), path, status)
WRAP(int, lstat64, (const char *path, void *status), path, status)
WRAP(int, fstatat, (int at, const char *path, void *status, int flags), at, path, status, flags)
WRAP(int, fstatat64, (int at, const char *path, void *status, int flags), at, path, status, flags)
WRAP(int, statx, (int at, const char *path, int flags, unsigned mask, void *status),
     at, path, flags, mask, status)
WRAP(int, access, (const char *path, int mode), path, mode)
WRAP(int, eaccess, (const char *path, int mode), path, mode)
WRAP(int, euidaccess, (const char *path, int mode), path, mode)
WRAP(int, faccessat, (int at, const char *path, int mode, int flags), at, path, mode, flags)
WRAP(ssize_t, getxattr, (const char *path, const char *name, void *value, size_t size),
     path, name, value, size)
WRAP(ssize_t, lgetxattr, (const char *path, const char *name, void *value, size_t size),
     path, name, value, size)
WRAP(ssize_t, listxattr, (const char *path, char *names, size_t size), path, names, size)
WRAP(ssize_t, llistxattr, (const char *path, char *names, size_t size), path, names, size)

WRAP(int, chdir, (const char *path), path)
WRAP(void *, opendir, (const char *path), path)
WRAP(int, scandir, (const char *path, void *list, function filter, function order),
     path, list, filter, order)
WRAP(int, scandir64, (const char *path, void *list, function filter, function order),
     path, list, filter, order)

WRAP(ssize_t, readlink, (const char *path, char *target, size_t size), path, target, size)
WRAP(ssize_t, readlinkat, (int at, const char *path, char *target, size_t size),
     at, path, target, size)
WRAP(ssize_t, __readlink_chk, (const char *path, char *target, size_t size, size_t room),
     path, target, size, room)
WRAP(char *, __realpath_chk, (const char *path, char *resolved, size_t room), path, resolved, room)
WRAP(char *, canonicalize_file_name, (const char *path), path)
// clang-format on

/* Before glibc 2.36, dlsym finds an obsolete realpath that refuses a NULL buffer. */
char *realpath(const char *path, char *resolved)
{
	return __realpath_chk(path, resolved, PATH_MAX);
}

/* Programs built for glibc 2.32 or older, as conda's are, call these. dlsym cannot find libc's, and
 * 64-bit machines have only ever had one layout. */
#define WRAP_OLD_STAT(name, current) \
	int name(int layout, const char *path, void *status) \
	{ \
		(void)layout; \
		return current(path, status); \
	}

#define WRAP_OLD_STAT_AT(name, current) \
	int name(int layout, int at, const char *path, void *status, int flags) \
	{ \
		(void)layout; \
		return current(at, path, status, flags); \
	}

WRAP_OLD_STAT(__xstat, stat)
WRAP_OLD_STAT(__xstat64, stat64)
WRAP_OLD_STAT(__lxstat, lstat)
WRAP_OLD_STAT(__lxstat64, lstat64)
WRAP_OLD_STAT_AT(__fxstatat, fstatat)
WRAP_OLD_STAT_AT(__fxstatat64, fstatat64)
