/* The one table of settings. Each is a flag of `anyverbs run` and an ANYVERBS_* variable. */
#pragma once

#include <limits.h>

#define ANYV_MAX_DEVICES 8

enum anyv_memory_path { ANYV_MEMORY_COPY, ANYV_MEMORY_RING, ANYV_MEMORY_MAPPED };
enum anyv_verbosity { ANYV_QUIET = -1, ANYV_NORMAL, ANYV_VERBOSE };
enum anyv_link_layer { ANYV_LINK_ROCE, ANYV_LINK_IB };

struct anyv_settings {
	char fabric[PATH_MAX]; /* absolute */
	enum anyv_memory_path memory;
	enum anyv_verbosity verbosity;
	enum anyv_link_layer link_layer;
	unsigned devices;
	char net[64];	 /* an interface or an address; empty if the wire is off */
	char error[512]; /* why the environment is unusable; empty if it is fine */
};

/* Read from the environment on the first call. Never NULL; any thread. */
const struct anyv_settings *anyv_settings(void);
