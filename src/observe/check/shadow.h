/* What the checker's files share. Hold its lock for all of it. */
#pragma once

#include "base/list.h"
#include "observe/check/check.h"
#include "observe/log.h"
#include "observe/state.h"
#include "observe/supervisor.h"

/* Equal stacks are one object, which lasts as long as the process. */
struct anyv_stack {
	const char *call;
	int depth;
	void *frames[32];
};

struct anyv_shadow {
	const void *handle;
	enum anyv_object_kind kind;
	const void *context;
	const struct anyv_stack *created;
	struct anyv_node node;
	bool excused;	 /* from being a leak */
	uint32_t number; /* a QP's qp_num, or a region's lkey */

	int unacknowledged;
	const struct anyv_stack *taken; /* the last event */
	pthread_t taker;
	const struct anyv_stack *awaited; /* a CQ's last arming, or a channel's last wait */
	const struct anyv_stack *refused; /* the last destroy call that failed with EBUSY */

	union {
		struct anyv_queues {
			struct anyv_list sends, receives;
			uint32_t send_count, signalled_count;
			uint32_t max_send_wr;
			struct anyv_shadow *send_cq, *recv_cq, *srq;
			struct anyv_list users; /* of an SRQ */
			struct anyv_node user, sender;
			bool signals_all, is_datagram, is_opaque;
		} queues;
		struct {
			/* All 0 unless it is the program's memory. */
			uint64_t iova, address, length;
			unsigned access;
			struct anyv_list pieces;
			struct anyv_node busy;
			uint64_t next_scan, earlier_releases;
			bool is_shared_by_requests;
		} region;
		struct {
			uint64_t owed; /* completions that posted requests are sure to give */
			const struct anyv_stack *last_posted;
			bool overrun_reported;
		} cq;
		const void *debtor; /* the id that a CM event counts against */
	};
};

/* One entry of a request's scatter list. */
struct anyv_piece {
	struct anyv_node node;
	struct anyv_checked_request *request;
	struct anyv_shadow *region; /* NULL once the piece is no longer followed */
	uint64_t start, length;
	bool exclusive; /* it is in the index of posted receives */
	bool poisoned;
};

struct anyv_checked_request {
	struct anyv_node node;
	struct anyv_shadow *queue;
	struct anyv_shadow *owed_to; /* the CQ that counts it */
	const struct ibv_ah *address;
	uint64_t wr_id;
	const struct anyv_stack *posted;
	const struct anyv_stack *deregistered, *registered; /* if it has lost a region */
	bool is_send, is_write, signalled, held, has_checksum;
	struct anyv_buffer_digest {
		uint32_t body, flag;
	} checksum;
	struct anyv_fetch { /* of a READ or an atomic */
		struct anyv_node node;
		struct ibv_sge remote; /* empty for an atomic */
		bool is_fenced_off;    /* from all requests that its QP is given from now on */
	} fetch;
	unsigned count;
	struct anyv_piece pieces[];
};

static inline struct anyv_checker_state *anyv_checker(void)
{
	return &anyv_process.observe->own.checker;
}

bool anyv_check_has_started(void);
void anyv_check_lock(void);
void anyv_check_unlock(void);
struct anyv_shadow *anyv_shadow_of(const void *handle);
struct anyv_shadow *anyv_shadow_numbered(enum anyv_object_kind kind, uint32_t number);
struct anyv_shadow *anyv_shadow_create(enum anyv_object_kind kind, const void *handle);
void anyv_shadow_number(struct anyv_shadow *shadow, uint32_t number);

/* While its object is being destroyed, nothing finds a shadow: the address may be used again. */
void anyv_shadow_hide(struct anyv_shadow *shadow);
void anyv_shadow_show(struct anyv_shadow *shadow);
void anyv_shadow_destroy(struct anyv_shadow *shadow);

/* report.c */
const struct anyv_stack *anyv_stack_here(void);
const struct anyv_stack *anyv_stack_intern(const struct anyv_stack *stack);

struct anyv_place {
	uintptr_t address;  /* as addr2line takes it */
	const char *module; /* empty for the program */
	bool is_ours;
};

struct anyv_place anyv_place_of(const void *frame);

/* The same finding about the same first stack is reported once. */
struct anyv_finding {
	bool is_error;
	const char *name, *advice;
	struct anyv_clue {
		const char *label;
		const struct anyv_stack *stack; /* NULL leaves the clue out */
	} clues[4];
};

