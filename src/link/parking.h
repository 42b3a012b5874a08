/* QPs that wait for a peer: for its handshake, for room in its ring, for a receive, or for it to
 * carry out what they have queued. The peer is not asked to tell of any of these, which would cost
 * it a system call. A program that polls looks itself, and the library thread does so for one that
 * does not. */
#pragma once

#include "link/endpoint.h"

/* The list for QPs with queued requests. Each poll of their send CQ looks at it. */
static inline unsigned anyv_waits_for_entries(const struct anyv_cq *cq)
{
	return cq->verbs.handle % ANYV_BLOCKED;
}

/* Hold the QP's lock. It is in one list at most. */
void anyv_park(struct anyv_endpoint *endpoint, unsigned list);
void anyv_unpark(struct anyv_endpoint *endpoint);

/* Sees to it that the replies and relays which found no room are tried again. Any thread. */
void anyv_parking_remind(void);

/* With the loop lock and no QP's: has the queued requests of all QPs carried out, by either end. */
void anyv_parking_hasten(void);

/* These are called with no lock: by a program that polls the CQ, by one that has armed it, and by
 * the library thread each time it wakes. */
void anyv_parking_poll(const struct anyv_cq *cq);
void anyv_parking_settle(const struct anyv_cq *cq);
void anyv_parking_serve(void);
