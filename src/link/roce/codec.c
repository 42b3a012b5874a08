#include "link/roce/codec.h"

#include <endian.h>
#include <string.h>

/* The BTH's three words. */
#define OPCODE_SHIFT 24
#define SOLICITED_BIT (1U << 23)
#define PADDING_SHIFT 20
#define VERSION_BITS (0xfU << 16)
#define BECN_BIT (1U << 30)
#define ACK_REQUEST_BIT (1U << 31)

#define LOW_24 0xffffffU
#define CNP_RESERVED_SIZE 16

size_t anyv_headers_size(uint32_t traits)
{
	size_t size = ANYV_BTH_SIZE;

	size += traits & ANYV_HAS_DETH ? 8 : 0;
	size += traits & ANYV_HAS_XRCETH ? 4 : 0;
	size += traits & ANYV_HAS_RETH ? 16 : 0;
	size += traits & ANYV_HAS_ATOMICETH ? 28 : 0;
	size += traits & ANYV_HAS_AETH ? 4 : 0;
	size += traits & ANYV_HAS_ATOMICACKETH ? 8 : 0;
	size += traits & (ANYV_HAS_IMM | ANYV_HAS_IETH) ? 4 : 0;
	size += traits & ANYV_IS_CNP ? CNP_RESERVED_SIZE : 0;
	return size;
}

static void put32(uint8_t **cursor, uint32_t value)
{
	value = htobe32(value);
	memcpy(*cursor, &value, sizeof(value));
	*cursor += sizeof(value);
}

static void put64(uint8_t **cursor, uint64_t value)
{
	put32(cursor, (uint32_t)(value >> 32));
	put32(cursor, (uint32_t)value);
}

static uint32_t take32(const uint8_t **cursor)
{
	uint32_t value;

	memcpy(&value, *cursor, sizeof(value));
	*cursor += sizeof(value);
	return be32toh(value);
}

static uint64_t take64(const uint8_t **cursor)
{
	uint64_t high = take32(cursor);

	return high << 32 | take32(cursor);
}

size_t anyv_packet_encode(const struct anyv_packet *packet, uint8_t *headers)
{
	uint32_t traits = anyv_opcode_traits(packet->opcode);
	uint8_t *cursor = headers;

	put32(&cursor, (uint32_t)packet->opcode << OPCODE_SHIFT |
			       (packet->flags & ANYV_SOLICITED ? SOLICITED_BIT : 0) |
			       anyv_padding(packet->length) << PADDING_SHIFT | packet->pkey);
	put32(&cursor, (traits & ANYV_IS_CNP ? BECN_BIT : 0) | (packet->dest_qpn & LOW_24));
	put32(&cursor,
	      (packet->flags & ANYV_ACK_REQUEST ? ACK_REQUEST_BIT : 0) | (packet->psn & LOW_24));

	if (traits & ANYV_HAS_DETH) {
		put32(&cursor, packet->qkey);
		put32(&cursor, packet->src_qpn & LOW_24);
	}
	if (traits & ANYV_HAS_XRCETH)
		put32(&cursor, packet->srqn & LOW_24);
	if (traits & (ANYV_HAS_RETH | ANYV_HAS_ATOMICETH)) {
		put64(&cursor, packet->address);
		put32(&cursor, packet->rkey);
	}
	if (traits & ANYV_HAS_RETH)
		put32(&cursor, packet->dma_length);
	if (traits & ANYV_HAS_ATOMICETH) {
		put64(&cursor, packet->operand);
		put64(&cursor, packet->compare);
	}
	if (traits & ANYV_HAS_AETH)
		put32(&cursor, (uint32_t)packet->syndrome << 24 | (packet->msn & LOW_24));
	if (traits & ANYV_HAS_ATOMICACKETH)
		put64(&cursor, packet->operand);
	if (traits & ANYV_HAS_IMM)
		put32(&cursor, be32toh(packet->immediate));
	if (traits & ANYV_HAS_IETH)
		put32(&cursor, packet->rkey);
	if (traits & ANYV_IS_CNP) {
		memset(cursor, 0, CNP_RESERVED_SIZE);
		cursor += CNP_RESERVED_SIZE;
	}
	return (size_t)(cursor - headers);
}

static void decode_extensions(const uint8_t *cursor, uint32_t traits, struct anyv_packet *packet)
{
	if (traits & ANYV_HAS_DETH) {
		packet->qkey = take32(&cursor);
		packet->src_qpn = take32(&cursor) & LOW_24;
	}
	if (traits & ANYV_HAS_XRCETH)
		packet->srqn = take32(&cursor) & LOW_24;
	if (traits & (ANYV_HAS_RETH | ANYV_HAS_ATOMICETH)) {
		packet->address = take64(&cursor);
		packet->rkey = take32(&cursor);
	}
	if (traits & ANYV_HAS_RETH)
		packet->dma_length = take32(&cursor);
	if (traits & ANYV_HAS_ATOMICETH) {
		packet->operand = take64(&cursor);
		packet->compare = take64(&cursor);
	}
	if (traits & ANYV_HAS_AETH) {
		uint32_t word = take32(&cursor);

		packet->syndrome = (uint8_t)(word >> 24);
		packet->msn = word & LOW_24;
	}
	if (traits & ANYV_HAS_ATOMICACKETH)
		packet->operand = take64(&cursor);
	if (traits & ANYV_HAS_IMM)
		packet->immediate = htobe32(take32(&cursor));
	if (traits & ANYV_HAS_IETH)
		packet->rkey = take32(&cursor);
}

/* Whether a length suits the QP's path MTU, or the RETH, is left to the transport: it must NAK. */
const char *anyv_packet_decode(const uint8_t *bytes, size_t size, struct anyv_packet *packet,
			       const uint8_t **payload)
{
	const uint8_t *cursor = bytes;

	if (size < ANYV_BTH_SIZE + ANYV_ICRC_SIZE)
		return "it is shorter than a BTH and an ICRC";
	if (size % 4)
		return "its length is not a multiple of 4";

	uint32_t first = take32(&cursor);
	uint32_t second = take32(&cursor);
	uint32_t third = take32(&cursor);
	uint8_t opcode = (uint8_t)(first >> OPCODE_SHIFT);
	uint32_t traits = anyv_opcode_traits(opcode);
	size_t headers = anyv_headers_size(traits);
	size_t overhead = headers + (first >> PADDING_SHIFT & 3) + ANYV_ICRC_SIZE;

	if (first & VERSION_BITS)
		return "its transport version is not 0";
	if (!traits)
		return "its opcode is unknown";
	if (size < overhead)
		return "it is shorter than its headers and padding";
	if (!(traits & ANYV_HAS_PAYLOAD) && size != headers + ANYV_ICRC_SIZE)
		return "it has a payload, and its opcode takes none";
	if (size - overhead > ANYV_MAX_PAYLOAD)
		return "its payload is longer than the largest MTU";

	memset(packet, 0, sizeof(*packet));
	packet->opcode = opcode;
	packet->flags = (uint8_t)((first & SOLICITED_BIT ? ANYV_SOLICITED : 0) |
				  (third & ACK_REQUEST_BIT ? ANYV_ACK_REQUEST : 0));
	packet->pkey = (uint16_t)first;
	packet->dest_qpn = second & LOW_24;
	packet->psn = third & LOW_24;
	packet->length = (uint32_t)(size - overhead);
	decode_extensions(cursor, traits, packet);
	*payload = bytes + headers;
	return NULL;
}
