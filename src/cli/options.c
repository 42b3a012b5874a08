#include "cli/cli.h"
#include "fabric/directory.h"
#include "fabric/identity.h"
#include "observe/capture.h"
#include "observe/rule.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define BLANKS " \t\r\n"

/* What follows `word` in `argument`, or NULL if it does not start that way. */
static const char *after(const char *argument, const char *word)
{
	size_t length = strlen(word);

	argument += strspn(argument, BLANKS);
	return strncasecmp(argument, word, length) ? NULL : argument + length;
}

bool anyv_cli_is(const char *argument, const char *word)
{
	const char *rest = after(argument, word);

	return rest && !rest[strspn(rest, BLANKS)];
}

/* Those of the flags, each of which may be repeated. */
static struct anyv_rule_list rules;

static struct anyv_setting_input *input_of(struct anyv_options *options, const char *flag)
{
	size_t row = 0;

	while (strcmp(anyv_setting_table[row].flag, flag) != 0)
		row++;
	return &options->inputs[row];
}

static void take_rules(const char *flag, const char *text, const char *source)
{
	if ((!strcmp(flag, "fault") && !anyv_rule_list_parse(&rules, text)) ||
	    (!strcmp(flag, "faults") && !anyv_rule_list_read(&rules, text)))
		anyv_cli_fail("%s%s", source, rules.error);
}

/* Programs get all rules in one variable, since a file may be a pipe or out of their reach. */
static void gather_rules(struct anyv_options *options)
{
	struct anyv_setting_input *fault = input_of(options, "fault"),
				  *faults = input_of(options, "faults");
	struct anyv_settings *settings = &options->settings;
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

/* Returns how many arguments the flag took. */
static int take_flag(struct anyv_options *options, char **arguments)
{
	const char *name = after(arguments[0], "--");

	for (size_t i = 0; name && i < ANYV_SETTING_COUNT; i++) {
		const struct anyv_setting *row = &anyv_setting_table[i];
		const char *rest = after(name, row->flag);
		bool attached = rest && *rest == '=', separate = !attached && row->argument;
		const char *text = attached ? rest + 1 : separate ? arguments[1] : "1";

		if (!attached && !anyv_cli_is(name, row->flag))
			continue;
		/* A blank value is most often an unset shell variable, not a wish for the default.
		 */
		if (!text || anyv_cli_is(text, "") || (separate && after(text, "--")))
			anyv_cli_fail("--%s needs a value: %s", row->flag,
				      row->argument ? row->argument : "1 or 0");
		take_rules(row->flag, text, "");
		options->inputs[i] = (struct anyv_setting_input){ text, true };
		return 1 + separate;
	}
	anyv_cli_fail("\"%s\" is not a flag; `anyverbs --help` lists them", arguments[0]);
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

void anyv_options_parse(struct anyv_options *options, char **arguments)
{
	static char capture[PATH_MAX];

	memset(options, 0, sizeof(*options));
	rules.count = 0;
	while (*arguments && after(*arguments, "-")) {
		if (anyv_cli_is(*arguments, "--")) {
			arguments++;
			break;
		}
		if (anyv_cli_is(*arguments, "--help") || anyv_cli_is(*arguments, "-h"))
			anyv_cli_help();
		if (anyv_cli_is(*arguments, "--dockerfile")) {
			options->dockerfile = true;
			arguments++;
		} else {
			arguments += take_flag(options, arguments);
		}
	}
	options->operands = arguments;
	take_environment(options);
	if (!anyv_settings_parse(&options->settings, options->inputs))
		anyv_cli_fail("%s", options->settings.error);
	gather_rules(options);
	/* The program may change its directory. */
	if (options->settings.pcap[0])
		input_of(options, "pcap")->text =
			memcpy(capture, options->settings.pcap, sizeof(capture));
}

static void check_net(const struct anyv_settings *settings)
{
	struct anyv_identity identity;
	struct ifaddrs *addresses;
	int error;

	if (getifaddrs(&addresses))
		anyv_cli_fail("cannot list the network interfaces: %s", strerror(errno));
	error = anyv_identity_derive(settings, addresses, 0, &identity);
	freeifaddrs(addresses);
	if (error)
		anyv_cli_fail("%s", identity.error);
}

void anyv_options_prepare(struct anyv_options *options)
{
	struct anyv_settings *settings = &options->settings;
	char why[PATH_MAX + 128];
	int fd;

	if (settings->net[0])
		check_net(settings);
	if (settings->pcap[0]) {
		/* A launcher within a run adds to that run's capture. */
		fd = anyv_capture_open(settings->pcap, input_of(options, "pcap")->from_flag, why,
				       sizeof(why));
		if (fd < 0)
			anyv_cli_fail("%s", why);
		close(fd);
	}
	if (settings->private_fabric) {
		snprintf(settings->fabric, PATH_MAX, "/tmp/anyverbs-private-XXXXXX");
		if (!mkdtemp(settings->fabric))
			anyv_cli_fail("cannot make a private fabric in /tmp: %s", strerror(errno));
		return;
	}
	fd = anyv_directory_open(settings->fabric, why, sizeof(why));
	if (fd < 0)
		anyv_cli_fail("%s", why);
	close(fd);
}
