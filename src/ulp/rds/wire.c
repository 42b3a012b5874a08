#include "ulp/rds/wire.h"

#include "base/checksum.h"
#include "base/sockaddr.h"

#include <endian.h>
#include <string.h>

enum extension { END, VERSION, USED_KEY, OFFERED_REGION };

struct __attribute__((packed)) header {
	uint64_t sequence, ack;
	uint32_t length;
	uint16_t source, destination;
	uint8_t flags, credits, padding[4];
	uint16_t checksum;
	uint8_t extensions[16];
};

/* Follows the two addresses. */
struct __attribute__((packed)) terms {
	uint8_t major, minor;
	uint16_t minors;
	uint8_t tos, reserved[3];
	uint64_t ack;
	uint32_t credits, padding;
};

_Static_assert(sizeof(struct header) == ANYV_RDS_HEADER_SIZE, "layout");
_Static_assert(32 + sizeof(struct terms) == ANYV_RDS_MAX_HELLO_SIZE, "layout");

void anyv_rds_header_encode(const struct anyv_rds_header *header, uint8_t *bytes)
{
	const struct anyv_rds_envelope *envelope = &header->envelope;
	struct header raw = {
		.sequence = htobe64(envelope->sequence),
		.ack = htobe64(header->ack),
		.length = htobe32(envelope->length),
		.source = htobe16(envelope->source),
		.destination = htobe16(envelope->destination),
		.flags = envelope->flags,
		.credits = header->credits,
	};

	if (envelope->used) {
		uint32_t key = htobe32(envelope->used_key);

		raw.extensions[0] = USED_KEY;
		memcpy(raw.extensions + 1, &key, sizeof(key));
	} else if (envelope->cookie) {
		uint32_t key_and_offset[] = { htobe32((uint32_t)envelope->cookie),
					      htobe32((uint32_t)(envelope->cookie >> 32)) };

		raw.extensions[0] = OFFERED_REGION;
		memcpy(raw.extensions + 1, key_and_offset, sizeof(key_and_offset));
	}
	raw.checksum = anyv_checksum(&raw, sizeof(raw));
	memcpy(bytes, &raw, sizeof(raw));
}

/* Linux reads up to the first extension that it does not know, and writes at most one. */
static void decode_extension(struct anyv_rds_envelope *envelope, const uint8_t *extension)
{
	uint32_t words[2];

	memcpy(words, extension + 1, sizeof(words));
	if (*extension == USED_KEY) {
		envelope->used = true;
		envelope->used_key = be32toh(words[0]);
	} else if (*extension == OFFERED_REGION) {
		envelope->cookie = be32toh(words[0]) | (uint64_t)be32toh(words[1]) << 32;
	}
}

const char *anyv_rds_header_decode(struct anyv_rds_header *header, const uint8_t *bytes,
				   size_t size)
{
	struct header raw;

	if (size < sizeof(raw))
		return "a fragment is shorter than its header";
	memcpy(&raw, bytes, sizeof(raw));
	if (raw.checksum && anyv_checksum(&raw, sizeof(raw)))
		return "a header's checksum is wrong";
	*header = (struct anyv_rds_header){
		.envelope = { .sequence = be64toh(raw.sequence),
			      .length = be32toh(raw.length),
			      .source = be16toh(raw.source),
			      .destination = be16toh(raw.destination),
			      .flags = raw.flags },
		.ack = be64toh(raw.ack),
		.credits = raw.credits,
	};
	decode_extension(&header->envelope, raw.extensions);
	return NULL;
}

uint8_t anyv_rds_hello_encode(const struct anyv_rds_hello *hello, uint8_t *bytes)
{
	size_t width = IN6_IS_ADDR_V4MAPPED(&hello->sender) ? 4 : 16;
	struct terms terms = {
		.major = 3,
		.minor = 1,
		.minors = htobe16(3),
		.ack = htobe64(hello->ack),
		.credits = htobe32(hello->credits),
	};

	memcpy(bytes, hello->sender.s6_addr + 16 - width, width);
	memcpy(bytes + width, hello->receiver.s6_addr + 16 - width, width);
	memcpy(bytes + 2 * width, &terms, sizeof(terms));
	return (uint8_t)(2 * width + sizeof(terms));
}

const char *anyv_rds_hello_decode(struct anyv_rds_hello *hello, bool ipv6, const uint8_t *bytes,
				  size_t size)
{
	const struct in6_addr mapped = anyv_ipv4_mapped(&(in_addr_t){ 0 });
	size_t width = ipv6 ? 16 : 4;
	struct terms terms;

	if (size < 2 * width + sizeof(terms))
		return "its private data is too short";
	memcpy(&terms, bytes + 2 * width, sizeof(terms));
	/* Version 4 adds only the TOS, and its speakers take 3.1 for an answer. */
	if (terms.major != 4 && (terms.major != 3 || terms.minor != 1))
		return "its version is neither 3.1 nor 4";
	if (terms.tos)
		return "its TOS is not 0";
	*hello = (struct anyv_rds_hello){ mapped, mapped, be64toh(terms.ack),
					  be32toh(terms.credits) };
	memcpy(hello->sender.s6_addr + 16 - width, bytes, width);
	memcpy(hello->receiver.s6_addr + 16 - width, bytes + width, width);
	if (ipv6 && IN6_IS_ADDR_V4MAPPED(&hello->sender))
		return "its address is IPv4, on the port for IPv6";
	return NULL;
}
