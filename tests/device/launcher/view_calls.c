/* Runs under the launcher, and reaches the view through libc as programs do. */
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <fts.h>
#include <ftw.h>
#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <stddef.h>
#include <stdint.h>

#include "harness/check.h"

#ifdef __x86_64__
#define FIRST_GLIBC "GLIBC_2.2.5"
#else
#define FIRST_GLIBC "GLIBC_2.17"
#endif

#define NODE "/dev/infiniband/uverbs0"
#define UVERBS "/sys/class/infiniband_verbs/uverbs0"
#define IBDEV UVERBS "/ibdev"

static void expect_device_name(int fd)
{
	char text[16] = "";

	CHECK_EQ(read(fd, text, sizeof(text) - 1), 6);
	CHECK_TEXT(text, "anyv0\n");
	close(fd);
}

static void files_open(void)
{
	FILE *file = fopen(IBDEV, "r");

	CHECK(file);
	expect_device_name(dup(fileno(file)));
	fclose(file);
	expect_device_name(open(IBDEV, O_RDONLY));
	expect_device_name(openat64(AT_FDCWD, IBDEV, O_RDONLY));
}

static void node_is_a_character_device(void)
{
	int (*old_stat)(int, const char *, struct stat *) = dlsym(RTLD_DEFAULT, "__xstat");
	struct stat status[3] = { 0 };

	errno = EDOM;
	CHECK_EQ(stat(NODE, &status[0]), 0);
	CHECK_EQ(errno, EDOM);
	CHECK_EQ(fstatat(AT_FDCWD, NODE, &status[1], 0), 0);
	CHECK_EQ(old_stat(1, NODE, &status[2]), 0);
	for (int i = 0; i < 3; i++)
		CHECK(S_ISCHR(status[i].st_mode));
	CHECK_EQ(access(NODE, R_OK | W_OK), 0);
}

static void links_and_directories_resolve(void)
{
	const char *driver = "/sys/class/infiniband/anyv0/device/driver";
	char target[PATH_MAX] = "", *resolved = realpath(driver, NULL);
	struct dirent **entries;
	int count = scandir("/sys/class/infiniband", &entries, NULL, alphasort);

	CHECK(readlink(driver, target, sizeof(target) - 1) > 0);
	CHECK_TEXT(basename(target), "anyverbs");
	CHECK(resolved);
	CHECK_TEXT(resolved, "/sys/bus/anyverbs/drivers/anyverbs");
	free(resolved);
	CHECK_EQ(count, 3);
	CHECK_TEXT(entries[2]->d_name, "anyv0");
	while (count--)
		free(entries[count]);
	free(entries);
}

static int is_ours(const struct dirent *entry)
{
	return !strcmp(entry->d_name, "infiniband_verbs");
}

static void parents_lead_in(void)
{
	DIR *class = opendir("/sys/class");
	struct dirent **entries;
	glob_t found;

	CHECK(class);
	for (int round = 0; round < 2; round++) {
		int count = 0;

		rewinddir(class);
		for (const struct dirent *entry; (entry = readdir(class));)
			count += is_ours(entry);
		CHECK_EQ(count, 1);
	}
	expect_device_name(openat(dirfd(class), "infiniband_verbs/uverbs0/ibdev", O_RDONLY));
	closedir(class);

	CHECK_EQ(scandir("/sys/class", &entries, is_ours, alphasort), 1);
	free(entries[0]);
	free(entries);

	CHECK_EQ(glob("/sys/class/*_verbs/*/ibdev", 0, NULL, &found), 0);
	CHECK_EQ(glob("/dev/infini*/uverbs?", GLOB_APPEND, NULL, &found), 0);
	CHECK_EQ(found.gl_pathc, 2);
	CHECK_TEXT(found.gl_pathv[0], IBDEV);
	CHECK_TEXT(found.gl_pathv[1], NODE);
	globfree(&found);
}

static void *open_nothing(const char *path)
{
	(void)path;
	return NULL;
}

/* As GNU make 4.2 calls it. */
static void first_glob_needs_no_lstat(void)
{
	__typeof__(glob) *first = dlvsym(RTLD_DEFAULT, "glob", FIRST_GLIBC);
	glob_t found = { .gl_opendir = open_nothing, .gl_stat = stat };

	CHECK_EQ(first("/dev/null", GLOB_ALTDIRFUNC, NULL, &found), 0);
	globfree(&found);
	CHECK_EQ(first("/dev/infini*", 0, NULL, &found), 0);
	globfree(&found);
}

static char visited[1024];

static void record(const char *path, const char *name, int level)
{
	size_t used = strlen(visited);

	snprintf(visited + used, sizeof(visited) - used, "%s %s %d;", path, name, level);
}

static void expect_visited(const char *expected)
{
	CHECK_TEXT(visited, expected);
	*visited = '\0';
}

