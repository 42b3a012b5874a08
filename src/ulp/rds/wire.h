/* RDS over InfiniBand, version 3.1, as bytes: the header of a fragment, and the CM's private data.
 * Decoders return NULL, or the rule that the bytes break. */
#pragma once

#include <netinet/in.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
	ANYV_RDS_CM_PORT = 18634,
	ANYV_RDS_CM_PORT_IPV6 = 16385,
	ANYV_RDS_HEADER_SIZE = 48,
	ANYV_RDS_FRAGMENT_SIZE = 4096,
	ANYV_RDS_MAX_HELLO_SIZE = 56,
	ANYV_RDS_MAX_MESSAGE = 1 << 20,
	ANYV_RDS_PORTS = 1 << 16,
	ANYV_RDS_MAP_SIZE = ANYV_RDS_PORTS / 8, /* a bit for each port, lowest first */
	ANYV_RDS_PING_PORT = 0,
	ANYV_RDS_RESERVED_PORT = 1,
};

enum anyv_rds_flag {
	ANYV_RDS_MAP = 1 << 0,
	ANYV_RDS_ACK_REQUIRED = 1 << 1,
	ANYV_RDS_RETRANSMITTED = 1 << 2,
};

/* What every fragment of a message repeats. */
struct anyv_rds_envelope {
	uint64_t sequence;
	uint64_t cookie; /* of a region that the sender offers, or 0 */
	uint32_t length;
	uint32_t used_key; /* of the receiver's region, if `used` */
	uint16_t source, destination;
	uint8_t flags;
	bool used; /* an RDMA operation came first; never with a cookie */
};

/* Leaves a message that only takes its number, and is acknowledged. */
static inline void anyv_rds_readdress_to_nobody(struct anyv_rds_envelope *envelope)
{
	envelope->length = 0;
	envelope->source = envelope->destination = ANYV_RDS_RESERVED_PORT;
}

struct anyv_rds_header {
	struct anyv_rds_envelope envelope;
	uint64_t ack;
	uint8_t credits;
};

void anyv_rds_header_encode(const struct anyv_rds_header *header, uint8_t *bytes);
const char *anyv_rds_header_decode(struct anyv_rds_header *header, const uint8_t *bytes,
				   size_t size);

/* IPv4 addresses are mapped, here and throughout. */
struct anyv_rds_hello {
	struct in6_addr sender, receiver;
	uint64_t ack;
	uint32_t credits; /* 0 declines flow control */
};

/* Returns the size. */
uint8_t anyv_rds_hello_encode(const struct anyv_rds_hello *hello, uint8_t *bytes);
const char *anyv_rds_hello_decode(struct anyv_rds_hello *hello, bool ipv6, const uint8_t *bytes,
				  size_t size);
