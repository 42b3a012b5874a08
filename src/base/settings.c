#include "base/settings.h"

#include "base/adapter.h"
#include "base/util.h"

#include <errno.h>
#include <grp.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#define BLANKS " \t\r\n"
#define QUOTE(number) #number
#define TEXT_OF(number) QUOTE(number)

/* The position of `text` in a NULL-terminated list, or -1. */
static int find_word(const char *text, const char *const *words)
{
	for (int i = 0; words[i]; i++)
		if (strcasecmp(text, words[i]) == 0)
			return i;
	return -1;
}

static const char *parse_switch(const char *text, bool *on)
{
	static const char *const off_then_on[] = { "0",	   "1",	  "no", "yes", "false",
						   "true", "off", "on", NULL };
	int position = find_word(text, off_then_on);

	*on = position % 2 == 1;
	return position < 0 ? "expected 1, yes, true or on; or 0, no, false or off" : NULL;
}

bool anyv_is_switch_value(const char *text)
{
	return !parse_switch(text, &(bool){ false });
}

int anyv_expand_home(char *path, size_t size, const char *text)
{
	const char *home = getenv("HOME");
	bool expands = !strncmp(text, "~/", 2) && home && home[0] == '/';

	return snprintf(path, size, "%s%s", expands ? home : "", text + expands);
}

static const char *parse_path(const char *text, char path[PATH_MAX])
{
	int length = anyv_expand_home(path, PATH_MAX, text);

	if (path[0] && path[0] != '/') {
		if (!getcwd(path, PATH_MAX))
			return "the path is relative, and the working directory is gone";
		length = (int)strlen(path);
		length += snprintf(path + length, PATH_MAX - (size_t)length, "/%s", text);
	}
	return length < PATH_MAX ? NULL : "the path is too long";
}

static const char *parse_group(struct anyv_setting_values *settings, const char *text)
{
	size_t digits = strspn(text, "0123456789");
	unsigned long long number = strtoull(text, NULL, 10);
	const struct group *named;

	settings->has_group = text[0];
	settings->group = (gid_t)number;
	if (!text[digits])
		return number < (gid_t)-1 ? NULL : "the number is too large for a group";
	/* Not reentrant, but the launcher gives its programs a number. */
	named = getgrnam(text);
	if (!named)
		return "there is no such group";
	settings->group = named->gr_gid;
	return NULL;
}

static const char *parse_fabric(struct anyv_setting_values *settings, const char *text)
{
	if (text[0])
		return parse_path(text, settings->fabric);
	/* Not $TMPDIR or $XDG_RUNTIME_DIR: they differ between the sessions of one user. */
	if (settings->has_group)
		snprintf(settings->fabric, PATH_MAX, "/tmp/anyverbs-group%u", settings->group);
	else
		snprintf(settings->fabric, PATH_MAX, "/tmp/anyverbs-%u", geteuid());
	return NULL;
}

static const char *parse_private(struct anyv_setting_values *settings, const char *text)
{
	return parse_switch(text, &settings->private_fabric);
}

static const char *parse_memory(struct anyv_setting_values *settings, const char *text)
{
	static const char *const paths[] = { [ANYV_MEMORY_COPY] = "copy",
					     [ANYV_MEMORY_RING] = "ring",
					     [ANYV_MEMORY_MAPPED] = "mapped",
					     NULL };
	int position = find_word(text, paths);

	if (position < 0)
		return "expected copy, ring or mapped";
	settings->memory = (enum anyv_memory_path)position;
	return NULL;
}

static const char *parse_verbosity(struct anyv_setting_values *settings, const char *text,
				   enum anyv_verbosity verbosity)
{
	bool on;
	const char *rule = parse_switch(text, &on);

	if (on)
		settings->verbosity = verbosity;
	return rule;
}

static const char *parse_quiet(struct anyv_setting_values *settings, const char *text)
{
	return parse_verbosity(settings, text, ANYV_QUIET);
}

static const char *parse_verbose(struct anyv_setting_values *settings, const char *text)
{
	return parse_verbosity(settings, text, ANYV_VERBOSE);
}

static const char *parse_adapter(struct anyv_setting_values *settings, const char *text)
{
	struct anyv_profile *profile = &settings->profile;
	int position = anyv_profile_find(text);
	const char *rule;

	anyv_profile_default(profile);
	if (position >= 0) {
		snprintf(settings->adapter, PATH_MAX, "%s", anyv_adapter_names[position]);
		return anyv_profile_built_in(profile, position) ? NULL : profile->error;
	}
	rule = parse_path(text, settings->adapter);
	if (rule || !text[0])
		return rule;
	return anyv_profile_read(profile, settings->adapter) ? NULL : profile->error;
}

