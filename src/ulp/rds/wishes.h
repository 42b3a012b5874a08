/* What the control messages of one send ask for. Reading them does no I/O. */
#pragma once

#include <infiniband/verbs.h>
#include <linux/rds.h>
#include <sys/socket.h>

struct anyv_rds_wishes {
	struct rds_rdma_args transfer; /* an atomic is put in its terms */
	struct rds_iovec word;
	struct ibv_send_wr wr;
	struct rds_get_mr_args map;
	uint64_t cookie;
	int type; /* RDS_CMSG_*: Linux has room for one; 0 if there is none */
};

/* Returns 0 or -errno. */
int anyv_rds_wishes_read(struct anyv_rds_wishes *wishes, struct msghdr *controls);
