#include "cm/mad.h"

#include "base/util.h"
#include "fabric/identity.h"

#include <string.h>

#define HEADER_SIZE 24
#define REQ_LOCAL_GID (HEADER_SIZE + 56)
#define REQ_REMOTE_GID (HEADER_SIZE + 72)

/* Base version 1, the CM class, class version 2, the Send method. */
static const uint8_t signature[] = { 1, 7, 2, 3 };

/* `width` bits from `first_bit`, most significant first, are the member's bits from `shift` up. */
struct field {
	uint16_t member, first_bit;
	uint8_t width, shift;
};

#define PART(name, byte, bit, width, shift) \
	{ \
		offsetof(struct anyv_cm_message, name), (byte)*8 + (bit), width, shift \
	}
#define FIELD(name, byte, bit, width) PART(name, byte, bit, width, 0)
#define IDS FIELD(local_id, 0, 0, 32), FIELD(remote_id, 4, 0, 32)

static const struct field header_fields[] = {
	FIELD(transaction, 8, 0, 64),
	FIELD(kind, 16, 0, 16),
	FIELD(forwarded, 19, 7, 1),
	FIELD(ece_options, 20, 0, 32),
};

static const struct field req_fields[] = {
	FIELD(local_id, 0, 0, 32),
	FIELD(ece_vendor, 5, 0, 24),
	FIELD(service, 8, 0, 64),
	FIELD(guid, 16, 0, 64),
	FIELD(qkey, 28, 0, 32),
	FIELD(qpn, 32, 0, 24),
	FIELD(responder_resources, 35, 0, 8),
	FIELD(initiator_depth, 39, 0, 8),
	FIELD(remote_cm_timeout, 43, 0, 5),
	FIELD(transport, 43, 5, 2),
	FIELD(flow_control, 43, 7, 1),
	FIELD(psn, 44, 0, 24),
	FIELD(local_cm_timeout, 47, 0, 5),
	FIELD(retry_count, 47, 5, 3),
	FIELD(pkey, 48, 0, 16),
	FIELD(mtu, 50, 0, 4),
	FIELD(rnr_retry_count, 50, 5, 3),
	FIELD(cm_retries, 51, 0, 4),
	FIELD(srq, 51, 4, 1),
	FIELD(extended_transport, 51, 5, 3),
	FIELD(local_lid, 52, 0, 16),
	FIELD(remote_lid, 54, 0, 16),
	FIELD(flow_label, 88, 0, 20),
	FIELD(rate, 91, 2, 6),
	FIELD(traffic_class, 92, 0, 8),
	FIELD(hop_limit, 93, 0, 8),
	FIELD(sl, 94, 0, 4),
	FIELD(subnet_local, 94, 4, 1),
	FIELD(ack_timeout, 95, 0, 5),
};

static const struct field mra_fields[] = {
	IDS,
	FIELD(subject, 8, 0, 2),
	FIELD(service_timeout, 9, 0, 5),
};

static const struct field rej_fields[] = {
	IDS,
	FIELD(subject, 8, 0, 2),
	FIELD(info_length, 9, 0, 7),
	FIELD(reason, 10, 0, 16),
	FIELD(guid, 12, 0, 64),
};

static const struct field rep_fields[] = {
	IDS,
	FIELD(qkey, 8, 0, 32),
	FIELD(qpn, 12, 0, 24),
	PART(ece_vendor, 15, 0, 8, 16),
	FIELD(eecn, 16, 0, 24),
	PART(ece_vendor, 19, 0, 8, 8),
	FIELD(psn, 20, 0, 24),
	PART(ece_vendor, 23, 0, 8, 0),
	FIELD(responder_resources, 24, 0, 8),
	FIELD(initiator_depth, 25, 0, 8),
	FIELD(ack_delay, 26, 0, 5),
	FIELD(flow_control, 26, 7, 1),
	FIELD(rnr_retry_count, 27, 0, 3),
	FIELD(srq, 27, 3, 1),
	FIELD(mtu, 27, 4, 4), /* reserved, and used only within the fabric */
	FIELD(guid, 28, 0, 64),
};

static const struct field id_fields[] = { IDS };
static const struct field dreq_fields[] = { IDS, FIELD(qpn, 8, 0, 24) };

