/* QPs that wait for a peer: for its handshake, for room in its lane, or for a receive.
 * The peer is not asked to tell of any of these, which would cost it a system call. A program that
 * polls tries again itself, and a timer does so for one that does not. */
#pragma once

#include "link/endpoint.h"

/* Any thread. Parking twice parks once. */
void anyv_park(struct anyv_endpoint *endpoint);
void anyv_unpark(struct anyv_endpoint *endpoint);

/* Sees to it that anyv_parked_resume() is called soon. Any thread. */
void anyv_parking_remind(void);

/* Whether a polling program should call anyv_parked_resume() at all, and whether now. */
bool anyv_parking_is_wanted(void);
bool anyv_parking_is_due(void);

/* Retries the parked QPs, and the replies and relays that found no room. Hold the loop lock. */
void anyv_parked_resume(void);

/* In a forked child. */
void anyv_parking_forget(void);
