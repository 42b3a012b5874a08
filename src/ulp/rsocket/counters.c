#include "ulp/rsocket/counters.h"

anyv_meter anyv_rs_counters[ANYV_RS_COUNTERS];

void anyv_rs_publish_counters(void)
{
	static const char *const labels[ANYV_RS_COUNTERS] = {
		[ANYV_RS_CONNECTIONS] = "connections",
		[ANYV_RS_SENT_BYTES] = "sent_bytes",
		[ANYV_RS_RECEIVED_BYTES] = "received_bytes",
		[ANYV_RS_MAPPED_BYTES] = "iowrite_bytes",
		[ANYV_RS_CREDIT_UPDATES] = "credit_updates",
		[ANYV_RS_KEEPALIVES] = "keepalives",
		[ANYV_RS_UD_SENT] = "datagrams_sent_ud",
		[ANYV_RS_UDP_SENT] = "datagrams_sent_udp",
		[ANYV_RS_DATAGRAMS_RECEIVED] = "datagrams_received",
		[ANYV_RS_PROTOCOL_ERRORS] = "protocol_errors",
	};
	static struct anyv_meters meters = { .name = "rsocket",
					     .labels = labels,
					     .values = anyv_rs_counters,
					     .count = ANYV_RS_COUNTERS };
	static bool published;

	if (!published)
		anyv_meters_publish(&meters);
	published = true;
}
