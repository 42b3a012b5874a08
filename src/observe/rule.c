#include "observe/rule.h"

#include "base/sockaddr.h"
#include "base/timer.h"
#include "base/util.h"
#include "observe/calls.h"
#include "observe/status.h"
#include "observe/words.h"

#include <locale.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define BLANKS " \t\r\n"
#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define STATUS_PREFIX "IBV_WC_"
#define LONGEST_TIME (1000000 * ANYV_SECOND)

enum { MAX_ERRNO = 200, LEAST_MTU = 352 };

enum key {
	CALL,
	COMPLETION,
	PACKET,
	EVENT,
	NTH,
	COUNT,
	RATE,
	AFTER,
	FOR,
	BY,
	ERRNO,
	STATUS,
	QP,
	PID,
	PROCESS,
	ADDRESS,
	MTU,
	DEVICE,
	PORT,
	KEYS
};

static const char *const keys[KEYS] = { "call",	   "completion", "packet", "event", "nth",
					"count",   "rate",	 "after",  "for",   "by",
					"errno",   "status",	 "qp",	   "pid",   "process",
					"address", "mtu",	 "device", "port" };

#define ANY_RULE (1 << AFTER | 1 << PID | 1 << PROCESS)
#define COUNTED (ANY_RULE | 1 << NTH | 1 << COUNT | 1 << RATE | 1 << FOR)
#define PLACE (1 << DEVICE | 1 << PORT)
#define OF_WORK (COUNTED | PLACE | 1 << STATUS | 1 << QP)
#define OF_PACKETS (COUNTED | PLACE | 1 << QP)

static const struct fault {
	enum key kind;
	unsigned takes; /* a bit for each key */
	const char *name;
} faults[ANYV_FAULT_COUNT] = {
	[ANYV_FAULT_CALL] = { CALL, COUNTED | 1 << ERRNO, NULL },
	[ANYV_FAULT_SEND] = { COMPLETION, OF_WORK, "send" },
	[ANYV_FAULT_WRITE] = { COMPLETION, OF_WORK, "write" },
	[ANYV_FAULT_READ] = { COMPLETION, OF_WORK, "read" },
	[ANYV_FAULT_ATOMIC] = { COMPLETION, OF_WORK, "atomic" },
	[ANYV_FAULT_RECEIVE] = { COMPLETION, OF_WORK, "recv" },
	[ANYV_FAULT_DROP] = { PACKET, OF_PACKETS, "drop" },
	[ANYV_FAULT_DELAY] = { PACKET, OF_PACKETS | 1 << BY, "delay" },
	[ANYV_FAULT_DUPLICATE] = { PACKET, OF_PACKETS, "duplicate" },
	[ANYV_FAULT_REORDER] = { PACKET, OF_PACKETS | 1 << BY, "reorder" },
	[ANYV_FAULT_CORRUPT] = { PACKET, OF_PACKETS, "corrupt" },
	[ANYV_FAULT_PORT_DOWN] = { EVENT, ANY_RULE | PLACE | 1 << FOR, "port-down" },
	[ANYV_FAULT_PORT_UP] = { EVENT, ANY_RULE | PLACE, "port-up" },
	[ANYV_FAULT_QP_FATAL] = { EVENT, ANY_RULE | PLACE | 1 << NTH | 1 << QP, "qp-fatal" },
	[ANYV_FAULT_DEVICE_FATAL] = { EVENT, ANY_RULE | 1 << DEVICE, "device-fatal" },
	[ANYV_FAULT_ADDRESS_ADD] = { EVENT, ANY_RULE | PLACE | 1 << ADDRESS, "address-add" },
	[ANYV_FAULT_ADDRESS_REMOVE] = { EVENT, ANY_RULE | 1 << ADDRESS, "address-remove" },
	[ANYV_FAULT_MTU_CHANGE] = { EVENT, ANY_RULE | PLACE | 1 << MTU, "mtu-change" },
	[ANYV_FAULT_CM_REJECT] = { EVENT, COUNTED | PLACE, "cm-reject" },
};

struct parser {
	struct anyv_rule *rule;
	const char *values[KEYS];
	char why[256];
};

__attribute__((format(printf, 2, 3))) static bool refuse(struct parser *parser, const char *format,
							 ...)
{
	va_list arguments;

	va_start(arguments, format);
	(void)vsnprintf(parser->why, sizeof(parser->why), format, arguments);
	va_end(arguments);
	return false;
}

