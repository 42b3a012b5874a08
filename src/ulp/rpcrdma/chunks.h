/* Where a server finds each part of a call, and puts each part of its reply. There is no I/O. */
#pragma once

#include "ulp/rpcrdma/header.h"
#include "ulp/rpcrdma/nfs.h"

enum anyv_rpc_place { ANYV_RPC_IN_SEND, ANYV_RPC_IN_CLIENT, ANYV_RPC_PADDING };

/* A stretch of the whole RPC message. */
struct anyv_rpc_piece {
	enum anyv_rpc_place place;
	uint32_t at, length;
	uint32_t handle;
	uint64_t offset; /* in the client's memory, or in the SEND from the end of the header */
};

struct anyv_rpc_pieces {
	uint32_t count;
	uint32_t length; /* of the whole call, or of what the SEND carries of the reply */
	/* One for each segment, and for each chunk its padding and the stretch before it. */
	struct anyv_rpc_piece all[3 * ANYV_RPC_SEGMENTS + 1];
};

/* `sent` bytes follow the header. Returns NULL, or why the call cannot be put together. */
const char *anyv_rpc_split_call(const struct anyv_rpc_header *header, uint32_t sent, uint32_t limit,
				struct anyv_rpc_pieces *pieces);

/* Turns the call's header into the reply's. `items` are the reply's, one for each write chunk at
 * most. Returns NULL, or why the reply does not fit. */
const char *anyv_rpc_split_reply(struct anyv_rpc_header *header, uint32_t length,
				 const struct anyv_rpc_item *items, uint32_t item_count,
				 uint32_t send_limit, struct anyv_rpc_pieces *pieces);