static int visit(const char *path, const struct stat *status, int type)
{
	CHECK_EQ(type, S_ISDIR(status->st_mode) ? FTW_D : FTW_F);
	record(path, "", 0);
	return 0;
}

static int visit_placed(const char *path, const struct stat64 *status, int type, struct FTW *place)
{
	(void)status;
	(void)type;
	record(path, path + place->base, place->level);
	return 0;
}

static int walk_again(const char *path, const struct stat *status, int type, struct FTW *place)
{
	(void)status;
	(void)place;
	return type == FTW_D ? ftw(IBDEV, visit, 4) : nftw64(path, visit_placed, 4, 0);
}

static void ftw_gives_the_programs_paths(void)
{
	OK(nftw64(UVERBS "/", visit_placed, 4, FTW_PHYS));
	expect_visited(UVERBS " uverbs0 0;" IBDEV " ibdev 1;");
	OK(nftw(UVERBS, walk_again, 4, 0));
	expect_visited(IBDEV "  0;" IBDEV " ibdev 0;");
	FAILS(ftw("/dev/infiniband/none", visit, 4), ENOENT);

	OK(chdir("/sys/class"));
	OK(nftw64("./infiniband_verbs//uverbs0", visit_placed, 1, FTW_DEPTH | FTW_CHDIR));
	expect_visited(
		"./infiniband_verbs//uverbs0/ibdev ibdev 1;./infiniband_verbs//uverbs0 uverbs0 0;");
	OK(chdir("/proc"));
	OK(ftw(".." IBDEV, visit, 4));
	expect_visited(IBDEV "  0;");
}

static void fts_gives_the_programs_paths(void)
{
	const int options[] = { FTS_PHYSICAL, FTS_PHYSICAL | FTS_NOCHDIR, FTS_LOGICAL };

	for (size_t i = 0; i < sizeof(options) / sizeof(*options); i++) {
		FTS *walk =
			fts_open((char *[]){ UVERBS, "/dev/null", NODE, NULL }, options[i], NULL);

		CHECK(walk);
		for (FTSENT *entry; (entry = fts_read(walk));) {
			record(entry->fts_path, entry->fts_name, entry->fts_level);
			CHECK_EQ(entry->fts_pathlen, strlen(entry->fts_path));
			if (entry->fts_info == FTS_F)
				expect_device_name(open(entry->fts_accpath, O_RDONLY));
			if (entry->fts_info == FTS_D)
				CHECK_EQ(fts_children(walk, 0)->fts_pathlen, strlen(IBDEV));
		}
		OK(fts_close(walk));
		expect_visited(UVERBS " uverbs0 0;" IBDEV " ibdev 1;" UVERBS " uverbs0 0;"
				      "/dev/null null 0;" NODE " uverbs0 0;");
	}
}

static void file_systems_are_the_parents(void)
{
	struct statvfs64 space[2];
	struct statfs kind[2];

	OK(statfs("/sys", &kind[0]));
	OK(statfs(IBDEV, &kind[1]));
	CHECK_EQ(kind[1].f_type, kind[0].f_type);
	OK(statvfs64("/dev", &space[0]));
	OK(statvfs64("/dev/infiniband", &space[1]));
	CHECK_EQ(space[1].f_fsid, space[0].f_fsid);
	CHECK_EQ(space[1].f_blocks, space[0].f_blocks);
	FAILS(statfs(UVERBS "/none", &kind[1]), ENOENT);
}

static void other_paths_are_untouched(void)
{
	int (*unchecked_access)(const char *, int) = dlsym(RTLD_DEFAULT, "access");
	char created[PATH_MAX], too_long[PATH_MAX] = "/dev/infiniband/";
	struct stat status;
	int fd;

	CHECK_EQ(unchecked_access(NULL, F_OK), -1);
	CHECK_EQ(errno, EFAULT);
	memset(too_long + strlen(too_long), 'x', sizeof(too_long) - strlen(too_long) - 1);
	CHECK_EQ(access(too_long, F_OK), -1);
	umask(0);
	snprintf(created, sizeof(created), "%s/created", getenv("ANYVERBS_FABRIC"));
	fd = open(created, O_CREAT | O_EXCL | O_WRONLY, 0640);
	CHECK_EQ(fstat(fd, &status), 0);
	CHECK_EQ(status.st_mode & ACCESSPERMS, 0640);
	close(fd);
}

int main(void)
{
	const struct test tests[] = {
		TEST(node_is_a_character_device),    TEST(files_open),
		TEST(links_and_directories_resolve), TEST(parents_lead_in),
		TEST(first_glob_needs_no_lstat),     TEST(other_paths_are_untouched),
		TEST(ftw_gives_the_programs_paths),  TEST(fts_gives_the_programs_paths),
		TEST(file_systems_are_the_parents),
	};

	return RUN_TESTS(tests, NULL, NULL);
}
