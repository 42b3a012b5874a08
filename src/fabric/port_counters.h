/* What the blocks of fabric/counters.h add up to, for whoever looks, member or not. */
#pragma once

#include "fabric/counters.h"
#include "fabric/member.h"

#define ANYV_QUOTE(text) #text
#define ANYV_COUNTS_FILE_OF(version) "counters." ANYV_QUOTE(version)
#define ANYV_COUNTS_FILE ANYV_COUNTS_FILE_OF(ANYV_FABRIC_VERSION)

struct anyv_port_counters {
	struct anyv_direction {
		uint64_t packets, bytes;		/* of payload */
	} sent, received, frames_sent, frames_received; /* a raw frame is all payload */
	uint64_t served[ANYV_REQUEST_LOCAL];		/* requests, by kind */
	uint64_t incidents[ANYV_INCIDENT_COUNT], outages;
};

/* `members_fd` is the fabric's ANYV_MEMBERS_DIRECTORY. 0 or -errno. */
int anyv_port_counters_read(int members_fd, unsigned port, struct anyv_port_counters *sum);
