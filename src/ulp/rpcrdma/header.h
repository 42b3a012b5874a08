/* The transport header of RPC-over-RDMA version 1 (RFC 8166), and its private data (RFC 8797). */
#pragma once

#include "ulp/rpcrdma/xdr.h"

enum {
	ANYV_RPC_VERSION = 1,
	ANYV_RPC_INLINE = 4096,	      /* the longest SEND that we make or take */
	ANYV_RPC_LEAST_INLINE = 1024, /* what a peer takes if it does not say */
	ANYV_RPC_BARE_HEADER = 28,    /* with no chunks */
	ANYV_RPC_SEGMENTS = ANYV_RPC_INLINE / 16,
	ANYV_RPC_WRITE_CHUNKS = 16,
	ANYV_RPC_TERMS = 8,
};

enum anyv_rpc_type { ANYV_RDMA_MSG, ANYV_RDMA_NOMSG, ANYV_RDMA_ERROR = 4 };
enum anyv_rpc_error { ANYV_ERR_VERS = 1, ANYV_ERR_CHUNK };

struct anyv_rpc_segment {
	uint32_t position; /* only in the read list */
	uint32_t handle, length;
	uint64_t offset;
};

/* A run of the header's segments. */
struct anyv_rpc_chunk {
	uint32_t first, count;
};

struct anyv_rpc_header {
	uint32_t xid, version, credits, type, error;
	uint32_t write_count, segment_count;
	bool has_reply;
	struct anyv_rpc_chunk reads, reply, writes[ANYV_RPC_WRITE_CHUNKS];
	struct anyv_rpc_segment segments[ANYV_RPC_SEGMENTS];
};

/* Makes a header with no chunks. */
void anyv_rpc_header_start(struct anyv_rpc_header *header, uint32_t xid, uint32_t credits,
			   enum anyv_rpc_type type);
/* Makes `chunk`, which is the header's, of one segment. */
void anyv_rpc_header_add(struct anyv_rpc_header *header, struct anyv_rpc_chunk *chunk,
			 struct anyv_rpc_segment segment);

/* Returns NULL and leaves `xdr` at the RPC message, or says what is wrong. Of another version, only
 * the first four words are read. */
const char *anyv_rpc_header_decode(struct anyv_rpc_header *header, struct anyv_xdr *xdr);
uint32_t anyv_rpc_header_size(const struct anyv_rpc_header *header);
/* Returns the end of what it wrote. */
uint8_t *anyv_rpc_header_encode(const struct anyv_rpc_header *header, uint8_t *to);

uint64_t anyv_rpc_chunk_length(const struct anyv_rpc_header *header, struct anyv_rpc_chunk chunk);

struct anyv_rpc_terms {
	uint32_t send_limit;  /* the longest SEND to this peer */
	uint32_t reply_limit; /* the longest that it makes */
	bool invalidates;     /* it supports remote invalidation */
};

void anyv_rpc_terms_encode(uint8_t to[ANYV_RPC_TERMS]);
struct anyv_rpc_terms anyv_rpc_terms_decode(const uint8_t *data, size_t length);
