#include "ulp/rpcrdma/chunks.h"

/* Runs through a chunk's bytes or, with no segment, through the SEND's. */
struct cursor {
	const struct anyv_rpc_segment *segment;
	uint32_t used;
};

static struct cursor cursor_on(const struct anyv_rpc_header *header, struct anyv_rpc_chunk chunk)
{
	return (struct cursor){ .segment = header->segments + chunk.first };
}

/* Pairs the cursor's next `length` bytes, which it has, with the message's from `at` on. */
static void pair(struct anyv_rpc_pieces *pieces, struct cursor *cursor, uint32_t at,
		 uint32_t length)
{
	while (length) {
		struct anyv_rpc_piece piece = { ANYV_RPC_IN_SEND, at, length, 0, cursor->used };

		if (cursor->segment) {
			if (cursor->used == cursor->segment->length) {
				*cursor = (struct cursor){ .segment = cursor->segment + 1 };
				continue;
			}
			piece.place = ANYV_RPC_IN_CLIENT;
			piece.length = ANYV_MIN(length, cursor->segment->length - cursor->used);
			piece.handle = cursor->segment->handle;
			piece.offset += cursor->segment->offset;
		}
		pieces->all[pieces->count++] = piece;
		cursor->used += piece.length;
		at += piece.length;
		length -= piece.length;
	}
}

/* A read chunk is a run of segments with one position. */
static struct anyv_rpc_chunk read_chunk(const struct anyv_rpc_header *header, uint32_t first,
					uint32_t position)
{
	struct anyv_rpc_chunk chunk = { first, 0 };

	while (first + chunk.count < header->reads.count &&
	       header->segments[first + chunk.count].position == position)
		chunk.count++;
	return chunk;
}

const char *anyv_rpc_split_call(const struct anyv_rpc_header *header, uint32_t sent, uint32_t limit,
				struct anyv_rpc_pieces *pieces)
{
	static const char too_long[] = "the call is longer than the limit on a message";
	/* The rest is what remains of the call without the items that have chunks of their own. */
	struct anyv_rpc_chunk chunk = read_chunk(header, 0, 0);
	struct cursor rest = chunk.count ? cursor_on(header, chunk) : (struct cursor){ 0 };
	uint64_t left = chunk.count ? anyv_rpc_chunk_length(header, chunk) : sent;
	uint32_t at = 0;

	pieces->count = 0;
	if ((header->type == ANYV_RDMA_NOMSG) != (chunk.count != 0))
		return "a read chunk at position zero goes with RDMA_NOMSG, and only with that";
	if (left < ANYV_RPC_SHORTEST)
		return "the call is shorter than an RPC header";
	while (chunk.first + chunk.count < header->reads.count) {
		uint32_t position = header->segments[chunk.first + chunk.count].position, padding;
		struct cursor item;
		uint64_t length;

		chunk = read_chunk(header, chunk.first + chunk.count, position);
		item = cursor_on(header, chunk);
		length = anyv_rpc_chunk_length(header, chunk);
		if (position % 4 || position < at || position - at > left)
			return "a read chunk's position is unaligned, out of order or past the end";
		if (position + anyv_xdr_padded(length) > limit)
			return too_long;
		pair(pieces, &rest, at, position - at);
		left -= position - at;
		pair(pieces, &item, position, (uint32_t)length);
		at = position + (uint32_t)length;
		padding = -at % 4;
		if (padding)
			pieces->all[pieces->count++] = (struct anyv_rpc_piece){
				.place = ANYV_RPC_PADDING, .at = at, .length = padding
			};
		at += padding;
	}
	if (at + left > limit)
		return too_long;
	pair(pieces, &rest, at, (uint32_t)left);
	pieces->length = at + (uint32_t)left;
	return NULL;
}

/* Sets the chunk's lengths to what `length` bytes take of it. */
static void settle(struct anyv_rpc_header *header, struct anyv_rpc_chunk chunk, uint32_t length)
{
	for (uint32_t i = 0; i < chunk.count; i++) {
		struct anyv_rpc_segment *segment = &header->segments[chunk.first + i];

		segment->length = ANYV_MIN(segment->length, length);
		length -= segment->length;
	}
}

const char *anyv_rpc_split_reply(struct anyv_rpc_header *header, uint32_t length,
				 const struct anyv_rpc_item *items, uint32_t item_count,
				 uint32_t send_limit, struct anyv_rpc_pieces *pieces)
{
	struct cursor rest = { 0 };
	uint32_t left = length, at = 0, size;

	pieces->count = 0;
	header->reads.count = 0;
	/* A chunk with no segments asks for its item to stay in the message. */
	for (uint32_t i = 0; i < item_count; i++) {
		if (!header->writes[i].count)
			continue;
		if (items[i].length > anyv_rpc_chunk_length(header, header->writes[i]))
			return "a result is longer than its write chunk";
		left -= (uint32_t)anyv_xdr_padded(items[i].length);
	}
	size = anyv_rpc_header_size(header);
	if (size > send_limit)
		return "the chunk lists are longer than the client's receive buffers";
	header->type = left > send_limit - size ? ANYV_RDMA_NOMSG : ANYV_RDMA_MSG;
	if (header->type == ANYV_RDMA_NOMSG) {
		if (left > anyv_rpc_chunk_length(header, header->reply))
			return "the reply fits neither a SEND nor the reply chunk";
		rest = cursor_on(header, header->reply);
	}
	for (uint32_t i = 0; i < header->write_count; i++) {
		struct cursor item = cursor_on(header, header->writes[i]);
		bool placed = i < item_count && header->writes[i].count;

		if (placed) {
			pair(pieces, &rest, at, items[i].at - at);
			pair(pieces, &item, items[i].at, items[i].length);
			at = items[i].at + (uint32_t)anyv_xdr_padded(items[i].length);
		}
		settle(header, header->writes[i], placed ? items[i].length : 0);
	}
	pair(pieces, &rest, at, length - at);
	settle(header, header->reply, rest.segment ? left : 0);
	pieces->length = rest.segment ? 0 : left;
	return NULL;
}
