#include "cli/options.h"

#include "base/directory.h"
#include "base/util.h"
#include "cli/flags.h"
#include "cli/temporary.h"
#include "fabric/identity.h"
#include "observe/capture.h"
#include "observe/rule.h"

#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Those of the flags, each of which may be repeated. */
static struct anyv_rule_list rules;

struct anyv_setting_input *anyv_options_input(struct anyv_options *options, const char *flag)
{
	return &options->inputs[anyv_setting_named(flag) - anyv_setting_table];
}

static void take_rules(const char *flag, const char *text, const char *source)
{
	char path[PATH_MAX + 1]; /* one that is cut is still too long to open */

	anyv_expand_home(path, sizeof(path), text);
	if ((!strcmp(flag, "fault") && !anyv_rule_list_parse(&rules, text)) ||
	    (!strcmp(flag, "faults") && !anyv_rule_list_read(&rules, path)))
		anyv_cli_fail("%s%s", source, rules.error);
}

/* Programs get all rules in one variable, since a file may be a pipe or out of their reach. */
static void gather_rules(struct anyv_options *options)
{
	struct anyv_setting_input *fault = anyv_options_input(options, "fault"),
				  *faults = anyv_options_input(options, "faults");
	struct anyv_setting_values *settings = &options->settings;
	static char gathered[sizeof(settings->fault)];
	char *text;

	if (!fault->text && !faults->text)
		return;
	if (!fault->from_flag)
		take_rules("fault", settings->fault, "ANYVERBS_FAULT: ");
	if (!faults->from_flag && settings->faults[0])
		take_rules("faults", settings->faults, "ANYVERBS_FAULTS: ");
	if (!rules.count && (fault->from_flag || faults->from_flag))
		anyv_cli_warn(
			"there is no rule in what --fault or --faults gives, so nothing will fail");
	if (!anyv_rule_list_fits(&rules, settings))
		anyv_cli_fail("%s", rules.error);
	text = anyv_rule_list_text(&rules);
	if (!text || strlen(text) >= sizeof(gathered))
		anyv_cli_fail("the rules together may have %zu characters", sizeof(gathered) - 1);
	snprintf(gathered, sizeof(gathered), "%s", text);
	free(text);
	memcpy(settings->fault, gathered, sizeof(gathered));
	settings->faults[0] = '\0';
	fault->text = gathered;
	faults->text = getenv("ANYVERBS_FAULTS") ? "" : NULL;
}

/* The row of a flag that was given and that overrides `variable`, or NULL. */
static const struct anyv_setting *rival_flag(const struct anyv_options *options,
					     const char *variable)
{
	for (size_t i = 0; i < ANYV_SETTING_COUNT; i++) {
		const struct anyv_setting *row = &anyv_setting_table[i];

		if (options->inputs[i].from_flag && row->rival && !strcmp(row->rival, variable))
			return row;
	}
	return NULL;
}

static void take_environment(struct anyv_options *options)
{
	for (size_t i = 0; i < ANYV_SETTING_COUNT; i++) {
		const struct anyv_setting *row = &anyv_setting_table[i];
		const struct anyv_setting *rival = rival_flag(options, row->variable);
		const char *text = getenv(row->variable);

		if (options->inputs[i].from_flag && rival)
			anyv_cli_fail("--%s and --%s exclude each other", row->flag, rival->flag);
		if (!options->inputs[i].from_flag && text)
			options->inputs[i].text = rival ? "" : text;
	}
}

/* A list of findings grows with each flag that gives one. */
static const char *accumulate(struct anyv_options *options, struct anyv_given given)
{
	static char lists[2][PATH_MAX];
	const char *flag = given.setting->flag;
	char *list = lists[!strcmp(flag, "check-error")];
	size_t used = anyv_options_input(options, flag)->from_flag ? strlen(list) : 0;

	if (strcmp(flag, "check-ignore") != 0 && strcmp(flag, "check-error") != 0)
		return given.value;
	snprintf(list + used, PATH_MAX - used, "%s%s", used ? "," : "", given.value);
	return list;
}

