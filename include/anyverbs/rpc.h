/* ONC RPC over RDMA for libtirpc, on any verbs device. anyv_rpc(3) is the manual. Link with
 * `pkg-config --libs anyverbs-rpc`.
 *
 * `longest` is the most bytes in a call or a reply; 0 means 1,088 KiB. */
#ifndef ANYVERBS_RPC_H
#define ANYVERBS_RPC_H

#include <rpc/rpc.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Connects. On failure it returns NULL and sets rpc_createerr. */
CLIENT *anyv_clnt_create(const struct sockaddr *server, rpcprog_t program, rpcvers_t version,
			 size_t longest);

/* Listens, for svc_reg() and svc_run(). On failure it returns NULL and sets errno. */
SVCXPRT *anyv_svc_create(const struct sockaddr *address, size_t longest);

#ifdef __cplusplus
}
#endif

#endif