static bool refuse_value(struct parser *parser, enum key key, const char *expected)
{
	return refuse(parser, "%s is \"%s\"; expected %s", keys[key], parser->values[key],
		      expected);
}

static const char *key_at(unsigned index)
{
	return keys[index];
}

static const char *call_at(unsigned index)
{
	return anyv_call_kinds[index].name;
}

static const char *fault_at(unsigned index)
{
	return faults[index].name;
}

static const char *errno_at(unsigned index)
{
	return index ? strerrorname_np((int)index) : NULL;
}

static const char *status_at(unsigned index)
{
	const char *name = anyv_status_name(index);

	return name ? name + strlen(STATUS_PREFIX) : NULL;
}

static bool find(struct parser *parser, const char *text, const char *what, anyv_word_at *word_at,
		 unsigned count, uint64_t *found)
{
	bool exact;

	*found = anyv_word_nearest(text, word_at, count, &exact);
	return exact || refuse(parser, "\"%s\" is not %s; the nearest is \"%s\"", text, what,
			       word_at((unsigned)*found));
}

static bool is_digit(char c)
{
	return c >= '0' && c <= '9';
}

/* These leave `value` alone if the key is absent. `tail` may follow the number. */
static bool take_number(struct parser *parser, enum key key, uint64_t most, const char *tail,
			uint64_t *value)
{
	const char *text = parser->values[key];
	char *end, expected[48];

	if (!text)
		return true;
	*value = strtoull(text, &end, strncasecmp(text, "0x", 2) ? 10 : 16);
	(void)snprintf(expected, sizeof(expected), "a whole number from 1 to %llu",
		       (unsigned long long)most);
	return (is_digit(*text) && (!*end || !strcmp(end, tail)) && *value && *value <= most) ||
	       refuse_value(parser, key, expected);
}

/* Negative if there is none. The program's locale may have a decimal comma. */
static double read_decimal(const char *text, const char **unit)
{
	locale_t plain = newlocale(LC_ALL_MASK, "C", NULL);
	char *end;
	double value = strtod_l(text, &end, plain);

	freelocale(plain);
	*unit = end + strspn(end, BLANKS);
	return end != text && (is_digit(*text) || *text == '.') ? value : -1;
}

static bool take_time(struct parser *parser, enum key key, uint64_t least, uint64_t *value)
{
	static const struct {
		const char *name;
		double size;
	} units[] = { { "us", ANYV_US },
		      { "ms", ANYV_MS },
		      { "s", ANYV_SECOND },
		      { "min", 60 * ANYV_SECOND } };
	const char *unit;
	double number;

	if (!parser->values[key])
		return true;
	number = read_decimal(parser->values[key], &unit);
	for (size_t i = 0; i < ANYV_COUNT(units); i++) {
		double time = number * units[i].size;

		if ((!strcasecmp(unit, units[i].name) || (!*unit && number == 0)) &&
		    time >= (double)least && time <= (double)LONGEST_TIME) {
			*value = (uint64_t)(time + 0.5);
			return true;
		}
	}
	return refuse_value(parser, key,
			    least ? "a time above 0 and up to 1000000s, in us, ms, s or min"
				  : "a time up to 1000000s, in us, ms, s or min");
}

static bool take_rate(struct parser *parser)
{
	const char *unit;
	double rate;

	if (!parser->values[RATE])
		return true;
	rate = read_decimal(parser->values[RATE], &unit);
	if (*unit == '%') {
		rate /= 100;
		unit++;
	}
	if (*unit || rate < 0 || rate > 1)
		return refuse_value(parser, RATE,
				    "a share from 0 to 1, or a percentage: 0.02 or 2%");
	parser->rule->rate = (uint64_t)(rate * (double)ANYV_RATE_ALWAYS);
	return true;
}

static bool take_errno(struct parser *parser)
{
	const char *text = parser->values[ERRNO];

	if (!text || is_digit(*text))
		return take_number(parser, ERRNO, 4095, "", &parser->rule->error);
	if (!strcasecmp(text, "ENOTSUP"))
		text = "EOPNOTSUPP";
	else if (!strcasecmp(text, "EWOULDBLOCK"))
		text = "EAGAIN";
	return find(parser, text, "an errno", errno_at, MAX_ERRNO, &parser->rule->error);
}

bool anyv_status_needs_answer(uint64_t status)
{
	return status == IBV_WC_BAD_RESP_ERR || status == IBV_WC_RESP_TIMEOUT_ERR ||
	       (status >= IBV_WC_REM_INV_REQ_ERR && status <= IBV_WC_RNR_RETRY_EXC_ERR);
}