static const char *parse_memlock(struct anyv_setting_values *settings, const char *text)
{
	size_t digits = strspn(text, "0123456789");

	settings->has_memlock = text[0];
	settings->memlock = digits ? strtoull(text, NULL, 10) << 10 : UINT64_MAX;
	if ((text[digits] || digits > 15) && strcasecmp(text, "unlimited") != 0)
		return "expected a number of KiB, or unlimited";
	return NULL;
}

static const char *parse_link_layer(struct anyv_setting_values *settings, const char *text)
{
	/* ibv_devinfo calls them Ethernet and InfiniBand. */
	static const char *const roce_then_ib[] = { "roce", "ib", "ethernet", "infiniband", NULL };
	int position = text[0] ? find_word(text, roce_then_ib) : settings->profile.is_infiniband;

	if (position < 0)
		return "expected roce or ib";
	settings->link_layer = position % 2 ? ANYV_LINK_IB : ANYV_LINK_ROCE;
	return NULL;
}

static const char *parse_devices(struct anyv_setting_values *settings, const char *text)
{
	unsigned named = settings->profile.count;
	char *end;
	long count = strtol(text, &end, 10);

	if (!text[0])
		count = ANYV_MAX(named, 1);
	if (*end || count < 1 || count > ANYV_MAX_DEVICES)
		return "expected a number from 1 to " TEXT_OF(ANYV_MAX_DEVICES);
	if (named && count > named)
		return "the file that --adapter names has fewer devices";
	settings->devices = (unsigned)count;
	settings->has_devices = text[0] || named;
	return NULL;
}

static const char *parse_ports(struct anyv_setting_values *settings, const char *text)
{
	char *end;
	long count = strtol(text, &end, 10);

	if (!text[0])
		return NULL;
	if (*end || count < 1 || count > ANYV_MAX_PORTS)
		return "expected a number from 1 to " TEXT_OF(ANYV_MAX_PORTS);
	for (unsigned i = 0; i < ANYV_MAX_DEVICES; i++)
		settings->profile.devices[i].ports = (unsigned)count;
	return NULL;
}

static const char *add_net(struct anyv_setting_values *settings, const char *text, size_t length)
{
	char net[ANYV_NET_SIZE], other[ANYV_NET_SIZE];
	unsigned count = anyv_net_count(settings);

	for (; length && strchr(BLANKS, *text); length--)
		text++;
	while (length && strchr(BLANKS, text[length - 1]))
		length--;
	if (length > 2 && text[0] == '[' && text[length - 1] == ']') {
		text++;
		length -= 2;
	}
	if (!length || length >= sizeof(net) || strcspn(text, BLANKS "/") < length)
		return "expected an interface's name or an IP address with no prefix length, or several with commas between";
	if (count == ANYV_MAX_NETS)
		return "it may name " TEXT_OF(ANYV_MAX_NETS) " interfaces";
	snprintf(net, sizeof(net), "%.*s", (int)length, text);
	for (unsigned i = 0; i < count; i++)
		if (!strcmp(anyv_net_item(settings, i, other), net))
			return "it names one twice";
	sprintf(strchr(settings->net, '\0'), "%s%s", count ? "," : "", net);
	return NULL;
}

static const char *parse_net(struct anyv_setting_values *settings, const char *text)
{
	const char *rule = NULL;

	if (!text[0])
		return NULL;
	if (settings->link_layer == ANYV_LINK_IB)
		return "the network carries RoCEv2, so it cannot go with --link-layer ib or an InfiniBand --adapter";
	for (const char *end = text; !rule && *end; text = end + 1) {
		end = strchrnul(text, ',');
		rule = add_net(settings, text, (size_t)(end - text));
	}
	while (!rule && (unsigned)__builtin_popcount(anyv_ports_named(settings, "", 0)) <
				anyv_net_count(settings)) {
		if (settings->has_devices || settings->devices == ANYV_MAX_DEVICES)
			return "each needs a port of its own; see --devices and --ports";
		settings->devices++;
	}
	return rule;
}

static const char *parse_sockets(struct anyv_setting_values *settings, const char *text)
{
	return parse_switch(text, &settings->sockets);
}

static const char *parse_check(struct anyv_setting_values *settings, const char *text)
{
	return parse_switch(text, &settings->check);
}

static const char *parse_expect_traffic(struct anyv_setting_values *settings, const char *text)
{
	return parse_switch(text, &settings->expect_traffic);
}

static const char *parse_findings(const char *text, char list[ANYV_FINDING_LIST_SIZE])
{
	struct anyv_finding_choice choice;
	const char *rule;

	if (snprintf(list, ANYV_FINDING_LIST_SIZE, "%s", text) >= ANYV_FINDING_LIST_SIZE)
		return "the list is too long";
	while (anyv_finding_list_next(&text, &choice, &rule))
		continue;
	return rule;
}

