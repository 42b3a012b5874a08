#include "ulp/rsocket/wire.h"

#include "base/util.h"

#include <endian.h>

enum {
	VERSION = 1,
	FLAG_BIG_ENDIAN = 1 << 0,
	FLAG_MAPPINGS = 1 << 1,
	/* Above this, a hello's low seven bits count mappings in steps. */
	EXACT_MAPPINGS = 128,
	MAPPING_STEP = 256,
	UDP_TAG = 0x55555555,
	QPN_MASK = 0xffffff,
};

struct hello {
	uint8_t version, flags;
	uint16_t credits;
	uint8_t reserved[3], mappings;
	struct anyv_rs_span table, first;
};

struct udp_header {
	uint32_t tag;
	uint8_t ip_version, kind, size, reserved;
	uint32_t qpn;
	uint8_t address[16];
};

struct ud_header {
	uint8_t ip_version, size;
	in_port_t port;
	uint32_t ipv4_or_flow;
	struct in6_addr ipv6;
};

enum {
	UDP_IPV4_SIZE = offsetof(struct udp_header, address) + sizeof(struct in_addr),
	UD_IPV4_SIZE = offsetof(struct ud_header, ipv6),
};

_Static_assert(sizeof(struct hello) == ANYV_RS_HELLO_SIZE, "no padding");
_Static_assert(sizeof(struct anyv_rs_span) == ANYV_RS_SPAN_SIZE, "no padding");
_Static_assert(sizeof(struct anyv_rs_mapping) == ANYV_RS_MAPPING_SIZE, "no padding");
_Static_assert(sizeof(struct udp_header) == ANYV_RS_MAX_HEADER_SIZE, "no padding");

struct anyv_rs_span anyv_rs_span_order(struct anyv_rs_span span, bool big_endian)
{
	if (big_endian)
		return (struct anyv_rs_span){ htobe64(span.address), htobe32(span.key),
					      htobe32(span.length) };
	return (struct anyv_rs_span){ htole64(span.address), htole32(span.key),
				      htole32(span.length) };
}

struct anyv_rs_mapping anyv_rs_mapping_order(struct anyv_rs_mapping mapping, bool big_endian)
{
	return (struct anyv_rs_mapping){
		.offset = big_endian ? htobe64(mapping.offset) : htole64(mapping.offset),
		.span = anyv_rs_span_order(mapping.span, big_endian),
	};
}

uint32_t anyv_rs_round_mappings(uint32_t wanted)
{
	return wanted <= EXACT_MAPPINGS ? wanted : (uint32_t)anyv_align_up(wanted, MAPPING_STEP);
}

void anyv_rs_hello_encode(const struct anyv_rs_hello *hello, uint8_t bytes[ANYV_RS_HELLO_SIZE])
{
	struct hello wire = {
		.version = VERSION,
		.flags = FLAG_MAPPINGS | (hello->big_endian ? FLAG_BIG_ENDIAN : 0),
		.credits = htobe16(hello->credits),
		.mappings = (uint8_t)(hello->mappings <= EXACT_MAPPINGS
					      ? hello->mappings
					      : EXACT_MAPPINGS + hello->mappings / MAPPING_STEP),
		.table = anyv_rs_span_order(hello->table, true),
		.first = anyv_rs_span_order(hello->first, true),
	};

	memcpy(bytes, &wire, sizeof(wire));
}

const char *anyv_rs_hello_parse(const uint8_t *bytes, size_t length, struct anyv_rs_hello *hello)
{
	struct hello wire;

	if (length < sizeof(wire))
		return "its private data is shorter than 40 bytes";
	memcpy(&wire, bytes, sizeof(wire));
	*hello = (struct anyv_rs_hello){
		.big_endian = wire.flags & FLAG_BIG_ENDIAN,
		.credits = be16toh(wire.credits),
		.table = anyv_rs_span_order(wire.table, true),
		.first = anyv_rs_span_order(wire.first, true),
	};
	if (wire.flags & FLAG_MAPPINGS)
		hello->mappings =
			wire.mappings <= EXACT_MAPPINGS
				? wire.mappings
				: (wire.mappings - EXACT_MAPPINGS) * (uint32_t)MAPPING_STEP;
	if (wire.version != VERSION)
		return "its version is not 1";
	if (!hello->credits)
		return "it grants no credit";
	if (hello->table.length < 2)
		return "its table has fewer than two entries";
	return hello->first.length ? NULL : "its first buffer is empty";
}

