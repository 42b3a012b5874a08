/* Wrappers for the libc functions that look a path up, list a directory or read a file again.
 *
 * libc's own declarations stay out of this file: they redirect some of these names, and promise
 * that a path is never NULL, yet programs probe for statx with one. */
#include "preload/next.h"
#include "preload/view/listing.h"
#include "preload/view/live.h"
#include "preload/view/path.h"
#include "preload/view/tool_socket.h"

#include <errno.h>
#include <linux/fcntl.h>
#include <linux/limits.h>
#include <stdarg.h>
#include <string.h>
#include <sys/types.h>

int access(const char *path, int mode);
int close(int fd);
int fileno(void *file);
int stat(const char *path, void *status);

#define REDIRECT(at) \
	ANYV_FREED char *stand_in = anyv_view_redirect(at, path); \
	path = stand_in ? stand_in : path

#define WRAP_AT(type, name, at, parameters, ...) \
	DECLARE_NEXT(name) \
	type name parameters \
	{ \
		REDIRECT(at); \
		return NEXT(name)(__VA_ARGS__); \
	}

#define WRAP(type, name, ...) WRAP_AT(type, name, AT_FDCWD, __VA_ARGS__)

/* Even to root. */
static bool is_refused(const char *stand_in, bool writes)
{
	if (!stand_in || !writes || anyv_view_is_node(stand_in))
		return false;
	errno = EACCES;
	return true;
}

static int opened(int fd, const char *path, const char *stand_in, bool writes)
{
	if (fd >= 0 && !writes)
		anyv_live_opened(fd, path);
	if (fd < 0 || !stand_in || anyv_umad_adopt(fd, stand_in))
		return fd;
	close(fd);
	return -1;
}

#define OPEN(name, at, ...) \
	bool writes = flags & (O_WRONLY | O_RDWR | O_CREAT | O_TRUNC); \
\
	REDIRECT(at); \
	return is_refused(stand_in, writes) \
		       ? -1 \
		       : opened(NEXT(name)(__VA_ARGS__), path, stand_in, writes)

#define WRAP_OPEN(name, at, parameters, ...) \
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
		OPEN(name, at, __VA_ARGS__, mode); \
	}

#define WRAP_FORTIFIED_OPEN(name, at, parameters, ...) \
	DECLARE_NEXT(name) \
	int name parameters \
	{ \
		OPEN(name, at, __VA_ARGS__); \
	}

#define WRAP_FOPEN(name, parameters, ...) \
	DECLARE_NEXT(name) \
	void *name parameters \
	{ \
		bool writes = strpbrk(mode, "wa+"); \
		void *file; \
\
		REDIRECT(AT_FDCWD); \
		file = is_refused(stand_in, writes) ? NULL : NEXT(name)(__VA_ARGS__); \
		if (file && path && !writes) \
			anyv_live_opened(fileno(file), path); \
		return file; \
	}

#define WRAP_SCANDIR(name, at, parameters, ...) \
	DECLARE_NEXT(name) \
	int name parameters \
	{ \
		REDIRECT(at); \
		return anyv_listing_extend(at, path, list, NEXT(name)(__VA_ARGS__), filter, \
					   order); \
	}

#define WRAP_REALPATH(name, parameters, ...) \
	DECLARE_NEXT(name) \
	char *name parameters \
	{ \
		REDIRECT(AT_FDCWD); \
		return anyv_view_show(NEXT(name)(__VA_ARGS__), stand_in); \
	}

/* What exists in the view is on the file system of /sys or /dev. */
static const char *mount_of(const char *path, const char *stand_in)
{
	const char *place = stand_in ? anyv_view_path_of(stand_in) : NULL;

	if (!place || access(path, 0))
		return path;
	return strncmp(place, "/dev", strlen("/dev")) ? "/sys" : "/dev";
}

#define WRAP_BY(type, name, parameters, ...) \
	DECLARE_NEXT(name) \
	type name parameters \
	{ \
		return __VA_ARGS__; \
	}

/* A stream need not have one. */
static int fd_of(void *file)
{
	int saved_errno = errno, fd = fileno(file);

	errno = saved_errno;
	return fd;
}