static const char *parse_check_ignore(struct anyv_setting_values *settings, const char *text)
{
	return parse_findings(text, settings->check_ignore);
}

static const char *parse_check_error(struct anyv_setting_values *settings, const char *text)
{
	return parse_findings(text, settings->check_error);
}

static const char *parse_trace(struct anyv_setting_values *settings, const char *text)
{
	return parse_switch(text, &settings->trace);
}

static const char *parse_fault(struct anyv_setting_values *settings, const char *text)
{
	snprintf(settings->fault, sizeof(settings->fault), "%s", text);
	return NULL;
}

static const char *parse_faults(struct anyv_setting_values *settings, const char *text)
{
	return parse_path(text, settings->faults);
}

static const char *parse_seed(struct anyv_setting_values *settings, const char *text)
{
	errno = 0;
	settings->seed = strtoull(text, NULL, 10);
	return errno || text[strspn(text, "0123456789")] ? "expected a whole number below 2^64"
							 : NULL;
}

static const char *parse_pcap(struct anyv_setting_values *settings, const char *text)
{
	return strcmp(text, "-") ? parse_path(text, settings->pcap) : "expected a regular file";
}

/* Rows are parsed in order: a later one may check or override an earlier one. */
const struct anyv_setting anyv_setting_table[ANYV_SETTING_COUNT] = {
	{ "group", "ANYVERBS_GROUP", "GROUP", "", NULL,
	  "Share the fabric with GROUP, whose users can then reach the program's memory",
	  parse_group },
	{ "fabric", "ANYVERBS_FABRIC", "DIR", "", "ANYVERBS_PRIVATE",
	  "Processes that share DIR see each other (default: /tmp/anyverbs-UID)", parse_fabric },
	{ "private", "ANYVERBS_PRIVATE", NULL, "no", "ANYVERBS_FABRIC",
	  "Use a new fabric, and remove it when the program ends", parse_private },
	{ "memory", "ANYVERBS_MEMORY", "copy|ring|mapped", "copy", NULL,
	  "How a local peer's memory is reached", parse_memory },
	{ "adapter", "ANYVERBS_ADAPTER", "NAME|FILE", "", NULL,
	  "Have the limits of an adapter: a built-in, or saved `ibv_devinfo -v` output",
	  parse_adapter },
	{ "memlock", "ANYVERBS_MEMLOCK", "KIB|unlimited", "", NULL,
	  "Limit registered memory (default: `ulimit -l` under --adapter, else none)",
	  parse_memlock },
	{ "link-layer", "ANYVERBS_LINK_LAYER", "roce|ib", "", NULL,
	  "Address the port by IP-based GIDs, or by LIDs (default: roce, or the adapter's)",
	  parse_link_layer },
	{ "devices", "ANYVERBS_DEVICES", "N", "", NULL,
	  "Offer N devices, from anyv0 up; at most " TEXT_OF(
		  ANYV_MAX_DEVICES) " (default: 1, or the adapter's)",
	  parse_devices },
	{ "ports", "ANYVERBS_PORTS", "N", "", NULL,
	  "Give each device N ports; at most " TEXT_OF(
		  ANYV_MAX_PORTS) " (default: 1, or the adapter's)",
	  parse_ports },
	{ "net", "ANYVERBS_NET", "INTERFACE|ADDRESS", "", NULL,
	  "Speak RoCEv2 there, on UDP port 4791; a list gives each port one (default: off)",
	  parse_net },
	{ "sockets", "ANYVERBS_SOCKETS", NULL, "no", NULL,
	  "Offer RDS and SDP sockets, and move local TCP to shared memory", parse_sockets },
	{ "fault", "ANYVERBS_FAULT", "RULE", "", NULL,
	  "Inject a fault, such as packet=drop,rate=0.02; may be repeated", parse_fault },
	{ "faults", "ANYVERBS_FAULTS", "FILE", "", NULL,
	  "Inject the faults in FILE, one rule a line", parse_faults },
	{ "seed", "ANYVERBS_SEED", "N", "1", NULL,
	  "The same seed and calls give the same faults and orderings", parse_seed },
	{ "pcap", "ANYVERBS_PCAP", "FILE", "", NULL,
	  "Capture all traffic as RoCEv2, local traffic included", parse_pcap },
	{ "check", "ANYVERBS_CHECK", NULL, "no", NULL,
	  "Report misuse of the verbs, and complete work as late as is allowed", parse_check },
	{ "check-ignore", "ANYVERBS_CHECK_IGNORE", "KIND[:NAME]", "", NULL,
	  "Drop a kind of finding, or all, in a function or library; may be repeated",
	  parse_check_ignore },
	{ "check-error", "ANYVERBS_CHECK_ERROR", "KIND[:NAME]", "", NULL,
	  "Make such warnings errors; may be repeated", parse_check_error },
	{ "expect-traffic", "ANYVERBS_EXPECT_TRAFFIC", NULL, "no", NULL,
	  "Fail unless a message goes through the device", parse_expect_traffic },
	{ "trace", "ANYVERBS_TRACE", NULL, "no", NULL, "Print each verbs and CM call on stderr",
	  parse_trace },
	{ "quiet", "ANYVERBS_QUIET", NULL, "no", "ANYVERBS_VERBOSE",
	  "Do not explain failures on stderr", parse_quiet },
	{ "verbose", "ANYVERBS_VERBOSE", NULL, "no", "ANYVERBS_QUIET",
	  "Explain every refusal, every time", parse_verbose },
};

