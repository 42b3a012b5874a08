/* What the engine's files share. */
#pragma once

#include "base/list.h"
#include "ulp/completion/spin.h"

#include <anyverbs/engine.h>
#include <pthread.h>

struct anyv_engine {
	struct ibv_context *context;
	struct ibv_comp_channel *channel; /* NULL in direct mode */
	enum anyv_engine_mode mode;
	struct anyv_list cqs; /* the first has the next turn */
	unsigned cq_count, armed_count;
	struct anyv_list queues, closing;
	bool in_callback;
	struct anyv_spin spin;

	pthread_mutex_t lock;
	pthread_t thread;
	int stop_fd; /* -1 without a thread */
	bool stopping;
	_Atomic unsigned contenders; /* threads that wait for the lock */
};

/* A CQ that queues share, up to its size. */
struct anyv_engine_cq {
	struct anyv_node node;
	struct ibv_cq *cq;
	uint32_t size, reserved;
	bool receives, exclusive;
	bool armed;	    /* until its event is read */
	unsigned signalled; /* sends that will complete; with none, a send CQ is not polled */
	unsigned awaited;   /* those that must wake a sleeper; with none, it is not armed */
};

/* pool.c */
int anyv_engine_reserve(struct anyv_engine *engine, uint32_t entries, bool receives, bool exclusive,
			struct anyv_engine_cq **cq);
void anyv_engine_release(struct anyv_engine *engine, struct anyv_engine_cq *cq, uint32_t entries);
int anyv_engine_arm_cq(struct anyv_engine *engine, struct anyv_engine_cq *cq);
/* Calls back until the CQ is empty, or all that it could have held is taken. Set in_callback first.
 */
int anyv_engine_empty_cq(struct anyv_engine_cq *cq);

/* requests.c */
void anyv_queue_complete(struct ibv_wc *wc);

/* queue.c */
/* Ends a poll: closes what its callbacks asked to close, and clears in_callback. */
void anyv_engine_leave_callbacks(struct anyv_engine *engine);
void anyv_engine_close_queues(struct anyv_engine *engine);
