/* What the protocol tells a socket: messages, room to send, and the end of congestion. */
#pragma once

#include "ulp/rds/state.h"

/* Whether senders have so overrun the receive buffer that its connections have to wait. */
bool anyv_rds_inbox_is_flooded(struct anyv_rds_socket *socket);
/* Takes the message. Without a socket it is dropped. */
void anyv_rds_inbox_put(struct anyv_rds_socket *socket, const struct in6_addr *sender,
			struct anyv_rds_message *message);
/* Ends the port's congestion if its buffer is less than half full. */
void anyv_rds_inbox_relieve(struct anyv_rds_socket *socket);
ssize_t anyv_rds_inbox_take(struct anyv_rds_socket *socket, struct anyv_io *io);

void anyv_rds_socket_sent(struct anyv_rds_socket *socket, size_t bytes);
/* `ports` is made of RDS_CONG_MONITOR_MASK. */
void anyv_rds_socket_uncongested(struct anyv_rds_socket *socket, uint64_t ports);