static bool take_status(struct parser *parser)
{
	struct anyv_rule *rule = parser->rule;
	const char *text = parser->values[STATUS];

	if (!text)
		return true;
	if (is_digit(*text)) {
		if (!take_number(parser, STATUS, IBV_WC_GENERAL_ERR, "", &rule->status))
			return false;
		text = status_at((unsigned)rule->status);
		if (!text)
			return refuse_value(parser, STATUS, "a status that a rule can give");
	} else if (!strncasecmp(text, STATUS_PREFIX, strlen(STATUS_PREFIX))) {
		text += strlen(STATUS_PREFIX);
	}
	if (!find(parser, text, "an error status", status_at, IBV_WC_GENERAL_ERR + 1,
		  &rule->status))
		return false;
	if (rule->fault == ANYV_FAULT_RECEIVE &&
	    (anyv_status_needs_answer(rule->status) || rule->status == IBV_WC_MW_BIND_ERR))
		return refuse(
			parser,
			"only a send can fail with %s; a receive can with LOC_LEN_ERR or LOC_PROT_ERR",
			text);
	return true;
}

static bool take_process(struct parser *parser)
{
	const char *name = parser->values[PROCESS] ? parser->values[PROCESS] : "";

	if (*name && !name[strspn(name, "0123456789")])
		return parser->rule->fault == ANYV_FAULT_CALL
			       ? take_number(parser, PROCESS, INT32_MAX, "",
					     &parser->rule->process_number)
			       : refuse_value(parser, PROCESS,
					      "a program's name; for a process id, write pid=");
	if (strlen(name) >= ANYV_PROCESS_NAME_SIZE || strchr(name, '/'))
		return refuse_value(parser, PROCESS,
				    "a program's name of up to 31 characters, with no directory");
	memcpy(parser->rule->process, name, strlen(name));
	return true;
}

/* UCX and NCCL write a port as NAME:1, and iproute2 as NAME/1. */
static bool take_place(struct parser *parser)
{
	struct anyv_rule *rule = parser->rule;
	const char *name = parser->values[DEVICE] ? parser->values[DEVICE] : "";
	size_t length = strcspn(name, ":/");

	if (length >= ANYV_DEVICE_NAME_SIZE || (name[0] && !length))
		return refuse_value(parser, DEVICE, "a device's name, such as anyv1 or anyv1:2");
	if (name[length] && (parser->values[PORT] || !(faults[rule->fault].takes & 1U << PORT)))
		return refuse_value(parser, DEVICE, "the device's name alone, with no port");
	if (name[length])
		parser->values[PORT] = name + length + 1;
	memcpy(rule->device, name, length);
	return take_number(parser, PORT, ANYV_MAX_PORTS, "", &rule->port);
}

static bool is_of_a_host(const struct in6_addr *ip)
{
	if (IN6_IS_ADDR_V4MAPPED(ip))
		return ip->s6_addr32[3] && !IN_MULTICAST(ntohl(ip->s6_addr32[3]));
	return !IN6_IS_ADDR_UNSPECIFIED(ip) && !IN6_IS_ADDR_MULTICAST(ip);
}

/* A fault that takes one of these needs it. */
static bool take_interface(struct parser *parser)
{
	struct anyv_rule *rule = parser->rule;
	const char *address = parser->values[ADDRESS];
	struct in6_addr ip = { 0 };

	for (enum key key = ADDRESS; key <= MTU; key++)
		if ((faults[rule->fault].takes & 1U << key) && !parser->values[key])
			return refuse(parser, "event=%s needs %s=", faults[rule->fault].name,
				      keys[key]);
	if (address && (!anyv_ip_parse(address, &ip) || !is_of_a_host(&ip)))
		return refuse_value(parser, ADDRESS,
				    "a host's IPv4 or IPv6 address, with no prefix length");
	memcpy(&rule->address, &ip, sizeof(ip));
	return take_number(parser, MTU, UINT16_MAX + 1, "", &rule->mtu) &&
	       (!rule->mtu || rule->mtu >= LEAST_MTU ||
		refuse_value(parser, MTU,
			     "an interface's MTU of at least 352, which RoCEv2 needs"));
}

