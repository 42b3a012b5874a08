/* Hands datagrams to the kernel. Call these one at a time.
 *
 * The endpoint's socket serves many addresses, so each datagram would have to name its source in a
 * control message, which costs a tenth of a small packet's latency. The first address therefore has
 * a socket of its own that only sends, and whose options follow its traffic. */
#pragma once

#include "link/roce/train.h"

#define ANYV_MAX_TRAINS 64

/* Once the endpoint has its addresses and its socket. 0 or -errno. */
int anyv_outlet_open(void);
void anyv_outlet_close(void);

uint16_t anyv_outlet_source_port(const struct anyv_wire_route *route);

/* Sends some of the sealed trains, in order. Returns how many, or -1 with errno for the first. */
long anyv_outlet_send(const struct anyv_train *trains, unsigned count, int flags);
