/* Send queues and their requests. Hold the QP's lock unless a call says otherwise. */
#pragma once

#include "device/path.h"
#include "device/spans.h"
#include "device/window.h"

struct anyv_qp;

/* A work request in the one form that both posting interfaces produce. */
struct anyv_send {
	uint64_t wr_id;
	const struct ibv_sge *sges;
	uint64_t length;
	uint8_t opcode; /* enum ibv_wr_opcode */
	uint8_t flags;	/* enum ibv_send_flags */
	uint8_t num_sge;
	uint8_t traits; /* enum anyv_send_trait */
	union {
		__be32 immediate;
		uint32_t invalidate_key;
	};
	uint32_t srqn;
	uint32_t first_psn, packets; /* the transport's */
	uint32_t entry;		     /* its place in the ring, while it is queued */
	union {
		struct {
			uint64_t address, compare_add, swap;
			uint32_t rkey;
		} remote;
		struct {
			struct anyv_path path;
			uint32_t qpn, qkey;
		} datagram;
		struct anyv_bind bind;
	};
};

enum anyv_send_trait {
	ANYV_SENDS = 1 << 0,
	ANYV_WRITES = 1 << 1,
	ANYV_READS = 1 << 2,
	ANYV_ATOMIC = 1 << 3,
	ANYV_LOCAL = 1 << 4,
	ANYV_WITH_IMMEDIATE = 1 << 5,
	ANYV_FILLS_BUFFER = 1 << 6, /* the response is written to its scatter list */
	ANYV_NEEDS_OWNER =
		1 << 7, /* it goes as packets: it changes a window, or --check chose so */
};

struct anyv_send_kind {
	const char *name; /* NULL for an opcode that the device lacks */
	uint8_t traits;
	uint16_t qp_types;	/* a bit for each enum ibv_qp_type that may post it */
	uint16_t remote_access; /* what the responder must allow */
	uint16_t ops_flag;	/* enum ibv_qp_create_send_ops_flags */
	enum ibv_wc_opcode completion;
};

#define ANYV_SEND_OPCODES (IBV_WR_ATOMIC_WRITE + 1)
extern const struct anyv_send_kind anyv_send_kinds[ANYV_SEND_OPCODES];

static inline unsigned anyv_send_traits(const struct anyv_send *send)
{
	return send->traits;
}

/* What an atomic adds, or swaps in. */
static inline uint64_t anyv_send_operand(const struct anyv_send *send)
{
	return send->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? send->remote.compare_add
							   : send->remote.swap;
}

/* retired <= done <= started <= tail, all counting requests since creation. */
struct anyv_sq {
	char *ring;
	uint32_t stride, mask, capacity, max_read_sge, max_inline;
	uint32_t tail, started, done;
	/* So many from `done` on are in a local target's ring. None has then started as packets. */
	uint32_t queued;
	atomic_bool has_queued; /* for those without the lock */
	atomic_uint retired;	/* written by whoever polls the CQ */
	uint32_t opcodes;	/* a bit for each that the QP may post */
	uint8_t forced_flags;	/* IBV_SEND_SIGNALED, or none */
	bool serves_rendezvous; /* its requests are the device's own */
	uint32_t max_sge, max_message;
	uint32_t drain_to;	   /* in SQD: those before it had begun, on whichever way */
	uint64_t one_packet_below; /* bytes; 0 until a message has gone */
};

static inline struct anyv_send *anyv_sq_at(const struct anyv_sq *sq, uint32_t position)
{
	return (struct anyv_send *)(void *)(sq->ring + (size_t)(position & sq->mask) * sq->stride);
}

/* May raise the inline size in `cap`. */
int anyv_sq_open(struct anyv_sq *sq, enum ibv_qp_type type, struct ibv_qp_cap *cap);

/* Takes away what the adapter lacks. May lower the inline size in `cap`. */
void anyv_sq_restrict(struct anyv_sq *sq, const struct anyv_adapter *adapter,
		      struct ibv_qp_cap *cap);
bool anyv_adapter_has_opcode(const struct anyv_adapter *adapter, unsigned opcode);
int anyv_refuse_lacking_opcode(int error, const char *verb, unsigned opcode);

/* These two take the locks themselves. anyv_sq_submit() posts `count` requests that were stored
 * from the tail on. */
int anyv_sq_post(struct anyv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad_wr);
int anyv_sq_submit(struct anyv_qp *qp, uint32_t count);

/* The rest of anyv_sq_post(), which lets go of the locks that that takes. */
int anyv_sq_post_locked(struct anyv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad_wr);

/* For a request on a connected QP with an empty queue, which needs no entry if it is done at once.
 * The first checks it, and `send` then borrows its scatter list. */
int anyv_sq_describe(const struct anyv_qp *qp, const struct ibv_send_wr *wr, unsigned opcode,
		     struct anyv_send *send);
void anyv_sq_complete_unqueued(struct anyv_qp *qp, const struct anyv_send *send);

/* Checks `wr` and stores it `ahead` places past the tail. Needs only the QP's batch lock. */
int anyv_sq_stage(struct anyv_qp *qp, const struct ibv_send_wr *wr, uint32_t ahead);

/* Queues a request of the device's own, for which the caller has found room. */
void anyv_sq_append(struct anyv_sq *sq, const struct anyv_send *send);

/* Goes on with the queue as far as it can without packets. False if the rest needs the second,
 * which takes any way but needs the loop lock too. */
bool anyv_sq_go_direct(struct anyv_qp *qp);
void anyv_sq_go_on(struct anyv_qp *qp);

/* The READs and atomics among the `count` oldest requests. */
unsigned anyv_sq_count_reads(const struct anyv_sq *sq, uint32_t count);

/* Completes the oldest request. */
void anyv_sq_complete(struct anyv_qp *qp);

/* Fails the oldest request and explains it, flushes the rest, and changes the QP's state. */
void anyv_sq_fail(struct anyv_qp *qp, enum ibv_wc_status status, enum anyv_cause cause);

void anyv_sq_flush(struct anyv_qp *qp);

/* Resolves part of the request's own buffers. */
enum anyv_cause anyv_send_resolve(const struct anyv_qp *qp, const struct anyv_send *send,
				  uint32_t skip, uint32_t length, struct anyv_spans *spans);

/* All of them, if they are one piece of plain memory; otherwise NULL. */
void *anyv_send_bytes(const struct anyv_qp *qp, const struct anyv_send *send, uint32_t needs);
