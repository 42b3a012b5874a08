/* Queue pairs. The QP's lock guards its sending side and its shard's lock its receiving side.
 * The attributes change only with the first and the loop lock. */
#pragma once

#include "device/send.h"
#include "device/srq.h"

#define ANYV_QPN_MASK 0xffffffU

/* Where a QP's messages go. On XRC, each message picks it anew. */
struct anyv_intake {
	struct anyv_rq *rq;
	struct anyv_srq *srq;
	struct anyv_cq *cq;
	uint32_t pd;
};

static inline void anyv_traffic_add(struct anyv_traffic *sum, const struct anyv_traffic *traffic)
{
	for (unsigned i = 0; i < ANYV_COUNTS; i++)
		sum->of[i] += traffic->of[i];
}

struct anyv_qp {
	union {
		struct ibv_qp verbs;
		struct ibv_qp_ex extended;
	};
	struct anyv_object object;
	ANYV_LOCK(ANYV_RANK_QP) lock;
	_Atomic enum ibv_qp_state state;
	uint16_t pkey;
	uint32_t pd;
	struct anyv_sq sq;
	struct anyv_cq *send_cq;
	struct anyv_transport *transport;
	const struct anyv_phys_port *port; /* NULL in a shadow */
	struct anyv_path path;
	struct ibv_qp_attr attr;
	uint32_t create_flags;

	/* Only with the ibv_wr_* interface. The lock comes before all others, and guards the tail.
	 */
	struct anyv_batch *batch;
	ANYV_LOCK(ANYV_RANK_BATCH) batch_lock;

	struct anyv_counts *counts;  /* see device/traffic.h */
	struct anyv_traffic traffic; /* what its totals exceed those of `counts` by */

	ANYV_OWN_LINE struct anyv_rq rq;
	struct anyv_intake intake;
	struct anyv_receive *held;	/* for the message in progress */
	struct anyv_matching *matching; /* only on a tag matching SRQ */
	struct anyv_shared_qp *shared;
	uint32_t epoch;	   /* of the ring entries that are still good */
	uint32_t revision; /* what `shared` shows while it is open; 0 if it may not be */
	bool was_open;
	uint64_t grace;	     /* of the settling */
	bool receive_failed; /* whatever else arrives is flushed */
	bool settled;	     /* in ERR, with its receives flushed; set with the queue's lock too */
	struct anyv_timer settle_timer;

	uint64_t domain;	      /* of a receiving XRC QP; otherwise 0 */
	struct anyv_xrcd *xrcd;	      /* while the program has this handle */
	anyv_member owner;	      /* in a handle on another process's QP, that process */
	bool is_shadow;		      /* see link/xrc/shadow.h */
	struct anyv_qp *original;     /* in a handle from ibv_open_qp, the QP that it stands for */
	unsigned handles;	      /* that keep this QP alive, its own included */
	struct anyv_list attachments; /* to multicast groups */
	unsigned users;		      /* flow rules, or entries of tables of work queues */
	struct anyv_rss *rss;	      /* if it only passes frames on to work queues */
	struct ibv_wq *wq;	      /* if the program knows it as that */
	bool silenced;
	uint32_t events_reported;
	struct anyv_node node;
};

#define for_each_own_qp(qp) \
	anyv_list_for_each (node, &anyv_devices()->qps) \
		for (struct anyv_qp * (qp) = ANYV_CONTAINER(node, struct anyv_qp, node); \
		     (qp) && !anyv_is_inherited(&(qp)->object); (qp) = NULL)

static inline struct anyv_qp *anyv_qp_of(struct ibv_qp *qp)
{
	return (struct anyv_qp *)qp;
}

static inline enum ibv_qp_state anyv_qp_state(const struct anyv_qp *qp)
{
	return anyv_load(&qp->state);
}

static inline bool anyv_qp_receives(const struct anyv_qp *qp)
{
	enum ibv_qp_state state = anyv_qp_state(qp);

	return state >= IBV_QPS_RTR && state < IBV_QPS_ERR;
}

static inline bool anyv_qp_is_draining(const struct anyv_qp *qp)
{
	return anyv_qp_state(qp) == IBV_QPS_SQD && qp->sq.done != qp->sq.drain_to;
}

/* Whether it may go on with its requests, and the position at which it must stop. */
static inline bool anyv_qp_may_send(const struct anyv_qp *qp)
{
	return anyv_likely(anyv_qp_state(qp) == IBV_QPS_RTS) || anyv_qp_is_draining(qp);
}

