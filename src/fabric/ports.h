/* The connection manager's ports, shared by the members of a fabric.
 * Hold the loop lock for every call, in a process that has joined. */
#pragma once

#include "fabric/member.h"

#include <stdint.h>

#define ANYV_PORT_SPACES 5
#define ANYV_FIRST_EPHEMERAL_PORT 32768
#define ANYV_LAST_EPHEMERAL_PORT 60999

enum anyv_port_flag {
	ANYV_PORT_REUSE = 1 << 0,      /* shared with others that say so, until one listens */
	ANYV_PORT_ONE_FAMILY = 1 << 1, /* leaves the other IP version alone */
	ANYV_PORT_LISTENING = 1 << 2,
	ANYV_PORT_WIRE = 1 << 3, /* takes requests from the wire too */
};

/* A port of one network namespace. IPv4 addresses are mapped, the wildcard 0.0.0.0 too. */
struct anyv_port {
	union ibv_gid address;
	uint16_t number;
	uint8_t space; /* below ANYV_PORT_SPACES */
	uint8_t flags;
	struct anyv_port_entry *entry; /* NULL unless this process holds the port */
};

/* Binds in this process's namespace; number 0 picks an ephemeral port. As on Linux, a clash is
 * -EADDRINUSE, or -EADDRNOTAVAIL if either address is a wildcard. */
int anyv_port_bind(struct anyv_port *port);

/* Makes a bound port exclusive and visible to anyv_port_listener(). It stays bound on failure. */
int anyv_port_listen(struct anyv_port *port);

/* Does nothing if the port is not held. */
void anyv_port_release(struct anyv_port *port);

/* Whether `port` listens for a request to `wanted`, and has each of its flags. */
bool anyv_port_serves(const struct anyv_port *port, const struct anyv_port *wanted);

/* The living member of that namespace whose port serves `wanted`, or 0. */
anyv_member anyv_port_listener(uint64_t netns, const struct anyv_port *wanted);

/* Whether a port of that namespace serves `wanted`, or would if it listened. */
bool anyv_port_is_bound(uint64_t netns, const struct anyv_port *wanted);

/* Whether the member has ever listened to the wire. */
bool anyv_port_wire_listener(anyv_member member);

bool anyv_address_is_wildcard(const union ibv_gid *address);
