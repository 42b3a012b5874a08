#include "cli/environment.h"

#include "base/directory.h"
#include "base/hash.h"
#include "base/seccomp.h"
#include "base/util.h"
#include "cli/defaults.h"
#include "cli/flags.h"

#include <errno.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The loader splits its lists at these, or expands them, and has no way to quote them. */
#define LOADER_SYNTAX " :;$"

#ifdef ANYV_ASAN_RUNTIME
/* Leaks of ordinary programs are not ours to report. Later options override this one. */
#define ASAN_OPTIONS "verify_asan_link_order=0:detect_leaks=0"
#else
/* A program built with ASan otherwise refuses to start under any preload. */
#define ASAN_OPTIONS "verify_asan_link_order=0"
#endif

/* The last is preloaded only with --sockets. */
static const char *const libraries[] = { "libibverbs.so.1", "librdmacm.so.1", "libanyverbs-view.so",
					 "libanyverbs-sockets.so" };
#define ALWAYS_PRELOADED (ANYV_COUNT(libraries) - 1)

/* Frees `list`, which may be NULL, and returns it with `item` at its end. */
static char *append(char *list, const char *separator, const char *item)
{
	char *longer;

	if (asprintf(&longer, "%s%s%s", list ? list : "", list ? separator : "", item) < 0)
		anyv_cli_fail("out of memory");
	free(list);
	return longer;
}

static char *join(const char *first, const char *separator, const char *second)
{
	return append(append(NULL, "", first), separator, second);
}

static void require(const char *directory, const char *library)
{
	char *path = join(directory, "/", library);

	if (access(path, R_OK))
		anyv_cli_fail("cannot read %s: %s; bin/ and lib/ must stay side by side", path,
			      strerror(errno));
	free(path);
}

char *anyv_find_libraries(void)
{
	char program[PATH_MAX], *directory;

	if (!realpath("/proc/self/exe", program))
		anyv_cli_fail("cannot find myself through /proc/self/exe: %s", strerror(errno));
	directory = join(dirname(dirname(program)), "/", "lib/anyverbs");
	for (size_t i = 0; i < ALWAYS_PRELOADED; i++)
		require(directory, libraries[i]);
	return directory;
}

bool anyv_loader_can_take(const char *path)
{
	return !strpbrk(path, LOADER_SYNTAX);
}

/* Gives `directory` a second name that the loader can take, in the user's default fabric. */
static char *make_alias(const char *directory)
{
	static const struct anyv_setting_input none[ANYV_SETTING_COUNT];
	struct anyv_setting_values defaults;
	char why[256], name[32];
	int fd;

	anyv_settings_parse(&defaults, none);
	fd = anyv_directory_open(&defaults, why, sizeof(why));
	if (fd < 0)
		anyv_cli_fail("%s", why);
	snprintf(name, sizeof(name), "lib-%016" PRIx64,
		 anyv_hash(ANYV_HASH_START, directory, strlen(directory)));
	if (symlinkat(directory, fd, name) && errno != EEXIST)
		anyv_cli_fail("cannot create %s/%s: %s", defaults.fabric, name, strerror(errno));
	close(fd);
	return join(defaults.fabric, "/", name);
}

static bool is_replaced(const char *preload)
{
	const char *slash = strrchr(preload, '/');

	for (size_t i = 0; i < ANYV_COUNT(libraries); i++)
		if (strcmp(slash ? slash + 1 : preload, libraries[i]) == 0)
			return true;
#ifdef ANYV_ASAN_RUNTIME
	if (strcmp(preload, ANYV_ASAN_RUNTIME) == 0)
		return true;
#endif
	return false;
}

/* By absolute path, since a program's DT_RPATH beats both LD_LIBRARY_PATH and a bare name. */
static void export_preloads(const char *directory, size_t count, anyv_setter *set)
{
	const char *inherited = getenv("LD_PRELOAD");
	char *copy = append(NULL, "", inherited ? inherited : ""), *list = NULL;

#ifdef ANYV_ASAN_RUNTIME
	list = append(list, ":", ANYV_ASAN_RUNTIME);
#endif
	for (char *entry = strtok(copy, ": "); entry; entry = strtok(NULL, ": "))
		if (!is_replaced(entry))
			list = append(list, ":", entry);
	for (size_t i = 0; i < count; i++)
		list = append(append(list, ":", directory), "/", libraries[i]);
	set("LD_PRELOAD", list);
	free(list);
	free(copy);
}

static void export_in_front(const char *name, const char *item, anyv_setter *set)
{
	const char *inherited = getenv(name);
	size_t length = strlen(item);
	char *list;

	if (!inherited || !inherited[0])
		list = append(NULL, "", item);
	else if (!strncmp(inherited, item, length) &&
		 (!inherited[length] || inherited[length] == ':'))
		list = append(NULL, "", inherited);
	else
		list = join(item, ":", inherited);
	set(name, list);
	free(list);
}

void anyv_export_loader(const struct anyv_options *options, anyv_setter *set)
{
	char *directory = anyv_find_libraries();

	if (options->settings.sockets) {
		char filters[24];

		require(directory, libraries[ALWAYS_PRELOADED]);
		(void)snprintf(filters, sizeof(filters), "%ld", anyv_seccomp_filters());
		set(ANYV_SECCOMP_VARIABLE, filters);
	}
	if (!anyv_loader_can_take(directory)) {
		char *alias = make_alias(directory);

		free(directory);
		directory = alias;
	}
	export_preloads(directory, ALWAYS_PRELOADED + options->settings.sockets, set);
	export_in_front("LD_LIBRARY_PATH", directory, set);
	export_in_front("ASAN_OPTIONS", ASAN_OPTIONS, set);
	anyv_export_defaults(options, set);
	free(directory);
}

void anyv_export_settings(const struct anyv_options *options, anyv_setter *set)
{
	for (size_t i = 0; i < ANYV_SETTING_COUNT; i++) {
		const char *name = anyv_setting_table[i].variable, *text = options->inputs[i].text;
		bool given = text && !anyv_cli_is(text, "");
		/* These are about the whole run, and a launcher within it must not take them up. */
		bool ends_here = !strcmp(name, "ANYVERBS_PRIVATE") ||
				 !strcmp(name, "ANYVERBS_EXPECT_TRAFFIC");

		/* The fabric goes on as an absolute path, and --private as the one it made. */
		if (!strcmp(name, "ANYVERBS_FABRIC") && (given || options->settings.private_fabric))
			set(name, options->settings.fabric);
		else if (ends_here && getenv(name))
			set(name, "");
		else if (!ends_here && text)
			set(name, text);
	}
}

void anyv_set_variable(const char *name, const char *value)
{
	if (setenv(name, value, 1))
		anyv_cli_fail("cannot set %s: %s", name, strerror(errno));
}