static const struct field sidr_req_fields[] = {
	FIELD(local_id, 0, 0, 32),
	FIELD(pkey, 4, 0, 16),
	FIELD(service, 8, 0, 64),
};

static const struct field sidr_rep_fields[] = {
	FIELD(remote_id, 0, 0, 32), FIELD(reason, 4, 0, 8),	   PART(ece_vendor, 6, 0, 16, 8),
	FIELD(qpn, 8, 0, 24),	    PART(ece_vendor, 11, 0, 8, 0), FIELD(service, 12, 0, 64),
	FIELD(qkey, 20, 0, 32),
};

/* Private data ends the datagram. */
static const struct layout {
	const struct field *fields;
	uint8_t count, private_size;
} layouts[] = {
	[ANYV_CM_REQ] = { req_fields, ANYV_COUNT(req_fields), 92 },
	[ANYV_CM_MRA] = { mra_fields, ANYV_COUNT(mra_fields), 222 },
	[ANYV_CM_REJ] = { rej_fields, ANYV_COUNT(rej_fields), 148 },
	[ANYV_CM_REP] = { rep_fields, ANYV_COUNT(rep_fields), 196 },
	[ANYV_CM_RTU] = { id_fields, ANYV_COUNT(id_fields), 224 },
	[ANYV_CM_DREQ] = { dreq_fields, ANYV_COUNT(dreq_fields), 220 },
	[ANYV_CM_DREP] = { id_fields, ANYV_COUNT(id_fields), 224 },
	[ANYV_CM_SIDR_REQ] = { sidr_req_fields, ANYV_COUNT(sidr_req_fields), 216 },
	[ANYV_CM_SIDR_REP] = { sidr_rep_fields, ANYV_COUNT(sidr_rep_fields), 136 },
};

/* No field spans more than eight bytes. */
static void read_fields(const uint8_t *bytes, const struct field *fields, size_t count,
			struct anyv_cm_message *message)
{
	for (const struct field *field = fields; field < fields + count; field++) {
		uint64_t *member = (void *)((char *)message + field->member);
		unsigned end = field->first_bit + field->width;
		uint64_t value = bytes[field->first_bit / 8] & 0xffU >> field->first_bit % 8;

		for (unsigned i = field->first_bit / 8U + 1; i * 8 < end; i++)
			value = value << 8 | bytes[i];
		*member |= value >> -end % 8 << field->shift;
	}
}

static void write_fields(const struct anyv_cm_message *message, const struct field *fields,
			 size_t count, uint8_t *bytes)
{
	for (const struct field *field = fields; field < fields + count; field++) {
		const uint64_t *member = (const void *)((const char *)message + field->member);
		unsigned end = field->first_bit + field->width;
		uint64_t value = (*member >> field->shift & UINT64_MAX >> (64 - field->width))
				 << -end % 8;

		for (unsigned i = (end + 7) / 8; i-- > field->first_bit / 8U; value >>= 8)
			bytes[i] |= (uint8_t)value;
	}
}

bool anyv_cm_decode(const uint8_t mad[ANYV_MAD_SIZE], struct anyv_cm_message *message)
{
	const struct layout *layout;

	memset(message, 0, sizeof(*message));
	read_fields(mad, header_fields, ANYV_COUNT(header_fields), message);
	if (memcmp(mad, signature, sizeof(signature)) != 0 || message->kind < ANYV_CM_REQ ||
	    message->kind > ANYV_CM_SIDR_REP)
		return false;
	layout = &layouts[message->kind];
	read_fields(mad + HEADER_SIZE, layout->fields, layout->count, message);
	if (message->kind == ANYV_CM_REQ) {
		memcpy(&message->local_gid, mad + REQ_LOCAL_GID, sizeof(union ibv_gid));
		memcpy(&message->remote_gid, mad + REQ_REMOTE_GID, sizeof(union ibv_gid));
	}
	memcpy(message->private_data, mad + ANYV_MAD_SIZE - layout->private_size,
	       layout->private_size);
	return true;
}

