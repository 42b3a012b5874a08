/* The invariant CRC. It covers the IP and UDP headers, which a UDP socket neither takes nor gives,
 * so they are rebuilt here. Any thread. */
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* What the ICRC covers of those headers. IPv4 addresses are mapped, and don't-fragment is set. */
struct anyv_envelope {
	union ibv_gid source, destination;
	uint16_t source_port;
	uint16_t id; /* IPv4's identification */
};

/* The CRC up to `end`, which is past the BTH, for a UDP payload of `size` bytes with its ICRC.
 * anyv_crc32() adds what lies elsewhere. */
uint32_t anyv_icrc_begin(const struct anyv_envelope *envelope, const uint8_t *bth,
			 const uint8_t *end, size_t size);
void anyv_icrc_store(uint32_t crc, uint8_t *trailer);

/* Checks a UDP payload that anyv_packet_decode() accepted. An IPv4 packet passes if any
 * identification makes it right. `envelope->id` is a guess, which saves work when it is right, and
 * is corrected. */
bool anyv_icrc_verify(struct anyv_envelope *envelope, const uint8_t *bytes, size_t size);
