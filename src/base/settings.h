/* The one table of settings. Each is a flag of `anyverbs run` and an ANYVERBS_* variable. */
#pragma once

#include "base/findings.h"
#include "base/profile.h"

#include <limits.h>
#include <stdbool.h>
#include <sys/types.h>

enum anyv_memory_path { ANYV_MEMORY_COPY, ANYV_MEMORY_RING, ANYV_MEMORY_MAPPED };
enum anyv_verbosity { ANYV_QUIET = -1, ANYV_NORMAL, ANYV_VERBOSE };
/* For tests: the way that every local request takes if it can. See docs/architecture.md. */
enum anyv_way {
	ANYV_WAY_USUAL,
	ANYV_WAY_QUEUE,
	ANYV_WAY_WITHDRAW,
	ANYV_WAY_CALL,
	ANYV_WAY_ASSIST,
	ANYV_WAY_PACKETS,
};

enum anyv_link_layer { ANYV_LINK_ROCE, ANYV_LINK_IB };

#define ANYV_NET_SIZE 64

struct anyv_setting_values {
	char fabric[PATH_MAX]; /* absolute */
	bool private_fabric;   /* a request to the launcher, which replaces it with a directory */
	bool has_group;
	gid_t group; /* whose users share the fabric */
	enum anyv_memory_path memory;
	enum anyv_verbosity verbosity;
	enum anyv_link_layer link_layer;
	enum anyv_way way;
	unsigned devices;
	bool has_devices;	     /* their number was given */
	char adapter[PATH_MAX];	     /* a built-in's name, an absolute path, or empty */
	struct anyv_profile profile; /* our own limits if that is empty */
	bool has_memlock;
	uint64_t memlock; /* bytes */
	bool check, trace, sockets;
	bool expect_traffic;		       /* for the launcher alone */
	char fault[PATH_MAX];		       /* rules, which observe/rule.h reads */
	char faults[PATH_MAX], pcap[PATH_MAX]; /* absolute, or empty */
	char check_ignore[ANYV_FINDING_LIST_SIZE], check_error[ANYV_FINDING_LIST_SIZE];
	unsigned long long seed;
	/* Interfaces or addresses, with a comma between two; empty if the wire is off. */
	char net[ANYV_MAX_NETS * ANYV_NET_SIZE];
	char error[1024]; /* why the environment is unusable; empty if it is fine */
};

/* Read from the environment on the first call. Never NULL; any thread. */
const struct anyv_setting_values *anyv_settings(void);

/* Calls `warn` once if any ANYVERBS_* variables mean nothing. */
void anyv_settings_warn_of_unknown(
	__attribute__((format(printf, 1, 2))) void (*warn)(const char *format, ...));

struct anyv_setting {
	const char *flag; /* without its dashes */
	const char *variable;
	const char *argument; /* as the help shows it; NULL for a switch */
	const char *fallback; /* applies when the variable is unset or blank */
	const char *rival;    /* the variable that this flag overrides, or NULL */
	const char *help;
	/* Takes trimmed text. Returns NULL, or the rule that the text breaks. */
	const char *(*parse)(struct anyv_setting_values *settings, const char *text);
};

#define ANYV_SETTING_COUNT 22
extern const struct anyv_setting anyv_setting_table[ANYV_SETTING_COUNT];

bool anyv_is_switch_value(const char *text);

/* A shell leaves the tilde in --flag=~/FILE. Returns what snprintf() does. */
int anyv_expand_home(char *path, size_t size, const char *text);

struct anyv_setting_input {
	const char *text; /* NULL if unset */
	bool from_flag;	  /* an error then names the flag, not the variable */
};

/* Takes one input for each row of the table. On false, settings->error has the first cause. */
bool anyv_settings_parse(struct anyv_setting_values *settings,
			 const struct anyv_setting_input inputs[ANYV_SETTING_COUNT]);