static const char *parse_trimmed(struct anyv_setting_values *settings,
				 const struct anyv_setting *row, const char *text)
{
	size_t length;

	text += strspn(text, BLANKS);
	length = strlen(text);
	while (length && strchr(BLANKS, text[length - 1]))
		length--;
	if (length >= PATH_MAX)
		return "the value is too long";
	return row->parse(settings, length ? strndupa(text, length) : row->fallback);
}

bool anyv_settings_parse(struct anyv_setting_values *settings,
			 const struct anyv_setting_input inputs[ANYV_SETTING_COUNT])
{
	memset(settings, 0, sizeof(*settings));
	for (size_t i = 0; i < ANYV_SETTING_COUNT; i++) {
		const struct anyv_setting *row = &anyv_setting_table[i];
		const char *text = inputs[i].text ? inputs[i].text : "";
		const char *rule = parse_trimmed(settings, row, text);
		bool flag = inputs[i].from_flag;

		/* Go on after an error: --quiet still decides whether it is printed. */
		if (rule && !settings->error[0])
			snprintf(settings->error, sizeof(settings->error), "%s%s is \"%.200s\": %s",
				 flag ? "--" : "", flag ? row->flag : row->variable, text, rule);
	}
	return !settings->error[0];
}

static bool is_assignment_to(const char *entry, const char *variable)
{
	return !strncmp(entry, variable, strlen(variable)) && entry[strlen(variable)] == '=';
}

static bool is_known(const char *entry)
{
	static const char *const internal[] = { "ANYVERBS_CHECK_SOCKET", "ANYVERBS_SWEEP_SOCKET",
						"ANYVERBS_STAGE_FILE", "ANYVERBS_TEST_WAY",
						"ANYVERBS_SECCOMP_FILTERS" };
	bool known = false;

	for (size_t i = 0; i < ANYV_SETTING_COUNT; i++)
		known |= is_assignment_to(entry, anyv_setting_table[i].variable);
	for (size_t i = 0; i < ANYV_COUNT(internal); i++)
		known |= is_assignment_to(entry, internal[i]);
	return known;
}

void anyv_settings_warn_of_unknown(void (*warn)(const char *format, ...))
{
	char names[256] = "";

	for (char **entry = environ; entry && *entry; entry++) {
		size_t used = strlen(names);

		if (!strncasecmp(*entry, "ANYVERBS_", strlen("ANYVERBS_")) && !is_known(*entry))
			snprintf(names + used, sizeof(names) - used, "%s%.*s", used ? ", " : "",
				 (int)strcspn(*entry, "="), *entry);
	}
	if (names[0])
		warn("ignoring %s: there is no such setting; `anyverbs --help` lists them", names);
}

static struct anyv_setting_values from_environment;

/* Not in the table, since it is not for users. */
static void read_test_way(struct anyv_setting_values *settings)
{
	static const char *const ways[] = { "usual",  "queue",	 "withdraw", "call",
					    "assist", "packets", NULL };
	const char *text = getenv("ANYVERBS_TEST_WAY");
	int position = text ? find_word(text, ways) : ANYV_WAY_USUAL;

	if (position >= 0)
		settings->way = (enum anyv_way)position;
	else
		snprintf(
			settings->error, sizeof(settings->error),
			"ANYVERBS_TEST_WAY is \"%.200s\": expected usual, queue, withdraw, call, assist or packets",
			text);
}

static void read_environment(void)
{
	struct anyv_setting_input inputs[ANYV_SETTING_COUNT] = { 0 };
	int saved_errno = errno;

	for (size_t i = 0; i < ANYV_COUNT(inputs); i++)
		inputs[i].text = getenv(anyv_setting_table[i].variable);
	if (anyv_settings_parse(&from_environment, inputs) && from_environment.private_fabric)
		snprintf(
			from_environment.error, sizeof(from_environment.error),
			"ANYVERBS_PRIVATE is set, but only `anyverbs run` can make a private fabric");
	read_test_way(&from_environment);
	errno = saved_errno;
}

const struct anyv_setting_values *anyv_settings(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, read_environment);
	return &from_environment;
}
