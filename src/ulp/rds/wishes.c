#include "ulp/rds/wishes.h"

#include "observe/log.h"

#include <errno.h>
#include <string.h>

static int read_atomic(struct anyv_rds_wishes *wishes, const struct rds_atomic_args *args)
{
	if (args->local_addr % sizeof(uint64_t))
		return -EFAULT;
	wishes->word = (struct rds_iovec){ args->local_addr, sizeof(uint64_t) };
	wishes->transfer = (struct rds_rdma_args){
		.cookie = args->cookie,
		.remote_vec = { args->remote_addr, sizeof(uint64_t) },
		.local_vec_addr = (uintptr_t)&wishes->word,
		.nr_local = 1,
		.flags = args->flags,
		.user_token = args->user_token,
	};
	wishes->wr.opcode = wishes->type == RDS_CMSG_ATOMIC_FADD ? IBV_WR_ATOMIC_FETCH_AND_ADD
								 : IBV_WR_ATOMIC_CMP_AND_SWP;
	wishes->wr.wr.atomic.compare_add = args->cswp.compare; /* or fadd.add */
	wishes->wr.wr.atomic.swap = args->cswp.swap;
	return 0;
}

static int read_value(const struct cmsghdr *control, void *value, size_t size)
{
	if (control->cmsg_len < CMSG_LEN(size))
		return -EINVAL;
	memcpy(value, CMSG_DATA(control), size);
	return 0;
}

static int read_control(struct anyv_rds_wishes *wishes, const struct cmsghdr *control)
{
	struct rds_atomic_args atomic;
	int error;

	if (wishes->type)
		return anyv_fail(EINVAL, "RDS: a message takes one control message of SOL_RDS");
	switch (wishes->type = control->cmsg_type) {
	case RDS_CMSG_RDMA_ARGS:
		error = read_value(control, &wishes->transfer, sizeof(wishes->transfer));
		wishes->wr.opcode = wishes->transfer.flags & RDS_RDMA_READWRITE ? IBV_WR_RDMA_WRITE
										: IBV_WR_RDMA_READ;
		return error;
	case RDS_CMSG_RDMA_DEST:
		return read_value(control, &wishes->cookie, sizeof(wishes->cookie));
	case RDS_CMSG_RDMA_MAP:
		return read_value(control, &wishes->map, sizeof(wishes->map));
	case RDS_CMSG_ATOMIC_FADD:
	case RDS_CMSG_ATOMIC_CSWP:
		error = read_value(control, &atomic, sizeof(atomic));
		return error ? error : read_atomic(wishes, &atomic);
	case RDS_CMSG_MASKED_ATOMIC_FADD:
	case RDS_CMSG_MASKED_ATOMIC_CSWP:
		return anyv_fail(EOPNOTSUPP, "RDS: verbs have no masked atomics");
	default:
		return -EINVAL;
	}
}

int anyv_rds_wishes_read(struct anyv_rds_wishes *wishes, struct msghdr *controls)
{
	const char *limit = (char *)controls->msg_control + controls->msg_controllen;
	int error;

	*wishes = (struct anyv_rds_wishes){ 0 };
	for (struct cmsghdr *control = CMSG_FIRSTHDR(controls); control;
	     control = CMSG_NXTHDR(controls, control)) {
		if (control->cmsg_len < sizeof(*control) ||
		    control->cmsg_len > (size_t)(limit - (char *)control))
			return -EINVAL;
		if (control->cmsg_level == SOL_RDS && (error = read_control(wishes, control)))
			return error;
	}
	return 0;
}
