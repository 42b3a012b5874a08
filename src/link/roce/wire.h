/* RoCEv2 on UDP sockets: carries packets, and knows nothing of QPs. */
#pragma once

#include "base/loop.h"
#include "device/path.h"
#include "transport/packet.h"

#include <sys/uio.h>

/* Binds the --net addresses, once this process is a member. Hold the loop lock. 0 or -errno.
 * Without --net it succeeds, and every call here does nothing. A forked child starts closed. */
int anyv_wire_open(void);

/* For a join that fails afterwards: a port held by no member would keep the whole fabric off it. */
void anyv_wire_close(void);

/* Adds a packet to the batch that anyv_wire_flush() sends. The payload must stay as it is until
 * then, but for a READ response's, which is copied at once. Its pieces add up to `packet->length`.
 * Any thread, with any lock: packets leave in the order of these calls, whoever flushes them.
 * What cannot be sent is lost, as on any network. RC and XRC are sent as ECN-capable. */
void anyv_wire_send(const struct anyv_path *path, const struct anyv_packet *packet,
		    const struct iovec *payload, unsigned pieces);

/* The same for a request, with an acknowledgement that anyverbs at the other end takes first. */
void anyv_wire_send_with_ack(const struct anyv_path *path, const struct anyv_packet *request,
			     const struct iovec *payload, unsigned pieces,
			     const struct anyv_packet *ack);

void anyv_wire_flush(void);

/* The kernel may be reading ANYV_ORIGINAL packets from our memory until they arrive, so their QP
 * must tell that those before `psn` have, or that it will never know. Any thread, any lock. */
void anyv_wire_acknowledged(uint32_t qpn, uint32_t psn);
void anyv_wire_lost_track(uint32_t qpn);

/* Receives one batch without blocking, and returns how many packets it held. Hold the loop lock.
 * The library thread calls this by itself unless the wire is muted. What the two callbacks below
 * send is flushed before it returns. */
unsigned anyv_wire_poll(void);

/* While the program polls, the library thread need not wake for packets. Any thread. */
void anyv_wire_mute(bool muted);

/* Counted: a group is left with its last user. Hold the loop lock. Every member that has joined
 * gets a copy of a group's packets, for its own QPs alone, unless a member sent them. */
int anyv_wire_join_group(const union ibv_gid *gid);
void anyv_wire_leave_group(const union ibv_gid *gid);

/* The link layer defines these: a well-formed packet with a good ICRC, for any member's QP; and
 * the end of a batch, when coalesced acknowledgements go out. Both run with the loop lock. */
void anyv_wire_received(const struct anyv_path *path, const struct anyv_packet *packet,
			const void *payload);
void anyv_wire_batch_done(void);
