/* anyverbs sysfs */
#include "preload/view/sysfs.h"
#include "base/directory.h"
#include "cli/environment.h"
#include "preload/view/tree.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#define INTERVAL_US 250000

static const char *const classes[] = { "class/infiniband", "class/infiniband_verbs",
				       "class/infiniband_mad" };

static int is_not_dots(const struct dirent *entry)
{
	return strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
}

static void free_entries(struct dirent **entries, int count)
{
	while (count > 0)
		free(entries[--count]);
	free(entries);
}

/* Makes it the working directory. What an earlier run left may be of other devices. */
static void enter(const char *directory)
{
	struct dirent **entries = NULL;
	int count;

	if ((mkdir(directory, ACCESSPERMS) && errno != EEXIST) || chdir(directory))
		anyv_cli_fail("cannot use the directory %s: %s", directory, strerror(errno));
	count = scandir(".", &entries, is_not_dots, NULL);
	free_entries(entries, count);
	if (count && access("." ANYV_SYSFS_DRIVER, F_OK))
		anyv_cli_fail("%s has other files in it; name a new or an empty directory",
			      directory);
	for (size_t i = 0; i < ANYV_COUNT(classes); i++)
		anyv_directory_remove(classes[i]);
}

/* A program that is pointed here reads the rest of /sys here too. */
static void link_the_rest(const char *directory)
{
	struct dirent **entries = NULL;
	char path[PATH_MAX];
	int count = scandir(directory, &entries, is_not_dots, NULL);

	for (int i = 0; i < count; i++) {
		snprintf(path, sizeof(path), "%s/%s", directory, entries[i]->d_name);
		if (strncmp(entries[i]->d_name, "infiniband", strlen("infiniband")) != 0)
			(void)!symlink(path, path + strlen("/sys/"));
	}
	free_entries(entries, count);
}

static void update(const char *directory)
{
	struct anyv_snapshot *snapshot = anyv_snapshot_take(NULL, true);
	int error;

	if (!snapshot)
		anyv_cli_fail("cannot read the devices of the fabric %s: %s",
			      anyv_settings()->fabric, strerror(errno));
	error = anyv_tree_write(".", "/sys", snapshot);
	anyv_snapshot_free(snapshot);
	if (error)
		anyv_cli_fail("cannot write in %s: %s", directory, strerror(-error));
}

static noreturn void sysfs(const struct anyv_command *command, char **arguments)
{
	struct anyv_options options;
	const char *directory;

	anyv_options_parse(&options, command, arguments);
	directory = options.operands[0];
	if (!directory || options.operands[1])
		anyv_cli_fail(
			"sysfs takes flags, and then one directory; try `anyverbs sysfs /tmp/sys`");
	if (options.settings.private_fabric)
		anyv_cli_fail("--private does not go with sysfs: no program could use that fabric");
	options.keeps_capture = true;
	anyv_options_prepare(&options);
	anyv_export_settings(&options, anyv_set_variable);
	/* Before a relative path loses its meaning. */
	if (anyv_settings()->error[0])
		anyv_cli_fail("%s", anyv_settings()->error);
	enter(directory);
	update(directory);
	link_the_rest("/sys");
	link_the_rest("/sys/bus");
	link_the_rest("/sys/class");
	while (!options.own) {
		usleep(INTERVAL_US);
		update(directory);
	}
	anyv_cli_finish();
}

const struct anyv_command anyv_sysfs_command = {
	.name = "sysfs",
	.usage = "[--once] [FLAG...] DIR",
	.summary = "Keep /sys with the devices in DIR, for programs that bypass libc",
	.own = { "once", NULL, "Write it once, and end" },
	.run = sysfs,
};
