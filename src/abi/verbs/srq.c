/* Shared receive queues. */
#include "device/srq.h"

#include "abi/verbs/calls.h"
#include "device/tags.h"
#include "observe/log.h"

static struct ibv_srq *create_srq_ex(struct ibv_context *context, struct ibv_srq_init_attr_ex *attr)
{
	ANYV_WATCH_AS(ANYV_CALL_ibv_create_srq_ex, create_srq_ex, context, attr);
	struct ibv_srq *srq = NULL;

	return ANYV_AS_POINTER(ANYV_CONTROL(anyv_srq_create(context, attr, &srq)), srq);
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *srq_init_attr)
{
	ANYV_WATCH(ibv_create_srq, pd, srq_init_attr);
	struct ibv_srq_init_attr_ex attr = { .srq_context = srq_init_attr->srq_context,
					     .attr = srq_init_attr->attr,
					     .comp_mask = IBV_SRQ_INIT_ATTR_PD,
					     .pd = pd };
	struct ibv_srq *srq = create_srq_ex(pd->context, &attr);

	srq_init_attr->attr = attr.attr;
	return srq;
}

int ibv_modify_srq(struct ibv_srq *srq, struct ibv_srq_attr *srq_attr, int srq_attr_mask)
{
	ANYV_WATCH(ibv_modify_srq, srq, srq_attr, srq_attr_mask);
	return anyv_as_errno(
		ANYV_CONTROL(anyv_srq_modify(anyv_srq_of(srq), srq_attr, srq_attr_mask)));
}

int ibv_query_srq(struct ibv_srq *srq, struct ibv_srq_attr *srq_attr)
{
	ANYV_WATCH(ibv_query_srq, srq, srq_attr);
	return anyv_as_errno(ANYV_CONTROL(anyv_srq_query(anyv_srq_of(srq), srq_attr)));
}

static int get_srq_num(struct ibv_srq *srq, uint32_t *srq_num)
{
	ANYV_WATCH_AS(ANYV_CALL_ibv_get_srq_num, get_srq_num, srq, srq_num);
	if (!anyv_srq_of(srq)->xrcd)
		return anyv_as_errno(
			anyv_refuse(EOPNOTSUPP, "get_srq_num: only an XRC SRQ has a number"));
	*srq_num = anyv_srq_of(srq)->number;
	return 0;
}

int ibv_destroy_srq(struct ibv_srq *srq)
{
	ANYV_WATCH(ibv_destroy_srq, srq);
	struct anyv_srq *own = anyv_srq_of(srq);
	int error = ANYV_CONTROL(anyv_srq_silence(own));

	if (error)
		return anyv_as_errno(error);
	if (!anyv_is_inherited(&own->object))
		anyv_await_acks(&srq->mutex, &srq->cond, &srq->events_completed,
				own->events_reported);
	return anyv_destroy(&own->object);
}

static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr)
{
	return anyv_as_errno(anyv_srq_post(anyv_srq_of(srq), wr, bad_wr));
}

static int post_srq_ops(struct ibv_srq *srq, struct ibv_ops_wr *wr, struct ibv_ops_wr **bad_wr)
{
	ANYV_WATCH_AS(ANYV_CALL_ibv_post_srq_ops, post_srq_ops, srq, wr, bad_wr);
	return anyv_as_errno(ANYV_CONTROL(anyv_tags_post(anyv_srq_of(srq), wr, bad_wr)));
}

void anyv_install_srq_ops(struct verbs_context *verbs)
{
	verbs->create_srq_ex = create_srq_ex;
	verbs->post_srq_ops = post_srq_ops;
	verbs->get_srq_num = get_srq_num;
	verbs->context.ops.post_srq_recv = post_srq_recv;
}