static inline uint32_t anyv_qp_send_limit(const struct anyv_qp *qp)
{
	return anyv_unlikely(anyv_qp_state(qp) == IBV_QPS_SQD) ? qp->sq.drain_to : qp->sq.tail;
}

static inline bool anyv_qp_is_reliable(const struct anyv_qp *qp)
{
	return !(1U << qp->verbs.qp_type &
		 (1 << IBV_QPT_UC | 1 << IBV_QPT_UD | 1 << IBV_QPT_RAW_PACKET));
}

static inline bool anyv_qp_is_raw(const struct anyv_qp *qp)
{
	return qp->verbs.qp_type == IBV_QPT_RAW_PACKET;
}

/* Its messages have no one destination. */
static inline bool anyv_qp_is_unconnected(const struct anyv_qp *qp)
{
	return qp->verbs.qp_type == IBV_QPT_UD || anyv_qp_is_raw(qp);
}

static inline uint32_t anyv_qp_port_bit(const struct anyv_qp *qp)
{
	return 1U << anyv_load(&qp->shared->port);
}

const char *anyv_qp_state_name(enum ibv_qp_state state);
const char *anyv_qp_type_name(enum ibv_qp_type type);

/* Any thread; for a receiving XRC QP, whose other handles get it too, with the loop lock. */
void anyv_qp_raise(struct anyv_qp *qp, enum ibv_event_type event);

/* With the QP's lock: moves it to ERR. Its receives are flushed soon after, and its sends by
 * anyv_sq_flush(). */
void anyv_qp_enter_error(struct anyv_qp *qp);

/* While it is closed to peers. */
void anyv_qp_set_port(struct anyv_qp *qp, uint8_t port_num);

/* With the loop lock: shows its attributes to whoever carries out requests for it. */
void anyv_qp_publish(struct anyv_qp *qp);

/* With both locks: lets peers act on it without its owner. */
void anyv_qp_open_to_peers(struct anyv_qp *qp);

/* The rest needs the loop lock, and no QP's. What shuts peers out of a QP that was open to them
 * lets go of it while it waits. */

/* Writes the sizes that the QP got back to attr->cap. */
int anyv_qp_create(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr,
		   struct anyv_qp **created);

/* A handle that has an `owner` is not good until anyv_handle_open() succeeds. */
int anyv_qp_open(struct ibv_context *context, const struct ibv_qp_open_attr *attr,
		 struct ibv_qp **opened);
int anyv_qp_modify(struct anyv_qp *qp, const struct ibv_qp_attr *attr, int mask);
int anyv_qp_query(struct anyv_qp *qp, struct ibv_qp_attr *attr, struct ibv_qp_init_attr *init);

/* A QP in RTS that has another process's number, and belongs to no program. */
int anyv_qp_create_shadow(uint32_t qpn, uint64_t domain, struct anyv_qp **created);

/* Drops one of the QP's `handles`, and with the last destroys it. */
void anyv_qp_release(struct anyv_qp *qp);

/* For the handle whose verbs.handle is `token`, or with 0 for all, on QPs of `owner`. */
void anyv_qp_raise_remote(anyv_member owner, uint32_t token, enum ibv_event_type event);

/* Stops the QP's events, so that the number to be acknowledged is final. -EBUSY while in use. */
int anyv_qp_silence(struct anyv_qp *qp);

/* Moves the QP to ERR and flushes it. */
void anyv_qp_fail(struct anyv_qp *qp);

/* The same with IBV_EVENT_QP_FATAL, unless it is in RESET or ERR. */
void anyv_qp_fail_fatally(struct anyv_qp *qp);

/* Finishes the move to ERR: waits for peers to let go, and flushes the receives. */
void anyv_qp_settle(struct anyv_qp *qp);

/* The same for its settle_timer, which comes back rather than wait. */
void anyv_qp_settle_when_quiet(struct anyv_timer *timer);

/* Moves the QP to RESET, and discards its work and its completions. */
void anyv_qp_reset(struct anyv_qp *qp);

struct anyv_qp *anyv_qp_find(uint32_t qpn);
void anyv_qps_fail_using(const struct anyv_cq *cq);
void anyv_qps_forget_srq(const struct anyv_srq *srq);

/* Takes back what a peer claimed and will never use, and sends the events that it owed.
 * Any thread. */
void anyv_qps_recover_soon(void);
