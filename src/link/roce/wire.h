/* RoCEv2 on UDP sockets: carries packets, and knows nothing of QPs. */
#pragma once

#include "base/loop.h"
#include "device/path.h"
#include "transport/packet.h"

#include <sys/uio.h>

/* Binds the --net addresses, once this process is a member. Hold the loop lock. 0 or -errno. */
int anyv_wire_open(void);

/* Adds a packet to the batch that anyv_wire_flush() sends. The payload must stay as it is until
 * then. Any thread. What cannot be sent is lost, as on any network. */
void anyv_wire_send(const struct anyv_path *path, const struct anyv_packet *packet,
		    const struct iovec *payload, unsigned pieces);
void anyv_wire_flush(void);

/* Receives one batch without blocking, and returns how many packets it held. Hold the loop lock.
 * The library thread calls this by itself unless the wire is muted. */
unsigned anyv_wire_poll(void);

/* While the program polls, the library thread need not wake for packets. Any thread. */
void anyv_wire_mute(bool muted);

/* Counted: a group is left with its last user. Hold the loop lock. */
int anyv_wire_join_group(const union ibv_gid *group);
void anyv_wire_leave_group(const union ibv_gid *group);

/* The link layer defines these: a well-formed packet with a good ICRC, for any member's QP; and
 * the end of a batch, when coalesced acknowledgements go out. Both run with the loop lock. */
void anyv_wire_received(const struct anyv_path *path, const struct anyv_packet *packet,
			const void *payload);
void anyv_wire_batch_done(void);
