/* Wrappers for libc's walks of a tree, which make no call that we could see. One that starts in the
 * view is given a stand-in that ends with SEAM and the program's own path, so each entry's path
 * need only lose its beginning. */
#include "preload/next.h"
#include "preload/view/path.h"

#include <fcntl.h>
#include <fts.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SEAM "/.//.///./"

/* On 64-bit machines they are the same function. */
#define ALIAS(name, other) __asm__(".globl " #name "\n.set " #name "," #other)

/* The program's, for the innermost walk. Each visit puts it back, since it may have walked too. */
static _Thread_local function visitor;

/* NULL for a path outside the view. The caller frees it. */
static char *start_of(const char *path)
{
	ANYV_FREED char *stand_in = anyv_view_redirect(AT_FDCWD, path);
	const char *place = stand_in ? anyv_view_path_of(stand_in) : NULL;
	ANYV_FREED char *directory = NULL;
	char *start;

	if (!place)
		return stand_in ? strdup(stand_in) : NULL;
	path = strstr(path, "..") ? place : path; /* the tree has nothing of /tmp/../sys */
	directory = *path == '/' ? NULL : getcwd(NULL, 0);
	if (asprintf(&start, "%.*s%s" SEAM "%s", (int)(place - stand_in), stand_in,
		     directory ? directory : "", path) < 0)
		return NULL;
	return start;
}

static int hidden_length(const char *path)
{
	const char *seam = strstr(path, SEAM);

	return seam && anyv_view_path_of(path) ? (int)(seam + strlen(SEAM) - path) : 0;
}

/* ftw() gives no `place`. */
static int visit_placed(const char *path, const struct stat *status, int type, struct FTW *place)
{
	function own = visitor;
	int hidden = hidden_length(path);
	int result =
		place ? ((__nftw_func_t)own)(path + hidden, status, type,
					     &(struct FTW){ place->base - hidden, place->level })
		      : ((__ftw_func_t)own)(path + hidden, status, type);

	visitor = own;
	return result;
}

static int visit(const char *path, const struct stat *status, int type)
{
	return visit_placed(path, status, type, NULL);
}

DECLARE_NEXT(nftw)
int nftw(const char *path, __nftw_func_t own, int descriptors, int flags)
{
	/* Before glibc 2.36, dlsym finds an obsolete one on x86 that ignores FTW_ACTIONRETVAL. */
	__typeof__(nftw) *next = dlvsym(RTLD_NEXT, "nftw", "GLIBC_2.3.3") ?: NEXT(nftw);
	ANYV_FREED char *start = start_of(path);

	visitor = (function)own;
	return next(start ? start : path, start ? visit_placed : own, descriptors, flags);
}

DECLARE_NEXT(ftw)
int ftw(const char *path, __ftw_func_t own, int descriptors)
{
	ANYV_FREED char *start = start_of(path);

	visitor = (function)own;
	return NEXT(ftw)(start ? start : path, start ? visit : own, descriptors);
}

DECLARE_NEXT(fts_open)
FTS *fts_open(char *const *paths, int options, int (*order)(const FTSENT **, const FTSENT **))
{
	size_t count = 0;
	char **starts;
	FTS *walk;

	while (paths[count])
		count++;
	if (!(starts = calloc(count + 1, sizeof(*starts))))
		return NULL;
	for (size_t i = 0; i < count; i++)
		starts[i] = start_of(paths[i]) ?: paths[i];
	walk = NEXT(fts_open)(starts, options, order);
	while (count--)
		if (starts[count] != paths[count])
			free(starts[count]);
	free(starts);
	return walk;
}

static void begin_at(FTSENT *entry, char *path)
{
	entry->fts_pathlen = (unsigned short)(entry->fts_pathlen - (path - entry->fts_path));
	entry->fts_path = path;
}

/* All entries share one buffer. libc needs them to point at its start; the program, past SEAM. */
static FTSENT *point(FTS *walk, bool for_program, FTSENT *result)
{
	FTSENT *entry = walk->fts_cur;
	int hidden = entry && entry->fts_info != FTS_INIT ? hidden_length(walk->fts_path) : 0;

	for (; hidden && entry->fts_level >= FTS_ROOTLEVEL; entry = entry->fts_parent)
		begin_at(entry, walk->fts_path + (for_program ? hidden : 0));
	for (entry = walk->fts_child; hidden && entry; entry = entry->fts_link)
		begin_at(entry, walk->fts_path + (for_program ? hidden : 0));
	return result;
}

DECLARE_NEXT(fts_read)
FTSENT *fts_read(FTS *walk)
{
	point(walk, false, NULL);
	return point(walk, true, NEXT(fts_read)(walk));
}

DECLARE_NEXT(fts_children)
FTSENT *fts_children(FTS *walk, int options)
{
	point(walk, false, NULL);
	return point(walk, true, NEXT(fts_children)(walk, options));
}

ALIAS(nftw64, nftw);
ALIAS(ftw64, ftw);
ALIAS(fts64_open, fts_open);
ALIAS(fts64_read, fts_read);
ALIAS(fts64_children, fts_children);
