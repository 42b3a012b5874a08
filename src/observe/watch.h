/* The detour that a call takes while it is traced, checked, swept or subject to a fault rule.
 * librdmacm reaches it through libibverbs. Any thread. */
#pragma once

#include "base/lock.h"
#include "observe/calls.h"

#include <rdma/rdma_cma.h>

#define ANYV_MAX_ARGUMENTS 6

/* X(name, C type) */
#define ANYV_ARGUMENT_TYPES(X) \
	X(TEXT, const char *) \
	X(DEVICE, struct ibv_device *) \
	X(QP, struct ibv_qp *) \
	X(QP_EX, struct ibv_qp_ex *) \
	X(MR, struct ibv_mr *) \
	X(CQ, struct ibv_cq *) \
	X(CQ_INIT, struct ibv_cq_init_attr_ex *) \
	X(QP_INIT, struct ibv_qp_init_attr *) \
	X(QP_INIT_EX, struct ibv_qp_init_attr_ex *) \
	X(QP_ATTR, struct ibv_qp_attr *) \
	X(SRQ_INIT, struct ibv_srq_init_attr *) \
	X(SRQ_INIT_EX, struct ibv_srq_init_attr_ex *) \
	X(SRQ_ATTR, struct ibv_srq_attr *) \
	X(AH_ATTR, struct ibv_ah_attr *) \
	X(PORT_ATTR, struct ibv_port_attr *) \
	X(DM_ATTR, struct ibv_alloc_dm_attr *) \
	X(MW_BIND, struct ibv_mw_bind *) \
	X(SEND_WR, struct ibv_send_wr *) \
	X(RECV_WR, struct ibv_recv_wr *) \
	X(WC, struct ibv_wc *) \
	X(ASYNC_EVENT, struct ibv_async_event *) \
	X(GID, const union ibv_gid *) \
	X(GID_OUT, union ibv_gid *) \
	X(ADDRESS, struct sockaddr *) \
	X(CONN_PARAM, struct rdma_conn_param *) \
	X(CM_EVENT, struct rdma_cm_event *) \
	X(CM_EVENT_OUT, struct rdma_cm_event **) \
	X(ID_OUT, struct rdma_cm_id **) \
	X(CQ_OUT, struct ibv_cq **) \
	X(INT_OUT, int *)

#define ANYV_TYPE_ID(name, type) ANYV_TYPE_##name,
enum anyv_type { ANYV_TYPE_NUMBER, ANYV_TYPE_POINTER, ANYV_ARGUMENT_TYPES(ANYV_TYPE_ID) };

struct anyv_value {
	enum anyv_type type;
	uint64_t bits;
};

struct anyv_call {
	enum anyv_call_id id;
	const char *names; /* of the arguments, separated by commas */
	enum anyv_type result_type;
	struct anyv_value arguments[ANYV_MAX_ARGUMENTS];

	/* The rest is filled in on the way. */
	bool nested;   /* made by one of our libraries within another call */
	int refusal;   /* the errno that it fails with, without having been made */
	bool injected; /* a rule is the cause of that, and not the checker */
	int64_t result;
	char *trace;
	struct anyv_shadow *doomed;
};

static inline void *anyv_argument(const struct anyv_call *call, unsigned index)
{
	return anyv_pointer(call->arguments[index].bits);
}

/* True until the first call has found that nobody watches, and again once a rule is injected. */
extern atomic_bool anyv_calls_watched;

/* False for the one entry that anyv_calls_let_in() has announced on this thread. */
bool anyv_calls_divert(void);
void anyv_calls_let_in(void);

/* False if the call is to fail without being made. */
bool anyv_calls_begin(struct anyv_call *call);

/* Gives what the program is to see. */
int64_t anyv_calls_end(struct anyv_call *call, int64_t result);

/* The name of the call that the program itself has made on this thread, or NULL. */
const char *anyv_current_call(void);

bool anyv_call_failed(const struct anyv_call *call);

/* Runs `swap` whenever calls start to be watched, perhaps with the loop lock held. */
void anyv_when_watched(void (*swap)(void));

// clang-format off
#define ANYV_TYPE_CASE(name, type) type: ANYV_TYPE_##name,
#define ANYV_TYPE_OF(value) _Generic((value), ANYV_ARGUMENT_TYPES(ANYV_TYPE_CASE) \
	default: __builtin_classify_type(value) == __builtin_classify_type((void *)0) \
			 ? ANYV_TYPE_POINTER : ANYV_TYPE_NUMBER)
#define ANYV_VALUES1(a, ...) { ANYV_TYPE_OF(a), (uint64_t)(a) },
#define ANYV_VALUES2(a, ...) ANYV_VALUES1(a) __VA_OPT__(ANYV_VALUES1(__VA_ARGS__))
#define ANYV_VALUES3(a, ...) ANYV_VALUES1(a) __VA_OPT__(ANYV_VALUES2(__VA_ARGS__))
#define ANYV_VALUES4(a, ...) ANYV_VALUES1(a) __VA_OPT__(ANYV_VALUES3(__VA_ARGS__))
#define ANYV_VALUES5(a, ...) ANYV_VALUES1(a) __VA_OPT__(ANYV_VALUES4(__VA_ARGS__))
#define ANYV_VALUES6(a, ...) ANYV_VALUES1(a) __VA_OPT__(ANYV_VALUES5(__VA_ARGS__))

/* Evaluates `expression` as the call `call_id`, whose arguments follow. */
#define ANYV_OBSERVE(call_id, expression, ...) \
	({ \
		struct anyv_call call_ = { .id = (call_id), .names = #__VA_ARGS__, \
			.result_type = ANYV_TYPE_OF(expression), \
			__VA_OPT__(.arguments = { ANYV_VALUES6(__VA_ARGS__) }) }; \
		/* NOLINTNEXTLINE(performance-no-int-to-ptr) */ \
		(__typeof__(expression))anyv_calls_end( \
			&call_, anyv_calls_begin(&call_) ? (int64_t)(expression) : 0); \
	})

#define ANYV_DIVERTED() (anyv_unlikely(anyv_load(&anyv_calls_watched)) && anyv_calls_divert())

/* The first statement of an entry point, given its own name and parameters. While calls are watched
 * it returns from there, with the result of entering the function once more. */
#define ANYV_WATCH_AS(call_id, function, ...) \
	do { \
		if (ANYV_DIVERTED()) \
			return ANYV_OBSERVE(call_id, (anyv_calls_let_in(), (function)(__VA_ARGS__)), \
					    __VA_ARGS__); \
	} while (0)
#define ANYV_WATCH(function, ...) ANYV_WATCH_AS(ANYV_CALL_##function, function, __VA_ARGS__)
#define ANYV_WATCH_VOID(function, ...) \
	do { \
		if (ANYV_DIVERTED()) { \
			(void)ANYV_OBSERVE(ANYV_CALL_##function, \
					   (anyv_calls_let_in(), function(__VA_ARGS__), 0), __VA_ARGS__); \
			return; \
		} \
	} while (0)
// clang-format on
