/* The wr_id that the device sees is the address of a slot, which knows what an error completion
 * does not say, and which earlier requests a completion retires. */
#pragma once

#include "ulp/completion/engine.h"

struct slot {
	struct anyv_queue *queue;
	struct anyv_request *request;
	enum ibv_wc_opcode opcode;
	bool signalled, awaited;
};

struct ring {
	struct slot *slots;
	uint32_t size, oldest, used;
	struct anyv_engine_cq *cq;
};

struct anyv_queue {
	struct anyv_engine *engine;
	struct ibv_qp *qp;
	struct rdma_cm_id *id;
	struct ring sends, receives;
	struct anyv_list backlog;
	uint32_t signal_interval, unsignalled;
	int error; /* once set, nothing more is posted */
	bool closing;
	struct anyv_request *last;
	struct anyv_node node;
};

/* Moves the QP to the error state, the first time. */
void anyv_queue_fail(struct anyv_queue *queue, int error);

/* Calls back, as flushed, every request that is left once the QP is gone. */
void anyv_queue_flush(struct anyv_queue *queue, uint32_t qp_num);
