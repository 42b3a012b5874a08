#include "ulp/rpcrdma/header.h"

#define TERMS_MAGIC 0xf6ab0e18
enum { TERMS_VERSION = 1, TERMS_INVALIDATE = 1, KIB = 1024 };

void anyv_rpc_header_start(struct anyv_rpc_header *header, uint32_t xid, uint32_t credits,
			   enum anyv_rpc_type type)
{
	memset(header, 0, offsetof(struct anyv_rpc_header, writes));
	header->xid = xid;
	header->version = ANYV_RPC_VERSION;
	header->credits = credits;
	header->type = type;
}

void anyv_rpc_header_add(struct anyv_rpc_header *header, struct anyv_rpc_chunk *chunk,
			 struct anyv_rpc_segment segment)
{
	*chunk = (struct anyv_rpc_chunk){ header->segment_count, 1 };
	header->segments[header->segment_count++] = segment;
}

static void decode_segment(struct anyv_rpc_header *header, struct anyv_xdr *xdr, uint32_t position)
{
	struct anyv_rpc_segment *segment;

	xdr->failed |= header->segment_count == ANYV_RPC_SEGMENTS;
	if (xdr->failed)
		return;
	segment = &header->segments[header->segment_count++];
	segment->position = position;
	segment->handle = anyv_xdr_word(xdr);
	segment->length = anyv_xdr_word(xdr);
	segment->offset = (uint64_t)anyv_xdr_word(xdr) << 32;
	segment->offset |= anyv_xdr_word(xdr);
}

static struct anyv_rpc_chunk decode_chunk(struct anyv_rpc_header *header, struct anyv_xdr *xdr)
{
	struct anyv_rpc_chunk chunk = { header->segment_count, anyv_xdr_word(xdr) };

	for (uint32_t i = 0; i < chunk.count && !xdr->failed; i++)
		decode_segment(header, xdr, 0);
	return chunk;
}

static const char *decode_lists(struct anyv_rpc_header *header, struct anyv_xdr *xdr)
{
	while (anyv_xdr_word(xdr))
		decode_segment(header, xdr, anyv_xdr_word(xdr));
	header->reads.count = header->segment_count;
	while (anyv_xdr_word(xdr)) {
		if (header->write_count == ANYV_RPC_WRITE_CHUNKS)
			return "it has more than 16 write chunks";
		header->writes[header->write_count++] = decode_chunk(header, xdr);
	}
	header->has_reply = anyv_xdr_word(xdr);
	if (header->has_reply)
		header->reply = decode_chunk(header, xdr);
	return xdr->failed ? "its chunk lists are cut short" : NULL;
}

const char *anyv_rpc_header_decode(struct anyv_rpc_header *header, struct anyv_xdr *xdr)
{
	anyv_rpc_header_start(header, anyv_xdr_word(xdr), 0, ANYV_RDMA_MSG);
	header->version = anyv_xdr_word(xdr);
	header->credits = anyv_xdr_word(xdr);
	header->type = anyv_xdr_word(xdr);
	if (xdr->failed)
		return "it is shorter than a transport header";
	if (header->version != ANYV_RPC_VERSION)
		return NULL;
	if (header->type == ANYV_RDMA_MSG || header->type == ANYV_RDMA_NOMSG)
		return decode_lists(header, xdr);
	if (header->type != ANYV_RDMA_ERROR)
		return "its type is not RDMA_MSG, RDMA_NOMSG or RDMA_ERROR";
	header->error = anyv_xdr_word(xdr);
	if (header->error == ANYV_ERR_VERS)
		anyv_xdr_skip(xdr, 8);
	return xdr->failed ? "its error is cut short" : NULL;
}

uint32_t anyv_rpc_header_size(const struct anyv_rpc_header *header)
{
	uint32_t size = ANYV_RPC_BARE_HEADER + 24 * header->reads.count;

	if (header->type == ANYV_RDMA_ERROR)
		return header->error == ANYV_ERR_VERS ? 28 : 20;
	for (uint32_t i = 0; i < header->write_count; i++)
		size += 8 + 16 * header->writes[i].count;
	return size + (header->has_reply ? 4 + 16 * header->reply.count : 0);
}

static uint8_t *encode_segment(const struct anyv_rpc_segment *segment, uint8_t *to)
{
	to = anyv_xdr_put(anyv_xdr_put(to, segment->handle), segment->length);
	to = anyv_xdr_put(to, (uint32_t)(segment->offset >> 32));
	return anyv_xdr_put(to, (uint32_t)segment->offset);
}

static uint8_t *encode_chunk(const struct anyv_rpc_header *header, struct anyv_rpc_chunk chunk,
			     uint8_t *to)
{
	to = anyv_xdr_put(anyv_xdr_put(to, true), chunk.count);
	for (uint32_t i = 0; i < chunk.count; i++)
		to = encode_segment(&header->segments[chunk.first + i], to);
	return to;
}

uint8_t *anyv_rpc_header_encode(const struct anyv_rpc_header *header, uint8_t *to)
{
	to = anyv_xdr_put(anyv_xdr_put(to, header->xid), header->version);
	to = anyv_xdr_put(anyv_xdr_put(to, header->credits), header->type);
	if (header->type == ANYV_RDMA_ERROR) {
		to = anyv_xdr_put(to, header->error);
		if (header->error == ANYV_ERR_VERS)
			to = anyv_xdr_put(anyv_xdr_put(to, ANYV_RPC_VERSION), ANYV_RPC_VERSION);
		return to;
	}
	for (uint32_t i = 0; i < header->reads.count; i++) {
		const struct anyv_rpc_segment *segment = &header->segments[header->reads.first + i];

		to = anyv_xdr_put(anyv_xdr_put(to, true), segment->position);
		to = encode_segment(segment, to);
	}
	to = anyv_xdr_put(to, false);
	for (uint32_t i = 0; i < header->write_count; i++)
		to = encode_chunk(header, header->writes[i], to);
	to = anyv_xdr_put(to, false);
	return header->has_reply ? encode_chunk(header, header->reply, to)
				 : anyv_xdr_put(to, false);
}

uint64_t anyv_rpc_chunk_length(const struct anyv_rpc_header *header, struct anyv_rpc_chunk chunk)
{
	uint64_t length = 0;

	for (uint32_t i = 0; i < chunk.count; i++)
		length += header->segments[chunk.first + i].length;
	return length;
}

void anyv_rpc_terms_encode(uint8_t to[ANYV_RPC_TERMS])
{
	to = anyv_xdr_put(to, TERMS_MAGIC);
	to[0] = TERMS_VERSION;
	to[1] = TERMS_INVALIDATE;
	to[2] = to[3] = ANYV_RPC_INLINE / KIB - 1;
}

struct anyv_rpc_terms anyv_rpc_terms_decode(const uint8_t *data, size_t length)
{
	/* Another layer may have put its own private data first. */
	for (; length >= ANYV_RPC_TERMS; data++, length--)
		if (anyv_xdr_peek(data, 0) == TERMS_MAGIC && data[4] == TERMS_VERSION)
			return (struct anyv_rpc_terms){
				.send_limit = ANYV_MIN((data[7] + 1U) * KIB, ANYV_RPC_INLINE),
				.reply_limit = ANYV_MIN((data[6] + 1U) * KIB, ANYV_RPC_INLINE),
				.invalidates = data[5] & TERMS_INVALIDATE
			};
	return (struct anyv_rpc_terms){ ANYV_RPC_LEAST_INLINE, ANYV_RPC_LEAST_INLINE, false };
}
