/* QP1: management datagrams between connection managers. Hold the loop lock for every call. */
#pragma once

#include "device/path.h"
#include "fabric/member.h"

#define ANYV_MAD_SIZE 256

/* As a sender or a destination: not a member, but the wire. */
#define ANYV_WIRE ((anyv_member)0)

/* Between living members only a fault loses, repeats or reorders a datagram. None is received
 * inside this call. Fails with -EHOSTUNREACH for a dead member, and for the wire without --net. */
int anyv_gsi_send(anyv_member to, const struct anyv_path *path, const uint8_t mad[ANYV_MAD_SIZE]);

/* Hands a datagram from the wire to the member that it is for, which sees ANYV_WIRE as its sender.
 */
int anyv_gsi_forward(anyv_member to, const struct anyv_path *path,
		     const uint8_t mad[ANYV_MAD_SIZE]);

/* The connection manager defines these two. A death is reported after that member's last datagram,
 * for every member that this process has sent to or heard from. */
void anyv_gsi_received(anyv_member from, const struct anyv_path *path,
		       const uint8_t mad[ANYV_MAD_SIZE]);
void anyv_gsi_member_died(anyv_member member);

/* And these two, for faults. If `request` asks for a connection, the first writes the answer of a
 * listener that rejects it, and returns what tells it from other requests; otherwise 0. */
uint64_t anyv_gsi_rejection(const uint8_t request[ANYV_MAD_SIZE], uint8_t rejection[ANYV_MAD_SIZE]);
void anyv_gsi_device_died(void);
