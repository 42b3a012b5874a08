/* The counters of moved TCP, whose processes need not be members of the fabric. One file there has
 * a record for each, which is live while its TCP thread holds a POSIX lock on it. */
#pragma once

#include "observe/rule.h"

#include <fcntl.h>

/* A new layout needs a new name. */
#define ANYV_TCP_METERS_FILE "sockets-meters"

struct anyv_tcp_meters {
	uint64_t connections, bytes_sent, bytes_received;
	int64_t pid; /* as the process itself sees it */
	char name[ANYV_PROCESS_NAME_SIZE];
};

static inline struct flock anyv_tcp_meters_lock(off_t offset)
{
	return (struct flock){ .l_type = F_WRLCK, .l_start = offset, .l_len = 1 };
}