#define WRAP_REWIND(type, name, parameters, rewinds, fd, ...) \
	DECLARE_NEXT(name) \
	type name parameters \
	{ \
		if (rewinds) \
			anyv_live_rewound(fd); \
		return NEXT(name)(__VA_ARGS__); \
	}

/* cp refuses a file whose descriptor leads elsewhere than its name. */
#define WRAP_FSTAT(name) \
	DECLARE_NEXT(name) \
	int name(int fd, void *status) \
	{ \
		char buffer[ANYV_LIVE_NAME_SIZE]; \
		const char *path = anyv_live_may_be(fd) ? anyv_live_path_of(fd, buffer) : NULL; \
\
		return path && !stat(path, status) ? 0 : NEXT(name)(fd, status); \
	}

typedef int entry_filter(const struct dirent *);
typedef int entry_order(const struct dirent **, const struct dirent **);

// clang-format off
WRAP_OPEN(open, AT_FDCWD, (const char *path, int flags, ...), path, flags)
WRAP_OPEN(open64, AT_FDCWD, (const char *path, int flags, ...), path, flags)
WRAP_OPEN(openat, at, (int at, const char *path, int flags, ...), at, path, flags)
WRAP_OPEN(openat64, at, (int at, const char *path, int flags, ...), at, path, flags)
WRAP_FORTIFIED_OPEN(__open_2, AT_FDCWD, (const char *path, int flags), path, flags)
WRAP_FORTIFIED_OPEN(__open64_2, AT_FDCWD, (const char *path, int flags), path, flags)
WRAP_FORTIFIED_OPEN(__openat_2, at, (int at, const char *path, int flags), at, path, flags)
WRAP_FORTIFIED_OPEN(__openat64_2, at, (int at, const char *path, int flags), at, path, flags)
WRAP_FOPEN(fopen, (const char *path, const char *mode), path, mode)
WRAP_FOPEN(fopen64, (const char *path, const char *mode), path, mode)
WRAP_FOPEN(freopen, (const char *path, const char *mode, void *old), path, mode, old)
WRAP_FOPEN(freopen64, (const char *path, const char *mode, void *old), path, mode, old)

WRAP_REWIND(off_t, lseek, (int fd, off_t offset, int whence), !offset && !whence, fd, fd, offset, whence)
WRAP_REWIND(off_t, lseek64, (int fd, off_t offset, int whence), !offset && !whence, fd, fd, offset, whence)
WRAP_REWIND(ssize_t, pread, (int fd, void *bytes, size_t size, off_t offset), !offset, fd, fd, bytes, size, offset)
WRAP_REWIND(ssize_t, pread64, (int fd, void *bytes, size_t size, off_t offset), !offset, fd, fd, bytes, size, offset)
WRAP_REWIND(int, fseek, (void *file, long offset, int whence), !offset && !whence, fd_of(file), file, offset, whence)
WRAP_FSTAT(fstat)
WRAP_FSTAT(fstat64)

WRAP(int, stat, (const char *path, void *status), path, status)
WRAP(int, stat64, (const char *path, void *status), path, status)
WRAP(int, lstat, (const char *path, void *status), path, status)
WRAP(int, lstat64, (const char *path, void *status), path, status)
WRAP_AT(int, fstatat, at, (int at, const char *path, void *status, int flags), at, path, status, flags)
WRAP_AT(int, fstatat64, at, (int at, const char *path, void *status, int flags), at, path, status, flags)
WRAP_AT(int, statx, at, (int at, const char *path, int flags, unsigned mask, void *status),
     at, path, flags, mask, status)
WRAP(int, access, (const char *path, int mode), path, mode)
WRAP(int, eaccess, (const char *path, int mode), path, mode)
WRAP(int, euidaccess, (const char *path, int mode), path, mode)
WRAP_AT(int, faccessat, at, (int at, const char *path, int mode, int flags), at, path, mode, flags)
WRAP(ssize_t, getxattr, (const char *path, const char *name, void *value, size_t size),
     path, name, value, size)