static bool take_fault(struct parser *parser)
{
	struct anyv_rule *rule = parser->rule;
	enum key kind = CALL;
	const char *name;

	while (kind <= EVENT && !parser->values[kind])
		kind++;
	if (kind > EVENT)
		return refuse(parser, "it needs one of call=, completion=, packet= and event=");
	name = parser->values[kind];
	if (kind == CALL) {
		if (!find(parser, name, "a verbs or CM call", call_at, ANYV_CALL_COUNT,
			  &rule->call))
			return false;
		if (rule->call >= ANYV_FALLIBLE_CALL_COUNT)
			return refuse(parser, "%s returns nothing, so it cannot fail", name);
	} else if (!find(parser, name, "a fault", fault_at, ANYV_FAULT_COUNT, &rule->fault) ||
		   faults[rule->fault].kind != kind) {
		char *end =
			parser->why +
			sprintf(parser->why,
				"%s is \"%.40s\"; the nearest is \"%s=%s\". It takes:", keys[kind],
				name, keys[faults[rule->fault].kind], faults[rule->fault].name);

		for (const struct fault *fault = faults; fault < faults + ANYV_FAULT_COUNT; fault++)
			if (fault->kind == kind)
				end += sprintf(end, " %s", fault->name);
		return false;
	}
	for (enum key key = CALL; key < KEYS; key++)
		if (parser->values[key] && key != kind && !(faults[rule->fault].takes & 1U << key))
			return refuse(parser, "%s= does not go with %s=%s%s", keys[key], keys[kind],
				      name, key <= EVENT ? "; write two rules" : "");
	return true;
}

static bool take_nth(struct parser *parser)
{
	if (!take_number(parser, NTH, INT64_MAX, "+", &parser->rule->nth))
		return false;
	if (parser->rule->fault == ANYV_FAULT_QP_FATAL && parser->values[NTH] &&
	    strchr(parser->values[NTH], '+'))
		return refuse_value(parser, NTH, "a number without \"+\", since it picks one QP");
	return true;
}

static bool take_values(struct parser *parser)
{
	struct anyv_rule *rule = parser->rule;
	const char *nth = parser->values[NTH];

	rule->count = nth && !strchr(nth, '+') && !parser->values[RATE];
	rule->rate = ANYV_RATE_ALWAYS;
	rule->status = IBV_WC_GENERAL_ERR;
	rule->by = ANYV_MS;
	return take_fault(parser) && take_nth(parser) &&
	       take_number(parser, COUNT, INT64_MAX, "", &rule->count) &&
	       take_number(parser, QP, 0xffffff, "", &rule->qpn) &&
	       take_number(parser, PID, INT32_MAX, "", &rule->pid) &&
	       take_time(parser, AFTER, 0, &rule->after) &&
	       take_time(parser, FOR, 1, &rule->duration) && take_time(parser, BY, 1, &rule->by) &&
	       take_rate(parser) && take_errno(parser) && take_status(parser) &&
	       take_process(parser) && take_place(parser) && take_interface(parser);
}

static char *trim(char *text)
{
	char *end = text + strlen(text);

	while (end > text && strchr(BLANKS, end[-1]))
		*--end = '\0';
	return text + strspn(text, BLANKS);
}

static bool take_field(struct parser *parser, char *field)
{
	char *text = parser->rule->text, *name = trim(strsep(&field, "="));
	size_t used = strlen(text);
	uint64_t key;

	if (!field)
		return !*name ||
		       refuse(parser,
			      "\"%s\" is not KEY=VALUE; a rule looks like packet=drop,rate=0.02",
			      name);
	field = trim(field);
	if (!find(parser, name, "a key", key_at, KEYS, &key))
		return false;
	if (parser->values[key])
		return refuse(parser, "%s= is given twice", keys[key]);
	if (!*field || strchr(field, '='))
		return refuse(parser, "%s= needs one value, and then a comma", keys[key]);
	parser->values[key] = field;
	(void)snprintf(text + used, ANYV_RULE_TEXT_SIZE - used, "%s%s=%s", used ? "," : "",
		       keys[key], field);
	return true;
}

static bool parse_rule(struct parser *parser, const char *text)
{
	char copy[ANYV_RULE_TEXT_SIZE], *rest = copy;
	size_t length = 0;

	/* Blanks are squeezed, since people line up columns with them. */
	for (const char *c = text; *c; c++) {
		bool blank = strchr(BLANKS, *c);

		if (!blank && (*c < ' ' || *c > '~'))
			return refuse(parser, "it has the byte %#x, which is not printable ASCII",
				      (unsigned char)*c);
		if (length == sizeof(copy) - 1)
			return refuse(parser, "it is longer than %zu characters", length);
		if (!blank || !strchr(BLANKS, c[1]))
			copy[length++] = (char)(blank ? ' ' : *c);
	}
	copy[length] = '\0';
	while (rest)
		if (!take_field(parser, strsep(&rest, ",")))
			return false;
	return take_values(parser);
}

