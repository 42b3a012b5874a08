/* Completion queues and channels. */
#include "device/cq.h"
#include "abi/verbs/batch.h"
#include "abi/verbs/calls.h"
#include "device/stranded.h"
#include "observe/log.h"

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
	ANYV_WATCH(ibv_create_comp_channel, context);
	struct ibv_comp_channel *channel = NULL;
	int error = ANYV_CONTROL(anyv_channel_create(context, &channel));

	if (!error)
		anyv_stranded_watch();
	return ANYV_AS_POINTER(error, channel);
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
	ANYV_WATCH(ibv_destroy_comp_channel, channel);
	return anyv_destroy(&((struct anyv_channel *)channel)->object);
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context)
{
	ANYV_WATCH(ibv_get_cq_event, channel, cq, cq_context);
	struct anyv_cq *woken = NULL;

	anyv_late_release_all();
	if (anyv_as_errno(anyv_channel_take((struct anyv_channel *)channel, &woken)))
		return -1;
	*cq = &woken->verbs;
	*cq_context = woken->verbs.cq_context;
	return 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned int nevents)
{
	ANYV_WATCH_VOID(ibv_ack_cq_events, cq, nevents);
	anyv_count_acks(&cq->mutex, &cq->cond, &cq->comp_events_completed, nevents);
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context,
			     struct ibv_comp_channel *channel, int comp_vector)
{
	ANYV_WATCH(ibv_create_cq, context, cqe, cq_context, channel, comp_vector);
	struct ibv_cq_init_attr_ex attr = { .cqe = (uint32_t)cqe,
					    .cq_context = cq_context,
					    .channel = channel,
					    .comp_vector = (uint32_t)comp_vector };
	struct anyv_cq *cq = NULL;

	return ANYV_AS_POINTER(ANYV_CONTROL(anyv_cq_create(context, &attr, &cq)), &cq->verbs);
}

int ibv_resize_cq(struct ibv_cq *cq, int cqe)
{
	ANYV_WATCH(ibv_resize_cq, cq, cqe);
	return anyv_as_errno(ANYV_CONTROL(anyv_cq_resize(anyv_cq_of(cq), cqe)));
}

static int modify_cq(struct ibv_cq *cq, struct ibv_modify_cq_attr *attr)
{
	ANYV_WATCH_AS(ANYV_CALL_ibv_modify_cq, modify_cq, cq, attr);
	return anyv_as_errno(ANYV_CONTROL(anyv_cq_moderate(anyv_cq_of(cq), attr)));
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
	ANYV_WATCH(ibv_destroy_cq, cq);
	struct anyv_cq *own = anyv_cq_of(cq);
	int error = ANYV_CONTROL(anyv_cq_silence(own));

	if (error)
		return anyv_as_errno(error);
	if (!anyv_is_inherited(&own->object)) {
		anyv_await_acks(&cq->mutex, &cq->cond, &cq->comp_events_completed,
				own->events_reported);
		anyv_await_acks(&cq->mutex, &cq->cond, &cq->async_events_completed,
				own->async_events_reported);
	}
	return anyv_destroy(&own->object);
}

static int req_notify_cq(struct ibv_cq *cq, int solicited_only)
{
	return anyv_as_errno(anyv_cq_arm(anyv_cq_of(cq), solicited_only));
}

static struct anyv_cq *own_cq(struct ibv_cq_ex *cq)
{
	return (struct anyv_cq *)cq;
}

static void copy_chosen(struct anyv_cq *cq, const struct anyv_cqe *entry)
{
	const uint64_t beyond_wc = ~(uint64_t)IBV_WC_STANDARD_FLAGS;

	if (cq->wc_flags & beyond_wc)
		cq->current = *entry;
	else
		cq->current.wc = entry->wc;
}

static uint32_t take_current(struct anyv_cq *cq)
{
	struct anyv_cq_cursor cursor;

	if (!anyv_load(&cq->count))
		return 0;
	cursor = anyv_cq_begin_taking(cq, 1);
	if (cursor.count)
		copy_chosen(cq, anyv_cq_take_next(&cursor));
	anyv_cq_end_taking(cq, &cursor);
	return cursor.count;
}

/* The entry is copied out, so that the program may post, or call anything else, inside a batch. */
ANYV_FLATTEN int anyv_next_poll_plain(struct ibv_cq_ex *cq)
{
	struct anyv_cq *own = own_cq(cq);

	if (anyv_cq_fill(own, &own->current.wc, 1))
		own->current.flow_tag = 0;
	else if (!take_current(own))
		return ENOENT;
	cq->wr_id = own->current.wc.wr_id;
	cq->status = own->current.wc.status;
	return 0;
}

static void end_poll(struct ibv_cq_ex *cq)
{
	struct anyv_cq *own = own_cq(cq);

	/* Some programs end a batch that did not start. */
	if (!own->in_batch)
		return;
	own->in_batch = false;
	anyv_unlock(&own->batch_lock);
}

int anyv_start_poll_plain(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attr)
{
	struct anyv_cq *own = own_cq(cq);
	int error;

	if (anyv_is_inherited(&own->object))
		return -anyv_refuse_inherited("CQ");
	if (attr && attr->comp_mask)
		return -anyv_fail(EINVAL, "start_poll: comp_mask is %#x; it must be 0",
				  attr->comp_mask);
	if (!own->single_threaded) {
		anyv_lock(&own->batch_lock);
		own->in_batch = true;
	}
	error = anyv_next_poll_plain(cq);
	if (error)
		end_poll(cq);
	return error;
}

static struct ibv_cq_ex *install_polling(struct ibv_cq_ex *cq)
{
	cq->start_poll = anyv_start_poll_plain;
	cq->next_poll = anyv_next_poll_plain;
	cq->end_poll = end_poll;
	anyv_install_readers(cq, own_cq(cq)->wc_flags);
	anyv_loop_lock();
	anyv_watch_object(&own_cq(cq)->object, anyv_watch_extended_cq);
	anyv_loop_unlock();
	return cq;
}

static struct ibv_cq_ex *create_cq_ex(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr)
{
	ANYV_WATCH_AS(ANYV_CALL_ibv_create_cq_ex, create_cq_ex, context, attr);
	struct anyv_cq *cq = NULL;

	return ANYV_AS_POINTER(ANYV_CONTROL(anyv_cq_create(context, attr, &cq)),
			       install_polling(&cq->extended));
}

void anyv_install_cq_ops(struct verbs_context *verbs)
{
	verbs->create_cq_ex = create_cq_ex;
	verbs->modify_cq = modify_cq;
	verbs->context.ops.poll_cq = anyv_poll_cq;
	verbs->context.ops.req_notify_cq = req_notify_cq;
}