WRAP(ssize_t, lgetxattr, (const char *path, const char *name, void *value, size_t size),
     path, name, value, size)
WRAP(ssize_t, listxattr, (const char *path, char *names, size_t size), path, names, size)
WRAP(ssize_t, llistxattr, (const char *path, char *names, size_t size), path, names, size)
WRAP(int, statfs, (const char *path, void *status), mount_of(path, stand_in), status)
WRAP(int, statfs64, (const char *path, void *status), mount_of(path, stand_in), status)
WRAP(int, statvfs, (const char *path, void *status), mount_of(path, stand_in), status)
WRAP(int, statvfs64, (const char *path, void *status), mount_of(path, stand_in), status)

WRAP(int, chdir, (const char *path), anyv_view_enter(path, stand_in))
WRAP(void *, opendir, (const char *path), path)
WRAP_SCANDIR(scandir, AT_FDCWD, (const char *path, void *list, entry_filter filter, entry_order order),
	     path, list, filter, order)
WRAP_SCANDIR(scandir64, AT_FDCWD, (const char *path, void *list, entry_filter filter, entry_order order),
	     path, list, filter, order)
WRAP_SCANDIR(scandirat, at, (int at, const char *path, void *list, entry_filter filter, entry_order order),
	     at, path, list, filter, order)
WRAP_SCANDIR(scandirat64, at, (int at, const char *path, void *list, entry_filter filter, entry_order order),
	     at, path, list, filter, order)
WRAP_BY(struct dirent *, readdir, (void *stream), anyv_listing_next(stream, NEXT(readdir)(stream)))
WRAP_BY(struct dirent *, readdir64, (void *stream), anyv_listing_next(stream, NEXT(readdir64)(stream)))
WRAP_BY(int, closedir, (void *stream), anyv_listing_close(stream), NEXT(closedir)(stream))

WRAP(ssize_t, readlink, (const char *path, char *target, size_t size), path, target, size)
WRAP_AT(ssize_t, readlinkat, at, (int at, const char *path, char *target, size_t size),
     at, path, target, size)
WRAP(ssize_t, __readlink_chk, (const char *path, char *target, size_t size, size_t room),
     path, target, size, room)
WRAP_REALPATH(__realpath_chk, (const char *path, char *resolved, size_t room), path, resolved, room)
WRAP_REALPATH(canonicalize_file_name, (const char *path), path)
WRAP_BY(char *, getcwd, (char *path, size_t size), anyv_view_show(NEXT(getcwd)(path, size), false))
WRAP_BY(char *, __getcwd_chk, (char *path, size_t size, size_t room),
	anyv_view_show(NEXT(__getcwd_chk)(path, size, room), false))
WRAP_BY(char *, get_current_dir_name, (void), anyv_view_show(NEXT(get_current_dir_name)(), false))
// clang-format on

/* Callers of the first glob() may give it functions of their own without gl_lstat, which the second
 * calls. So these alone have versions. */
#define WRAP_GLOB(wrapper, name, at, version) \
	__asm__(".symver " #wrapper "," name at version); \
	int wrapper(const char *pattern, int flags, void *on_error, void *found) \
	{ \
		return anyv_listing_glob(dlvsym(RTLD_NEXT, name, version), pattern, flags, \
					 on_error, found); \
	}

WRAP_GLOB(anyv_glob, "glob", "@@", "GLIBC_2.27")
WRAP_GLOB(anyv_glob64, "glob64", "@@", "GLIBC_2.27")
WRAP_GLOB(anyv_first_glob_x86, "glob", "@", "GLIBC_2.2.5")
WRAP_GLOB(anyv_first_glob64_x86, "glob64", "@", "GLIBC_2.2.5")
WRAP_GLOB(anyv_first_glob_arm, "glob", "@", "GLIBC_2.17")
WRAP_GLOB(anyv_first_glob64_arm, "glob64", "@", "GLIBC_2.17")

DECLARE_NEXT(rewind)
void rewind(void *file)
{
	anyv_live_rewound(fd_of(file));
	NEXT(rewind)(file);
}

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
