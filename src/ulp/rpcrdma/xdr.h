/* Words of XDR. A reader that runs out gives zeros and stays failed, so check once, at the end. */
#pragma once

#include "base/util.h"

#include <endian.h>
#include <stdbool.h>

/* An RPC message starts with its XID and one of these. */
enum { ANYV_RPC_CALL, ANYV_RPC_REPLY };
enum { ANYV_RPC_SHORTEST = 8 };

struct anyv_xdr {
	const uint8_t *data;
	uint32_t length, at;
	bool failed;
};

static inline uint64_t anyv_xdr_padded(uint64_t length)
{
	return anyv_align_up(length, 4);
}

static inline uint32_t anyv_xdr_peek(const uint8_t *data, unsigned index)
{
	uint32_t word;

	memcpy(&word, data + index * sizeof(word), sizeof(word));
	return be32toh(word);
}

static inline uint8_t *anyv_xdr_put(uint8_t *to, uint32_t word)
{
	word = htobe32(word);
	memcpy(to, &word, sizeof(word));
	return to + sizeof(word);
}

static inline bool anyv_xdr_skip(struct anyv_xdr *xdr, uint64_t bytes)
{
	xdr->failed |= bytes > xdr->length - xdr->at;
	xdr->at = xdr->failed ? xdr->length : xdr->at + (uint32_t)bytes;
	return !xdr->failed;
}

static inline uint32_t anyv_xdr_word(struct anyv_xdr *xdr)
{
	return anyv_xdr_skip(xdr, 4) ? anyv_xdr_peek(xdr->data + xdr->at - 4, 0) : 0;
}

static inline void anyv_xdr_skip_opaque(struct anyv_xdr *xdr)
{
	anyv_xdr_skip(xdr, anyv_xdr_padded(anyv_xdr_word(xdr)));
}
