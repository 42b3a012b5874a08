/* anyverbs ipoib: one interface, served by one thread. A frame is an IPoIB header and what follows.
 * Receives are polled in batches, with moderated events. The UD send CQ is unarmed, and reaped
 * after each batch of sends. While the ring of sends is nearly full, the interface is not read. */
#pragma once

#include "base/offload.h"
#include "observe/meters.h"
#include "ulp/ipoib/wire.h"
#include "ulp/reactor/buffers.h"
#include "ulp/tool/tool.h"

#include <stdlib.h>

#define ANYV_IPOIB_RING 256
#define anyv_ipoib_fail(...) anyv_tool_exit(ANYV_TOOL_FAILED, __VA_ARGS__)

enum anyv_ipoib_counter {
	ANYV_IPOIB_SENT,
	ANYV_IPOIB_SENT_CONNECTED,
	ANYV_IPOIB_RECEIVED,
	ANYV_IPOIB_DROPPED,
	ANYV_IPOIB_PAUSES,
	ANYV_IPOIB_COUNTERS,
};

extern struct anyv_ipoib {
	struct anyv_reactor *reactor;
	const struct anyv_reactor_device *device;
	struct anyv_ipoib_address self;
	struct ibv_port_attr port;
	uint8_t gid_index;
	unsigned queue_flags;
	uint32_t datagram_size; /* the longest frame on UD */
	bool stopping;
	anyv_meter counters[ANYV_IPOIB_COUNTERS];
} anyv_ipoib;

static inline void anyv_ipoib_count(enum anyv_ipoib_counter counter)
{
	anyv_meter_add(&anyv_ipoib.counters[counter], 1);
}

/* interface.c: the TUN interface. */
struct anyv_ipoib_prefix {
	struct in6_addr address;
	uint8_t length;
};

/* Returns the descriptor, and the interface's name in `name`. */
int anyv_ipoib_interface_open(char *name, uint32_t mtu, const struct anyv_ipoib_prefix *prefixes,
			      size_t count);
bool anyv_ipoib_is_ours(const struct in6_addr *address);
/* One of our addresses from which to ask for `target`; or NULL. */
const struct in6_addr *anyv_ipoib_source_for(const struct in6_addr *target);
/* The destination, its gateway, or the broadcast address. */
struct in6_addr anyv_ipoib_next_hop(const struct in6_addr *destination);
/* Reads the interface's addresses and groups again, and joins and leaves to match. */
void anyv_ipoib_interface_scan(void);

/* port.c: the UD QP, and frames on their way in and out. */
void anyv_ipoib_port_open(struct ibv_context *context);
void anyv_ipoib_port_start(int interface);
void anyv_ipoib_port_close(void);
struct ibv_qp *anyv_ipoib_qp(void);
void anyv_ipoib_moderate(struct anyv_queue *queue);
struct ibv_ah_attr anyv_ipoib_path(const union ibv_gid *gid, uint16_t lid);
/* Takes a receive whose frame is at `offset`, and posts it again when it is done with. Its owner is
 * NULL for UD. */
void anyv_ipoib_receive(struct anyv_buffer *buffer, uint16_t lid);
/* Tells the stack that the frame is longer than `size`, and drops it. */
void anyv_ipoib_refuse(struct anyv_buffer *frame, uint32_t size);
void anyv_ipoib_drop(struct anyv_buffer *frame);

struct anyv_ipoib_peer;
/* Takes a frame from the send ring, with `length` set. `queue` is NULL for UD. */
void anyv_ipoib_post(struct anyv_buffer *frame, struct anyv_ipoib_peer *peer,
		     struct anyv_queue *queue);
/* Both fill in the sender. */
void anyv_ipoib_tell(struct anyv_ipoib_peer *peer, struct anyv_ipoib_frame *frame);
void anyv_ipoib_tell_group(const struct in6_addr *group, struct anyv_ipoib_frame *frame);

/* Frames that wait for an address or a connection leave the ring, which must not wait with them. */
struct anyv_ipoib_backlog {
	struct anyv_list frames;
	unsigned count;
};

void anyv_ipoib_hold(struct anyv_ipoib_backlog *backlog, struct anyv_buffer *frame);
/* Sends them to `peer`, or drops them if that is NULL. */
void anyv_ipoib_release(struct anyv_ipoib_backlog *backlog, struct anyv_ipoib_peer *peer);

/* peers.c: a link address that we send to, which may be a group's. */
struct anyv_ipoib_peer {
	struct anyv_ipoib_address address; /* first, as the key */
	uint16_t lid;
	struct ibv_ah *ah;
	unsigned references;
	struct anyv_ipoib_connection *connection;
	uint64_t next_attempt; /* to connect */
};

/* Both return a reference, or NULL. */
struct anyv_ipoib_peer *anyv_ipoib_peer_for(const struct anyv_ipoib_address *address, uint16_t lid);
struct anyv_ipoib_peer *anyv_ipoib_group_peer(const struct in6_addr *group);
void anyv_ipoib_peer_put(struct anyv_ipoib_peer *peer);
void anyv_ipoib_peer_send(struct anyv_ipoib_peer *peer, struct anyv_buffer *frame);

/* groups.c. A scan names every group to stay in, and then leaves the others. */
void anyv_ipoib_group_address(const struct in6_addr *group, union ibv_gid *gid, uint16_t *lid);
void anyv_ipoib_group_keep(const struct in6_addr *group);
void anyv_ipoib_groups_leave_others(void);

/* neighbours.c: ARP and neighbour discovery. */
void anyv_ipoib_route(const struct in6_addr *destination, struct anyv_buffer *frame);
void anyv_ipoib_discover(const struct anyv_ipoib_frame *frame, uint16_t lid);
void anyv_ipoib_announce(const struct in6_addr *address);
void anyv_ipoib_review_routes(void);
void anyv_ipoib_forget_neighbours(void);

/* connected.c */
void anyv_ipoib_connected_open(void);
void anyv_ipoib_connected_close(void);
int anyv_ipoib_connected_post(struct anyv_buffer *receive);
/* False leaves the frame to UD. */
bool anyv_ipoib_connected_send(struct anyv_ipoib_peer *peer, struct anyv_buffer *frame);
void anyv_ipoib_handshake(const struct anyv_ipoib_frame *frame, uint16_t lid);
void anyv_ipoib_disconnect(struct anyv_ipoib_peer *peer);
void anyv_ipoib_disconnect_all(void);
