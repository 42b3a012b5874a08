/* The members of a fabric share one UDP port, and the kernel hands each packet to the member that
 * owns its QP. That is best effort: whoever gets a packet sees to its delivery.
 * Hold the loop lock for every call. */
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>

/* Maps the fabric's record of who has bound `address` on the endpoint's interface. 0 or -errno. */
int anyv_steering_open(const union ibv_gid *address);
void anyv_steering_close(void);

/* Whether a living member has bound it, so that a port in use is this fabric's own. */
bool anyv_steering_has_members(void);

/* The endpoint's socket is bound. */
void anyv_steering_enrol(void);

/* Rises whenever the steering changes. */
uint32_t anyv_steering_version(void);

/* A datagram for another member's slot came here. It arrived after the socket was last empty, and
 * `version` was read before that. */
void anyv_steering_missed(unsigned slot, uint32_t version);
