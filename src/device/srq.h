/* Shared receive queues. Hold the loop lock for every call but posting. */
#pragma once

#include "device/cq.h"
#include "device/rq.h"

struct anyv_srq {
	struct ibv_srq verbs;
	struct anyv_object object;
	struct anyv_rq rq;
	unsigned users;
	uint32_t events_reported;
	struct anyv_node node;
	struct anyv_cq *cq; /* XRC and tag matching only */
	struct anyv_tags *tags;
	/* XRC only */
	struct anyv_xrcd *xrcd;
	uint32_t number;
};

static inline struct anyv_srq *anyv_srq_of(struct ibv_srq *srq)
{
	return (struct anyv_srq *)srq;
}

int anyv_srq_create(struct ibv_context *context, struct ibv_srq_init_attr_ex *attr,
		    struct ibv_srq **created);
int anyv_srq_modify(struct anyv_srq *srq, const struct ibv_srq_attr *attr, int mask);
int anyv_srq_query(struct anyv_srq *srq, struct ibv_srq_attr *attr);
int anyv_srq_post(struct anyv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr);

/* Stops the SRQ's events, so that the number to be acknowledged is final. -EBUSY while in use. */
int anyv_srq_silence(struct anyv_srq *srq);

/* An XRC SRQ of this process, or NULL. */
struct anyv_srq *anyv_srq_find(uint32_t number);

/* Disarms the limit, and raises its event. */
void anyv_srq_limit_reached(struct anyv_srq *srq);

/* As anyv_rq_recover(), for every SRQ. */
void anyv_srqs_recover(void);
