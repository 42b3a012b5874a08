/* The bytes of a RoCEv2 packet, from the BTH to the padding. No state; any thread. */
#pragma once

#include "transport/packet.h"

#include <stddef.h>

#define ANYV_ROCE_PORT 4791
#define ANYV_BTH_SIZE 12
#define ANYV_BTH_QPN_OFFSET 4 /* of the word whose low 24 bits are the destination QP */
#define ANYV_ICRC_SIZE 4
#define ANYV_MAX_HEADERS 44 /* an XRC atomic */
#define ANYV_MAX_PACKET (ANYV_MAX_HEADERS + ANYV_MAX_PAYLOAD + ANYV_ICRC_SIZE)

/* The BTH and all that follows it before the payload. */
size_t anyv_headers_size(uint32_t traits);

static inline unsigned anyv_padding(uint32_t payload_length)
{
	return -payload_length & 3;
}

/* From the BTH to the end of the ICRC. */
static inline size_t anyv_packet_size(const struct anyv_packet *packet)
{
	return anyv_headers_size(anyv_opcode_traits(packet->opcode)) + packet->length +
	       anyv_padding(packet->length) + ANYV_ICRC_SIZE;
}

/* Writes the headers, and returns their size. Payload, padding and ICRC are the caller's. */
size_t anyv_packet_encode(const struct anyv_packet *packet, uint8_t *headers);

/* Reads an untrusted UDP payload, without checking the ICRC that ends it. Returns NULL, or the
 * rule that the bytes break. `payload` points into `bytes`. */
const char *anyv_packet_decode(const uint8_t *bytes, size_t size, struct anyv_packet *packet,
			       const uint8_t **payload);