/* Returns what follows the flags. */
static char **take_flags(struct anyv_options *options, const struct anyv_command *command,
			 char **arguments)
{
	while (*arguments && anyv_starts_with_dash(*arguments)) {
		struct anyv_given given;

		if (anyv_cli_is(*arguments, "--"))
			return arguments + 1;
		given = anyv_take_flag(command, arguments);
		if (given.setting) {
			take_rules(given.setting->flag, given.value, "");
			given.value = accumulate(options, given);
			*anyv_options_input(options, given.setting->flag) =
				(struct anyv_setting_input){ given.value, true };
			arguments += given.length;
			continue;
		}
		if (given.parameter)
			given.parameter->take(given.value);
		else
			options->own = given.value;
		for (char **to = arguments; (*to = to[given.length]); to++)
			continue;
	}
	return arguments;
}

void anyv_options_parse(struct anyv_options *options, const struct anyv_command *command,
			char **arguments)
{
	static char capture[PATH_MAX], adapter[PATH_MAX], group[16];

	memset(options, 0, sizeof(*options));
	options->operands = take_flags(options, command, arguments);
	take_environment(options);
	if (!anyv_settings_parse(&options->settings, options->inputs))
		anyv_cli_fail("%s", options->settings.error);
	if (options->settings.verbosity != ANYV_QUIET)
		anyv_settings_warn_of_unknown(anyv_cli_warn);
	gather_rules(options);
	if (options->settings.has_group) {
		snprintf(group, sizeof(group), "%u", options->settings.group);
		anyv_options_input(options, "group")->text = group;
	}
	/* The program may change its directory. */
	if (options->settings.adapter[0])
		anyv_options_input(options, "adapter")->text =
			memcpy(adapter, options->settings.adapter, sizeof(adapter));
	if (options->settings.pcap[0])
		anyv_options_input(options, "pcap")->text =
			memcpy(capture, options->settings.pcap, sizeof(capture));
}

static void check_net(const struct anyv_setting_values *settings)
{
	struct anyv_identity identity;
	struct ifaddrs *addresses;

	if (getifaddrs(&addresses))
		anyv_cli_fail("cannot list the network interfaces: %s", strerror(errno));
	anyv_for_each_bit (index, anyv_ports_named(settings, "", 0))
		if (anyv_identity_derive(settings, addresses, index, &identity))
			anyv_cli_fail("%s", identity.error);
	freeifaddrs(addresses);
}

void anyv_refuse_program(const char *flag, const char *path)
{
	char start[SELFMAG] = "";
	struct stat status;
	int fd = !stat(path, &status) && S_ISREG(status.st_mode) ? open(path, O_RDONLY | O_CLOEXEC)
								 : -1;

	if (fd < 0)
		return;
	(void)!read(fd, start, sizeof(start));
	close(fd);
	if (!memcmp(start, ELFMAG, SELFMAG) || !memcmp(start, "#!", 2))
		anyv_cli_fail("--%s would overwrite the program %s; give it a FILE of its own",
			      flag, path);
}

void anyv_options_prepare(struct anyv_options *options)
{
	struct anyv_setting_values *settings = &options->settings;
	char why[PATH_MAX + 128];
	int fd;

	if (settings->profile.note[0] && settings->verbosity != ANYV_QUIET)
		anyv_cli_warn("in %s, %s", settings->adapter, settings->profile.note);
	if (settings->net[0])
		check_net(settings);
	if (settings->pcap[0]) {
		/* A launcher within a run adds to that run's capture. */
		bool afresh =
			anyv_options_input(options, "pcap")->from_flag && !options->keeps_capture;

		anyv_refuse_program("pcap", settings->pcap);
		fd = anyv_capture_open(settings->pcap, afresh, why, sizeof(why));
		if (fd < 0)
			anyv_cli_fail("%s", why);
		close(fd);
	}
	if (settings->private_fabric) {
		anyv_temporary_make("private", settings->fabric, sizeof(settings->fabric));
		if (settings->has_group &&
		    anyv_directory_share(settings->fabric, settings->group, why, sizeof(why))) {
			anyv_directory_remove(settings->fabric);
			anyv_cli_fail("%s", why);
		}
		return;
	}
	fd = anyv_directory_open(settings, why, sizeof(why));
	if (fd < 0)
		anyv_cli_fail("%s", why);
	close(fd);
}
