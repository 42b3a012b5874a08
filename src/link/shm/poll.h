/* Reading this process's rings. A shard polls its active rings, and the others announce themselves
 * in its ready word, so a poll costs by active peers. */
#pragma once

#include "device/cq.h"
#include "link/shm/peer.h"

extern ANYV_THREAD_LOCAL unsigned anyv_unanswered; /* messages sent since it last took one in */

/* As the `poll` of struct anyv_upcalls. */
uint32_t anyv_rings_poll(struct anyv_cq *cq, struct ibv_wc *wc, uint32_t wanted);

/* Takes no lock. It may say yes for nothing, but never no while a published entry waits. */
bool anyv_rings_have_work(void);

/* For the library thread, without the lock. If a peer wants its assistance, it polls for a moment
 * and returns true; it must then come back without sleeping. */
bool anyv_rings_attend(void);

/* The rest needs the loop lock, and no QP's. */

/* Delivers all that was waiting. */
void anyv_rings_drain(void);

/* For a process that is ending: carries out the queued requests, and nothing else. */
void anyv_rings_serve_last(void);

/* Delivers what a dead producer left, and stops polling its ring. */
void anyv_consumer_close(struct anyv_consumer *consumer, unsigned shard);
