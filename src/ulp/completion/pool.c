/* An engine's CQs: sharing them out, polling them in turn, and arming them. */
#include "ulp/completion/engine.h"

#include <errno.h>
#include <stdlib.h>

enum { BATCH = 16, SHARED_CQ_SIZE = 8192 };

static struct anyv_engine_cq *cq_of(struct anyv_node *node)
{
	return ANYV_CONTAINER(node, struct anyv_engine_cq, node);
}

int anyv_engine_arm_cq(struct anyv_engine *engine, struct anyv_engine_cq *cq)
{
	int error;

	if (cq->armed || !engine->channel)
		return 0;
	error = ibv_req_notify_cq(cq->cq, 0);
	if (error)
		return -error;
	cq->armed = true;
	engine->armed_count++;
	return 0;
}

int anyv_engine_reserve(struct anyv_engine *engine, uint32_t entries, bool receives, bool exclusive,
			struct anyv_engine_cq **out)
{
	struct anyv_engine_cq *cq;
	int error;

	anyv_list_for_each (node, &engine->cqs) {
		cq = cq_of(node);
		if (!exclusive && !cq->exclusive && cq->receives == receives &&
		    cq->size - cq->reserved >= entries) {
			cq->reserved += entries;
			*out = cq;
			return 0;
		}
	}
	cq = malloc(sizeof(*cq));
	if (!cq)
		return -ENOMEM;
	*cq = (struct anyv_engine_cq){ .size = ANYV_MAX(entries, exclusive ? 1U : SHARED_CQ_SIZE),
				       .reserved = entries,
				       .receives = receives,
				       .exclusive = exclusive };
	cq->cq = ibv_create_cq(engine->context, (int)cq->size, cq, engine->channel, 0);
	if (!cq->cq) {
		error = -errno;
		free(cq);
		return error;
	}
	anyv_list_append(&engine->cqs, &cq->node);
	engine->cq_count++;
	/* Another thread may be asleep already. */
	error = receives ? anyv_engine_arm_cq(engine, cq) : 0;
	if (error)
		anyv_engine_release(engine, cq, entries);
	else
		*out = cq;
	return error;
}

void anyv_engine_release(struct anyv_engine *engine, struct anyv_engine_cq *cq, uint32_t entries)
{
	cq->reserved -= entries;
	if (cq->reserved)
		return;
	anyv_list_remove(&engine->cqs, &cq->node);
	engine->cq_count--;
	engine->armed_count -= cq->armed;
	ibv_destroy_cq(cq->cq);
	free(cq);
}

static int take_batch(struct anyv_engine_cq *cq, int most)
{
	struct ibv_wc batch[BATCH];
	int count = ibv_poll_cq(cq->cq, most, batch);

	for (int i = 0; i < count; i++)
		anyv_queue_complete(&batch[i]);
	return count < 0 ? -EIO : count;
}

int anyv_engine_empty_cq(struct anyv_engine_cq *cq)
{
	int taken = 0, count;

	do {
		count = take_batch(cq, BATCH);
		taken += ANYV_MAX(count, 0);
	} while (count == BATCH && taken < cq->cq->cqe);
	return count < 0 ? count : taken;
}

int anyv_engine_poll(struct anyv_engine *engine, int budget)
{
	int taken = 0, error = 0;

	if (budget < 1)
		return -EINVAL;
	if (engine->in_callback)
		return -EDEADLK;
	engine->in_callback = true;
	/* It ends once every CQ in a row has had less than it was asked for. */
	for (unsigned dry = 0; dry < engine->cq_count && taken < budget;) {
		struct anyv_engine_cq *cq = cq_of(anyv_list_pop(&engine->cqs));
		int most = ANYV_MIN(budget - taken, BATCH), count = 0;

		anyv_list_append(&engine->cqs, &cq->node);
		if (cq->receives || cq->signalled)
			count = take_batch(cq, most);
		if (count < 0)
			error = count;
		else
			taken += count;
		dry = count == most ? 0 : dry + 1;
	}
	anyv_engine_leave_callbacks(engine);
	return taken ? taken : error;
}

/* The descriptor does not block. An event that comes later leaves it readable. */
static void read_events(struct anyv_engine *engine)
{
	struct ibv_cq *verbs_cq;
	void *context;

	while (engine->armed_count && !ibv_get_cq_event(engine->channel, &verbs_cq, &context)) {
		struct anyv_engine_cq *cq = context;

		ibv_ack_cq_events(verbs_cq, 1);
		engine->armed_count -= cq->armed;
		cq->armed = false;
	}
}

/* Only this function reads events, and it arms again before it polls. So whatever a poll leaves in
 * a CQ either precedes an unread event, or is found by the poll below. */
int anyv_engine_arm(struct anyv_engine *engine, int budget)
{
	if (!engine->channel || budget < 1)
		return -EINVAL;
	if (engine->in_callback)
		return -EDEADLK;
	read_events(engine);
	anyv_list_for_each (node, &engine->cqs) {
		struct anyv_engine_cq *cq = cq_of(node);
		int error = cq->receives || cq->awaited ? anyv_engine_arm_cq(engine, cq) : 0;

		if (error)
			return error;
	}
	return anyv_engine_poll(engine, budget);
}