void anyv_cm_encode(const struct anyv_cm_message *message, uint8_t mad[ANYV_MAD_SIZE])
{
	const struct layout *layout = &layouts[message->kind];

	memset(mad, 0, ANYV_MAD_SIZE);
	memcpy(mad, signature, sizeof(signature));
	write_fields(message, header_fields, ANYV_COUNT(header_fields), mad);
	write_fields(message, layout->fields, layout->count, mad + HEADER_SIZE);
	if (message->kind == ANYV_CM_REQ) {
		memcpy(mad + REQ_LOCAL_GID, &message->local_gid, sizeof(union ibv_gid));
		memcpy(mad + REQ_REMOTE_GID, &message->remote_gid, sizeof(union ibv_gid));
	}
	memcpy(mad + ANYV_MAD_SIZE - layout->private_size, message->private_data,
	       layout->private_size);
}

uint8_t anyv_cm_private_size(uint64_t kind)
{
	return layouts[kind].private_size;
}

/* The header is: version 0, the IP version in a high nibble, the source port, then the source and
 * the destination in 16 bytes each. An IPv4 address follows 12 zero bytes. */
static void read_address(const uint8_t *bytes, bool ipv4, union ibv_gid *address)
{
	memcpy(address, bytes, sizeof(*address));
	if (ipv4) {
		memset(address->raw, 0, 10);
		memset(address->raw + 10, 0xff, 2);
	}
}

bool anyv_cm_decode_ip(const uint8_t data[ANYV_CM_IP_HEADER_SIZE], struct anyv_cm_ip_header *header)
{
	unsigned version = data[1] >> 4;

	header->source_port = (uint16_t)(data[2] << 8 | data[3]);
	read_address(data + 4, version == 4, &header->source);
	read_address(data + 20, version == 4, &header->destination);
	return data[0] == 0 && (version == 4 || version == 6) &&
	       anyv_gid_is_ipv4(&header->source) == anyv_gid_is_ipv4(&header->destination);
}

void anyv_cm_encode_ip(const struct anyv_cm_ip_header *header, uint8_t data[ANYV_CM_IP_HEADER_SIZE])
{
	bool ipv4 = anyv_gid_is_ipv4(&header->destination);
	size_t skipped = ipv4 ? 12 : 0;

	memset(data, 0, ANYV_CM_IP_HEADER_SIZE);
	data[1] = ipv4 ? 0x40 : 0x60;
	data[2] = (uint8_t)(header->source_port >> 8);
	data[3] = (uint8_t)header->source_port;
	memcpy(data + 4 + skipped, header->source.raw + skipped, 16 - skipped);
	memcpy(data + 20 + skipped, header->destination.raw + skipped, 16 - skipped);
}

/* A Hello has the IP header's fields, in other places. */
static const struct {
	uint8_t in_header, in_hello, size;
} hello_fields[] = { { 2, 28, 2 }, { 4, 32, 32 } };
enum { HELLO_IP_VERSION = 17 };

bool anyv_cm_read_addresses(const struct anyv_cm_message *request, struct anyv_cm_ip_header *header)
{
	const uint8_t *hello = request->private_data;
	uint8_t data[ANYV_CM_IP_HEADER_SIZE] = { [1] = hello[HELLO_IP_VERSION] };

	if (request->service >> 16 != ANYV_CM_PS_SDP)
		return anyv_cm_decode_ip(request->private_data, header);
	for (size_t i = 0; i < ANYV_COUNT(hello_fields); i++)
		memcpy(data + hello_fields[i].in_header, hello + hello_fields[i].in_hello,
		       hello_fields[i].size);
	return anyv_cm_decode_ip(data, header);
}

void anyv_cm_write_addresses(const struct anyv_cm_ip_header *header,
			     struct anyv_cm_message *request)
{
	uint8_t *hello = request->private_data;
	uint8_t data[ANYV_CM_IP_HEADER_SIZE];

	if (request->service >> 16 != ANYV_CM_PS_SDP) {
		anyv_cm_encode_ip(header, request->private_data);
		return;
	}
	anyv_cm_encode_ip(header, data);
	hello[HELLO_IP_VERSION] = (uint8_t)(data[1] | (hello[HELLO_IP_VERSION] & 0x0f));
	for (size_t i = 0; i < ANYV_COUNT(hello_fields); i++)
		memcpy(hello + hello_fields[i].in_hello, data + hello_fields[i].in_header,
		       hello_fields[i].size);
}
