/* What the device asks of the layers that move its work. */
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>

struct anyv_cq;
struct anyv_path;
struct anyv_qp;
struct anyv_send;

/* The calls from here to the posting ones need the loop lock. */

/* Starts the library thread, joins the fabric and listens. The arena is open. */
int anyv_link_start(void);

int anyv_link_attach(struct anyv_qp *qp);
void anyv_link_detach(struct anyv_qp *qp);

/* Refuses a destination that cannot be reached. */
int anyv_link_check_route(const struct anyv_qp *qp, const struct anyv_path *path, uint32_t qpn);

/* Sees a modification just made, with the QP's lock held too. `mask` says what changed. */
void anyv_link_modified(struct anyv_qp *qp, enum ibv_qp_state before, int mask);

/* Returns once no peer acts on anything that was withdrawn from the arena before the call. */
void anyv_link_fence(void);

/* Whether a fence has had to leave behind a stopped peer, which is still in mid-request. */
bool anyv_link_has_stalled_peer(void);

/* Whether there are such peers, and each is copying for this QP. */
bool anyv_link_stalled_only_on(uint32_t qpn);

/* Delivers all that peers have left for this process, and sends the acknowledgements that it owes.
 * Hold no QP's lock. */
void anyv_link_drain(void);

/* Peers may drop their mappings of the region in this key slot. */
void anyv_link_region_gone(uint32_t slot, uint32_t serial);

int anyv_link_join_group(const union ibv_gid *group);
void anyv_link_leave_group(const union ibv_gid *group);

/* For a receiving XRC QP: takes back the requests that other processes serve for it, and passes an
 * event to the handles that they have. */
void anyv_link_recall(struct anyv_qp *qp);
void anyv_link_share_event(const struct anyv_qp *qp, enum ibv_event_type event);

void anyv_link_close_remote(const struct anyv_qp *handle);

/* Posting; hold the QP's lock. With an empty send queue, anyv_link_execute() may carry a request
 * out whole, and then returns true. anyv_link_kick() starts on what is queued. */
bool anyv_link_execute(struct anyv_qp *qp, const struct anyv_send *send);
void anyv_link_kick(struct anyv_qp *qp);

/* A quicker anyv_link_execute() that takes fewer requests. The QP has a plan, and the request one
 * SGE. */
bool anyv_link_follow_plan(struct anyv_qp *qp, const struct anyv_send *send);

/* The rest is called with no lock. */

/* Gives a local peer a moment to answer, so that the first request finds the way open. */
void anyv_link_await_peer(struct anyv_qp *qp);

/* The verbs of a handle on another process's QP. They wait for that process. */
int anyv_link_open_remote(const struct anyv_qp *handle);
int anyv_link_modify_remote(const struct anyv_qp *handle, const struct ibv_qp_attr *attr, int mask);
int anyv_link_query_remote(struct anyv_qp *handle, struct ibv_qp_attr *attr,
			   struct ibv_qp_init_attr *init);

/* Makes a little progress for a program that polls the CQ. True if peers have left more. */
bool anyv_link_poll(const struct anyv_cq *cq);

/* For a program that polls an empty CQ: delivers the next messages for it straight into `wc`, and
 * returns how many. `wants_poll` is set if that is fewer than `most` and other work may wait. */
uint32_t anyv_link_hand_over(struct anyv_cq *cq, struct ibv_wc *wc, uint32_t most,
			     bool *wants_poll);

/* So many polls deliver all that was waiting before the first. */
#define ANYV_LINK_POLLS_PER_LANE 32

/* The program is about to sleep, and can no longer be relied on to poll. */
void anyv_link_expect_sleep(void);