/* `place` starts an error. */
static bool parse_line(struct anyv_rule_list *list, char *line, const char *place)
{
	for (line = strsep(&line, "#"); line;) {
		const char *text = trim(strsep(&line, ";"));
		struct anyv_rule rule = { 0 };
		struct parser parser = { .rule = &rule };

		if (!*text)
			continue;
		if (list->count == ANYV_MAX_RULES
			    ? refuse(&parser, "there may be %d rules", ANYV_MAX_RULES)
			    : parse_rule(&parser, text)) {
			list->at[list->count++] = rule;
			continue;
		}
		(void)snprintf(list->error, sizeof(list->error), "%.140sbad rule \"%.100s\": %s",
			       place, text, parser.why);
		return false;
	}
	return true;
}

static bool parse_lines(struct anyv_rule_list *list, char *text, const char *path)
{
	char place[160] = "";

	if (!strncmp(text, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)))
		text += strlen(BYTE_ORDER_MARK);
	for (unsigned number = 1; text; number++) {
		char *line = text, *end = strpbrk(text, "\r\n");

		text = end ? end + 1 + !strncmp(end, "\r\n", 2) : NULL;
		if (end)
			*end = '\0';
		if (path)
			(void)snprintf(place, sizeof(place), "%.120s:%u: ", path, number);
		if (!parse_line(list, line, place))
			return false;
	}
	return true;
}

static bool cannot_read(struct anyv_rule_list *list, const char *what, const char *why)
{
	(void)snprintf(list->error, sizeof(list->error), "cannot read the rules in %.300s: %s",
		       what, why);
	return false;
}

bool anyv_rule_list_parse(struct anyv_rule_list *list, const char *text)
{
	char *copy = strdup(text);
	bool parsed =
		copy ? parse_lines(list, copy, NULL) : cannot_read(list, text, strerror(ENOMEM));

	free(copy);
	return parsed;
}

bool anyv_rule_list_read(struct anyv_rule_list *list, const char *path)
{
	FILE *file = fopen(path, "re");
	char *text = NULL;
	ssize_t length = file ? getdelim(&text, &(size_t){ 0 }, '\0', file) : -1;
	bool parsed;

	if (length < 0)
		parsed = (file && feof(file)) || cannot_read(list, path, strerror(errno));
	else if (strlen(text) < (size_t)length)
		parsed = cannot_read(list, path, "it has a zero byte; save it as UTF-8");
	else
		parsed = parse_lines(list, text, path);
	free(text);
	if (file)
		(void)fclose(file);
	return parsed;
}

uint32_t anyv_rule_ports(const struct anyv_rule *rule, const struct anyv_setting_values *settings)
{
	return rule->device[0] || rule->port ? anyv_ports_named(settings, rule->device, rule->port)
					     : UINT32_MAX;
}

bool anyv_rule_list_fits(struct anyv_rule_list *list, const struct anyv_setting_values *settings)
{
	for (const struct anyv_rule *rule = list->at; rule < list->at + list->count; rule++) {
		if (anyv_rule_ports(rule, settings))
			continue;
		(void)snprintf(list->error, sizeof(list->error),
			       "bad rule \"%s\": there is no such %s; see %s", rule->text,
			       anyv_ports_named(settings, rule->device, 0) ? "port" : "device",
			       anyv_ports_named(settings, rule->device, 0) ? "--ports"
									   : "--devices");
		return false;
	}
	return true;
}

char *anyv_rule_list_text(const struct anyv_rule_list *list)
{
	char *text = calloc(list->count + 1, ANYV_RULE_TEXT_SIZE), *end = text;

	for (unsigned i = 0; text && i < list->count; i++)
		end += sprintf(end, "%s%s", i ? ";" : "", list->at[i].text);
	return text;
}

bool anyv_rule_is_for_this_process(const struct anyv_rule *rule)
{
	return anyv_rule_ports(rule, anyv_settings()) &&
	       (!rule->pid || rule->pid == (uint64_t)getpid()) &&
	       (!rule->process[0] || !strncasecmp(rule->process, program_invocation_short_name,
						  sizeof(rule->process) - 1));
}
