/* The binding of NFS to RPC-over-RDMA (RFC 8267): which data may be placed directly, and how long
 * a reply may be. A message that is another program's, sealed by RPCSEC_GSS or unreadable has no
 * such data and may have any reply, so it still travels, whole. */
#pragma once

#include "ulp/rpcrdma/xdr.h"

#define ANYV_RPC_UNBOUNDED UINT32_MAX

/* Data that may be placed directly. Its length word lies before `at`, and its padding after it. */
struct anyv_rpc_item {
	uint32_t at, length;
};

/* How to read a reply. */
enum anyv_nfs_reply { ANYV_NFS_OPAQUE, ANYV_NFS3_READ, ANYV_NFS3_READLINK, ANYV_NFS4_COMPOUND };

struct anyv_nfs_call {
	enum anyv_nfs_reply reply;
	struct anyv_rpc_item argument; /* the longest; its length is 0 if there is none */
	/* The most bytes in the reply's first item, or 0 if that is not known; before that item;
	 * and in all the reply but that item. */
	uint32_t result, before, rest;
};

void anyv_nfs_read_call(const uint8_t *message, uint32_t length, struct anyv_nfs_call *call);

/* Finds the reply's first `most` items, in the order of their write chunks, and returns how many.
 * With `reduced`, the last one's bytes need not be in the message. */
uint32_t anyv_nfs_read_reply(enum anyv_nfs_reply reply, const uint8_t *message, uint32_t length,
			     bool reduced, struct anyv_rpc_item *items, uint32_t most);
