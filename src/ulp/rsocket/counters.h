/* The process's totals, which `anyverbs ps` shows. Hold the sockets' lock. */
#pragma once

#include "observe/meters.h"

enum anyv_rs_counter {
	ANYV_RS_CONNECTIONS,
	ANYV_RS_SENT_BYTES,
	ANYV_RS_RECEIVED_BYTES,
	ANYV_RS_MAPPED_BYTES,
	ANYV_RS_CREDIT_UPDATES,
	ANYV_RS_KEEPALIVES,
	ANYV_RS_UD_SENT,
	ANYV_RS_UDP_SENT,
	ANYV_RS_DATAGRAMS_RECEIVED,
	ANYV_RS_PROTOCOL_ERRORS,
	ANYV_RS_COUNTERS
};

extern anyv_meter anyv_rs_counters[ANYV_RS_COUNTERS];

void anyv_rs_publish_counters(void);

static inline void anyv_rs_count(enum anyv_rs_counter counter, uint64_t amount)
{
	anyv_meter_add(&anyv_rs_counters[counter], amount);
}