ANYV_PRINTF(2) void anyv_report(const struct anyv_finding *finding, const char *format, ...);

/* choices.c. `list` is as in base/findings.h. */
bool anyv_finding_is_listed(const struct anyv_finding *finding, const char *list);

/* The stack of the program's current call; NULL on a thread of ours. */
struct anyv_clue anyv_clue_noticed(void);

/* "QP 0x000123" or "an SRQ", until the next call. */
const char *anyv_queue_name(const struct anyv_shadow *queue);

/* requests.c. The request is the newest of its queue; NULL without memory. */
struct anyv_checked_request *anyv_request_add(struct anyv_shadow *queue, bool is_send,
					      uint64_t wr_id, const struct ibv_sge *list,
					      int count);
void anyv_request_drop(struct anyv_checked_request *request);

/* Forgets the requests whose completions are discarded when a QP is reset or destroyed. */
void anyv_queues_purge(struct anyv_shadow *qp);
void anyv_queues_open(struct anyv_shadow *qp, const struct ibv_qp_init_attr_ex *attr);
void anyv_queues_close(struct anyv_shadow *queue);

/* sends.c, receives.c */
void anyv_sends_complete(struct anyv_shadow *qp, const struct ibv_wc *wc);
bool anyv_receives_complete(struct anyv_shadow *queue, const struct ibv_wc *wc);
void anyv_receives_unindex(struct anyv_piece *piece);
bool anyv_piece_is_header(const struct anyv_piece *piece);
int anyv_pieces_compare(const void *first, const void *second); /* 0 if they overlap */

/* posts.c. Before anything reads the request's buffers. */
void anyv_posts_inspect_send(struct anyv_checked_request *request, const struct ibv_send_wr *wr);
void anyv_posts_inspect_receive(struct anyv_checked_request *request, const struct ibv_recv_wr *wr);

/* poison.c. A piece is shared, which lifts the poison of those that it overlaps, before it is laid.
 */
void anyv_poison_share(struct anyv_piece *piece);
void anyv_poison_lay(struct anyv_piece *piece);
void anyv_poison_lift(struct anyv_piece *piece);

/* releases.c. The last reports `stale-region` if any of those bytes have been given up. */
uint64_t anyv_releases_so_far(void);
bool anyv_releases_overlap(const struct anyv_shadow *region, uint64_t start, uint64_t length);
bool anyv_releases_report(const struct anyv_shadow *region, uint64_t start, uint64_t length,
			  const char *user, const struct anyv_stack *used);

/* lifetimes.c. These report what they find. */
void anyv_lifetimes_created(const struct anyv_shadow *shadow);
void anyv_lifetimes_address_going(const struct anyv_shadow *ah);
void anyv_lifetimes_bury(const struct anyv_shadow *shadow, const struct anyv_call *call);
bool anyv_lifetimes_is_buried(const struct anyv_call *call);

/* fences.c. Takes a request just posted. True if it sends bytes that an earlier one will fetch. */
bool anyv_fences_check(struct anyv_checked_request *request, const struct ibv_send_wr *wr,
		       bool sends_bytes);

/* memory.c */
void anyv_region_place(struct anyv_shadow *region, uint64_t iova, unsigned access);
void anyv_piece_follow(struct anyv_piece *piece, const struct ibv_sge *sge);
void anyv_piece_leave(struct anyv_piece *piece);
bool anyv_queue_is_live(const struct anyv_shadow *queue);

enum anyv_danger { ANYV_DANGER_NONE, ANYV_DANGER_POSSIBLE, ANYV_DANGER_CERTAIN };
enum anyv_danger anyv_request_danger(const struct anyv_checked_request *request);

/* These report what they find. */
void anyv_memory_scan(unsigned most_regions);
void anyv_memory_receive_failed(const struct anyv_checked_request *request);
void anyv_region_deregistering(struct anyv_shadow *region);
void anyv_region_abandon(struct anyv_shadow *region);

/* capacity.c */
void anyv_capacity_owe(struct anyv_checked_request *request, struct anyv_shadow *cq);
void anyv_capacity_send_added(struct anyv_shadow *qp);
void anyv_capacity_find_overrun(struct anyv_shadow *cq);

/* events.c */
void anyv_events_count(const struct anyv_call *call);

/* Lets go of the lock while it waits. False if the events are never acknowledged. */
bool anyv_events_await(struct anyv_shadow *shadow);

/* leaks.c. Of one context, or with NULL of the process. */
void anyv_leaks_report(const void *context);