size_t anyv_rs_largest_payload(sa_family_t family)
{
	return ANYV_RS_PACKET_SIZE -
	       (family == AF_INET ? UDP_IPV4_SIZE : sizeof(struct udp_header));
}

uint8_t anyv_rs_udp_encode(const struct anyv_rs_header *header, uint8_t *bytes)
{
	bool ipv4 = header->source.any.sa_family == AF_INET;
	struct udp_header wire = {
		.tag = htobe32(UDP_TAG),
		.ip_version = ipv4 ? 4 : 6,
		.kind = header->answer ? ANYV_RS_CONTROL : ANYV_RS_DATA,
		.size = ipv4 ? UDP_IPV4_SIZE : sizeof(wire),
		.qpn = htobe32(header->qpn),
	};

	if (ipv4)
		memcpy(wire.address, &header->source.v4.sin_addr, sizeof(struct in_addr));
	else
		memcpy(wire.address, &header->source.v6.sin6_addr, sizeof(struct in6_addr));
	memcpy(bytes, &wire, wire.size);
	return wire.size;
}

uint8_t anyv_rs_ud_encode(const union anyv_sockaddr *source, uint8_t *bytes)
{
	struct ud_header wire;

	if (source->any.sa_family == AF_INET)
		wire = (struct ud_header){ .ip_version = 4,
					   .size = UD_IPV4_SIZE,
					   .port = source->v4.sin_port,
					   .ipv4_or_flow = source->v4.sin_addr.s_addr };
	else
		wire = (struct ud_header){ 6, sizeof(wire), source->v6.sin6_port,
					   source->v6.sin6_flowinfo, source->v6.sin6_addr };
	memcpy(bytes, &wire, wire.size);
	return wire.size;
}

static const char *check_size(uint8_t ip_version, size_t size, size_t of_ipv4, size_t of_ipv6,
			      size_t length)
{
	if (ip_version != 4 && ip_version != 6)
		return "its IP version is neither 4 nor 6";
	if (size != (ip_version == 4 ? of_ipv4 : of_ipv6))
		return "its header's length does not fit its IP version";
	return length < size ? "it is shorter than its header" : NULL;
}

const char *anyv_rs_udp_parse(const uint8_t *bytes, size_t length, struct anyv_rs_header *header)
{
	struct udp_header wire = { 0 };

	memcpy(&wire, bytes, ANYV_MIN(length, sizeof(wire)));
	*header = (struct anyv_rs_header){ .qpn = be32toh(wire.qpn) & QPN_MASK,
					   .answer = wire.kind == ANYV_RS_CONTROL,
					   .size = wire.size };
	header->source.any.sa_family = wire.ip_version == 4 ? AF_INET : AF_INET6;
	if (wire.ip_version == 4)
		memcpy(&header->source.v4.sin_addr, wire.address, sizeof(struct in_addr));
	else
		memcpy(&header->source.v6.sin6_addr, wire.address, sizeof(struct in6_addr));
	if (wire.tag != htobe32(UDP_TAG))
		return "it lacks rsocket's tag";
	if (wire.kind != ANYV_RS_DATA && wire.kind != ANYV_RS_CONTROL)
		return "it is neither data nor an answer";
	return check_size(wire.ip_version, wire.size, UDP_IPV4_SIZE, sizeof(wire), length);
}

const char *anyv_rs_ud_parse(const uint8_t *bytes, size_t length, struct anyv_rs_header *header)
{
	struct ud_header wire = { 0 };

	memcpy(&wire, bytes, ANYV_MIN(length, sizeof(wire)));
	*header = (struct anyv_rs_header){ .size = wire.size };
	if (wire.ip_version == 4)
		header->source.v4 = (struct sockaddr_in){ .sin_family = AF_INET,
							  .sin_port = wire.port,
							  .sin_addr = { wire.ipv4_or_flow } };
	else
		header->source.v6 = (struct sockaddr_in6){ .sin6_family = AF_INET6,
							   .sin6_port = wire.port,
							   .sin6_flowinfo = wire.ipv4_or_flow,
							   .sin6_addr = wire.ipv6 };
	return check_size(wire.ip_version, wire.size, UD_IPV4_SIZE, sizeof(wire), length);
}
