/* What the CLIENT and the SVCXPRT share. */
#pragma once

#include "base/sockaddr.h"
#include "observe/log.h"
#include "ulp/rpcrdma/transport.h"

#include <anyverbs/rpc.h>
#include <errno.h>

#define ANYV_TIRPC_NOTHING ((xdrproc_t)(void (*)(void))xdr_void)
#define ANYV_TIRPC_LONGEST (1U << 30)

/* Checks a constructor's arguments. */
static inline int anyv_tirpc_check(const char *function, const struct sockaddr *address,
				   size_t longest, uint32_t *limit)
{
	if (!address || (address->sa_family != AF_INET && address->sa_family != AF_INET6))
		return anyv_fail(EAFNOSUPPORT, "%s: the address is not AF_INET or AF_INET6",
				 function);
	if (longest > ANYV_TIRPC_LONGEST)
		return anyv_fail(EINVAL, "%s: longest is %zu; the most is %u", function, longest,
				 ANYV_TIRPC_LONGEST);
	*limit = longest ? (uint32_t)anyv_xdr_padded(ANYV_MAX(longest, ANYV_RPC_LEAST_LIMIT))
			 : ANYV_RPC_USUAL_LIMIT;
	return 0;
}

/* Copies the address to `storage`, and describes that. */
static inline struct netbuf anyv_tirpc_address(struct sockaddr_in6 *storage,
					       const struct sockaddr *address)
{
	socklen_t size = anyv_sockaddr_size(address->sa_family);

	return (struct netbuf){ sizeof(*storage), size, memcpy(storage, address, size) };
}

/* RFC 5665 names these. */
static inline char *anyv_tirpc_netid(const struct sockaddr *address)
{
	return address->sa_family == AF_INET ? "rdma" : "rdma6";
}

static inline void anyv_tirpc_stream(XDR *xdr, const struct anyv_buffer *message, uint32_t length,
				     enum xdr_op operation)
{
	xdrmem_create(xdr, (char *)anyv_rpc_bytes(message), length, operation);
}

static inline bool_t anyv_tirpc_free(xdrproc_t codec, void *value)
{
	return codec(&(XDR){ .x_op = XDR_FREE }, value);
}
