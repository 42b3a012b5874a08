/* AF_INET_SDP sockets that other processes share. Such a socket has no kernel connection to go back
 * to. Its descriptors become one end of a Unix socket pair, its proxy, and the process that has the
 * QP relays between that and the other end. */
#pragma once

#include "ulp/socket/layer.h"

/* With every lock. Does nothing unless it is an SDP socket that is connected or listens. */
void anyv_relay_start(struct anyv_socket *socket);
/* The same, before exec: waits for what is on its way, and explains what will be lost. */
void anyv_relay_flush_for_exec(void);
/* The same, at exit: closes this process's proxies, so that their relays can end. */
void anyv_relay_close_proxies(void);

/* Without a lock. Bytes that waited in a proxy would die with the process that relays them, so
 * that process's own writes go straight to the SDP socket, after what waits. Gives -EBADF for any
 * other descriptor, which the second tells without writing. */
ssize_t anyv_relay_send(int fd, const struct msghdr *message, int flags);
bool anyv_relay_is_own(int fd);
/* After a write that only the kernel can make: relays what can leave at once. Returns `written`. */
ssize_t anyv_relay_finish_write(int fd, ssize_t written);
